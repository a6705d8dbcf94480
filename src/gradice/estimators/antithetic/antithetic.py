"""Mirrored Gaussian samples, as in evolution strategies."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.arrays import expand_to_ndim
from gradice.core.errors import EstimatorError
from gradice.distributions.base import Distribution
from gradice.distributions.normal import Normal
from gradice.estimators.base import Estimator
from gradice.estimators.common import ANY_K_HINT, as_k, subtract_baseline
from gradice.estimators.draws import Downstream, Draws


class Antithetic(Estimator):
    """The score gradient on mirrored pairs x = μ ± σε (Salimans et al. 2017), for `Normal` sites.

        g = Σⱼ (f(xⱼ) − bⱼ) · ∇log p(xⱼ) / k

    The baseline bⱼ is the mean cost of the other pairs, if there are any. The estimate is unbiased at every order,
    and the cost need not be differentiable or continuous.

    Args:
        k: The number of samples, which is even.
    """

    order = None
    mixable = True
    needs_costs = True
    k: int

    def __init__(self, k: int = 4) -> None:
        self.k = as_k(self, k, minimum=2)
        if self.k % 2:
            raise EstimatorError(f"Antithetic draws mirrored pairs, so its k must be even, not {k}. {ANY_K_HINT}")

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Normal)

    def draw(self, key: jax.Array, distribution: Normal) -> Draws:  # type: ignore[override]
        shape, pairs = distribution.batch_shape, self.k // 2
        loc, scale = (jnp.broadcast_to(x, shape) for x in distribution._widen_parameters())
        step = stop_gradient(scale)[None] * jax.random.normal(key, (pairs, *shape), loc.dtype)
        sign = jnp.array([1, -1], loc.dtype)
        values = stop_gradient(loc)[None, None] + expand_to_ndim(sign, 1 + step.ndim) * step[None]

        # log p(x) with x − μ = ±step − shift, expanded. A pair shares both terms, so nothing of size k × D is stored
        # for the backward pass, and the score does not suffer from the rounding of x.
        loc = jnp.where(jnp.isinf(loc), 0, loc)  # as a forbidden score of an `Argmax` is
        shift, precision = loc - stop_gradient(loc), scale**-2
        axes = tuple(range(1, step.ndim))
        odd = jnp.tensordot(step, shift * precision, len(shape), precision="highest")
        even = -0.5 * (step**2 * precision[None]).sum(axes) - (0.5 * shift**2 * precision + jnp.log(scale)).sum()
        scores = even[None] + sign[:, None] * odd[None]
        return Draws(values.reshape(self.k, *shape).astype(distribution.loc.dtype), scores=scores.ravel())

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        if self.k == 2:
            return None
        # A sample's mirror image depends on it, so the whole pair is left out.
        pair = costs.value.reshape(2, -1).sum(0)
        return subtract_baseline(draws.scores, jnp.tile((pair.sum() - pair) / (self.k - 2), 2))
