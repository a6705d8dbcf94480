"""The score-function gradient."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import box, hold
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.estimators.baselines.base import Baseline
from gradice.estimators.common import as_k, as_plate, check_own_sample, log_prob
from gradice.estimators.draws import Downstream, Draws


class Score(Estimator):
    """REINFORCE (Williams 1992), correct at every order as in DiCE (Foerster et al. 2018).

        g = (f(x) − b) · ∇log p(x)

    It applies to any site, and the cost need not be differentiable in x.

    Args:
        k: The number of samples. `None` takes the size that other sites give the plate, or 4.
        baseline: b: `gd.LeaveOneOut()`, `gd.MovingAverage(decay)`, `gd.Learned(value)`, `gd.GAE(value)`,
            `gd.Standardized()`, any other `gd.extend.Baseline`, or `None` for none. `"auto"` is leave-one-out when
            there is another sample, and otherwise the baseline that `gd.iwae` or `gd.best_of` supplies. With a biased
            baseline the estimator is first order.
        plate: The sample plate, shared with other sites that name it.
    """

    order = None
    mixable = True
    needs_costs = True
    scores_plainly = True

    def __init__(
        self, k: int | None = None, *, baseline: Baseline | Literal["auto"] | None = "auto", plate: str = "samples"
    ) -> None:
        if not (
            baseline is None or isinstance(baseline, Baseline) or (isinstance(baseline, str) and baseline == "auto")
        ):
            raise ArgumentError(
                f'{type(self).__name__}\'s baseline must be "auto", None, gd.LeaveOneOut(), gd.MovingAverage(decay), '
                f"gd.Learned(value), gd.GAE(value), gd.Standardized() or your own gd.extend.Baseline, "
                f"not {baseline!r}. "
                "For a fixed value, write gd.Learned(value, weight=0)."
            )
        self.k = None if k is None else as_k(self, k)
        self.baseline = baseline
        self.plate = as_plate(self, plate)
        if isinstance(baseline, Baseline) and not baseline.unbiased:
            # The advantage replaces the cost. Adding the cost and subtracting it again would leave rounding errors.
            self.unbiased, self.weighs_costs, self.order = False, False, 1

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        x = stop_gradient(distribution).sample(key)
        return Draws(x, scores=log_prob(distribution, x), faults=check_own_sample(distribution, x))

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        if draws.scores is None or (self.weighs_costs and not self._has_baseline(costs)):
            return None
        return self.reweighed(box(draws.scores), costs)

    def advantage(self, costs: Downstream) -> jax.Array:
        if isinstance(self.baseline, Baseline):
            return self.baseline.advantage(costs)
        return costs.value if self.baseline is None or costs.others is None else costs.value - costs.others

    def reweighed(self, ratio: jax.Array, costs: Downstream) -> jax.Array:
        if not self.weighs_costs:
            return jnp.multiply(*promote_arrays(ratio - 1, self._advantage(costs)))
        automatic = isinstance(self.baseline, str) and costs.others is not None
        baseline = costs.others if automatic else costs.value - self._advantage(costs)
        return jnp.multiply(*promote_arrays(1 - ratio, jnp.asarray(hold(baseline))))

    def _advantage(self, costs: Downstream) -> jax.Array:
        return jnp.asarray(hold(self.advantage(costs) if costs.advantage is None else costs.advantage))

    def _has_baseline(self, costs: Downstream) -> bool:
        return isinstance(self.baseline, Baseline) or (self.baseline is not None and costs.others is not None)

    def fit(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        return self.baseline.fit(costs) if isinstance(self.baseline, Baseline) else None

    @property
    def observer(self) -> Callable[[jax.Array], None] | None:
        return self.baseline.observer if isinstance(self.baseline, Baseline) else None
