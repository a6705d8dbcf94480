"""Whether a program's estimated derivative is unbiased."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError, EstimatorError
from gradice.core.text import escape_unprintable
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.moments import Moments, compare_means, compute_ratio
from gradice.diagnostics.problem import Problem
from gradice.diagnostics.progress import show_progress
from gradice.diagnostics.reference import DESCRIPTIONS, find_reference
from gradice.diagnostics.scores import ScoreTest
from gradice.estimators.base import Estimator
from gradice.variables.trees.filters import Filter

_WORK_BYTES = 1e11  # bytes of intermediate values over all samples, which is some tens of seconds on a CPU
_MIN_EVENT_COUNT = 10


@dataclass(frozen=True, repr=False, eq=False)
class CheckResult:
    """What `gd.check` found. It is true if no bias was found, so `assert gd.check(...)` makes a test.

    The pytrees hold NumPy arrays of float64, and are shaped like the gradient. At second order they are shaped like
    the result of `jax.hessian`, or, beyond 32 parameters, like the Hessian's product with `direction`.

    Attributes:
        exact: The reference derivative, a pytree. It is itself an estimate unless `reference` is `"enumeration"`.
        mean: The mean of the estimates, a pytree.
        variance: The variance of one estimate, a pytree.
        max_z: The largest difference between `mean` and `exact`, in standard errors of both together.
        threshold: The largest `max_z` that passes. It rises with the number of entries.
        detectable: For each entry, the smallest bias that would almost surely have been found, a pytree.
        detectable_bias: That of the largest entry, as a fraction of that entry. A pass says nothing of a smaller bias.
        reference: `"enumeration"`, `"differences"`, `"score"` or `"pathwise"`. It is `"none"` if a bad score was found
            and no reference is sound. Then `exact`, `max_z` and the detectable biases are NaN.
        draws: The number of estimates, which is 1 if they are not random.
        order: 1 for the gradient, 2 for the Hessian.
        direction: The random signs that a large Hessian was multiplied by, a pytree; otherwise `None`.
        bad_scores: A message for each site whose estimator uses a score that does not have mean zero.
        faults: If some estimates were NaN, the messages of `aux.faults` that were true.
    """

    exact: Any
    mean: Any
    variance: Any
    max_z: float
    threshold: float
    detectable: Any
    detectable_bias: float
    reference: str
    draws: int
    order: int
    direction: Any
    bad_scores: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()

    @property
    def unbiased(self) -> bool:
        """Whether no entry showed a bias, and no bad score was found."""
        return self.max_z <= self.threshold and not self.bad_scores

    def __bool__(self) -> bool:
        return self.unbiased

    def __repr__(self) -> str:
        return "\n".join([self._format_summary(), *map(escape_unprintable, (*self.faults, *self.bad_scores))])

    def _format_summary(self) -> str:
        what = "gradient" if self.order == 1 else "Hessian" + " along one direction" * (self.direction is not None)
        if self.reference == "none":
            return f"Biased {what}, for the reason below. There is no sound reference to measure the bias against."
        against = DESCRIPTIONS[self.reference]
        if math.isinf(self.max_z):
            return f"Some estimates of the {what} are infinite or NaN, though {against} is finite."
        if not self.unbiased and self.max_z <= self.threshold:
            return f"Biased {what}, for the reason below, though the bias is too small to show against {against}."
        if not self.unbiased:
            power = ""
        elif self.detectable_bias < 1:
            power = f" A bias of {100 * self.detectable_bias:.2g}% in the largest entry would have shown."
        else:
            least = max(leaf.max(initial=0) for leaf in jax.tree.leaves(self.detectable))
            power = f" The {what} is itself within the noise: only a bias of {least:.2g} would surely have shown."
        sample = f"over {self.draws:,} samples" if self.draws > 1 else "for an estimate that is not random,"
        return (
            f"{'No bias found in the' if self.unbiased else 'Biased'} {what}: max z is {self.max_z:.1f}, where "
            f"{self.threshold:.1f} is the limit, {sample} against {against}.{power}"
        )


def check(
    program: Callable[..., Any],
    *args: Any,
    key: jax.Array,
    estimators: Mapping[str, Estimator] | None = None,
    order: int = 1,
    draws: int | None = None,
    wrt: Filter | None = None,
    kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> CheckResult:
    """Tests whether the derivative of `gd.expectation(program)` is unbiased, at these arguments.

    The reference is exact enumeration where that is feasible. Otherwise it is central differences if the gradient rests
    on a lifted sampler or a split threshold, and else `Score` with 8 samples at every site. The test allows for the
    reference's own error. One more test needs no reference: that each site's score has mean zero. A site that fails
    it gets another estimator in the reference. A program that cannot be judged raises an `EstimatorError`.

    An unbiased estimator fails in well under 1% of runs, whatever the number of parameters.
    Memory does not grow with `draws`. Nothing is fitted, and every variable keeps its value.

    Args:
        program: A function that samples and adds costs.
        *args: Its arguments. The first is differentiated.
        key: A JAX random key.
        estimators: Overrides the program's choices, as in `gd.expectation`.
        order: 1 for the gradient, 2 for the Hessian.
        draws: How many estimates to average. By default from 1,000 for a large program to 100,000 for a small one.
        wrt: A filter for the variables to differentiate, as in `gd.grad`.
        kwargs: The program's keyword arguments.
        progress: Whether to show a progress bar in a terminal or a notebook.

    Returns:
        The result and its evidence. Print it for a summary.
    """
    if as_count(order, "order") > 2:
        raise ArgumentError(f"order must be 1, for the gradient, or 2, for the Hessian, not {order}.")
    count = None if draws is None else as_count(draws, "draws", minimum=2)
    problem = Problem("gd.check", program, args, kwargs, wrt, key, order)
    derivative = problem.derivative(estimators)
    budget = SamplingBudget(count, _WORK_BYTES, min_count=1000, max_count=100_000)

    with show_progress(progress) as report:
        report("scores", 0)
        scores = ScoreTest(problem, budget)
        # A score that is not finite shows in the estimate itself, and may have come from any site.
        bad_scores = tuple(str(bad) for bad in scores.find_bad_scores(estimators) if math.isfinite(bad.max_z))
        try:
            true_derivative = find_reference(problem, scores, budget, lambda done: report("reference", done / 2))
        except EstimatorError:
            if not bad_scores:  # which prove a bias without a reference
                raise
            true_derivative = None
        estimate = derivative.moments(problem.key, budget, lambda done: report("samples", (1 + done) / 2))
    unknown = np.full_like(estimate.mean, np.nan)
    reference = true_derivative.moments if true_derivative else Moments(1, unknown, unknown, 0.0, 0.0)
    result = compare_means(estimate, reference)
    if true_derivative and true_derivative.kind == "differences" and estimate.is_finite:
        _check_has_power(estimate, reference)
    largest = np.abs(reference.mean).argmax()
    size = estimate.mean.size
    is_full_hessian = order == 2 and derivative.rows**2 == size

    def unravel(entries: np.ndarray) -> Any:
        if not is_full_hessian:
            return _unravel_last_axis(entries, derivative.gradient)
        rows = _unravel_last_axis(entries.reshape(derivative.rows, -1).T, derivative.gradient)
        return jax.tree.map(lambda block: _unravel_last_axis(np.moveaxis(block, 0, -1), derivative.gradient), rows)

    return CheckResult(
        exact=unravel(reference.mean),
        mean=unravel(estimate.mean),
        variance=unravel(estimate.variance),
        max_z=result.max_z,
        threshold=result.threshold,
        detectable=unravel(result.detectable),
        detectable_bias=compute_ratio(float(result.detectable[largest]), abs(float(reference.mean[largest]))),
        reference=true_derivative.kind if true_derivative else "none",
        draws=estimate.draws,
        order=order,
        direction=unravel(np.asarray(problem.direction(size), float)) if order == 2 and not is_full_hessian else None,
        bad_scores=bad_scores,
        faults=() if estimate.is_finite else tuple(problem.faults(estimators, problem.key, estimate.draws)),
    )


def _check_has_power(estimate: Moments, differences: Moments) -> None:
    """Rejects differences that rest on a few runs, or whose error exceeds both the gradient and one estimate's."""
    error = math.sqrt(differences.variance.sum() / differences.draws)
    size = max(float(np.linalg.norm(estimate.mean)), math.sqrt(estimate.variance.sum()))
    squares = differences.draws * (differences.variance + differences.mean**2).sum()
    is_sparse = squares <= min(_MIN_EVENT_COUNT, differences.draws / 2) * differences.max_magnitude**2
    if size > 0 and (error > size or is_sparse):
        raise EstimatorError(
            f"Central differences are too noisy here, with {differences.draws:,} samples, and would hide any bias. "
            "Raise draws=, or check at parameters that are farther from zero, since the step is 2% of each."
        )


def _unravel_last_axis(array: np.ndarray, like: Any) -> Any:
    """Splits the last axis of `array` into a pytree with the shapes of `like`."""
    leaves, treedef = jax.tree.flatten(like)
    parts = np.split(array, list(itertools.accumulate(leaf.size for leaf in leaves))[:-1], axis=-1)
    unravel = [part.reshape(array.shape[:-1] + leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(treedef, unravel)
