"""One step of a particle filter whose gradient is consistent, as functions of arrays over n particles.

With w the normalized weights, and a the ancestors that resampling selects, a step is

    resample:  log w ← −log n + (log w − stop(log w))[a]        if the effective sample size is too small
    reweigh:   log Z ← logsumexp(log w + increments),  log w ← log w + increments − log Z

The term of value zero carries the derivative of the selection (Ścibior and Wood 2021, "Differentiable Particle
Filtering without Modifying the Forward Pass"). Without it the gradient has a bias that more particles do not remove.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import infinitesimal


class Resampling(NamedTuple):
    """Which particle each one descends from. If `is_due` is false, that is itself."""

    is_due: jax.Array
    ancestors: jax.Array


class WeightUpdate(NamedTuple):
    """The normalized log-weights after a step, the log of its likelihood, and whether every particle is impossible."""

    log_weights: jax.Array
    log_likelihood: jax.Array
    is_impossible: jax.Array


def compute_effective_size(log_weights: jax.Array) -> jax.Array:
    return 1 / jnp.exp(2 * jax.lax.stop_gradient(log_weights)).sum()


def resample(
    threshold: float, discount: float, log_weights: jax.Array, uniform: jax.Array
) -> tuple[Resampling, jax.Array]:
    """The resampling, and the log-weights after it. `discount` scales their derivatives (Tan et al. 2024)."""
    count, stopped = len(log_weights), jax.lax.stop_gradient(log_weights)
    is_due = compute_effective_size(stopped) < threshold * count
    ancestors = jax.lax.cond(
        is_due, lambda: select_systematically(jnp.exp(stopped), uniform), lambda: jnp.arange(count, dtype=jnp.int32)
    )
    resampling = Resampling(is_due, ancestors)
    change = infinitesimal(select_ancestors(resampling, log_weights))
    return resampling, jnp.where(is_due, -math.log(count), stopped) + discount * change


def select_systematically(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The particles at the quantiles (uniform + i) / n of the weights, in linear time (Kitagawa 1996)."""
    count = len(weights)
    # A parallel cumulative sum may step up by a rounding error at a weight of zero.
    edges = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    ends = jnp.where(edges < edges[-1], jnp.ceil(count * edges / edges[-1] - uniform), count).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))


def select_ancestors(resampling: Resampling, particles: jax.Array) -> jax.Array:
    is_due, ancestors = resampling
    return jax.lax.cond(is_due, lambda x: x.at[ancestors].get(mode="promise_in_bounds"), lambda x: x, particles)


def reweigh(log_weights: jax.Array, increments: jax.Array, proposal_scores: jax.Array | None) -> WeightUpdate:
    """Multiplies the weights by exp(`increments`). If none stays positive, they are left as they were.

    `proposal_scores` are the log-probabilities of the particles under their proposals. To first order in 1/n,
    ½ Σ w² ∇log q is the gradient of the expected log-likelihood of the step by a proposal q.
    """
    is_impossible = (jax.lax.stop_gradient(log_weights + increments) == -jnp.inf).all()
    unnormalized = log_weights + jnp.where(is_impossible, 0, increments)
    log_likelihood = jax.nn.logsumexp(unnormalized)
    log_weights = unnormalized - log_likelihood
    if proposal_scores is not None:
        log_likelihood += jnp.exp(2 * jax.lax.stop_gradient(log_weights)) @ infinitesimal(proposal_scores) / 2
    return WeightUpdate(log_weights, log_likelihood, is_impossible)


def trace_lineage(ancestors: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For the particles `last` of the final step, their ancestors before the first step, and at each step."""
    return jax.lax.scan(lambda indices, parents: (parents[indices], indices), last, ancestors, reverse=True)
