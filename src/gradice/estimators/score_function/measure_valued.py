"""Measure-valued derivatives."""

import math

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.arrays import sample_uniform
from gradice.distributions.base import Distribution
from gradice.distributions.categorical import sample_indices
from gradice.distributions.finite import OutcomeTable, is_finite
from gradice.distributions.normal import Normal
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Draws


class MeasureValued(Estimator):
    """Varies one coordinate at a time around a shared sample (Mohamed et al. 2020; De Smet et al. 2023).

    For a finite site, with fᵢⱼ the cost when variable i takes outcome j,

        g = Σᵢ Σⱼ fᵢⱼ · ∇pᵢⱼ

    For a `Normal`, with W Rayleigh, M double-sided Maxwell and U uniform,

        g_μ = (f(μ + σW) − f(μ − σW)) / (σ√(2π))
        g_σ = (f(μ + σM) − f(μ + σMU)) / σ

    Its variance is low and the cost need not be differentiable, but D variables take 1 + D(n − 1) evaluations, or
    1 + 4D for a `Normal`. It is first order.
    """

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Normal) or is_finite(distribution)

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        return (
            _sample_normal(key, distribution)
            if isinstance(distribution, Normal)
            else _sample_finite(key, OutcomeTable(distribution))
        )


def _sample_finite(key: jax.Array, table: OutcomeTable) -> Draws:
    probs, possible = table.compute_probs()
    shared = sample_indices(key, stop_gradient(probs))
    others = (shared[:, None] + jnp.arange(1, table.outcomes)[None]) % table.outcomes
    return Draws(
        table.get_values(_vary_coordinates(shared, others)),
        weights=_compute_weights(jnp.take_along_axis(infinitesimal(probs), others, -1)),
        possible=jnp.append(True, jnp.take_along_axis(possible, others, -1)),
        faults=table.check_total_mass(),
    )


def _sample_normal(key: jax.Array, distribution: Normal) -> Draws:
    like = distribution._like()
    loc, scale = (jnp.broadcast_to(x, like.shape).ravel() for x in distribution._widen_parameters())
    mu, sigma = stop_gradient((loc, scale))
    normal_key, uniform_key = jax.random.split(key)
    noise, z = jax.random.normal(normal_key, (2, len(mu)), mu.dtype)
    v, u = sample_uniform(uniform_key, (2, len(mu)), mu.dtype)
    w = jnp.sqrt(-2 * jnp.log(v))
    m = jnp.copysign(jnp.hypot(w, z), z)  # W² is χ² with two degrees of freedom, and z² adds the third
    points = _vary_coordinates(mu + sigma * noise, jnp.stack([mu + sigma * step for step in (w, -w, m, m * u)], -1))
    d_loc, d_scale = infinitesimal(loc) / (sigma * math.sqrt(2 * math.pi)), infinitesimal(scale) / sigma
    weights = _compute_weights(jnp.stack([d_loc, -d_loc, d_scale, -d_scale], -1))
    return Draws(points.reshape(len(points), *like.shape).astype(like.dtype), weights=weights)


def _vary_coordinates(shared: jax.Array, others: jax.Array) -> jax.Array:
    """`shared`, `(D,)`, followed by a copy for each of `others`, `(D, m)`, that takes it in that coordinate."""
    varied = jnp.where(jnp.eye(len(shared), dtype=bool)[:, None], others[..., None], shared[None, None])
    return jnp.vstack([shared, varied.reshape(others.size, len(shared))])


def _compute_weights(infinitesimals: jax.Array) -> jax.Array:
    """The varied points have weight zero and a nonzero derivative. The shared sample has 1 minus their sum."""
    return jnp.append(1 - infinitesimals.sum(), infinitesimals)
