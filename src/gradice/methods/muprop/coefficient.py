"""The coefficient of a control variate, and a trainer's record of whether that reduces variance."""

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import safe_divide
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import StateVar

_MAX_OTHER_COUNT = 15
_MIN_GAIN, _GAIN_RATE, _PROBE_PERIOD = 0.2, 0.125, 32


def compute_coefficients(costs: jax.Array, controls: jax.Array) -> jax.Array:
    """For each of k samples, 1 if subtracting the `controls` lowers the variance of the other samples' `costs`, else 0.

    Both arrays are `(k, n)`. A coefficient never reads its own sample, since that would bias the gradient. A fitted
    coefficient would be worse: from a few samples of a chaotic system, its variance is unbounded.
    """
    count = len(costs)
    others = (np.arange(count)[:, None] + np.arange(1, min(count, 1 + _MAX_OTHER_COUNT))) % count
    before, after = (jax.vmap(_sum_squares)(x[others]) for x in (costs, costs - controls))
    return (after < before).astype(costs.dtype)


def compute_gain(costs: jax.Array, controls: jax.Array) -> jax.Array:
    """The share of the variance of `costs` that subtracting `controls` removes, clipped to [0, 1]."""
    before, after = _sum_squares(costs), _sum_squares(costs - controls)
    return jnp.clip(jnp.nan_to_num(safe_divide(before - after, before)), 0, 1)


def _sum_squares(samples: jax.Array) -> jax.Array:
    return ((samples - samples.mean(0, keepdims=True)) ** 2).sum()


class GainTracker(Module):
    """Lets a trainer skip a control variate while it has not helped in earlier steps, but for a periodic probe."""

    def __init__(self) -> None:
        self.gain = StateVar(jnp.ones((), jnp.float32))
        self.skipped_count = StateVar(jnp.zeros((), jnp.int32))

    def is_due(self) -> jax.Array:
        return (self.gain.value > _MIN_GAIN) | (self.skipped_count.value >= _PROBE_PERIOD - 1)

    def update(self, gain: jax.Array) -> None:
        """Records a step. `gain` counts only if the control variate was due."""
        is_due, average = self.is_due(), self.gain.value
        self.gain.assign(jnp.where(is_due, average + _GAIN_RATE * (gain.astype(average.dtype) - average), average))
        self.skipped_count.assign(jnp.where(is_due, 0, self.skipped_count.value + 1))
