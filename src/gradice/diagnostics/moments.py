"""Running moments of a random vector, and the test of whether two vectors have one mean."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

FALSE_ALARM_RATE = 0.002
_POWER_Z = 2.0  # a bias this many standard errors beyond the threshold is caught 97.7% of the time


@dataclass(frozen=True)
class Moments:
    """A summary of samples of a vector, in float64.

    Attributes:
        draws: Their number.
        mean: `(entries,)`.
        variance: Of one sample, `(entries,)`.
        max_magnitude: The largest magnitude of any entry of any sample, or zero if the vector is known not to be
            random.
        rounding: How far floating point alone may have moved an entry.
    """

    draws: int
    mean: np.ndarray
    variance: np.ndarray
    max_magnitude: float
    rounding: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.mean).all())


def compute_moments(batches: Iterable[tuple[np.ndarray, np.ndarray]], *, random: bool, eps: float) -> Moments:
    """Merges batches of losses `(n,)` and derivatives `(n, entries)`, one at a time (Chan et al. 1979)."""
    count, reach, loss = 0, 0.0, 0.0
    mean = squares = np.zeros(())
    with np.errstate(invalid="ignore"):  # `is_finite` reports it
        for losses, batch in batches:
            n = len(batch)
            own_mean = batch.mean(0, dtype=np.float64)
            shift = own_mean - mean
            squares = squares + shift**2 * (count * n / (count + n))
            if n > 1:
                squares += np.square(batch - own_mean).sum(0)
            count += n
            mean = mean + shift * (n / count)
            reach = max(reach, float(np.abs(batch).max()))
            loss = max(loss, float(np.median(np.abs(losses))))
    # Sums lose digits in proportion to their result, and a derivative that cancels to zero in proportion to the loss.
    rounding = math.sqrt(eps) / 4 * float(np.abs(mean).max()) + 4 * eps * (loss if math.isfinite(loss) else 0.0)
    return Moments(count, mean, squares / max(count - 1, 1), reach if random else 0.0, rounding)


@dataclass(frozen=True)
class MeanTestResult:
    """The outcome of `compare_means`.

    Attributes:
        max_z: The largest difference, in standard errors.
        threshold: The `max_z` that chance alone exceeds at the rate of false alarms.
        detectable: For each entry, `(entries,)`, the smallest difference that would very likely have been caught.
        bias: The norm of the difference, less what noise explains, over the norm of the reference.
        bias_interval: Bounds that hold the true value of that ratio with a confidence of about 95% or more.
    """

    max_z: float
    threshold: float
    detectable: np.ndarray
    bias: float
    bias_interval: tuple[float, float]

    @property
    def passed(self) -> bool:
        return self.max_z <= self.threshold


def compare_means(estimate: Moments, reference: Moments, false_alarm_rate: float = FALSE_ALARM_RATE) -> MeanTestResult:
    """A z-test for each entry, with Bonferroni's correction for their number.

    Gradient estimates are skewed, and an entry may owe its mean to an outcome too rare to have been drawn, which
    leaves its sample variance too small. So, as in Wilson's interval for a proportion, each variance is taken as if
    threshold² more samples had come out as large as the largest seen.
    """
    threshold = -NormalDist().inv_cdf(false_alarm_rate / (2 * estimate.mean.size))
    if not estimate.is_finite:
        return MeanTestResult(math.inf, threshold, np.full(estimate.mean.shape, np.nan), math.nan, (0.0, math.inf))
    noise = estimate.variance / estimate.draws + reference.variance / reference.draws
    allowance = sum(
        (threshold * side.max_magnitude / side.draws) ** 2 + side.rounding**2 for side in (estimate, reference)
    )
    error = np.sqrt(noise + allowance)
    difference = estimate.mean - reference.mean
    z = np.divide(np.abs(difference), error, out=np.zeros_like(error), where=error != 0)
    excess = max(float(np.sum(difference**2 - noise)), 0.0)
    bias = compute_ratio(math.sqrt(excess), float(np.linalg.norm(reference.mean))) if excess else 0.0

    # However its entries are correlated, Gaussian noise is longer than twice its root mean square under 5% of the time.
    distance, slack = float(np.linalg.norm(difference)), 2 * math.sqrt(noise.sum() + allowance)
    size, size_slack = float(np.linalg.norm(reference.mean)), 2 * math.sqrt(reference.variance.sum() / reference.draws)
    # Among many entries that is loose, and the few that fail the test give the better lower bound.
    least = max(distance - slack, float(np.linalg.norm(np.maximum(np.abs(difference) - threshold * error, 0))))
    interval = (
        compute_ratio(least, size + size_slack) if least else 0.0,
        compute_ratio(distance + slack, size - size_slack),
    )
    return MeanTestResult(float(z.max()), threshold, (threshold + _POWER_Z) * error, bias, interval)


def compute_ratio(value: float, scale: float) -> float:
    return value / scale if scale > 0 else math.inf
