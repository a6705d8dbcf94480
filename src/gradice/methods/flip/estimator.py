"""The gradient of the cost, made unbiased by evaluating one neighbor of the sample."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.arrays import widen
from gradice.core.checks import as_count
from gradice.core.errors import EstimatorError
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.foreign.libraries import get_exact_family
from gradice.distributions.foreign.wrappers import NumPyro
from gradice.distributions.structured.subset import Subset
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, as_plate, log_prob
from gradice.estimators.draws import Draws
from gradice.estimators.neighbors import BernoulliFlips, ClassFlips, CountFlips, Neighbours
from gradice.methods.flip.swaps import Swaps


class Flip(Estimator):
    """Follows the gradient of the cost as `ReinMax` does, and removes the bias by running one neighbor of the sample.

    It is this project's own estimator, and the manual's page on Flip derives it. A *flip* s moves one variable of the
    sample z to another class, of probability p. With h the gradient of the cost f, and one flip chosen with probability
    c,

        r = f(z + s) − f(z) − ½ (h(z) + h(z + s)) · s
        g = ½ Σ_flips p (h(z) · s) s  +  ½ (p / c) r s

    It applies to `Bernoulli`, `OneHot` and `Categorical`. It also applies to `Subset`, whose flips swap a selected item
    for another, and to NumPyro's `Poisson` and `Binomial`, whose flips raise one count by one. The cost may be
    discontinuous or a black box: where it has no gradient, h is zero. In a `gd.scan` there is one flip for the whole
    trajectory, so on long ones `Score` is better. It is first order, and its rows may not be mixed.

    Args:
        k: The number of samples.
        flips: The number of neighbors to run for each sample.
        plate: The sample plate, shared with other sites that name it.
    """

    needs_twin = True

    def __init__(self, k: int = 1, *, flips: int = 1, plate: str = "samples") -> None:
        self.k = as_k(self, k)
        self.flips = as_count(flips, "Flip's flips", error=EstimatorError)
        self.plate = as_plate(self, plate)

    def supports(self, distribution: Distribution) -> bool:
        return (
            isinstance(distribution, Bernoulli | OneHot | Categorical | Subset)
            or _find_count_distribution(distribution) is not None
        )

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        z = stop_gradient(distribution).sample(key)
        return Draws(z, scores=log_prob(distribution, z))

    def neighbours(self, distribution: Distribution, value: jax.Array) -> Neighbours:
        if isinstance(distribution, Bernoulli):
            return BernoulliFlips(distribution, value)
        if isinstance(distribution, OneHot | Categorical):
            return ClassFlips(distribution, value)
        if isinstance(distribution, Subset):
            return Swaps(distribution, value)
        source = _find_count_distribution(distribution)
        family = get_exact_family(source, "numpyro")
        if family == "Poisson":  # ∂/∂rate = f(x + 1) − f(x)
            rate = widen(source.rate)
            return CountFlips(value, jnp.ones_like(rate), rate)
        # ∂/∂logit = (n − x) p (f(x + 1) − f(x)). At x = n the rate is zero, so n + 1 is never run.
        bernoulli = Bernoulli(logits=source.logits) if family == "BinomialLogits" else Bernoulli(probs=source.probs)
        n, x, p = (jnp.broadcast_to(a, value.shape) for a in (source.total_count, value, bernoulli.probs))
        return CountFlips(value, (n.astype(p.dtype) - x.astype(p.dtype)) * p, bernoulli.logits)


def _find_count_distribution(distribution: Distribution) -> Any:
    """NumPyro's Poisson or Binomial, if `distribution` is a batch of independent ones, and otherwise `None`."""
    source: Any = distribution.source if isinstance(distribution, NumPyro) else None
    while get_exact_family(source, "numpyro") in ("ExpandedDistribution", "Independent"):
        source = source.base_dist
    return source if get_exact_family(source, "numpyro") in ("Poisson", "BinomialLogits", "BinomialProbs") else None
