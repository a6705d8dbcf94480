"""Relaxations with exact zeros: sparsemax and entmax of the noisy logits."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.distributions.base import Distribution
from gradice.distributions.categorical import OneHot
from gradice.estimators.gumbel_max import make_gumbel_max
from gradice.estimators.relaxations.base import Tempered


class _Sparse(Tempered):
    order = None

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, OneHot)

    def _relax(self, key: jax.Array, distribution: Distribution) -> jax.Array:
        trick, theta = make_gumbel_max(distribution)
        z = theta + trick.sample_noise(key, theta)
        return self._project(self._apply_temperature(z - stop_gradient(z).max(-1, keepdims=True)))

    def _project(self, z: jax.Array) -> jax.Array:
        """Maps `z`, whose maximum is 0, onto the simplex."""
        raise NotImplementedError


class GumbelSparsemax(_Sparse):
    """A relaxation with exact zeros (Paulus et al. 2020; Martins and Astudillo 2016), for `OneHot` sites. It is biased.

        x = max(z − t, 0),    z = (θ + Gumbel) / τ,    t such that Σx = 1

    Args:
        temperature: τ, a scalar above zero. A lower one leaves fewer classes above zero.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def _project(self, z: jax.Array) -> jax.Array:
        selected, size, centered = _find_support(z, power=1)
        return jnp.where(selected, centered + 1 / size, 0)


class GumbelEntmax(_Sparse):
    """A relaxation between softmax and sparsemax (Paulus et al. 2020; Peters et al. 2019), for `OneHot` sites.

        x = max(z/2 − t, 0)²,    z = (θ + Gumbel) / τ,    t such that Σx = 1

    That is entmax with α = 1.5. It is biased.

    Args:
        temperature: τ, a scalar above zero. A lower one leaves fewer classes above zero.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def _project(self, z: jax.Array) -> jax.Array:
        selected, size, centered = _find_support(z / 2, power=2)
        lift = jnp.sqrt((1 - (centered**2).sum(-1, keepdims=True)) / size)
        return jnp.where(selected, (centered + lift) ** 2, 0)


def _find_support(z: jax.Array, power: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The classes above the t that solves Σ max(z − t, 0)ᵖᵒʷᵉʳ = 1, their number, and their z less its mean."""
    ranked = jnp.sort(jnp.maximum(stop_gradient(z), -2), -1, descending=True)  # t ≥ −1, since the maximum is 0
    rank, total = 1 + jax.lax.broadcasted_iota(z.dtype, z.shape, z.ndim - 1), jnp.cumsum(ranked, -1)
    # The sum if t were each z in turn.
    mass = total - rank * ranked if power == 1 else jnp.cumsum(ranked**2, -1) - 2 * ranked * total + rank * ranked**2
    selected = ~(stop_gradient(z) < jnp.where(mass < 1, ranked, 0).min(-1, keepdims=True))  # propagates NaN
    size = selected.sum(-1, keepdims=True, dtype=z.dtype)
    return selected, size, jnp.where(selected, z - jnp.where(selected, z, 0).sum(-1, keepdims=True) / size, 0)
