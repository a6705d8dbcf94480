"""The straight-through estimator."""

import jax
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.base import Distribution
from gradice.distributions.structured.subset import Subset
from gradice.estimators.relaxations.base import Relaxed


class StraightThrough(Relaxed):
    """A true sample b, with the derivative of its mean (Bengio et al. 2013), for `Bernoulli`, `OneHot` and `Subset`.

        g = ∇f(b) · ∂p/∂θ

    It is biased unless the cost is linear in b, and is first order. On a `Subset` it is the method known as SIMPLE
    (Ahmed et al. 2023).

    Args:
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def supports(self, distribution: Distribution) -> bool:
        return super().supports(distribution) or isinstance(distribution, Subset)

    def _relax(self, key: jax.Array, distribution: Distribution) -> jax.Array:
        return stop_gradient(distribution).sample(key) + infinitesimal(distribution.mean)
