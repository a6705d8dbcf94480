"""Which of the built-in estimators apply to a distribution."""

import jax.numpy as jnp

from gradice.distributions.base import Distribution
from gradice.distributions.foreign.libraries import is_any_family, iter_parts
from gradice.distributions.foreign.wrappers import NumPyro
from gradice.estimators.antithetic.antithetic import Antithetic
from gradice.estimators.antithetic.arm import ARM
from gradice.estimators.antithetic.arms import ARMS
from gradice.estimators.antithetic.disarm import DisARM
from gradice.estimators.base import Estimator
from gradice.estimators.control_variates.lax import LAX
from gradice.estimators.control_variates.rebar import REBAR
from gradice.estimators.control_variates.relax import RELAX
from gradice.estimators.enumeration import Enumerate
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.relaxations.gumbel_softmax import GumbelSoftmax
from gradice.estimators.relaxations.gumbel_sparse import GumbelEntmax, GumbelSparsemax
from gradice.estimators.relaxations.imle import IMLE
from gradice.estimators.relaxations.reinmax import ReinMax
from gradice.estimators.relaxations.straight_through import StraightThrough
from gradice.estimators.score_function.importance import Importance
from gradice.estimators.score_function.measure_valued import MeasureValued
from gradice.estimators.score_function.score import Score
from gradice.estimators.without_replacement.sum_and_sample import SumAndSample
from gradice.estimators.without_replacement.unordered_set import UnorderedSet
from gradice.estimators.without_replacement.without_replacement import WithoutReplacement
from gradice.methods.dreg.estimator import DReG
from gradice.methods.flip.estimator import Flip
from gradice.methods.muprop.estimator import MuProp

_SELF_CONTAINED: tuple[type[Estimator], ...] = (
    Pathwise,
    Score,
    Enumerate,
    Flip,
    MuProp,
    Antithetic,
    DisARM,
    ARM,
    ARMS,
    UnorderedSet,
    WithoutReplacement,
    SumAndSample,
    MeasureValued,
    REBAR,
    GumbelSoftmax,
    GumbelSparsemax,
    GumbelEntmax,
    StraightThrough,
    ReinMax,
    IMLE,
)


def list_applicable(distribution: Distribution) -> list[Estimator]:
    """A default instance of each built-in estimator that supports `distribution` and needs nothing from the user."""
    return [estimator for kind in _SELF_CONTAINED if (estimator := kind()).supports(distribution)]


def list_applicable_with_log_prob(distribution: Distribution) -> list[Estimator]:
    """The further ones that apply to a site drawn by `gd.sample_and_log_prob`."""
    return [DReG()] if DReG().supports(distribution) else []


def omits_boundary_terms(estimator: Estimator, distribution: Distribution, *, has_score: bool) -> bool:
    """Whether the estimator's gradient is right only if the distribution's boundary terms have no derivative."""
    if isinstance(estimator, Flip) and isinstance(distribution, NumPyro):  # it runs a count of 1 at any rate
        return not any(is_any_family(part, "numpyro", "Poisson") for part in iter_parts(distribution.source, "numpyro"))
    return has_score or isinstance(estimator, DReG | Importance)


def list_applicable_names(distribution: Distribution) -> list[str]:
    """The names of all the built-in estimators that support `distribution`, the unbiased ones first."""
    others = Importance(distribution), RELAX(jnp.sum), LAX(jnp.sum)
    result = list_applicable(distribution) + [estimator for estimator in others if estimator.supports(distribution)]
    return [type(estimator).__name__ for estimator in sorted(result, key=lambda estimator: not estimator.unbiased)]
