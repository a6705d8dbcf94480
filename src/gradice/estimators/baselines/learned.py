"""A critic's prediction as a baseline."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_setting
from gradice.core.primitives.derivatives import hold
from gradice.estimators.baselines.base import Baseline
from gradice.estimators.common import as_one_number
from gradice.estimators.draws import Downstream


class Learned(Baseline):
    """A critic's prediction of the cost (Mnih and Gregor 2014, "Neural Variational Inference and Learning").

    The critic is fitted by the term weight · (value − cost)², averaged over rows, samples and steps, and reported in
    `aux.fits`. That term's gradient flows into everything that `value` was computed from, so stop the gradient of
    features that it should not train.

    Args:
        value: The predicted downstream cost, a scalar. In a scan it predicts the cost-to-go. It may depend on
            anything but this site's own sample.
        weight: The weight of the fitting term. 0 leaves the critic alone.
    """

    def __init__(self, value: ArrayLike, weight: ArrayLike = 1.0) -> None:
        self.value = as_one_number(value, f"{type(self).__name__}'s value")
        self.weight = as_setting(weight, f"{type(self).__name__}'s weight", "0 or more", lambda w: w >= 0)

    def advantage(self, costs: Downstream) -> jax.Array:
        return costs.value - widen(self.value)

    def fit(self, costs: Downstream) -> jax.Array:
        return self.weight * jnp.square(widen(self.value) - hold(costs.value))
