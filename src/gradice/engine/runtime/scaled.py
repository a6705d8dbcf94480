"""Non-negative numbers in log space, and their sum over their last dimension.

A logarithm alone cannot hold a probability that is zero and has a derivative, as one given by `probs=` does. So a
number is `unit · exp(log)`, where `unit` is 1, or is a zero that carries the derivative.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.distributions.arrays import compute_safe_log


class Scaled(NamedTuple):
    """`unit · exp(log)`, for arrays or tensors. A `unit` of `None` is 1."""

    log: Any
    unit: Any = None


# It takes the terms and a key, which is `None` unless the summation is random.
Summation = Callable[[Scaled, Any], Scaled]


def multiply_factors(factors: Iterable[Scaled], apply: Callable[..., Any] = lambda f, *arrays: f(*arrays)) -> Scaled:
    """The product of one or more factors. `apply(function, a, b)` broadcasts two of their parts against each other."""
    logs, units = zip(*factors, strict=True)
    units = tuple(unit for unit in units if unit is not None)
    log = functools.reduce(functools.partial(apply, jnp.add), logs)
    return Scaled(log, functools.reduce(functools.partial(apply, jnp.multiply), units) if units else None)


def to_log(x: Scaled) -> jax.Array:
    """The logarithm as one array. A zero loses its derivative."""
    return x.log if x.unit is None else x.log + compute_safe_log(x.unit)


def max_log(x: Scaled) -> jax.Array:
    """The largest logarithm along the last dimension, with `keepdims`. It has no derivative."""
    x = stop_gradient(x)
    return (x.log if x.unit is None else jnp.where(x.unit == 0, -jnp.inf, x.log)).max(-1, keepdims=True)


def finite_max_log(x: Scaled) -> jax.Array:
    """`max_log`, or another number to scale by where all the terms are zero."""
    top = max_log(x)
    if x.unit is not None:
        top = jnp.where(top == -jnp.inf, max_log(Scaled(x.log)), top)
    return jnp.where(jnp.isfinite(top), top, 0)


def get_log_limit(dtype: Any) -> float:
    """A logarithm whose exponential can be cubed or inverted without overflow: 29 in float32."""
    return -math.log(jnp.finfo(dtype).tiny) / 3


def to_linear(x: Scaled, shift: jax.Array) -> jax.Array:
    """x / exp(shift) as a plain array, for a shift that is at least the `max_log`."""
    log = x.log - shift
    if x.unit is None:
        return jnp.exp(log)
    # Only the logarithm of a zero can lie above the peak. Its exponential must stay finite, or the product is NaN.
    limit = get_log_limit(log.dtype)
    return x.unit * jnp.exp(jnp.where((x.unit == 0) & (log > limit), limit, log))


def sum_terms(x: Scaled, key: None = None) -> Scaled:
    """The sum."""
    shift = finite_max_log(x)
    total = to_linear(x, shift).sum(-1)
    if x.unit is None:
        return Scaled(shift[..., 0] + compute_safe_log(total))
    empty = total == 0
    return Scaled(shift[..., 0] + jnp.log(jnp.where(empty, 1, total)), jnp.where(empty, total, 1))
