"""Which estimator is best for each site of a program."""

import copy
import dataclasses
import inspect
import math
import numbers
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError, EstimatorError, PlateError
from gradice.core.pytrees import is_traced
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.moments import Moments, compare_means, compute_moments
from gradice.diagnostics.problem import FEWEST_DRAWS, LARGEST_FOOTPRINT, Derivative, Problem
from gradice.diagnostics.progress import show_progress
from gradice.diagnostics.reference import find_reference
from gradice.diagnostics.scores import ScoreTest
from gradice.diagnostics.table import Comparison, ComparisonRow
from gradice.estimators.base import Estimator
from gradice.estimators.score_function.score import Score
from gradice.language.sites import check_estimator
from gradice.methods.catalog import list_applicable, list_applicable_with_log_prob
from gradice.programs.overrides import make_unknown_site_error, matches_site
from gradice.programs.survey import SiteSummary
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import Variable
from gradice.variables.trees.filters import Filter

_WORK_BYTES = 1e10  # bytes of intermediate values over all samples of a row, which is a few seconds on a CPU
_DEFAULT_SECONDS = 60.0
_GRACE_SECONDS = 0.1  # a row that has been compiled may always draw for this long


def compare(
    program: Callable[..., Any],
    *args: Any,
    key: jax.Array,
    estimators: Mapping[str, Sequence[Estimator | None]] | None = None,
    draws: int | None = None,
    seconds: float | None = None,
    wrt: Filter | None = None,
    kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Comparison:
    """Measures the bias, variance and time of the gradient under each estimator, at these arguments.

    Sites are optimized one at a time. Each tries its candidates while the earlier sites use their best and the later
    ones an unbiased choice, so the work is the sum of the lists' lengths and not their product. Bias is measured as in
    `gd.check`. Memory does not grow with `draws`. Nothing is fitted, and every variable keeps its value.

    Args:
        program: A function that samples and adds costs.
        *args: Its arguments. The first is differentiated.
        key: A JAX random key.
        estimators: The candidates for each site. The sites that one glob matches change together, and those that are
            left out keep the program's choice. `None` among the candidates is that choice, or the default. By
            default each site tries its own and every built-in one that applies.
        draws: The number of gradients for each row. By default from 100 for a large program to 4,000 for a small one.
        seconds: The time limit, or `math.inf` for none. Rows get fewer samples to fit, and a candidate that does not
            fit is reported as such. By default it is 60, or without a limit if `draws` is given.
        wrt: A filter for the variables to differentiate, as in `gd.grad`.
        kwargs: The program's keyword arguments.
        progress: Whether to show a progress bar in a terminal or a notebook.

    Returns:
        A row for each candidate. Print it for a table, and pass its `.best` as `estimators=`.
    """
    count = None if draws is None else as_count(draws, "draws", minimum=2)
    budget = SamplingBudget(count, _WORK_BYTES, min_count=100, max_count=4000).limit_seconds(
        _as_seconds(seconds, count)
    )
    problem = Problem("gd.compare", program, args, kwargs, wrt, key)
    sites = problem.sites
    groups = _make_site_groups(sites, estimators)
    total = 1 + sum(len(group.candidates) for group in groups)
    rows: list[ComparisonRow] = []
    best: dict[str, Estimator] = {}

    with show_progress(progress) as report:
        first = SamplingBudget(count, 4 * _WORK_BYTES, min_count=400, max_count=20_000).limit_seconds(
            budget.remaining_seconds / 4
        )
        reference = find_reference(
            problem, ScoreTest(problem, first.split_evenly(2)), first, lambda done: report("reference", done / total)
        )
        ordinary = problem.derivative(dict.fromkeys(sites, Score())).footprint
        benchmark = _Benchmark(problem, reference.moments, budget, max(LARGEST_FOOTPRINT, 4 * ordinary))
        own = {name: sites[name].estimator for group in groups for name in group.sites}
        overrides = benchmark.choose_initial_overrides(own, remaining_count=total)
        for group in groups:
            tried: list[ComparisonRow] = []
            for estimator in group.candidates:
                done = 1 + len(rows) + len(tried)
                report(f"{group.name}: {group.format_label(estimator)}", done / total)
                tried.append(benchmark.measure_row(group, estimator, overrides, remaining_count=total - done))
            tried.sort(key=lambda row: (row.reason is not None, not row.unbiased, row.variance_seconds, row.seconds))
            rows += tried
            if tried[0].unbiased:
                overrides = group.apply_candidate(tried[0].estimator, overrides)
                if tried[0].estimator is not None:
                    best[group.name] = tried[0].estimator
    return Comparison(tuple(rows), best, reference.kind)


def _as_seconds(seconds: Any, draws: int | None) -> float:
    if seconds is None:
        return _DEFAULT_SECONDS if draws is None else math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"seconds must be a positive number, or math.inf for no limit, not {seconds!r}.")
    return float(seconds)


