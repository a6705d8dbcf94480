"""The reparameterization gradient."""

import jax

from gradice.distributions.base import Distribution
from gradice.distributions.reparameterization import guard_discontinuous_parameters
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, as_plate
from gradice.estimators.draws import Draws


class Pathwise(Estimator):
    """Differentiates through the sample x = g(θ, ε) (Kingma and Welling 2014, "Auto-Encoding Variational Bayes").

    It is unbiased at every order at which the cost is smooth in x, and is the default wherever it applies.

    Args:
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    order: int | None = None
    mixable = True
    draws_plainly = True

    def __init__(self, k: int = 1, *, plate: str = "samples") -> None:
        self.k = as_k(self, k)
        self.plate = as_plate(self, plate)

    def supports(self, distribution: Distribution) -> bool:
        return distribution.reparameterised

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        return Draws(guard_discontinuous_parameters(distribution).sample(key))
