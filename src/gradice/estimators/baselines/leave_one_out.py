"""The other samples' mean cost as a baseline."""

import jax

from gradice.core.errors import EstimatorError
from gradice.estimators.baselines.base import Baseline, as_over
from gradice.estimators.draws import Downstream


class LeaveOneOut(Baseline):
    """The mean cost of the other k − 1 samples (Kool et al. 2019, "Buy 4 REINFORCE Samples, Get a Baseline for Free!").

    `gd.Score` uses it by default when k > 1. Naming it makes k = 1 an error.

    Args:
        over: A data plate around the site, whose other rows give the baseline in place of other samples. It serves
            samples made elsewhere, where a group of answers to one prompt is a plate.
    """

    def __init__(self, over: str | None = None) -> None:
        self.over = as_over(self, over)

    def advantage(self, costs: Downstream) -> jax.Array:
        if costs.others is None:
            raise EstimatorError(
                "LeaveOneOut has no other sample to average. Use Score(k=2) or more, or name a data plate with over=."
            )
        return costs.value - costs.others
