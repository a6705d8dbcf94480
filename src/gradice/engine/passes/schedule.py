"""Splits each scan into the part that must loop, and the parts that can run for all steps at once.

What does not read the carry, such as the noise, runs before the loop. What does not feed the carry, such as scores and
costs, runs after it, with time as one more axis. So every cost and score ends as an array over time.

    >>> def program(x, inputs):
    ...     def step(state, u):
    ...         gd.cost("c", state**2)
    ...         return state + jnp.sin(u), None
    ...     gd.scan(step, x, inputs)
    >>> show(program, 1.0, jnp.ones(5), after="schedule")
    before:
      %0: f32[] = convert_element_type in0
      %1: f32[] {time} = split{time} in1
      %2: f32[] {time} = carry{time} %0 then %3
      %4: f32[] {time} = integer_pow %2
      %5: f32[] {time} = sin %1
      %6: f32[] {time} = add %2 %5
      %3: f32[] {time} = alias %6
      cost 'c': value %4
    after:
      %0: f32[] = convert_element_type in0
      %1: f32[] {time} = split{time} in1
      %2: f32[] {time} = sin %1
      loop over time:
        %3: f32[] {time} = carry{time} %0 then %4
        %5: f32[] {time} = add %3 %2
        %4: f32[] {time} = alias %5
      %6: f32[] {time} = integer_pow %3
      cost 'c': value %6
"""

import itertools
from collections.abc import Collection, Sequence

from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.stateful import find_stateful_calls
from gradice.engine.ir.steps import Carry, Final, Op, ScanLoop, Step, get_operands, is_effectful
from gradice.engine.passes.analysis import Analysis


def schedule_loops(analysis: Analysis, requested: Collection[Slot]) -> list[Step]:
    steps = list(analysis.program.steps)
    for axis in sorted((a for a in analysis.program.axes if a.kind == "time"), key=lambda axis: -axis.depth):
        steps = _build_loop(steps, axis, analysis, requested)
    return steps


def _build_loop(steps: Sequence[Step], axis: Axis, analysis: Analysis, requested: Collection[Slot]) -> list[Step]:
    carries = [step for step in steps if isinstance(step, Carry) and step.axis is axis]
    finals = [step for step in steps if isinstance(step, Final) and step.axis is axis]

    # A step is `late` if it reads the carry, or must run in the loop for another reason. Stateful black boxes keep
    # their order, so once one is late, all that follow are.
    before, late, tainted = [], [], {carry.outputs[0] for carry in carries}
    waiting = False
    for step in steps:
        stateful = bool(find_stateful_calls([step]))
        if step in carries or step in finals:
            tainted.update(step.outputs)
        elif (
            not tainted.isdisjoint(get_operands(step))
            or axis in find_pinning_axes(step, analysis)
            or (stateful and waiting)
        ):
            tainted.update(step.outputs)
            waiting |= stateful
            late.append(step)
        else:
            before.append(step)
    if not tainted and not late:
        return before

    body, feeding = [], {carry.next for carry in carries}
    differentiable = set(feeding)  # the slots that a derivative of the carry passes through
    for step in reversed(late):
        if not feeding.isdisjoint(step.outputs) or axis in find_pinning_axes(step, analysis):
            body.append(step)
            feeding.update(get_operands(step))
            if any(slot in differentiable and _is_differentiable(step, slot, analysis) for slot in step.outputs):
                differentiable.update(step.inputs)
    body.reverse()

    # A policy's logits reach the carry only through a sample. Computing them again after the loop, for their scores,
    # leaves the loop with nothing to differentiate, and makes one large matrix product of many small ones.
    after, reads, looped = [], set(requested), set(body)
    reads.update(step.next for step in steps if isinstance(step, Carry) and step.axis is not axis)
    for step in reversed(late):
        repeat = not reads.isdisjoint(step.outputs) and _should_recompute(step, differentiable, analysis)
        if step not in looped or (repeat and axis not in find_pinning_axes(step, analysis)):
            after.append(step)
            reads.difference_update(step.outputs)
            reads.update(get_operands(step))
    after.reverse()

    produced = [slot for step in (*carries, *body) for slot in step.outputs]
    stacked = [slot for slot in produced if slot in reads]
    used = {slot for step in (*carries, *body) for slot in get_operands(step)} | {carry.next for carry in carries}
    outputs = (*(final.outputs[0] for final in finals), *stacked)
    inputs = tuple(sorted(used.difference(produced)))
    members: list[Step] = [*carries, *body]
    around = itertools.takewhile(lambda c: all(c in step.checkpoints for step in members), members[0].checkpoints)
    parts = tuple(carries), tuple(body), tuple(finals), tuple(stacked)
    return [*before, ScanLoop(inputs, outputs, axis, *parts, checkpoints=tuple(around)), *after]


def find_pinning_axes(step: Step, analysis: Analysis) -> set[Axis]:
    """The scans whose loops the step may not leave.

    An effect must happen once for each step, in order. A branch can be skipped only one step at a time. And a
    `jax.checkpoint` in a scan's body would save no memory if it ran for all steps at once.
    """
    if isinstance(step, ScanLoop):
        return {axis for inner in step.body for axis in find_pinning_axes(inner, analysis)} - {step.axis}
    pinned = set(analysis[step.when].axes) if step.when in analysis.program.branches else set()
    if is_effectful(step):
        pinned |= analysis.get_step_axes(step)
    elif isinstance(step, Op) and step.checkpoints:
        pinned |= analysis.get_step_axes(step).intersection(step.checkpoints[-1].times)
    return {axis for axis in pinned if axis.kind == "time"}


def _is_differentiable(step: Step, output: Slot, analysis: Analysis) -> bool:
    return passes_derivative(step, analysis.program.avals[output])


def _should_recompute(step: Step, differentiable: set[Slot], analysis: Analysis) -> bool:
    """Decisions are never made twice: rounding could make the second differ from the one that the loop acted on."""
    return (
        isinstance(step, Op)
        and not is_effectful(step)
        and not step.traits.runs_once
        and all(slot not in differentiable and _is_differentiable(step, slot, analysis) for slot in step.outputs)
    )
