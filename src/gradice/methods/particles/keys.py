"""Gives each particle keys of its own, where ordinary JAX code in a filter has one key for all.

A key is folded with the particle's index where the block first uses it, and again each time it comes out of a loop's
carry, so the copies that resampling makes go separate ways.
"""

import functools

import jax

from gradice.core.arrays import is_key
from gradice.core.errors import EstimatorError
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import iter_equations
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Carry, Op, Step
from gradice.engine.lower.tracing import Traced
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.key_reuse import CONSTANT_KEY, find_key_errors


def fold_particle_keys(traced: Traced, program: Program) -> Program:
    """A program that has just been lowered, with those keys."""
    if not program.filters:
        return program
    editor, errors = Editor(program), find_key_errors(traced.jaxpr, traced.inputs)
    inputs = (slot for slot, x in program.constants.items() if isinstance(x, jax.core.Tracer))
    variable = Dataflow(program).find_descendants([program.seed, *inputs])
    for block in program.filters:
        steps = [step for step in program.steps if step.outputs and step.outputs[0] in block.slots]
        for step in steps:
            _check_keys(block, step, errors)
        _fold_keys(editor, block, steps, {slot for slot in variable if is_key(program.avals[slot])})
    return editor.finish()


def _fold_keys(editor: Editor, block: ParticleBlock, steps: list[Step], keys: set[Slot]) -> None:
    @functools.cache
    def fold(key: Slot) -> Slot:
        return editor.call(_fold_in, key, editor.emit_count([block.particles]))

    own = set[Slot]()  # the keys that differ between particles already
    for step in steps:
        shared = keys.intersection(step.inputs) - own
        is_use = isinstance(step, Op | KnownCall) and not (isinstance(step, Op) and step.name == "random_unwrap")
        if is_use and shared:
            editor.replace(step, inputs=tuple(fold(slot) if slot in shared else slot for slot in step.inputs))
        is_derived = not keys.isdisjoint(step.inputs) and (is_use or not shared) and not isinstance(step, Carry)
        own.update(step.outputs if is_derived or step.label == "key" else ())


def _fold_in(keys: jax.Array, index: jax.Array) -> jax.Array:
    return jax.vmap(_fold_in, (0, None))(keys, index) if keys.ndim else jax.random.fold_in(keys, index)


def _check_keys(block: ParticleBlock, step: Step, errors: dict[int, str]) -> None:
    """Noise that is used twice would have to follow a particle's lineage, and not its index."""
    if not isinstance(step, Op | KnownCall):
        return
    nested = (inner for body in jaxprs.get_bodies(step.equation) for inner in iter_equations(body))
    for equation in (step.equation, *nested):
        if (reason := errors.get(id(equation), CONSTANT_KEY)) != CONSTANT_KEY:
            with jaxprs.annotate_error(step.origin):
                raise EstimatorError(f"A sample in gd.marginalize({block.name!r}) {reason}")
