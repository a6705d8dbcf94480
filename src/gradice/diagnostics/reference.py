"""The true derivative of a program, or an unbiased estimate of it, to compare other estimates with."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import jax

from gradice.core.errors import EstimatorError, PlateError
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.differences import make_difference_loss
from gradice.diagnostics.moments import Moments
from gradice.diagnostics.problem import LARGEST_FOOTPRINT, Derivative, Problem
from gradice.diagnostics.scores import BadScore, ScoreTest
from gradice.distributions.base import Distribution
from gradice.distributions.finite import is_finite
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Draws
from gradice.estimators.enumeration import Enumerate
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.score_function.score import Score
from gradice.lifting.sites import ScoreOnly

DESCRIPTIONS = {
    "enumeration": "exact enumeration",
    "differences": "central differences with common random numbers",
    "score": "a many-sample score estimate",
    "pathwise": "a many-sample estimate that is pathwise where scores are wrong",
}
_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class ReferenceDerivative:
    """A reference derivative. Its `kind` is a key of `DESCRIPTIONS`."""

    kind: str
    moments: Moments


class _Unsaturated(Pathwise):
    """`Pathwise`, with a runtime check for saturated samples, whose derivatives are wrong just as the score is.

    Saturated samples round to one float. Three samples of an unsaturated continuous distribution are never all equal.
    """

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        key, spare = jax.random.split(key)
        draws = super().draw(key, distribution)
        others = jax.vmap(jax.lax.stop_gradient(distribution).sample)(jax.random.split(spare))
        tied = (others == draws.values[None]).all(0).any()
        return dataclasses.replace(draws, faults={"its samples saturate, so Pathwise is not to be trusted": tied})


def find_reference(
    problem: Problem, scores: ScoreTest, budget: SamplingBudget, report: Callable[[float], None]
) -> ReferenceDerivative:
    """The best reference that is sound for this problem. If there is none, an `EstimatorError` says why.

    The first choice is enumeration, then central differences if anything was lifted, and else `Score` at every site.
    A site that fails `scores` would give that the very bias that is looked for, so it is enumerated or made pathwise.
    """
    estimators: dict[str, Estimator] = dict.fromkeys(problem.sites, Enumerate())
    if (derivative := _trace_enumerated(problem, estimators)) is not None:
        moments = derivative.moments(problem.reference_key, budget, report)
        if moments.is_finite:
            return ReferenceDerivative("enumeration", moments)
        # A runtime check may fail only under enumeration, as when too few outcomes are listed. Sampling then works.
        if not problem.faults(estimators, problem.reference_key, moments.draws):
            raise _make_non_finite_error("enumeration", [])

    if problem.order == 1 and any(site.is_lifted for site in problem.sites.values()):
        kind, estimators = "differences", {}
        derivative = problem.differentiate(make_difference_loss(problem.program), 1)
    else:
        kind, estimators, derivative = _trace_sampled(problem, scores)
    moments = derivative.moments(problem.reference_key, budget, report)
    if not moments.is_finite:
        failed_checks = problem.faults(estimators, problem.reference_key, moments.draws)
        if failed_checks and kind == "pathwise":
            raise _make_no_reference_error([*scores.find_bad_scores_given_pathwise(()), *failed_checks])
        raise _make_non_finite_error(kind, failed_checks)
    return ReferenceDerivative(kind, moments)


def _trace_enumerated(problem: Problem, estimators: dict[str, Estimator]) -> Derivative | None:
    try:
        derivative = problem.derivative(estimators)
    except (EstimatorError, PlateError):
        return None
    return None if derivative.random or (estimators and derivative.footprint > LARGEST_FOOTPRINT) else derivative


def _trace_sampled(problem: Problem, scores: ScoreTest) -> tuple[str, dict[str, Estimator], Derivative]:
    """Many samples at every site, with a score wherever that passes its test."""
    if split := [name for name, site in problem.sites.items() if isinstance(site.distribution, ScoreOnly)]:
        raise _make_no_reference_error([f"Site {split[0]!r} can be checked only at order 1."])
    estimators: dict[str, Estimator] = dict.fromkeys(problem.sites, Score(_SAMPLE_COUNT))
    try:
        derivative = problem.derivative(estimators)
    except EstimatorError as error:
        raise _make_no_reference_error([f"With Score at every site it gives this error. {error}"]) from error

    replaced: dict[str, BadScore] = {}
    pathwise: set[str] = set()
    # A site that becomes pathwise brings derivatives to later sites, whose scores must then be tested again.
    while failed := [bad for bad in scores.find_bad_scores_given_pathwise(pathwise) if bad.site not in replaced]:
        if failed_checks := problem.faults(estimators, problem.score_key, 100, differentiate=False):
            raise _make_non_finite_error("score", failed_checks)
        substitutes = {bad.site: _choose_substitute(problem, bad.site) for bad in failed}
        if not any(substitutes.values()):
            raise _make_no_reference_error(failed)
        replaced |= {bad.site: bad for bad in failed if substitutes[bad.site]}
        estimators |= {site: estimator for site, estimator in substitutes.items() if estimator}
        pathwise = {site for site in replaced if problem.sites[site].distribution.reparameterised}
        try:
            derivative = problem.derivative(estimators)
        except (EstimatorError, PlateError) as error:
            raise _make_no_reference_error(
                [*replaced.values(), f"Without a score it gives this error. {error}"]
            ) from error
    return "pathwise" if pathwise else "score", estimators, derivative


def _choose_substitute(problem: Problem, site: str) -> Estimator | None:
    """An estimator for the site that needs no score, if there is one."""
    distribution = problem.sites[site].distribution
    if distribution.reparameterised:
        return _Unsaturated(_SAMPLE_COUNT)
    return Enumerate() if is_finite(distribution) else None


def _make_no_reference_error(reasons: Iterable[object]) -> EstimatorError:
    return EstimatorError(
        " ".join(["There is no reference for this program, which cannot be enumerated.", *map(str, reasons)])
    )


def _make_non_finite_error(kind: str, failed_checks: list[str]) -> EstimatorError:
    advice = failed_checks or ["Look for a cost that is not finite, or has no finite derivative, at some outcome."]
    what = (
        f"The reference derivative, by {DESCRIPTIONS[kind]}, is infinite or NaN, so there is nothing to compare with."
    )
    return EstimatorError("\n".join([what, *advice]))
