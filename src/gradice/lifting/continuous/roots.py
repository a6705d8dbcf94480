"""Emits the roots of a cut. They have one more leading dimension than the value that they cut, which lists them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import RuntimeCheck
from gradice.engine.ir.steps import Carry, Final, Join, Op, Step
from gradice.lifting.continuous.cuts import REARRANGEMENTS, ROUNDINGS, Cut, Link
from gradice.lifting.continuous.inverses import invert
from gradice.lifting.dataflow import KnownCall
from gradice.lifting.sites import SiteEditor, name_sample


class Roots(NamedTuple):
    """Floats, and booleans that say which of them exist: as arrays, or as their slots."""

    values: Any
    is_valid: Any


def emit_roots(editor: SiteEditor, cut: Cut, noise: Slot, when: Slot | None) -> Roots:
    """The roots in the cut's noise, whose value is in the slot `noise`. They exist only where `when` is true."""
    first, *links = cut.links
    roots = _emit_thresholds(editor, cut, noise)
    if when is not None:
        roots = editor.call(lambda roots, when: roots._replace(is_valid=roots.is_valid & when), roots, when)
    roots = editor.call(functools.partial(_unbroadcast, editor.avals[first.operand].shape), roots)
    for index, link in enumerate(links, 1):
        if not (isinstance(link.step, Final) and cut.is_carried):
            roots = _pull_back(editor, link, roots)
        is_scaled = link.is_invertible and link.inverse_key[0] == "mul"
        hides_noise = any(slot in editor.noisy for earlier in cut.links[:index] for slot in earlier.others)
        if is_scaled and hides_noise and editor.dataflow.get_literal(link.others[0]) is None:
            message = (
                f"The sample {name_sample(cut.noise.call)!r} is multiplied by zero before a threshold, which then "
                "depends on earlier noise in a way that the gradient omits. Keep its scale above zero."
            )
            flag = editor.call(lambda factor: (factor == 0).any(), link.others[0])
            editor.checks.append(RuntimeCheck(message, editor.select_or(flag, False)))
    return roots


def _emit_thresholds(editor: SiteEditor, cut: Cut, noise: Slot) -> Roots:
    """The values of the discontinuity's operand at which it is crossed. Of a rounding's, only the nearest two."""
    step, _, result, _ = cut.links[0]
    shape, others = editor.avals[result].shape, cut.links[0].others
    if isinstance(step, KnownCall):
        return editor.call(
            lambda edges: _make_roots(jnp.moveaxis(jnp.broadcast_to(edges, (*shape, edges.shape[-1])), -1, 0)), *others
        )
    assert isinstance(step, Op)
    if step.name not in ROUNDINGS:
        return editor.call(lambda level=0.0: _make_roots(jnp.broadcast_to(level, (1, *shape))), *others)
    for link in reversed(cut.links[1:]):  # a copy of the path, which does not wait for the site
        outputs = editor.clone(link.step, {link.operand: noise}, when=editor.when if link.step.when else None)
        noise = outputs[link.step.outputs.index(link.result)]

    def find_neighbors(x: jax.Array, period: Any = 1.0) -> Roots:
        offset = 0.5 if step.name == "round" else 0.0
        below = jax.lax.stop_gradient(jnp.floor(widen(x) / period + offset)) - offset
        return _make_roots(jnp.stack([below * period, (below + 1) * period]))

    return editor.call(find_neighbors, noise, *others)


def _make_roots(values: jax.Array) -> Roots:
    return Roots(widen(values), jnp.isfinite(values))


def _pull_back(editor: SiteEditor, link: Link, roots: Roots) -> Roots:
    """From the roots in a link's result to those in its operand."""
    step, shape = link.step, editor.avals[link.operand].shape
    match step:
        case Join():
            return jax.tree.map(
                lambda slot: editor.split(editor.call(lambda x: x.swapaxes(0, 1), slot), step.axis), roots
            )
        case Final() if not any(_halts(other, step) for other in editor.program.steps):
            is_last = editor.split(editor.call(lambda: jnp.arange(step.axis.size) == step.axis.size - 1), step.axis)
            return editor.call(lambda roots, is_last: roots._replace(is_valid=roots.is_valid & is_last), roots, is_last)
        case Op():
            return editor.call(functools.partial(_pull_back_op, link, shape), roots, *link.others)
    return roots


def _halts(step: Step, final: Final) -> bool:
    return isinstance(step, Carry) and step.running and step.axis is final.axis


def _pull_back_op(link: Link, shape: tuple[int, ...], roots: Roots, *others: jax.Array) -> Roots:
    op: Any = link.step
    params, (values, is_valid) = op.equation.params, roots
    if link.mask is not None:
        return Roots(values, is_valid & jnp.broadcast_to(others[0], is_valid.shape))
    if link.is_invertible:
        others = tuple(jnp.broadcast_to(widen(other), values.shape) for other in others)
        return _unbroadcast(shape, Roots(*invert(link.inverse_key, values, is_valid, *others)))
    if op.name == "abs":
        return Roots(jnp.concatenate([values, -values]), jnp.concatenate([is_valid & (values > 0)] * 2))
    if op.name in REARRANGEMENTS:
        move = jax.vmap(functools.partial(_move_back, link, others))
        return Roots(move(jnp.where(is_valid, values, 0)), move(is_valid.astype(values.dtype)) > 0)
    if op.name in ("reduce_max", "reduce_min"):
        expanded = (jnp.expand_dims(x, [1 + axis for axis in params["axes"]]) for x in roots)
        return Roots(*(jnp.broadcast_to(x, (len(values), *shape)) for x in expanded))
    if op.name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], shape, strict=True))
        roots = _unbroadcast(tuple(sizes.get(dimension, 1) for dimension in range(values.ndim - 1)), roots)
        return Roots(*(x.reshape(len(x), *shape) for x in roots))
    return _unbroadcast(shape, roots)


def _move_back(link: Link, indices: tuple[jax.Array, ...], array: jax.Array) -> jax.Array:
    """Moves each entry of a rearrangement's result to where it was in the operand. Other entries are zero."""
    op: Any = link.step
    avals = [variable.aval for variable in op.equation.invars[: len(op.inputs) - len(indices)]]

    def rearrange(operand: jax.Array) -> jax.Array:
        arrays = (
            operand if slot == link.operand else jnp.zeros(aval.shape, array.dtype)
            for slot, aval in zip(op.inputs, avals, strict=False)
        )
        return jaxprs.apply_equation(op.equation, *arrays, *indices)[op.outputs.index(link.result)]

    return jax.vjp(rearrange, jnp.zeros(avals[op.inputs.index(link.operand)].shape, array.dtype))[1](array)[0]


def _unbroadcast(shape: tuple[int, ...], roots: Roots) -> Roots:
    """For an operand of `shape` that was broadcast, lists the roots of all the copies of each entry."""
    full = roots.values.shape[1:]
    copied = [1 + i for i, size in enumerate(full) if not shape or shape[i] != size]
    count = math.prod(roots.values.shape[i] for i in (0, *copied))
    return Roots(*(jnp.moveaxis(x, copied, range(1, 1 + len(copied))).reshape(count, *shape) for x in roots))
