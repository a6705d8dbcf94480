"""Augment-REINFORCE-merge."""

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import sample_uniform
from gradice.estimators.antithetic.coupled_bernoulli import CoupledBernoulli


class ARM(CoupledBernoulli):
    """Augment-REINFORCE-merge (Yin and Zhou 2019), for `Bernoulli` sites. It takes two samples, and is first order.

        g = (f(1[u > σ(−θ)]) − f(1[u < σ(θ)])) · (u − ½)

    `gd.DisARM` costs the same, and its variance is never higher.
    """

    def _couple(self, key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        u = sample_uniform(key, logits.shape, logits.dtype)
        u = jnp.stack([1 - u, u])
        return u < jax.nn.sigmoid(logits)[None], 1 - 2 * u
