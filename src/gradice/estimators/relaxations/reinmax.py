"""Straight-through, accurate to second order in the cost."""

import jax
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import hold, infinitesimal
from gradice.distributions.base import Distribution
from gradice.estimators.gumbel_max import make_gumbel_max
from gradice.estimators.relaxations.base import Tempered


class ReinMax(Tempered):
    """Straight-through, accurate to second order in the cost (Liu et al. 2023), for `Bernoulli` and `OneHot` sites.

    With b the sample, π₀ = softmax(θ), π₁ = (b + softmax(θ/τ)) / 2 and S(π) = diag π − ππᵀ,

        g = (2 S(π₁) − ½ S(π₀)) · ∇f(b)

    At τ = 1 it is unbiased for a quadratic cost. It gives first derivatives only.

    Args:
        temperature: τ, a scalar above zero. A higher one trades bias for variance.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def _relax(self, key: jax.Array, distribution: Distribution) -> jax.Array:
        trick, theta = make_gumbel_max(distribution)
        b = stop_gradient(distribution).sample(key).astype(theta.dtype)
        pi_0, pi_1 = hold((trick.soften(theta), (b + trick.soften(self._apply_temperature(theta))) / 2))
        d_theta = infinitesimal(theta)
        return b + 2 * trick.multiply_covariance(pi_1, d_theta) - 0.5 * trick.multiply_covariance(pi_0, d_theta)
