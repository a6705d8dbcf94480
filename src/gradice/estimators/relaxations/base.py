"""What the biased estimators share: each differentiates the cost with respect to a discrete sample."""

import jax
from jax.typing import ArrayLike

from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, as_plate, as_temperature
from gradice.estimators.draws import Draws
from gradice.estimators.gumbel_max import is_relaxable


class Relaxed(Estimator):
    unbiased = False
    mixable = True

    def __init__(self, k: int = 1, *, plate: str = "samples") -> None:
        self.k = as_k(self, k)
        self.plate = as_plate(self, plate)

    def supports(self, distribution: Distribution) -> bool:
        return is_relaxable(distribution)

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        return Draws(self._relax(key, distribution).astype(distribution._like().dtype))

    def _relax(self, key: jax.Array, distribution: Distribution) -> jax.Array:
        raise NotImplementedError


class Tempered(Relaxed):
    def __init__(self, temperature: ArrayLike = 1.0, k: int = 1, *, plate: str = "samples") -> None:
        self.temperature = as_temperature(self, temperature)
        super().__init__(k, plate=plate)

    def _apply_temperature(self, logits: jax.Array) -> jax.Array:
        """The logits divided by the temperature, in their own dtype."""
        return logits / self.temperature.astype(logits.dtype)
