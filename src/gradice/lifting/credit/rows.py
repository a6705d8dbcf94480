"""Credit by row: a dimension of a lifted site whose indices do not meet before a cost becomes an axis of both.

The ops in between go on working on whole arrays. The site's value is split along the axis and joined again, which
mixes its rows. An `AlignedSplit` at the cost then says that they have stayed apart.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Alias, Carry, Final, Join, Op, Split, Step, get_sources
from gradice.engine.lower.jax_control_flow import ANY_ROW_RUNS
from gradice.lifting.credit.dimensions import (
    MIXED,
    Dimensions,
    add_leading,
    map_dimensions,
    merge_dimensions,
    remove_leading,
)
from gradice.lifting.dataflow import Editor, KnownCall, get_arguments

type Alignment = Mapping[Slot, int | None]


def follow_dimension(program: Program, steps: Sequence[Step], sources: Mapping[Slot, int]) -> Alignment:
    """For each slot, the dimension along which it is aligned with those of `sources`."""
    facts: dict[Slot, int | None] = {}
    halts = [step for step in steps if isinstance(step, Carry) and step.name == ANY_ROW_RUNS]
    is_control = {slot for step in halts for slot in (*step.outputs, step.next)}

    def transfer(step: Step) -> Dimensions:
        outputs = map_step(program, step, facts)
        return [
            None if slot in is_control else merge_dimensions([sources.get(slot), facts.get(slot), d])
            for slot, d in zip(step.outputs, outputs, strict=True)
        ]

    propagate_facts(steps, facts, transfer)
    return facts


def map_step(program: Program, step: Step, facts: Alignment) -> Dimensions:
    inputs = [facts.get(slot) for slot in get_sources(step)]
    if isinstance(step, Op):
        return map_dimensions(step.equation, inputs)
    if isinstance(step, Split | Join):
        return [(remove_leading if isinstance(step, Split) else add_leading)(inputs[0])]
    if isinstance(step, KnownCall) and step.function == "searchsorted":
        edges, query = (program.avals[slot].shape for slot in step.operands)
        is_own = facts.get(step.operands[0]) is None or (edges[:-1] == query and facts[step.operands[0]] != len(query))
        is_aligned = is_own and query == program.avals[step.outputs[0]].shape
        dimension = merge_dimensions([facts.get(slot) for slot in step.operands])
        return [dimension if is_aligned or dimension is None else MIXED]
    if isinstance(step, KnownCall) and step.function not in ("binomial", "choice"):
        return inputs[:1]  # by the steps inside it
    if isinstance(step, AbstractSite | KnownCall):  # each sample depends on the parameters at its own index
        operands = step.inputs if isinstance(step, AbstractSite) else step.operands
        dimension, shape = (
            merge_dimensions([facts.get(slot) for slot in operands]),
            program.avals[step.outputs[0]].shape,
        )
        if dimension is None or dimension == MIXED:
            return [dimension] * len(step.outputs)
        is_own = (
            isinstance(step, AbstractSite)
            and step.is_lifted
            and dimension < len(program.get_distribution(step).batch_shape)
        )
        is_own |= (
            isinstance(step, KnownCall)
            and all(program.avals[x].shape[: len(shape)] == shape for x in operands if facts.get(x) is not None)
            and dimension < len(shape)
        )
        return [dimension if is_own else MIXED] * len(step.outputs)
    if isinstance(step, Alias | Carry | Final):
        return [merge_dimensions([facts.get(x) for x in get_arguments(step, slot)]) for slot in step.outputs]
    return [None if merge_dimensions(inputs) is None else MIXED] * len(step.outputs)


def choose_rows(
    editor: Editor, steps: Sequence[Step], arrays: Sequence[Slot]
) -> dict[AbstractSite, tuple[int, Alignment]]:
    """For each site that has one, its largest dimension which stays aligned up to one of the costs' `arrays`."""
    program, rows = dataclasses.replace(editor.program, avals=editor.avals), {}
    for step in steps:
        if isinstance(step, AbstractSite) and step.is_lifted and isinstance(step.binding, Estimated):
            estimator, shape = step.binding.estimator, program.get_distribution(step).batch_shape
            dimensions = sorted((d for d, size in enumerate(shape) if size > 1), key=lambda d: -shape[d])
            for dimension in dimensions if estimator.scores_plainly and estimator.mixable else ():
                alignment = follow_dimension(program, steps, {step.outputs[0]: dimension})
                if any(alignment.get(array) not in (None, MIXED) for array in arrays):
                    rows[step] = dimension, alignment
                    break
    return rows


def split_site(editor: Editor, site: AbstractSite, dimension: int, axis: Axis) -> None:
    """Makes a dimension of the site's batch the axis."""

    def split(slot: Slot) -> Slot:
        return editor.split(editor.call(lambda x: jnp.moveaxis(x, dimension, 0), slot), axis)

    with editor.use_context_of(site):
        settings = site.inputs[len(site.parameters) : -1]
        inputs = (*map(split, site.parameters), *settings, split(site.drawn[0]))
        row = editor.add_slot(editor.avals[inputs[-1]])
        editor.replace(site, inputs=inputs, outputs=(row,), within=(*site.within, axis))
        editor.fill(site.outputs, [editor.call(lambda x: jnp.moveaxis(x, 0, dimension), editor.join(row, axis))])
