"""What ARM, DisARM and ARMS share.

Each is g = Σⱼ f(bⱼ) · cⱼ / k for k dependent samples bⱼ, which are each Bernoulli(p). So sample j gets the score θ ·
cⱼ.
"""

import jax
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Draws


class CoupledBernoulli(Estimator):
    mixable = True

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Bernoulli)

    def draw(self, key: jax.Array, distribution: Bernoulli) -> Draws:  # type: ignore[override]
        b, c = self._couple(key, stop_gradient(distribution.logits))
        scores = (infinitesimal(distribution.logits)[None] * c).reshape(len(b), -1).sum(-1)
        return Draws(b.astype(distribution._like().dtype), scores=scores)

    def _couple(self, key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The samples b and their coefficients c, both `(k, *batch_shape)`."""
        raise NotImplementedError
