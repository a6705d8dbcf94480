"""Derivatives of Gamma, Beta and Dirichlet distributions whose samples underflow.

At a concentration a = 0.01, over 40% of Gamma samples are below the least float32. In that tail the distribution
function is xᵃ / Γ(a + 1), which gives both corrections here. Neither changes a sample.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from gradice.core.primitives.derivatives import infinitesimal

_TAIL_START = -40.0  # below this log x, the formula for the tail is exact in float64


def sample_log_gamma(key: jax.Array, concentration: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`jax.random.loggamma`, whose own derivative is wrong where the exponential of its result underflows."""
    concentration = jnp.broadcast_to(jnp.asarray(concentration, dtype), shape)
    sample = jax.random.loggamma(key, concentration, shape, dtype)
    log_quantile = stop_gradient(concentration * sample - gammaln(concentration + 1))
    tail = (log_quantile + gammaln(concentration + 1)) / concentration
    return jnp.where(stop_gradient(sample) < _TAIL_START, stop_gradient(sample) + (tail - stop_gradient(tail)), sample)


def sample_numpyro_dirichlet(part: Any, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
    precision = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    sample = jax.nn.softmax(sample_log_gamma(key, part.concentration, part.shape(sample_shape), precision.dtype))
    return jnp.clip(sample, precision.tiny, 1 - precision.eps)


def sample_distrax_dirichlet(part: Any, key: jax.Array, n: int) -> jax.Array:
    shape = (n, *part.concentration.shape)
    return jax.nn.softmax(sample_log_gamma(key, part.concentration, shape, part.concentration.dtype))


def sample_distrax_beta(part: Any, key: jax.Array, n: int) -> jax.Array:
    shape, dtype = (n, *part.batch_shape), jnp.result_type(part.alpha, part.beta)
    pairs = zip(jax.random.split(key), (part.alpha, part.beta), strict=True)
    return jax.nn.softmax(jnp.stack([sample_log_gamma(key, a, shape, dtype) for key, a in pairs]), 0)[0]


def compute_rounded_log_prob(
    log_prob: Callable[[jax.Array], jax.Array], lower: ArrayLike, upper: ArrayLike | None, value: ArrayLike
) -> jax.Array:
    """`log_prob(value)`, with the derivatives of the tail's log-probability where `value` has rounded to 0 or 1.

    Such a value stands for the whole tail. The integral of xᵃ⁻¹ over it is the density at its end times x / a, so the
    score gains the term −log a.

    Args:
        log_prob: The log-density.
        lower: The concentration that governs the density near 0.
        upper: The one that governs it near 1, for a Beta distribution.
        value: A sample.
    """
    value = jnp.asarray(value)
    precision = jnp.finfo(jnp.result_type(value, 0.0))
    is_low = (value >= 0) & (value <= precision.tiny)
    correction = jnp.where(is_low, jnp.log(lower), 0)
    rounded = jnp.where(is_low, precision.tiny, value)
    if upper is not None:
        is_high = (value <= 1) & (value >= 1 - precision.eps)
        correction += jnp.where(is_high, jnp.log(upper), 0)
        rounded = jnp.where(is_high, 1 - precision.eps, rounded)
    density = log_prob(rounded)
    return density - infinitesimal(correction.sum(tuple(range(density.ndim, correction.ndim))))
