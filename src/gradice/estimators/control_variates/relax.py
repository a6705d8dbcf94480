"""A network on the noisy logits as a control variate."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.distributions.base import Distribution
from gradice.estimators.common import log_prob
from gradice.estimators.control_variates.base import Controlled
from gradice.estimators.draws import Draws
from gradice.estimators.gumbel_max import is_relaxable, make_gumbel_max

# A control network sees noisy logits no larger than this, so that a class ruled out by −inf does not dominate it.
_MAX_CONTROL_INPUT = 30.0


class RELAX(Controlled):
    """A network on the noisy logits as the control variate (Grathwohl et al. 2018), for `Bernoulli` and `OneHot` sites.

    With z the noisy logits that harden to b, and z̃ a second sample of them given b,

        g = (f(b) − c(z̃)) ∇log p(b) + ∇c(z) − ∇c(z̃)

    It is unbiased and first order for any continuous c, and the cost need not be differentiable. Make it an attribute
    of the model, and the model's optimizer trains c to lower the variance.

    Args:
        control: c, a module or other callable pytree that maps z, shaped like a sample, to a scalar.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def supports(self, distribution: Distribution) -> bool:
        return is_relaxable(distribution)

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        trick, theta = make_gumbel_max(stop_gradient(distribution))
        noise, fresh = jax.vmap(trick.sample_noise, (0, None))(jax.random.split(key), theta)
        b = trick.harden(trick.perturb(theta, noise))

        def compute_difference(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
            zs = trick.perturb(theta, noise), trick.perturb_conditionally(theta, fresh, b)
            c, c_given = (self._evaluate_control(jnp.clip(z, -_MAX_CONTROL_INPUT, _MAX_CONTROL_INPUT)) for z in zs)
            return c - c_given, c_given

        gradient, c_given = jax.grad(compute_difference, has_aux=True)(theta)
        score = b - trick.soften(theta)
        values = b.astype(distribution._like().dtype)
        return Draws(
            values, scores=log_prob(distribution, b), extras=(score, gradient - c_given.astype(score.dtype) * score)
        )

    def _get_parameters(self, distribution: Distribution) -> jax.Array:
        return make_gumbel_max(distribution)[1]