@dataclasses.dataclass(frozen=True)
class _SiteGroup:
    """Sites that change together. The candidate `None` is the program's choice, of which `own` is a placeholder."""

    name: str
    sites: list[str]
    own: Estimator
    candidates: Sequence[Estimator | None]
    is_default: bool

    def format_label(self, candidate: Estimator | None) -> str:
        if candidate is None and self.is_default:
            return "the default"
        return f"the program's {type(self.own).__name__}" if candidate is None else _format_constructor(candidate)

    def apply_candidate(self, candidate: Estimator | None, overrides: Mapping[str, Estimator]) -> dict[str, Estimator]:
        """The overrides `overrides`, with `candidate` at these sites."""
        others = {name: estimator for name, estimator in overrides.items() if name not in self.sites}
        return others if candidate is None else others | dict.fromkeys(self.sites, candidate)


def _format_constructor(estimator: Estimator) -> str:
    """The call that makes `estimator`, without what it has learned, or default arguments other than a k above 1."""

    def format_value(value: Any) -> str:
        return type(value).__name__ if isinstance(value, Module) else str(value) if is_traced(value) else repr(value)

    defaults = {name: format_value(p.default) for name, p in inspect.signature(type(estimator)).parameters.items()}
    defaults["k"] = "None" if defaults.get("k") == "None" else "1"
    given = {name: format_value(value) for name, value in vars(estimator).items() if not isinstance(value, Variable)}
    shown = (f"{name}={value}" for name, value in given.items() if defaults.get(name, value) != value)
    return f"{type(estimator).__name__}({', '.join(shown)})"


def _make_site_groups(sites: Mapping[str, SiteSummary], estimators: Any) -> list[_SiteGroup]:
    if not sites:
        raise ArgumentError("gd.compare found no gd.sample outside gd.marginalize, so there is no estimator to choose.")
    if estimators is None:
        return [
            _SiteGroup(name, [name], site.estimator, _list_default_candidates(site), site.is_default)
            for name, site in sites.items()
        ]
    if not isinstance(estimators, Mapping) or not estimators:
        raise ArgumentError(
            f"estimators must map sites to their candidates, as in {{{next(iter(sites))!r}: [gd.Score(k=2), ...]}}."
        )
    groups = []
    for pattern, given in estimators.items():
        matched = [name for name in sites if matches_site(name, str(pattern))]
        if not matched:
            raise make_unknown_site_error("estimators", pattern, sites)
        candidates = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        if not candidates:
            raise ArgumentError(f"There are no candidates for {pattern!r}. List some, or leave the site out.")
        for candidate in filter(None, candidates):
            check_estimator(candidate, f"A candidate for {pattern!r}")
        groups.append(
            _SiteGroup(pattern, matched, sites[matched[0]].estimator, candidates, sites[matched[0]].is_default)
        )
    return groups


def _list_default_candidates(site: SiteSummary) -> list[Estimator | None]:
    further = list_applicable_with_log_prob(site.distribution) if site.with_log_prob else []
    if site.is_default and site.estimator.scores_plainly:  # the compiler may add terms to it
        return [None, *list_applicable(site.distribution), *further]
    others = [
        estimator
        for estimator in list_applicable(site.distribution) + further
        if repr(estimator) != repr(site.estimator)
    ]
    # A placeholder without arrays is as good as the original.
    return [None if jax.tree.leaves(site.estimator) else site.estimator, *others]


class _BudgetExceededError(Exception):
    """A candidate does not fit the memory or the time."""


