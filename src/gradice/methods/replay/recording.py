"""Finds what a record must store, so that a program can run again at other weights with the same samples.

A value *depends on the model* if it changes with the weights while every scored sample is constant. A replay recomputes
those values. One that depends on the model only through the samples, such as a simulator's state, is the same in every
replay. So it is *stored*, at the last point before a recomputed step reads it. A value that depends on neither, such as
the batch, is cheap to recompute, and is not stored.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Flag, auto

import jax

from gradice.core.errors import EstimatorError
from gradice.core.tracing.hosts import find_host_calls
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import Alias, Count, Join, Op, Step, get_read_slots, is_effectful
from gradice.engine.passes.analysis import Analysis


class Influence(Flag):
    """What a value changes with."""

    NOTHING = 0
    MODEL = auto()
    SAMPLES = auto()  # or anything else that happens once, such as a black box's call
    ROWS = auto()  # it mixes the rows that `Record.take` selects from, so it changes with the selection


@dataclass(frozen=True)
class InputRoles:
    """What a program's inputs are to a replay.

    Attributes:
        model: The weights, which may change.
        state: The variables that the program writes. They will have changed, and the record has what they gave.
        batch: The other arguments, which must be the same.
    """

    model: frozenset[Slot]
    state: frozenset[Slot]
    batch: frozenset[Slot]


@dataclass(frozen=True)
class RecordingPlan:
    """The parts of a program, for a record and its replays.

    Attributes:
        rows: The outermost data plate, as the axes of its blocks.
        scored: The indices of the sites whose samples are recorded.
        stored: The other slots that are recorded, in the order of the program.
        masks: Those that say where the scored samples were made, if that changes with the model. They are recorded to
            be compared with a replay's own.
        steps: The steps that a replay runs.
    """

    analysis: Analysis
    rows: tuple[Axis, ...]
    scored: tuple[int, ...]
    stored: tuple[Slot, ...]
    masks: tuple[Slot, ...]
    steps: tuple[Step, ...]


def plan_recording(analysis: Analysis, roles: InputRoles) -> RecordingPlan:
    """Divides a program whose outputs and writes are unused. It rejects one that cannot be replayed."""
    program = analysis.program
    for site in program.sites:
        with annotate_error(site.origin):
            _check_estimator(site)
    scored = tuple(index for index, site in enumerate(program.sites) if site.score is not None)
    draws = {_get_sample_slot(program.sites[index]) for index in scored}
    boxes = [step for step in program.steps if isinstance(step, Op) and any(find_host_calls(step.equation))]
    fixed = {*draws, *roles.state, *(slot for box in boxes for slot in box.outputs)}
    fixed.update(check.flag for check in program.checks if check.fresh)
    fixed.update(slot for e in program.episodes for slot in (e.remaining, e.guess.value))

    rows = _find_row_axes(analysis, scored)
    influences = _propagate_influences(program.steps, roles.model, fixed, rows)
    _check_model_independent(program, scored, boxes, influences)

    producers = {slot: step for step in program.steps for slot in step.outputs}
    effects = [
        s
        for s in program.steps
        if is_effectful(s) and s not in boxes and _merge_influences(influences, get_read_slots(s)) != Influence.SAMPLES
    ]
    repeated = _find_recomputed_steps(program, influences, draws, fixed)
    steps, stored = set(effects), set()
    pending = [*program.list_results(), *(slot for step in effects for slot in get_read_slots(step))]
    while pending:
        step = producers.get(slot := pending.pop())
        # A key's number is stored so that a row has the same noise wherever `take` puts it.
        if (
            slot in fixed
            or isinstance(step, Count)
            or (influences.get(slot) == Influence.SAMPLES and step not in repeated)
        ):
            stored.add(slot)
        elif step is not None and step not in steps:
            steps.add(step)
            pending += get_read_slots(step)
    in_order = tuple(slot for slot in (*program.inputs, *producers) if slot in stored - draws)
    masked = set(
        jax.tree.leaves([program.axes[axis].mask for index in scored for axis in analysis.get_site_axes(index)])
    )
    masks = tuple(slot for slot in sorted(masked) if Influence.MODEL in _merge_influences(influences, [slot]))
    return RecordingPlan(
        analysis, rows, scored, in_order, masks, tuple(step for step in program.steps if step in steps)
    )


def _get_sample_slot(site: Site) -> Slot:
    return site.draws.values  # type: ignore[return-value]


def _check_estimator(site: Site) -> None:
    """A site is replayed by its recorded sample, by its noise if it has no score, or by enumerating again."""
    estimator = site.estimator
    if site.inner and site.score is not None:
        raise EstimatorError(
            f"The gd.expectation inside this program, {site.name!r}, cannot be replayed, since its samples are not "
            "recorded one by one. Draw its sites in the program itself, or use gd.expectation on fresh samples."
        )
    if site.provenance.is_lifted:
        raise EstimatorError(
            f"Site {site.name!r} is sampled by jax.random, and cannot be replayed. Write it with gd.sample."
        )
    repeats = site.score is None and not estimator.needs_costs and (site.draws.weights is None or estimator.enumerates)
    if not (estimator.scores_plainly or repeats):
        raise EstimatorError(
            f"Site {site.name!r} uses {type(estimator).__name__}, which cannot be replayed: its samples are valid only "
            "for the weights that made them. Use Score, PPO, Pathwise or Enumerate there. A gd.perturb never can be."
        )


def _find_row_axes(analysis: Analysis, scored: Sequence[int]) -> tuple[Axis, ...]:
    plates = [axis for axis in analysis.program.axes if axis.kind == "data"]
    drawn_over = [axis for axis in plates if any(axis in analysis.get_site_axes(index) for index in scored)]
    return tuple(axis for axis in plates if axis.name == (drawn_over or plates)[0].name)


def _merge_influences(influences: dict[Slot, Influence], slots: Collection[Slot]) -> Influence:
    result = Influence.NOTHING
    for slot in slots:
        result |= influences.get(slot, Influence.NOTHING)
    return result


def _propagate_influences(
    steps: Sequence[Step], model: Collection[Slot], fixed: Collection[Slot], rows: Collection[Axis]
) -> dict[Slot, Influence]:
    influences = dict.fromkeys(model, Influence.MODEL) | dict.fromkeys(fixed, Influence.SAMPLES)

    def transfer(step: Step) -> list[Influence]:
        if isinstance(step, Alias):
            result = [_merge_influences(influences, [slot]) for slot in step.inputs]
        else:
            mixes = Influence.ROWS if isinstance(step, Join) and step.axis in rows else Influence.NOTHING
            influence = (
                Influence.NOTHING
                if isinstance(step, Count)
                else _merge_influences(influences, get_read_slots(step)) | mixes
            )
            result = [influence] * len(step.outputs)
        return [Influence.SAMPLES if slot in fixed else x for slot, x in zip(step.outputs, result, strict=True)]

    propagate_facts(steps, influences, transfer)
    return influences


def _find_recomputed_steps(
    program: Program, influences: dict[Slot, Influence], draws: Collection[Slot], fixed: Collection[Slot]
) -> set[Step]:
    """The cheap steps whose inputs take less memory than their result, such as one-hot encoding a class."""
    byte_counts: dict[Slot, int] = dict.fromkeys(draws, 0)  # the bytes that it takes to have a slot, for one example

    def size(slot: Slot) -> int:
        aval = program.avals[slot]
        return (
            byte_counts.get(slot, aval.size * aval.dtype.itemsize) if influences.get(slot) == Influence.SAMPLES else 0
        )

    result: set[Step] = set()
    for step in (step for step in program.steps if not any(slot in fixed for slot in step.outputs)):
        if isinstance(step, Alias):
            result.add(step)
            byte_counts.update(zip(step.outputs, map(size, step.inputs), strict=True))
        elif isinstance(step, Op) and step.traits.cheap and not step.traits.discontinuous:
            inputs = sum(map(size, set(get_read_slots(step))))
            if len(step.outputs) == 1 and inputs < size(step.outputs[0]):
                result.add(step)
                byte_counts[step.outputs[0]] = inputs
    return result


def _check_model_independent(
    program: Program, scored: Sequence[int], boxes: Sequence[Op], influences: dict[Slot, Influence]
) -> None:
    """Checks that what happens only once would happen in the same way at other weights."""
    for box in boxes:
        if Influence.MODEL in _merge_influences(influences, get_read_slots(box)):
            with annotate_error(box.origin):
                raise EstimatorError(
                    f"The arguments of {next(find_host_calls(box.equation)).name} change with the model's weights, so "
                    "its recorded result would be stale, and a replay never calls it again. Draw its arguments with "
                    "Score or PPO. If they are no weights, pass them as arrays in a later argument."
                )
    for site in (program.sites[index] for index in scored):
        if site.when is not None and Influence.MODEL in _merge_influences(influences, [site.when]):
            with annotate_error(site.origin):
                raise EstimatorError(
                    f"Site {site.name!r} is in a branch or loop whose condition changes with the model's weights, so a "
                    "replay could need a sample that was never drawn. Make the condition a sample of Score or PPO."
                )
