"""ARM with its noise integrated out."""

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import sample_uniform
from gradice.estimators.antithetic.coupled_bernoulli import CoupledBernoulli


class DisARM(CoupledBernoulli):
    """ARM with its noise integrated out (Dong et al. 2020), for `Bernoulli` sites.

    It takes two samples, and is first order. With b = 1[u < p] and b̃ = 1[1 − u < p],

        g = ½ (f(b) − f(b̃)) · (b − b̃) · σ(|θ|)
    """

    def _couple(self, key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        u, p = sample_uniform(key, logits.shape, logits.dtype), jax.nn.sigmoid(logits)
        b, mirror = (u < p).astype(p.dtype), (1 - u < p).astype(p.dtype)
        c = (b - mirror) * jnp.maximum(p, 1 - p)
        return jnp.stack([b, mirror]), jnp.stack([c, -c])
