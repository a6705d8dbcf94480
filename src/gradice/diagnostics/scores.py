"""Tests that each site's score has mean zero.

The score of a sample z is ∇log p(z). If z really is drawn from p, then E[∇log p(z)] = ∇∫p = 0, and every score-function
estimator rests on that. It fails where samples saturate, where `sample` and `log_prob` disagree, and where the support
moves. The test needs no reference, so it can also say whether a reference made with `Score` is to be trusted.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.primitives.derivatives import box
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.moments import Moments, compare_means
from gradice.diagnostics.problem import Problem
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.structured.ranking import Ranking
from gradice.distributions.structured.subset import Subset
from gradice.estimators.base import Estimator
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.score_function.score import Score
from gradice.methods.compiler import bind_program, make_plan
from gradice.programs.entry import add_default_context, make_entry_point
from gradice.programs.execution import evaluate
from gradice.programs.overrides import Overrides
from gradice.variables.staging.compilation import stage_function

FALSE_ALARM_RATE = 1e-4  # for all sites together, and small beside that of the test of the gradient


@dataclass(frozen=True)
class BadScore:
    """A site whose score does not have mean zero.

    Attributes:
        site: Its name.
        order: The order of the derivative that showed it.
        max_z: The distance of the mean from zero, in standard errors. It is infinite if some scores were not finite.
    """

    site: str
    order: int
    max_z: float

    def __str__(self) -> str:
        if not np.isfinite(self.max_z):
            return f"Site {self.site!r}: some of its scores are infinite or NaN."
        if self.order == 2:
            return (
                f"Site {self.site!r}: the second derivative of its density does not integrate to zero (z is "
                f"{self.max_z:.1f}), so Score's Hessian is biased. Its log_prob may have a kink: use Pathwise."
            )
        return (
            f"Site {self.site!r}: its score does not have mean zero (z is {self.max_z:.1f}), so Score is biased there. "
            "Its samples may saturate, its support may move, or its sample and log_prob may disagree."
        )


class ScoreTest:
    """Runs the test for one problem, and caches the results."""

    def __init__(self, problem: Problem, budget: SamplingBudget) -> None:
        self._problem, self._budget = problem, budget
        self._results: dict[frozenset[str], list[BadScore]] = {}

    def find_bad_scores(self, estimators: Mapping[str, Estimator] | None) -> list[BadScore]:
        """The bad scores among those that these estimators use."""
        scored, pathwise = _classify_sites(self._problem, Overrides(estimators))
        if any(site.is_lifted for site in self._problem.sites.values()):  # central differences need no score
            return []
        if all(_is_exact(self._problem.sites[name].distribution) for name in scored):
            return []
        return [bad for bad in self.find_bad_scores_given_pathwise(pathwise) if bad.site in scored]

    def find_bad_scores_given_pathwise(self, pathwise: Collection[str]) -> list[BadScore]:
        """The bad scores if these sites are pathwise, which brings derivatives to the parameters of later sites."""
        pathwise = frozenset(pathwise)
        if pathwise not in self._results:
            self._results[pathwise] = self._test_scores(pathwise)
        return self._results[pathwise]

    def _test_scores(self, pathwise: Collection[str]) -> list[BadScore]:
        problem, bad_scores = self._problem, {}
        tested = [
            name for name, site in problem.sites.items() if not (name in pathwise or _is_exact(site.distribution))
        ]
        if not tested:
            return []
        # Each site keeps its sample plate, since a cost such as gd.iwae may name it.
        estimators = {
            name: _make_on_same_plate(site.estimator, Pathwise if name in pathwise else Score)
            for name, site in problem.sites.items()
        }
        totals = _make_score_totals(problem.program, Overrides(estimators), tested)
        for order in range(1, problem.order + 1):
            derivative = problem.differentiate(totals, order)
            for index, name in enumerate(tested):
                moments = derivative.of_part(index).moments(problem.score_key, self._budget.split_evenly(len(tested)))
                if (
                    name not in bad_scores
                    and (max_z := _find_significant_z(moments, len(tested) * problem.order)) is not None
                ):
                    bad_scores[name] = BadScore(name, order, max_z)
        return list(bad_scores.values())


def _is_exact(distribution: Distribution) -> bool:
    """Whether its score is correct for all parameters. Testing it could only mistake a rare outcome for a bias."""
    exact = Bernoulli, Categorical, OneHot, Subset, Ranking
    return type(distribution) in exact and distribution._parameter_names() == ["logits"]


def _make_on_same_plate(estimator: Estimator, kind: type[Pathwise] | type[Score]) -> Estimator:
    if estimator.plate is None or (estimator.k is None and kind is Pathwise):
        return kind(1)
    return kind(estimator.k, plate=estimator.plate)  # type: ignore[arg-type]


def _classify_sites(problem: Problem, overrides: Overrides) -> tuple[set[str], set[str]]:
    """The sites whose estimators give a score, and those whose true samples carry the derivative in its place."""
    scored, pathwise = set(), set()

    def classify_sites(args: Any, kwargs: Any) -> None:
        for site in bind_program(problem.program, args, kwargs, overrides, has_data=True)[1].sites:
            if site.score is not None:
                scored.add(site.name)
            elif site.pathwise and problem.sites[site.name].distribution.reparameterised:
                pathwise.add(site.name)

    stage_function(classify_sites)(problem.args, add_default_context(problem.program, problem.args, problem.kwargs))
    return scored, pathwise


def _make_score_totals(program: Callable[..., Any], overrides: Overrides, names: list[str]) -> Callable[..., jax.Array]:
    """A function like a loss that gives, for each named site, the sum of box(score) over its rows, samples and steps.

    Each term is the estimate of a cost that is always 1, so its derivatives of every order have mean zero.
    """

    def totals(args: Any, kwargs: Any, key: jax.Array) -> jax.Array:
        plan = make_plan(program, args, kwargs, overrides, has_data=True)
        with evaluate(plan, key) as evaluation:
            scores = {plan.program.sites[index].name: score.array for index, score in evaluation.scores.items()}
        return jnp.stack([(box(scores[name]) - 1).sum().astype(float) for name in names])

    return make_entry_point(program, totals)


def _find_significant_z(moments: Moments, tests: int) -> float | None:
    """The mean's largest distance from zero in standard errors, or `None` if chance explains it."""
    if moments.draws > 1:
        # A nearly certain site scores a tiny constant at every sample. A rare outcome with a score near 1 balances it.
        moments = dataclasses.replace(moments, max_magnitude=max(moments.max_magnitude, 1.0))
    zero = np.zeros_like(moments.mean)
    result = compare_means(moments, Moments(1, zero, zero, 0.0, 0.0), FALSE_ALARM_RATE / tests)
    return None if result.passed else result.max_z
