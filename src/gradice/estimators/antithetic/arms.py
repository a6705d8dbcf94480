"""Antithetic REINFORCE with many samples."""

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import sample_uniform
from gradice.estimators.antithetic.coupled_bernoulli import CoupledBernoulli
from gradice.estimators.common import as_k


class ARMS(CoupledBernoulli):
    """k mutually antithetic samples (Dimitriev and Zhou 2021), for `Bernoulli` sites. It is first order.

    With d ~ Dirichlet(1, …, 1), the uⱼ = (1 − dⱼ)ᵏ⁻¹ are uniform and negatively correlated. They are mirrored where
    p ≥ ½, and bⱼ = 1[uⱼ < p]. With ρ the correlation of two samples,

        g = Σⱼ (f(bⱼ) − f̄) · (bⱼ − p) / ((k − 1)(1 − ρ))

    Args:
        k: The number of samples, 2 or more.
    """

    k: int

    def __init__(self, k: int = 4) -> None:
        self.k = as_k(self, k, minimum=2)

    def _couple(self, key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        k = self.k
        e = -jnp.log(sample_uniform(key, (k, *logits.shape), logits.dtype))
        u = (1 - e / e.sum(0, keepdims=True)) ** (k - 1)
        m = jax.nn.sigmoid(-jnp.abs(logits))[None]  # min(p, 1 − p)
        b = ((u < m) ^ (logits >= 0)[None]).astype(m.dtype)
        one_minus_rho = (1 - jnp.maximum(0, 2 - m ** (-1 / (k - 1))) ** (k - 1)) / (1 - m)
        # Σ (f − f̄)(b − p) = Σ f (b − b̄)
        return b, k * (b - b.mean(0, keepdims=True)) / ((k - 1) * one_minus_rho)
