"""A baseline that remembers earlier costs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradice.core.checks import as_fraction
from gradice.estimators.baselines.base import Baseline
from gradice.estimators.draws import Downstream
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import StateVar


class MovingAverage(Baseline, Module):
    """An exponential average of the cost in earlier estimates (Williams 1992).

    Make it an attribute of the model, so that it lasts from step to step and is saved with it. It is not updated in
    `eval()`, nor by a cost that is infinite or NaN.

    Args:
        decay: The share of the average that each estimate keeps, from 0 up to but not including 1.

    Attributes:
        mean: The average, a scalar `StateVar`. It is corrected for its start at zero, as in Adam.
        mass: The total weight of the costs seen so far, a scalar `StateVar` that rises from 0 towards 1.
    """

    decay: float
    mean: StateVar
    mass: StateVar

    def __init__(self, decay: float = 0.99) -> None:
        self.decay = as_fraction(decay, "MovingAverage's decay")
        self.mean = StateVar(jnp.zeros(()))
        self.mass = StateVar(jnp.zeros(()))

    def advantage(self, costs: Downstream) -> jax.Array:
        return costs.value - self.mean.value

    @property
    def observer(self) -> Callable[[jax.Array], None] | None:
        return self._observe if self.training else None

    def _observe(self, cost: jax.Array) -> None:
        mean, mass = self.mean.value, self.mass.value
        new_mass = self.decay * mass + (1 - self.decay)
        new_mean = mean + (1 - self.decay) / new_mass * (cost.astype(mean.dtype) - mean)
        self.mean.assign(jnp.where(jnp.isfinite(cost), new_mean, mean))
        self.mass.assign(jnp.where(jnp.isfinite(cost), new_mass, mass))
