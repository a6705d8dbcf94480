"""The score-function gradient, less a linearization of the cost."""

import jax

from gradice.core.arrays import widen
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.counts import Binomial, Geometric, Poisson
from gradice.distributions.foreign.libraries import get_exact_family
from gradice.estimators.common import as_k
from gradice.estimators.score_function.score import Score

MIN_SAMPLE_COUNT = 3  # a sample's coefficient needs the variance of the others

# A subclass may sample in its own way, so only these very classes count.
_FINITE_FAMILIES = (Bernoulli, Categorical, OneHot)
_COUNT_FAMILIES = (Binomial, Geometric, Poisson)
_NUMPYRO_FAMILIES = ("Poisson", "BinomialProbs", "BinomialLogits", "GammaPoisson", "NegativeBinomial2")


class MuProp(Score):
    """`Score` with a control variate (Gu et al. 2016, "MuProp"), extended through loops.

    The program runs once with each sample x replaced by its mean μ, and its costs f are linearized there. With J that
    Jacobian, and μ the mean of x given the sample's own past,

        c = J (x − μ)
        g = (f − w c − b) · ∇log p(x)  +  w J ∇μ

    It is unbiased at every order. The coefficient w is 1 if c lowers the variance of the other samples, and otherwise
    0. A cost that depends on a black box, or on a branch that a sample selects, has no control variate.

    Args:
        k: The number of samples, at least 3. `None` takes the size that other sites give the plate, or 4.
        plate: The sample plate, shared with other sites that name it.
    """

    def __init__(self, k: int | None = None, *, plate: str = "samples") -> None:
        super().__init__(None if k is None else as_k(self, k, MIN_SAMPLE_COUNT), plate=plate)

    def supports(self, distribution: Distribution) -> bool:
        return type(distribution) in _FINITE_FAMILIES or is_count(distribution)


def is_count(distribution: Distribution) -> bool:
    """Whether it is a distribution of counts whose mean is known to be exact."""
    source = getattr(distribution, "source", None)
    return type(distribution) in _COUNT_FAMILIES or get_exact_family(source, "numpyro") in _NUMPYRO_FAMILIES


def compute_mean(distribution: Distribution) -> jax.Array:
    """The mean in float32 at least. That of a `Categorical` is the mean of its one-hot encoding."""
    return distribution.probs if isinstance(distribution, _FINITE_FAMILIES) else widen(distribution.mean)
