"""A network on the sample as a control variate."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.arrays import is_float, widen
from gradice.core.pytrees import partition
from gradice.distributions.base import Distribution
from gradice.distributions.reparameterization import guard_discontinuous_parameters
from gradice.estimators.common import log_prob
from gradice.estimators.control_variates.base import Controlled
from gradice.estimators.draws import Draws


class LAX(Controlled):
    """A network on the sample as the control variate (Grathwohl et al. 2018), for reparameterisable sites.

        g = (f(x) − c(x)) ∇log p(x) + ∇c(x(θ, ε))

    It is unbiased and first order for any continuous c, and the cost need not be differentiable. Make it an attribute
    of the model, and the model's optimizer trains c to lower the variance.

    Args:
        control: c, a module or other callable pytree that maps a sample to a scalar.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def supports(self, distribution: Distribution) -> bool:
        return distribution.reparameterised

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        arrays, treedef = partition(stop_gradient(distribution))

        def rebuild_distribution(theta: list[jax.Array]) -> Distribution:
            remaining = iter(theta)
            return treedef.fill(next(remaining) if is_float(array) else array for array in arrays)

        theta = self._get_parameters(stop_gradient(distribution))
        x = rebuild_distribution(theta).sample(key)
        c, gradient = jax.value_and_grad(lambda theta: self._evaluate_control(rebuild_distribution(theta).sample(key)))(
            theta
        )
        score = jax.tree.map(widen, jax.grad(lambda theta: rebuild_distribution(theta).log_prob(x).sum())(theta))
        h = jax.tree.map(lambda gradient, score: widen(gradient) - c.astype(score.dtype) * score, gradient, score)
        return Draws(x, scores=log_prob(guard_discontinuous_parameters(distribution), x), extras=(score, h))

    def _get_parameters(self, distribution: Distribution) -> list[jax.Array]:
        return [jnp.asarray(array) for array in partition(distribution)[0] if is_float(array)]
