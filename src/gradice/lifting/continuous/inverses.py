"""The monotone elementwise ops, and their inverses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erf, erfinv, logit


class Inverse(NamedTuple):
    """From an op's result y, and its other operand if it has one, to its operand x.

    Attributes:
        solve: x, where that exists.
        exists: Whether it does.
        fallback: A y at which it always does, for the entries where it does not.
    """

    solve: Callable[..., jax.Array]
    exists: Callable[..., Any] = lambda y, *other: True
    fallback: float = 0.5


def _is_scale(y: jax.Array, other: jax.Array) -> jax.Array:
    return (other != 0) & jnp.isfinite(other)


# By the op's name and the position of x among its operands.
INVERSES = {
    **{(name, 0): Inverse(lambda y: y) for name in ("convert_element_type", "copy")},
    **{(name, i): Inverse(jnp.subtract, lambda y, c: jnp.isfinite(c)) for name in ("add", "add_any") for i in (0, 1)},
    **{("mul", i): Inverse(jnp.divide, _is_scale) for i in (0, 1)},
    ("sub", 0): Inverse(jnp.add, lambda y, c: jnp.isfinite(c)),
    ("sub", 1): Inverse(lambda y, c: c - y, lambda y, c: jnp.isfinite(c)),
    ("div", 0): Inverse(jnp.multiply, _is_scale),
    ("neg", 0): Inverse(jnp.negative),
    ("exp", 0): Inverse(jnp.log, lambda y: y > 0),
    ("expm1", 0): Inverse(jnp.log1p, lambda y: y > -1),
    ("log", 0): Inverse(jnp.exp, lambda y: jnp.isfinite(jnp.exp(y))),
    ("log1p", 0): Inverse(jnp.expm1, lambda y: jnp.isfinite(jnp.exp(y))),
    ("sqrt", 0): Inverse(jnp.square, lambda y: y > 0),
    ("tanh", 0): Inverse(jnp.arctanh, lambda y: jnp.abs(y) < 1),
    ("logistic", 0): Inverse(logit, lambda y: (y > 0) & (y < 1)),
    ("erf", 0): Inverse(erfinv, lambda y: jnp.abs(y) < 1),
    ("erf_inv", 0): Inverse(erf),
}


def invert(key: tuple[str, int], y: jax.Array, is_valid: jax.Array, *others: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x, and where it is valid. Elsewhere it is finite, and passes no derivative."""
    inverse = INVERSES[key]
    is_valid = is_valid & jnp.isfinite(y) & inverse.exists(y, *others)
    others = tuple(jnp.where(is_valid, other, 1) for other in others)
    return inverse.solve(jnp.where(is_valid, y, inverse.fallback), *others), is_valid
