"""Checks and numerics that the distributions share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradice.core.checks import as_count, as_real, check_unit_interval
from gradice.core.errors import ArgumentError
from gradice.distributions.base import Distribution


def check_parameterization(family: str, positional: tuple[Any, ...], logits: Any, probs: Any) -> None:
    """Checks that exactly one of `logits` and `probs` was given, by keyword."""
    if positional or (logits is None) == (probs is None):
        raise ArgumentError(f"{family} takes exactly one keyword: write {family}(logits=...) or {family}(probs=...).")


def as_shape(shape: Any) -> tuple[int, ...]:
    """A sample shape, from a sequence of sizes or from one size."""
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(as_count(size, "Each size in a sample's shape", minimum=0) for size in sizes)


def find_common_shape(what: str, first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """The larger of two shapes. Broadcasting both, as in (3, 1) with (3,), is usually a bug and is rejected."""
    rank = max(len(first), len(second))
    a, b = ((1,) * (rank - len(shape)) + shape for shape in (first, second))
    for large, small in ((a, b), (b, a)):
        if all(m in (1, n) for n, m in zip(large, small, strict=True)):
            return large
    raise ArgumentError(
        f"{what} have the shapes {first} and {second}, and neither broadcasts to the other. "
        "Reshape one, or use jnp.broadcast_to if you mean every pairing."
    )


def find_common_dtype(*operands: jax.Array) -> DTypeLike:
    """The dtype of an operation on these, by JAX's standard rules even where implicit promotion is forbidden."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*operands)


def promote_ranks(*operands: jax.Array) -> list[jax.Array]:
    """The operands, with leading axes of size 1 added up to the highest rank among them."""
    rank = max(x.ndim for x in operands)
    return [jax.lax.broadcast_to_rank(x, rank) if x.ndim else x for x in operands]


def promote_arrays(*operands: jax.Array) -> list[jax.Array]:
    """The operands with one rank and one dtype, so that they combine under JAX's strict promotion flags."""
    dtype = find_common_dtype(*operands)
    return [x.astype(dtype) for x in promote_ranks(*operands)]


def as_unit_interval(value: Any, what: str) -> tuple[jax.Array, jax.Array]:
    """`value` as an array, which may hold integers, and the zeros to add to a result that needs it in [0, 1]."""
    with jax.numpy_dtype_promotion("standard"):
        return as_real(value, what), check_unit_interval(value, what)


def check_same_family[Family: Distribution](
    distribution: Distribution, other: Distribution, family: type[Family]
) -> Family:
    """`other`, validated as the second argument of a KL divergence."""
    name = type(distribution).__name__
    if not isinstance(other, family):
        raise ArgumentError(
            f"{name}.kl needs another gd.{name}, not {type(other).__name__}. "
            "Across families, estimate it at a sample z as q.log_prob(z) - p.log_prob(z)."
        )
    find_common_shape(f"The two sides of {name}.kl", distribution.batch_shape, other.batch_shape)
    return other


def sample_uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Uniform noise at the midpoints of JAX's grid: never 0 or 1, and symmetric about ½.

    With JAX's own, which can be 0, `u < p` would hold once in 2²³ samples however small p is.
    """
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def sample_gumbel(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Standard Gumbel noise."""
    return -jnp.log(-jnp.log(sample_uniform(key, shape, dtype)))


def compute_safe_log(p: jax.Array) -> jax.Array:
    """log p, which at 0 is −inf with derivatives of zero."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))


def multiply_log(weight: jax.Array, log: jax.Array) -> jax.Array:
    """weight · log, with 0 · ∞ = 0. Where `log` is finite, a zero weight keeps its derivative."""
    weight, log = promote_arrays(weight, log)
    return weight * jnp.where(jnp.isinf(log) & (weight == 0), 0, log)


def compute_relative_entropy(p: jax.Array, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """p · (log p − log q), which is 0 where p is."""
    p, log_p, log_q = promote_arrays(p, log_p, log_q)
    return p * jnp.where(log_p == -jnp.inf, 0, log_p - log_q)
