"""Gives a linear map of Normal noise a scalar noise of its own, which a threshold on that map can split.

For y = a·ε + b, let d = a/|a|, without its derivative. Then t = d·ε is standard normal, and independent of the
residual ε − d·t. So y is a·(ε − d·t) + b + (a·d)·t, which is monotone in t. This works on each row of an array.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Op
from gradice.lifting.continuous.cuts import Link
from gradice.lifting.continuous.noise import Noise, find_noises
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.layout import is_permutation

_AFFINE = {("add", 0), ("add", 1), ("sub", 0), ("sub", 1), ("mul", 0), ("mul", 1), ("div", 0), ("neg", 0)}


def project_noise(dataflow: Dataflow, ancestors: Collection[Slot]) -> Program:
    """Rewrites each Normal noise that has a linear map among `ancestors`."""
    editor = Editor(dataflow.program)
    for noise in find_noises(dataflow).values():
        if noise.law == "normal" and (links := _find_map(dataflow, noise, noise.slot, ancestors)) is not None:
            _project(editor, noise, links)
    return editor.finish()


def _find_map(dataflow: Dataflow, noise: Noise, slot: Slot, ancestors: Collection[Slot]) -> list[Link] | None:
    """Affine steps from `slot` that end in a sum, such that each entry of the noise counts in one result."""
    size = dataflow.avals[slot].size
    for op in dataflow.get_consumers(slot):
        if isinstance(op, Alias) and (rest := _find_map(dataflow, noise, op.outputs[op.inputs.index(slot)], ancestors)):
            return rest
        if not isinstance(op, Op) or op.outputs[0] not in ancestors or op.when != noise.call.when:
            continue
        link, others = Link(op, slot, op.outputs[0]), [x for x in op.inputs if x != slot]
        is_own = dataflow.get_axes(link.result) == dataflow.get_axes(noise.slot)
        if not is_own or len(others) != len(op.inputs) - 1 or noise.slot in dataflow.find_prerequisites(others):
            continue
        if op.name == "reduce_sum" or (op.name == "dot_general" and _count_terms(dataflow, link) == size):
            return [link]
        is_affine = link.inverse_key in _AFFINE and dataflow.avals[link.result].size == size
        if (is_affine or is_permutation(op, dataflow.avals)) and (
            rest := _find_map(dataflow, noise, link.result, ancestors)
        ):
            return [link, *rest]
    return None


def _count_terms(dataflow: Dataflow, product: Link) -> int:
    contracted = product.step.equation.params["dimension_numbers"][0][product.inverse_key[1]]  # type: ignore[attr-defined]
    shape = dataflow.avals[product.operand].shape
    return functools.reduce(lambda count, d: count * shape[d], contracted, dataflow.avals[product.result].size)


def _project(editor: Editor, noise: Noise, links: Sequence[Link]) -> None:
    others = sorted({slot for link in links for slot in link.step.inputs if slot != link.operand})

    def apply_map(operands: list[jax.Array], x: jax.Array) -> jax.Array:
        arrays = dict(zip(others, operands, strict=True))
        for step, operand, *_ in links:
            (x,) = jaxprs.apply_equation(step.equation, *(x if s == operand else arrays[s] for s in step.inputs))  # type: ignore[attr-defined]
        return x

    def decompose(operands: list[jax.Array], x: jax.Array) -> tuple[jax.Array, ...]:
        """t, the residual, d, and a·d."""
        y, apply_linear = jax.linearize(functools.partial(apply_map, jax.lax.stop_gradient(operands)), x)
        apply_transpose = jax.linear_transpose(apply_linear, x)
        squared_norm = apply_linear(*apply_transpose(jnp.ones_like(y)))
        scale = jax.lax.rsqrt(jnp.where(squared_norm > 0, squared_norm, 1))
        t, (direction,) = apply_linear(x) * scale, apply_transpose(scale)
        gain = jax.jvp(functools.partial(apply_map, operands), (jnp.zeros_like(x),), (direction,))[1]
        return t, x - apply_transpose(t * scale)[0], direction, gain

    def expand(y: jax.Array) -> jax.Array:
        """Repeats each entry of a result for all the entries of the noise that count in it."""
        for step, operand, *_ in reversed(links):
            y = _repeat_for_operand(step, operand, editor.avals[operand], y)  # type: ignore[arg-type]
        return y

    with editor.use_context_of(noise.call):
        t, residual, direction, gain = editor.call(decompose, others, editor.detach(noise.slot))
        fields, key = (noise.call.equation, noise.call.site), noise.call.operands[0]
        (residual,) = editor.emit(KnownCall, [residual, key], [editor.avals[residual]], "normal residual", *fields)
        (t,) = editor.emit(KnownCall, [t, key], [editor.avals[t]], "normal", *fields)
        editor.fill([noise.slot], [editor.call(lambda r, d, t: r + d * expand(t), residual, direction, t)])
        editor.detach(links[-1].result)
        result = editor.call(lambda operands, r, gain, t: apply_map(operands, r) + gain * t, others, residual, gain, t)
        editor.fill([links[-1].result], [result])


def _repeat_for_operand(op: Op, operand: Slot, like: jax.ShapeDtypeStruct, y: jax.Array) -> jax.Array:
    if op.name == "dot_general":
        contracted, batch = (pair[op.inputs.index(operand)] for pair in op.equation.params["dimension_numbers"])
        kept = [*batch, *(d for d in range(like.ndim) if d not in (*contracted, *batch))]
        y = y.reshape([like.shape[d] for d in kept]).transpose(sorted(range(len(kept)), key=kept.__getitem__))
        return jax.lax.broadcast_in_dim(y, like.shape, sorted(kept))
    if op.name == "reduce_sum":
        return jnp.broadcast_to(jnp.expand_dims(y, op.equation.params["axes"]), like.shape)
    if op.name == "transpose":
        order = op.equation.params["permutation"]
        return y.transpose(sorted(range(len(order)), key=order.__getitem__))
    return jnp.flip(y, op.equation.params["dimensions"]) if op.name == "rev" else y.reshape(like.shape)
