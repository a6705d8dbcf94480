"""Turns the samples that reach a cost into its factors: box(Σ scores)."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradice.engine.ir.axes import Axis
from gradice.engine.ir.dependence import Dependency
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.tensors import Tensor, add_tensors, lift, map_pointwise

# In a step's own units, a cost after the scan is divided by discountᵗ. Below this it is left out of baselines.
_MIN_DISCOUNT = 1e-20


class Discount(NamedTuple):
    """A scan's discount, and its power at each step."""

    rate: Tensor
    powers: Tensor


class Credit:
    """Sums scores over the rows and steps that reach a cost. Partial sums are shared.

    Args:
        scores: By site, over all the site's axes.
        starts: By scan, the steps at which a new episode begins. No sample reaches across one.
        factor: Turns a sum of scores into a factor.
        discounts: Given these, a cost's discount is applied here, counted from the step of each sample. The derivative
            by a score is then the cost-to-go in that step's units, which does not underflow in a long scan.
    """

    def __init__(
        self,
        analysis: Analysis,
        scores: Mapping[int, Tensor],
        starts: Mapping[Axis, Tensor],
        factor: Callable[[jax.Array], jax.Array],
        discounts: Mapping[Axis, Discount] | None = None,
    ) -> None:
        self._analysis, self._scores, self._starts, self._factor = analysis, scores, starts, factor
        self._discounts = discounts or {}
        self._sums: dict[tuple[Tensor | None, Dependency, frozenset[Axis]], Tensor] = {}
        self._boxes: dict[Tensor, Tensor] = {}

    def factors(self, deps: Iterable[Dependency], axes: frozenset[Axis]) -> list[Tensor]:
        """The factors of a cost over `axes`. Scores over different axes stay apart, for the contraction's sake."""
        times = axes.intersection(self._discounts)
        sums: dict[frozenset[Axis], Tensor] = {}
        for dep in deps:
            if dep.site in self._scores:
                group = self._analysis.get_dependency_axes(dep)
                earlier = sums.get(group)
                if (earlier, dep, times) not in self._sums:
                    self._sums[earlier, dep, times] = add_tensors([*filter(None, [earlier]), self._score(dep, times)])
                sums[group] = self._sums[earlier, dep, times]
        for score in sums.values():
            if score not in self._boxes:
                self._boxes[score] = score.map(self._factor)
        return [self._boxes[score] for score in sums.values()]

    def _score(self, dep: Dependency, times: frozenset[Axis]) -> Tensor:
        score, scans = self._scores[dep.site], self._analysis.program.sites[dep.site].times
        pairs = list(zip(scans, dep.lags, strict=True))
        # Finished scans go first, from the inside out, since a discount may vary over the steps and rows around it.
        for axis, lags in reversed(pairs[dep.running :]):
            powers = self._discounts[axis].powers.join(axis) if axis in self._discounts else None
            score = lift(functools.partial(_sum_at_end, lags), score.join(axis), powers)
        score = score.reduce(dep.mixed)
        for axis, lags in pairs[: dep.running]:
            if lags != 1:
                rate = self._discounts[axis].rate if axis in self._discounts else None
                starts = self._starts[axis].join(axis) if axis in self._starts else None
                score = lift(functools.partial(_sum_lagged, lags), score.join(axis), rate, starts).split(axis)
        for axis in times.difference(scans[: dep.running]):
            score = map_pointwise(jnp.multiply, score, self._discounts[axis].powers)
        return score


def _sum_lagged(lags: int, scores: jax.Array, discount: jax.Array | None, starts: jax.Array | None) -> jax.Array:
    """For each t, Σ discountⁿ · scores[t − n] over the lags n that stay within the episode."""

    def shifted(x: jax.Array, lag: int) -> jax.Array:
        lag = min(lag, len(x))
        return jnp.pad(x[: len(x) - lag], (lag, 0))

    def delayed(x: jax.Array, lag: int) -> jax.Array:
        x = shifted(x, lag) * (1 if discount is None else discount**lag)
        if starts is None or not lag:
            return x
        return jnp.where(functools.reduce(jnp.logical_or, (shifted(starts, n) for n in range(lag))), 0, x)

    tail = (~lags).bit_length() if lags < 0 else lags.bit_length()
    result = sum((delayed(scores, lag) for lag in range(tail) if lags >> lag & 1), jnp.zeros_like(scores))
    return result + delayed(_accumulate(scores, discount, starts), tail) if lags < 0 else result


def _accumulate(scores: jax.Array, discount: jax.Array | None, starts: jax.Array | None) -> jax.Array:
    def step(so_far: jax.Array, x: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        score, start = x
        so_far = so_far if start is None else jnp.where(start, 0, so_far)
        so_far = score + (so_far if discount is None else discount.astype(score.dtype) * so_far)
        return so_far, so_far

    return jax.lax.scan(step, jnp.zeros((), scores.dtype), (scores, starts))[1]


def _sum_at_end(lags: int, scores: jax.Array, powers: jax.Array | None) -> jax.Array:
    """Σ scores[t] / powers[t] over the steps t that lie one of the lags before the last."""
    steps = len(scores)
    bits = (lags & ((1 << steps) - 1)).to_bytes(steps // 8 + 1, "little")
    reached = np.unpackbits(np.frombuffer(bits, np.uint8), count=steps, bitorder="little")[::-1].astype(bool)
    if powers is not None:
        scores = scores / jnp.where(powers < _MIN_DISCOUNT, jnp.inf, powers)
    return (scores if reached.all() else jnp.where(reached, scores, 0)).sum()
