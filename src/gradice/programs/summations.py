"""Summations whose derivatives select one term, for the mode and the samples of `gd.posterior`.

The derivative of a sum's logarithm by its terms' is a distribution over the terms. Through nested sums, it gives
posterior marginals if they are `sum_terms`, the joint mode if they are `take_largest`, and a joint sample if they are
`take_at_random`. Backpropagation does the backward pass of all three algorithms.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.arrays import sample_gumbel
from gradice.engine.runtime.scaled import Scaled, finite_max_log, sum_terms, to_log


def take_largest(x: Scaled, key: None = None) -> Scaled:
    """The largest term. Of equal ones it takes the first, so that the derivative picks out one joint mode."""
    logs = to_log(stop_gradient(x))
    return _select_gradient(x, logs.max(-1), logs.argmax(-1))


def take_at_random(x: Scaled, key: jax.Array) -> Scaled:
    """The sum, with the derivative of one term, which is drawn in proportion to its size."""
    logs = to_log(stop_gradient(x))
    noisy = logs - finite_max_log(Scaled(logs)) + sample_gumbel(key, logs.shape, logs.dtype)
    return _select_gradient(x, sum_terms(Scaled(logs)).log, noisy.argmax(-1))


def _select_gradient(x: Scaled, log: jax.Array, index: jax.Array) -> Scaled:
    chosen = jax.nn.one_hot(index, x.log.shape[-1], dtype=bool)
    log += jnp.where(chosen, infinitesimal(x.log), 0).sum(-1)
    return Scaled(log, None if x.unit is None else jnp.ones_like(log))
