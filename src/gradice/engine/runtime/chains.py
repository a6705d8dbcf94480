"""Sums over all the paths of a Markov chain, in time linear in its length.

This is the forward algorithm run from the last step to the first, so that it ends with a function of the first carry:

    b[t − 1](i) = Σⱼ transition[t](i, j) · evidence[t](j) · b[t](j)

Arrays here have the dimensions `(time, *batch, ...)`, with size 1 along those that they do not vary over.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.engine.ir.axes import Axis, sort_axes
from gradice.engine.ir.blocks import Chain
from gradice.engine.runtime.scaled import (
    Scaled,
    Summation,
    finite_max_log,
    get_log_limit,
    max_log,
    multiply_factors,
    sum_terms,
    to_linear,
)
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise

# With fewer terms than this, a second way to compute the sum is not worth compiling.
_MIN_TERMS_FOR_MATMUL = 2**15


def sum_chain(
    chain: Chain, factors: Sequence[Scaled], ending: Sequence[Scaled], summation: Summation, key: Any
) -> list[Scaled]:
    """Two factors whose product is Σ Π `factors` · Π `ending`, over the chain's states at every step.

    The `ending` factors count at the last step only. The second result has no derivative, and holds most of the size.
    It is separate because it would round away the differences between the entries of the first.
    """
    time, previous, states = chain.time, chain.previous, chain.states
    batch = sort_axes(collect_axes([*factors, *ending]) - {time, previous, *states})
    size, shape = chain.last.size, (time.size, *(axis.size for axis in batch))
    unit_factor = Scaled(Tensor(jnp.zeros((), factors[0].log.array.dtype)))

    def arrays(parts: Sequence[Scaled], *groups: Sequence[Axis]) -> Scaled:
        return jax.tree.map(
            lambda t: _arrange_axes(t, [time, *batch], groups), multiply_factors(parts or [unit_factor], map_pointwise)
        )

    before = [factor for factor in factors if collect_axes([factor]).isdisjoint(states)]
    after = [factor for factor in factors if previous not in collect_axes([factor])]
    both = [factor for factor in factors if not any(factor is other for other in (*before, *after))]
    transition, evidence, entry = arrays(both, [previous], states), arrays(after, states), arrays(before, [previous])
    if before or ending:
        evidence = multiply_factors([evidence, _shift_entry_factors(entry, arrays(ending, states), shape)])

    onward = _split_first_step(jax.tree.map(lambda x: x[..., :size, :], transition))[1]
    evidence, later = _split_first_step(evidence)
    keys = (None, None) if key is None else jax.random.split(key)
    message, scale = _run_backward(onward, later, (time.size - 1, *shape[1:]), summation, keys[0])

    first = [
        jax.tree.map(lambda x: x[0, ..., size:, :], transition),
        jax.tree.map(lambda x: x[0, ..., size:, None], entry),
        jax.tree.map(lambda x: x[0, ..., None, :], evidence),
        jax.tree.map(lambda x: x[..., None, :], message),
    ]
    sizes = [axis.size for axis in chain.starts]
    start = unflatten_outcomes(Tensor(jnp.arange(math.prod(sizes))), chain.starts)
    result = summation(multiply_factors(first), keys[1])
    result = jax.tree.map(lambda x: lift(lambda x, i: x[i], Tensor(x, batch), start), result)
    return [result, Scaled(Tensor(scale, batch))]


def collect_axes(factors: Sequence[Scaled]) -> set[Axis]:
    return {axis for tensor in jax.tree.leaves(factors) for axis in tensor.axes}


def unflatten_outcomes(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Makes the first dimension of the example, which lists the joint outcomes of `axes`, those axes."""
    tensor = lift(lambda x: x.reshape((*(axis.size for axis in axes), *x.shape[1:])), tensor)
    return functools.reduce(Tensor.split, axes, tensor)


def _arrange_axes(tensor: Tensor, leading: Sequence[Axis], groups: Sequence[Sequence[Axis]]) -> jax.Array:
    """The array with one dimension for each `leading` axis, and then one for the joint outcomes of each group."""
    trailing = [axis for group in groups for axis in group]
    tensor = tensor.broadcast(trailing)
    array = jnp.transpose(tensor.array, [tensor.axes.index(a) for a in (*leading, *trailing) if a in tensor.axes])
    sizes = [axis.size if axis in tensor.axes else 1 for axis in leading]
    return array.reshape(*sizes, *(math.prod(axis.size for axis in group) for group in groups))


def _split_first_step(factor: Scaled) -> list[Scaled]:
    """Splits off the first step. The derivative of one split is a concatenation, and that of two slices is slower."""
    arrays, treedef = jax.tree.flatten(factor)
    pairs = [(x, x) if len(x) == 1 else jax.lax.split(x, (1, len(x) - 1)) for x in arrays]
    return [jax.tree.unflatten(treedef, parts) for parts in zip(*pairs, strict=True)]


