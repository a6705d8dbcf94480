"""The distribution of the number of ones among independent Bernoulli variables (the Poisson binomial).

In this file `p_one` and `p_zero` hold the probabilities of 1 and 0 for n variables, `(*batch, n)`. Both are given,
since 1 − p would round a small probability to zero. The recursion adds one variable at a time, in O(n · max_count)
work:

    P(xᵢ + ... + xₙ = j) = p_oneᵢ · P(xᵢ₊₁ + ... + xₙ = j − 1) + p_zeroᵢ · P(xᵢ₊₁ + ... + xₙ = j)
"""

import functools
import math

import jax
import jax.numpy as jnp

_SATURATED_LOGIT = 30.0  # a variable with this logit is 1, to within rounding
_BISECTION_STEPS = 12


@functools.partial(jax.jit, static_argnums=1)
def center_logits(logits: jax.Array, count: int) -> jax.Array:
    """`logits` less a constant, which is chosen so that the expected number of ones is about `count`.

    That count then has a probability of about 1/n or more, however large the logits are. So the recursion
    needs no logarithms: whatever underflows in it is too rare to matter.
    """
    constant_logits = jax.lax.stop_gradient(logits)
    pivot = jnp.where(constant_logits == jnp.inf, -jnp.inf, constant_logits).max(-1, keepdims=True)
    if count:
        pivot = jnp.minimum(pivot, jax.lax.top_k(constant_logits, count)[0].min(-1, keepdims=True))
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)

    def bisect_interval(bounds: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], None]:
        low, high = bounds
        middle = (low + high) / 2
        too_many = jax.nn.sigmoid((constant_logits - pivot) - middle).sum(-1, keepdims=True) > count
        return (jnp.where(too_many, middle, low), jnp.where(too_many, high, middle)), None

    # At the low end the top `count` variables are certainly 1. At the high end, the rest sum to under 1 on average.
    ends = jnp.full_like(pivot, -_SATURATED_LOGIT), jnp.full_like(pivot, math.log(logits.shape[-1]))
    (_, shift), _ = jax.lax.scan(bisect_interval, ends, length=_BISECTION_STEPS)
    return (logits - pivot) - shift


@functools.partial(jax.jit, static_argnums=2)
def compute_count_probs(p_one: jax.Array, p_zero: jax.Array, max_count: int) -> tuple[jax.Array, jax.Array]:
    """The probabilities of 0 to `max_count` ones.

    Returns:
        Those among all the variables, `(*batch, max_count + 1)`, and for each variable those among the later ones, `(n,
        *batch, max_count + 1)`.
    """

    def add_variable(later: jax.Array, variable: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return variable[0] * _increment_count(later) + variable[1] * later, later

    initial_probs = jnp.zeros((*p_one.shape[:-1], max_count + 1), p_one.dtype).at[..., 0].set(1)
    return jax.lax.scan(
        add_variable, initial_probs, (_move_variable_axis_first(p_one), _move_variable_axis_first(p_zero)), reverse=True
    )


@functools.partial(jax.jit, static_argnums=2)
def compute_leave_one_out_count_probs(p_one: jax.Array, p_zero: jax.Array, max_count: int) -> jax.Array:
    """For each variable, the probabilities of each count among the others, `(*batch, n, max_count + 1)`."""
    after = compute_count_probs(p_one, p_zero, max_count)[1]
    before = compute_count_probs(p_one[..., ::-1], p_zero[..., ::-1], max_count)[1][::-1]

    def convolve(total: jax.Array, probability: jax.Array) -> tuple[jax.Array, None]:  # by Horner's rule
        return _increment_count(total) + probability * after, None

    return jnp.moveaxis(
        jax.lax.scan(convolve, jnp.zeros_like(after), _move_variable_axis_first(before), reverse=True)[0], 0, -2
    )


@functools.partial(jax.jit, static_argnums=2)
def sample_given_count(p_one: jax.Array, p_zero: jax.Array, count: int, noise: jax.Array) -> jax.Array:
    """Samples the variables in turn, given that they sum to `count`. `noise` is uniform, `(*shape, *batch, n)`."""
    after = compute_count_probs(p_one, p_zero, count)[1]

    def sample_variable(remaining: jax.Array, variable: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        one, zero, later, u = (jax.lax.broadcast_to_rank(x, remaining.ndim) for x in variable)
        if_one, if_zero = (jnp.take_along_axis(x, remaining, -1, mode="clip") for x in (_increment_count(later), later))
        is_one = u * zero * if_zero < (1 - u) * one * if_one
        return remaining - is_one.astype(remaining.dtype), is_one[..., 0]

    remaining = jnp.full((*noise.shape[:-1], 1), count, jnp.int32)
    return jnp.moveaxis(
        jax.lax.scan(
            sample_variable,
            remaining,
            (
                _move_variable_axis_first(p_one),
                _move_variable_axis_first(p_zero),
                after,
                _move_variable_axis_first(noise),
            ),
        )[1],
        0,
        -1,
    )


def _increment_count(probs: jax.Array) -> jax.Array:
    """The probabilities of each count, after adding a 1."""
    return jnp.concatenate([jnp.zeros_like(probs[..., :1]), probs[..., :-1]], -1)


def _move_variable_axis_first(x: jax.Array) -> jax.Array:
    """`(..., n)` as `(n, ..., 1)`, to be scanned over."""
    return jnp.moveaxis(x, -1, 0)[..., None]
