"""Derives a *counterfactual run*: the part of a program below some sites, to run again with other values there.

It keeps the main run's slots, so the two share their axes, predicates, masks and carries. It reads from the main run
whatever the sites cannot change. That includes the noise of later sites, but not their samples, since reusing those
would miss the effect of a flip on them. It omits metrics, writes and prints.

    >>> def program(logit, w):
    ...     a = gd.sample("a", gd.Bernoulli(logits=logit), gd.Flip())
    ...     gd.cost("c", jnp.exp(w) * gd.sample("b", gd.Normal(a, 1.0)))
    >>> show(program, 0.0, 1.0, after="derive_counterfactual")
    before:
      ...
      %5: f32[] = site_value 'a' %2
      %6: f32[] = exp in1
      ...
      %8: f32[] = <Pathwise.draw> key %7 %5
      %9: f32[] = site_value 'b' %8
      ...
      %11: f32[] = mul %10 %9
      ...
    after:
      %0: f32[] = offset
      %1: bool[] = offset
      %2: f32[] = select_n %1 in0 %0
      %3: f32[] = site_value 'a' %2
      %4: f32[] = <Pathwise.draw> %3 in1
      %5: f32[] = site_value 'b' %4
      %6: f32[] = mul in2 %5
      ...

The two offsets are the counterfactual run's arguments: the value to put in place of the sample, and the batch elements
in which to do so. The gradient of the costs is their derivative by the first. It is zero through a step that has no
derivative, such as a black box, where the main run would raise an error.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import Inspection, Program, Reduction
from gradice.engine.ir.steps import Carry, Count, Offset, Op, SiteValue, Step, get_read_slots, get_sources
from gradice.methods.opaque import find_opaque_ops


class SiteArguments(NamedTuple):
    """The offsets that give a site its counterfactual value. Without `where`, it applies to all batch elements."""

    value: Slot
    where: Slot | None


def derive_counterfactual(
    program: Program, sites: Collection[int], costs: Sequence[Reduction], opaque: Collection[Step], *, flipped: bool
) -> tuple[Program, dict[int, SiteArguments], list[Slot]]:
    """The program that computes `costs`, its arguments for each of `sites`, and the slots that it outputs.

    The slots that it reads from the main run are among its constants, with the value `None`.

    Args:
        program: The main run, once it has been analyzed.
        sites: The indices of the sites whose values are given.
        costs: The costs that they reach.
        opaque: The steps through which the gradient is taken to be zero.
        flipped: Whether the values differ from the samples. If not, only the gradients are new, so the counterfactual
            run has only the steps that a derivative passes through.
    """
    gradient_slots = find_gradient_slots(program, sites, opaque)
    changed = _find_changed_slots(program, sites) if flipped else gradient_slots
    # A `while_loop` that this run enters must be able to stop early, even if its condition ignores the sites.
    varies: Any = program.varies
    halts = [
        halt.outputs[0]
        for halt in _find_running_carries(program)
        if any(halt.axis in varies.get(s, ()) for s in changed)
    ]
    changed = changed.union(halts)
    rewriter = Rewriter(program)
    rewriter.steps.clear()

    def offset(index: int, aval: Any) -> Slot:
        return rewriter.emit(Offset, [], [aval], (program.sites[index].count,))[0]

    arguments = {
        i: SiteArguments(offset(i, program.avals[program.sites[i].value]), offset(i, _FLAG) if flipped else None)
        for i in sites
    }
    for step in program.steps:
        if changed.isdisjoint(step.outputs):
            continue
        with rewriter.use_predicate(None, step.checkpoints):
            if isinstance(step, SiteValue) and step.site in sites:  # masking may have made several of these
                value, where = arguments[step.site]
                value = value if where is None else rewriter.call(jax.lax.select, where, value, *step.inputs)
                rewriter.clone(step, {}, inputs=(value,), outputs=step.outputs)
            elif step in opaque:
                stopped = {s: rewriter.call(jax.lax.stop_gradient, s) for s in step.inputs if s in gradient_slots}
                rewriter.clone(step, stopped, outputs=step.outputs)
            else:
                rewriter.steps.append(step)

    unused: dict[str, Any] = dict.fromkeys(("sites", "metrics", "writes", "checks", "retained"), ()) | {
        "inspection": Inspection({})
    }
    results = dataclasses.replace(program, costs=tuple(costs), masks={}, outputs=(), **unused).list_results()
    masks = {slot: program.masks[slot] for slot in results if slot in program.masks}
    counterfactual = rewriter.finish(costs=tuple(costs), masks=masks, outputs=tuple(halts), varies=None, **unused)
    filled = {slot for step in counterfactual.steps for slot in step.outputs}
    requested = [slot for slot in counterfactual.list_results() if slot in filled]
    counterfactual = dataclasses.replace(
        counterfactual, sites=tuple(dataclasses.replace(site, score=None) for site in program.sites)
    )
    shared = (
        {*counterfactual.list_results(), *(slot for step in counterfactual.steps for slot in get_read_slots(step))}
        - filled
        - {program.seed}
    )
    return (
        dataclasses.replace(counterfactual, constants=dict.fromkeys(sorted(shared)) | dict(counterfactual.constants)),
        arguments,
        requested,
    )


_FLAG = jax.core.ShapedArray((), np.dtype(bool))


def _find_changed_slots(program: Program, sites: Collection[int]) -> set[Slot]:
    """The slots that other values at the sites can change. A step without inputs, such as a key's count, stays."""
    facts: dict[Slot, bool] = {}
    halts = _find_running_carries(program)

    def transfer(step: Step) -> list[bool]:
        drawn = isinstance(step, SiteValue) and step.site in sites
        # This run may stay in a `while_loop` for longer than the main run, which stored no carries for those steps.
        outlasts = isinstance(step, Carry) and any(
            facts.get(halt.outputs[0]) and _may_enclose(halt.axis, step.axis) for halt in halts
        )
        return [
            drawn or outlasts or any(map(facts.get, () if isinstance(step, Count | Offset) else get_read_slots(step)))
        ] * len(step.outputs)

    propagate_facts(program.steps, facts, transfer)
    return _select_true(facts)


def _find_running_carries(program: Program) -> list[Carry]:
    """For each `while_loop`, the carry that says which batch elements are still running."""
    return [step for step in program.steps if isinstance(step, Carry) and step.running]


def _may_enclose(outer: Axis, inner: Axis) -> bool:
    return inner is outer or (inner.depth > outer.depth and inner.order > outer.order)


def find_gradient_slots(program: Program, sites: Collection[int], opaque: Collection[Step]) -> set[Slot]:
    """The slots that have a derivative by the values of the sites."""
    facts: dict[Slot, bool] = {}

    def transfer(step: Step) -> list[bool]:
        drawn = isinstance(step, SiteValue) and step.site in sites
        reached = drawn or (bool(step.inputs) and any(map(facts.get, get_sources(step))) and step not in opaque)
        return [reached and passes_derivative(step, program.avals[slot]) for slot in step.outputs]

    propagate_facts(program.steps, facts, transfer)
    return _select_true(facts)


def _select_true(facts: Mapping[Slot, bool]) -> set[Slot]:
    return {slot for slot, holds in facts.items() if holds}


def find_opaque_steps(program: Program, sites: Collection[int]) -> set[Op]:
    """The steps below the sites that JAX cannot backpropagate through."""
    gradient_slots = find_gradient_slots(program, sites, ())
    return find_opaque_ops(x for x in program.steps if isinstance(x, Op) and not gradient_slots.isdisjoint(x.outputs))
