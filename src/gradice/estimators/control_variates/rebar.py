"""The cost at a relaxed sample as a control variate."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_one_number, as_temperature, log_prob
from gradice.estimators.control_variates.base import attach_gradient, compute_squared_gradient
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.gumbel_max import is_relaxable, make_gumbel_max
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import TrainVar


class REBAR(Estimator, Module):
    """The cost at a relaxed sample as the control variate (Tucker et al. 2017), for `Bernoulli` and `OneHot` sites.

    With z the noisy logits that harden to b, z̃ a second sample of them given b, and c(z) = η · f(softmax(z / τ)),

        g = (f(b) − c(z̃)) ∇log p(b) + ∇c(z) − ∇c(z̃)

    It is unbiased and first order. It evaluates the cost three times, and needs it to be finite and differentiable at
    relaxed values. Make it an attribute of the model, and the model's optimizer tunes τ and η.

    Args:
        temperature: The starting value of τ, a scalar above zero.
        eta: The starting value of η, a scalar.

    Attributes:
        log_temperature: log τ, a scalar `TrainVar`.
        eta: η, a scalar `TrainVar`.
    """

    mixable = True
    needs_costs = True
    needs_slope = True

    def __init__(self, temperature: ArrayLike = 0.5, eta: ArrayLike = 1.0) -> None:
        self.log_temperature = TrainVar(jnp.log(widen(as_temperature(self, temperature))))
        self.eta = TrainVar(widen(as_one_number(eta, "REBAR's eta")))

    def supports(self, distribution: Distribution) -> bool:
        return is_relaxable(distribution)

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        trick, theta = make_gumbel_max(stop_gradient(distribution))
        noise = jax.vmap(trick.sample_noise, (0, None))(jax.random.split(key), theta)
        b = trick.harden(trick.perturb(theta, noise[0]))
        values = jnp.stack([b, *self._compute_relaxed_samples(distribution, theta, noise, b)])
        first = jnp.array([1, 0, 0], theta.dtype)
        return Draws(
            values.astype(distribution._like().dtype),
            weights=first,
            scores=jnp.where(first == 1, log_prob(distribution, b), 0),
            extras=(noise, b),
        )

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array:
        _, h = self._compute_terms(distribution, draws, costs)
        return jnp.pad(attach_gradient(make_gumbel_max(distribution)[1], h)[None], (0, 2))

    def fit(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array:
        return compute_squared_gradient(costs.value[0], *self._compute_terms(distribution, draws, costs))

    def _compute_relaxed_samples(
        self, distribution: Distribution, theta: jax.Array, noise: jax.Array, b: jax.Array
    ) -> jax.Array:
        """z and z̃, softened."""
        trick, _ = make_gumbel_max(distribution)
        z = jnp.stack([trick.perturb(theta, noise[0]), trick.perturb_conditionally(theta, noise[1], b)])
        return trick.soften(z * jnp.exp(-self.log_temperature.value).astype(z.dtype))

    def _compute_terms(
        self, distribution: Distribution, draws: Draws, costs: Downstream
    ) -> tuple[jax.Array, jax.Array]:
        """∇log p(b), and h."""
        trick, theta = make_gumbel_max(stop_gradient(distribution))
        (noise, b), gradient = draws.extras, jnp.asarray(costs.slope, theta.dtype)
        _, pull_back = jax.vjp(lambda theta: self._compute_relaxed_samples(distribution, theta, noise, b), theta)
        (gap,) = pull_back(jnp.stack([gradient[1], -gradient[2]]))
        score = b - trick.soften(theta)
        return score, self.eta.value.astype(score.dtype) * (gap - costs.value[2].astype(score.dtype) * score)