@dataclasses.dataclass(frozen=True)
class _Benchmark:
    """Measures choices of estimators against one reference."""

    problem: Problem
    reference: Moments
    budget: SamplingBudget
    max_footprint: int

    def choose_initial_overrides(self, own: Mapping[str, Estimator], remaining_count: int) -> dict[str, Estimator]:
        """Overrides that leave the compared sites unbiased, since a bias at one would show in the rows of all."""
        if len(own) == 1:
            return {}
        overrides: dict[str, Estimator] = {name: Score() for name, estimator in own.items() if not estimator.unbiased}
        try:
            if compare_means(self._measure_gradient(overrides, remaining_count)[0], self.reference).passed:
                return overrides
        except (EstimatorError, PlateError, _BudgetExceededError):
            pass
        return dict.fromkeys(own, Score())

    def measure_row(
        self, group: _SiteGroup, estimator: Estimator | None, overrides: Mapping[str, Estimator], remaining_count: int
    ) -> ComparisonRow:
        row = ComparisonRow(group.name, group.format_label(estimator), estimator)
        try:
            moments, seconds = self._measure_gradient(group.apply_candidate(estimator, overrides), remaining_count)
        except (EstimatorError, PlateError, _BudgetExceededError) as error:
            own_plate = f"{group.name}/samples"
            if isinstance(error, PlateError) and estimator is not None and estimator.plate not in (None, own_plate):
                # Other sites may have given the shared plate another size.
                moved = copy.copy(estimator)
                moved.plate = own_plate
                if (retried := self.measure_row(group, moved, overrides, remaining_count)).reason is None:
                    return retried
            return dataclasses.replace(row, reason=str(error))
        if not moments.is_finite:
            failed_checks = self.problem.faults(
                group.apply_candidate(estimator, overrides), self.problem.key, moments.draws
            )
            return dataclasses.replace(
                row, reason=" ".join(["Some of its gradients were infinite or NaN.", *failed_checks])
            )
        result = compare_means(moments, self.reference)
        return dataclasses.replace(
            row,
            unbiased=(group.own if estimator is None else estimator).unbiased and result.passed,
            bias=result.bias,
            bias_seen=not result.passed,
            variance=float(moments.variance.mean()),
            seconds=seconds,
            bias_interval=result.bias_interval,
            draws=moments.draws,
        )

    def _measure_gradient(self, estimators: Mapping[str, Estimator], remaining_count: int) -> tuple[Moments, float]:
        """The moments of the gradient, and the seconds for one. `remaining_count` measurements share the time."""
        if self.budget.remaining_seconds <= 0:
            raise _BudgetExceededError(
                "It was not tried, because the time ran out. Raise seconds=, or list fewer candidates."
            )
        derivative = self.problem.derivative(estimators)
        if derivative.footprint > self.max_footprint:
            raise _BudgetExceededError(f"One gradient would compute {derivative.footprint / 2**30:.1f} GiB of values.")
        times: list[float] = []
        moments = compute_moments(
            self._iter_timed_samples(derivative, remaining_count, times), random=derivative.random, eps=derivative.eps
        )
        return moments, statistics.median(times[1:])  # the first includes compilation

    def _iter_timed_samples(
        self, derivative: Derivative, remaining_count: int, times: list[float]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        # One at a time, as in training. A vmap would compute what precedes the first site only once.
        draw = jax.jit(derivative.draw)
        spare = max(self.budget.remaining_seconds * min(2 / remaining_count, 1), _GRACE_SECONDS)
        share = self.budget.limit_seconds(self.budget.remaining_seconds / remaining_count)
        for index in range(self.budget.draws(derivative.footprint) if derivative.random else FEWEST_DRAWS):
            if index >= (FEWEST_DRAWS if derivative.random else 2) and share.remaining_seconds < 0:
                return
            # The fewest samples that give a variance may overrun this row's share, but only by as much again.
            if derivative.random and 2 <= index < FEWEST_DRAWS and (FEWEST_DRAWS - index) * min(times) > spare:
                raise _BudgetExceededError("Its gradients are too slow to measure in the time. Raise seconds=.")
            start = time.perf_counter()
            loss, entries = jax.block_until_ready(draw(derivative.inputs, self.problem.key, index))
            times.append(time.perf_counter() - start)
            yield np.asarray(loss)[None], np.asarray(entries)[None]
