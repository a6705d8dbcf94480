"""Gives new noise to the finished rows of a `while_loop` under `vmap`.

Such a row goes on sampling from a state that no longer changes, and its samples are discarded. With the same key each
time, one score would count many times. That key may also be the one that the row uses after the loop.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_key
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Carry, Op, Step
from gradice.engine.lower.jax_control_flow import ANY_ROW_RUNS
from gradice.lifting.credit.dimensions import MIXED, Dimensions, merge_dimensions
from gradice.lifting.credit.rows import map_step
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall

_UNALIGNED = (
    "is in a while_loop under vmap, whose keys cannot be matched to its rows, so the score of a finished row could "
    "count several times. Keep a key in the loop's state, and split it in each iteration."
)


def renew_finished_rows(program: Program) -> tuple[Program, Mapping[int, str]]:
    """The new program, and by the `id` of a sampler's equation, why this could not be done for it."""
    axes = [step.axis for step in program.steps if isinstance(step, Carry) and step.name == ANY_ROW_RUNS]
    errors: dict[int, str] = {}
    for axis in axes:
        dataflow, editor = Dataflow(program), Editor(program)
        steps = [step for step in program.steps if axis in dataflow.get_axes(*step.outputs)]
        if not _renew_keys(editor, axis, steps):
            errors |= {id(step.equation): _UNALIGNED for step in steps if isinstance(step, KnownCall)}
        program = editor.finish()
    return program, errors


def _renew_keys(editor: Editor, axis: Axis, steps: Sequence[Step]) -> bool:
    """Whether it found the rows of every key that makes noise in the loop."""
    _, rows, *state = (step.outputs[0] for step in steps if isinstance(step, Carry) and step.axis is axis)
    alignments = [_follow_rows(editor.program, steps, state, d) for d in range(editor.avals[rows].ndim)]
    for op in (step for step in steps if isinstance(step, Op) and (step.traits.random or step.name == "while")):
        renewed = {}
        for key in (slot for slot in op.inputs if is_key(editor.avals[slot])):
            dimensions: Any = [alignment.get(key) for alignment in alignments]
            if MIXED in dimensions:
                return False
            if None not in dimensions:  # otherwise the key is the same in every iteration or row
                with editor.use_context_of(op):
                    renewed[key] = editor.call(
                        functools.partial(_renew, dimensions), key, rows, editor.emit_count([axis])
                    )
        editor.replace(op, inputs=tuple(renewed.get(slot, slot) for slot in op.inputs))
    return True


def _follow_rows(
    program: Program, steps: Sequence[Step], state: Sequence[Slot], dimension: int
) -> dict[Slot, int | None]:
    """For each slot, where that dimension of the `state` is, within one iteration."""
    facts: dict[Slot, int | None] = {}

    def transfer(step: Step) -> Dimensions:
        if step.outputs[0] in state:
            return [dimension]
        if isinstance(step, Carry) and (step.name == ANY_ROW_RUNS or step.running):
            return [None]
        pairs = zip(step.outputs, map_step(program, step, facts), strict=True)
        return [merge_dimensions([facts.get(slot), own]) for slot, own in pairs]

    propagate_facts(steps, facts, transfer)
    return facts


def _renew(dimensions: Sequence[int], keys: jax.Array, is_running: jax.Array, iteration: jax.Array) -> jax.Array:
    words = jax.random.key_data(keys)
    is_running = jnp.expand_dims(is_running, range(is_running.ndim, words.ndim))
    is_running = jnp.moveaxis(is_running, range(len(dimensions)), dimensions)
    return jax.random.wrap_key_data(jnp.where(is_running, words, ~words + iteration), impl=jax.random.key_impl(keys))