def _shift_entry_factors(entry: Scaled, ending: Scaled, shape: tuple[int, ...]) -> Scaled:
    """For each step, the factor that the next step puts on its state alone, or for the last step, the ending."""
    size = ending.log.shape[-1]

    def shifted(entry: Any, ending: Any) -> jax.Array:
        entry, ending = (jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in (entry, ending))
        return jnp.concatenate([entry[1:, ..., :size], ending[:1]])

    if entry.unit is None and ending.unit is None:
        return Scaled(shifted(entry.log, ending.log))
    return jax.tree.map(shifted, _ensure_unit(entry), _ensure_unit(ending))


def _ensure_unit(x: Scaled) -> Scaled:
    return Scaled(x.log, jnp.ones_like(x.log)) if x.unit is None else x


def _run_backward(
    transition: Scaled, evidence: Scaled, shape: tuple[int, ...], summation: Summation, key: Any
) -> tuple[Scaled, jax.Array]:
    """From the steps after the first, b[0] divided by a constant, `(*batch, K)`, and the logarithm of that constant."""
    exact = functools.partial(_run_in_log_space, transition, evidence, shape, summation, key)
    terms = math.prod(shape) * evidence.log.shape[-1] ** 2
    if summation is not sum_terms or terms < _MIN_TERMS_FOR_MATMUL or terms == transition.log.size:
        return exact()
    # Matrix products need K exponentials for each row and step, and not K². But they round to zero a state that falls
    # far behind the best. That is harmless if every transition is likely enough, since it can then never catch up.
    highest, tops = max_log(transition).max(-2, keepdims=True), max_log(evidence)
    dense = stop_gradient(transition.log) > highest - get_log_limit(highest.dtype)
    safe = (dense if transition.unit is None else dense & (transition.unit != 0)).all() & jnp.isfinite(tops).all()

    def fast() -> tuple[Scaled, jax.Array]:
        message, scale = _run_with_matmul(to_linear(transition, highest), to_linear(evidence, tops), shape)
        return message, scale + jnp.broadcast_to(tops[..., 0] + highest[..., 0, 0], shape).sum(0)

    # Without the checkpoint, the fast branch would fill with zeros all that the other one saves for its derivative.
    return jax.lax.cond(safe, fast, jax.checkpoint(exact))


def _run_in_log_space(
    transition: Scaled, evidence: Scaled, shape: tuple[int, ...], summation: Summation, key: Any
) -> tuple[Scaled, jax.Array]:
    def step(message: Scaled, inputs: Any) -> tuple[Scaled, jax.Array]:
        transition, evidence, key = inputs
        ahead = jax.tree.map(lambda x: x[..., None, :], multiply_factors([evidence, message]))
        message = summation(multiply_factors([transition, ahead]), key)
        shift = finite_max_log(message)
        return message._replace(log=message.log - shift), shift[..., 0]

    ones = _ensure_unit(Scaled(jnp.zeros((*shape[1:], evidence.log.shape[-1]), evidence.log.dtype)))
    keys = None if key is None else jax.random.split(key, shape[0])
    # Computing a step again for its derivative saves K numbers for each row and step, and not K².
    return _scan_back(jax.checkpoint(step, prevent_cse=False), ones, (transition, evidence, keys), shape[0])


def _run_with_matmul(transition: jax.Array, evidence: jax.Array, shape: tuple[int, ...]) -> tuple[Scaled, jax.Array]:
    *batch, row, column = range(len(shape) + 1)
    own = [dimension for dimension in batch if transition.shape[1 + dimension] > 1]
    transition = transition.squeeze([1 + dimension for dimension in batch if dimension not in own])  # see _scan_back

    def step(message: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        ahead = inputs[1] * message
        total = stop_gradient(ahead).sum(-1, keepdims=True)  # any scale will do, so it needs no derivative
        operands = inputs[0], [*own, row, column], ahead / total, [*batch, column]
        return jnp.einsum(*operands, [*batch, row], precision="highest"), jnp.log(total[..., 0])

    ones = jnp.ones((*shape[1:], evidence.shape[-1]), evidence.dtype)
    message, scale = _scan_back(step, ones, (transition, evidence), shape[0])
    return _ensure_unit(Scaled(jnp.log(message))), scale


def _scan_back(step: Callable[[Any, Any], Any], init: Any, inputs: Any, length: int) -> tuple[Any, jax.Array]:
    """Scans from the last step to the first. It returns the carry, and the sum of the steps' outputs."""
    arrays, treedef = jax.tree.flatten(inputs)
    # Indexed outside the loop: the derivative of a scan stores what its body computes once for each step.
    shared = [x[0] if len(x) == 1 else None for x in arrays]

    def body(carry: Any, slices: list[Any]) -> Any:
        current = [x if at is None else at for x, at in zip(shared, slices, strict=True)]
        return step(carry, jax.tree.unflatten(treedef, current))

    scanned = [None if len(x) == 1 else x for x in arrays]
    carry, outputs = jax.lax.scan(body, init, scanned, length=length, reverse=True)
    return carry, outputs.sum(0)
