"""The Concrete relaxation."""

import jax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.base import Distribution
from gradice.estimators.gumbel_max import make_gumbel_max
from gradice.estimators.relaxations.base import Tempered


class GumbelSoftmax(Tempered):
    """The Concrete relaxation (Jang et al. 2017; Maddison et al. 2017), for `Bernoulli` and `OneHot` sites.

        x = softmax((θ + Gumbel) / τ),  or  σ((θ + Logistic) / τ)

    The program sees x in place of a discrete sample, so both the loss and its derivatives are biased. As τ falls the
    bias shrinks and the variance grows.

    Args:
        temperature: τ, a scalar above zero. It may be traced, as when it follows a schedule.
        hard: Whether the program sees the true sample argmax x, with the derivative of x. The loss's value is then
            unbiased, and only first derivatives are given.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    def __init__(self, temperature: ArrayLike = 1.0, hard: bool = False, k: int = 1, *, plate: str = "samples") -> None:
        if not isinstance(hard, bool):
            raise ArgumentError(f"GumbelSoftmax's hard must be True or False, not {hard!r}. Give k by keyword.")
        super().__init__(temperature, k, plate=plate)
        self.hard = hard

    @property
    def order(self) -> int | None:  # type: ignore[override]
        return 1 if self.hard else None

    def _relax(self, key: jax.Array, distribution: Distribution) -> jax.Array:
        trick, theta = make_gumbel_max(distribution)
        z = theta + trick.sample_noise(key, theta)
        x = trick.soften(self._apply_temperature(z))
        return trick.harden(stop_gradient(z)) + infinitesimal(x) if self.hard else x
