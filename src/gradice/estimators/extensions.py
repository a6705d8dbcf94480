"""The optional parts of the estimator protocol. Each serves one feature, and is off by default."""

from typing import Any

import jax

from gradice.distributions.base import Distribution
from gradice.estimators.draws import Downstream
from gradice.estimators.neighbors import Neighbours


class Reweighting:
    """For samples that were recorded or made elsewhere.

    Attributes:
        scores_plainly: Whether `draw` is one true sample with its log-probability as the score, and `correction` is
            `reweighed` at a ratio of box(score). Only such a site can take a sample that was recorded or made
            elsewhere. A subclass that defines either method and does not set it gets `False`.
        normalizes_advantages: Whether `Downstream.advantage` is given mean 0 and deviation 1 over the site's samples.
    """

    scores_plainly: bool = False
    normalizes_advantages: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "scores_plainly" not in vars(cls) and ("draw" in vars(cls) or "correction" in vars(cls)):
            cls.scores_plainly = False

    def advantage(self, costs: Downstream) -> jax.Array:
        """With `scores_plainly`, the sample's cost less its baseline."""
        return costs.value

    def reweighed(self, ratio: jax.Array, costs: Downstream) -> jax.Array | None:
        """With `scores_plainly`, the correction for a sample that is `ratio` times as likely as when it was made.

        It is zero where the ratio is 1, and the engine keeps its value.
        """
        return None

    def clipped(self, ratio: jax.Array) -> jax.Array:
        """The ratio as `reweighed` limits it. The share of samples for which that differs is reported as a metric."""
        return ratio


class Counterfactual:
    """For `methods/flip`.

    Attributes:
        needs_twin: Whether its gradient comes from *counterfactual runs*, in which the rest of the program runs again
            at one of the sample's `neighbours`, with the same noise. It must then be independent, first order and not
            mixable. Its values must be true samples that carry no derivative, with their log-probabilities as `scores`.
        flips: With `needs_twin`, the number of counterfactual runs for each sample.
    """

    needs_twin: bool = False
    flips: int = 1

    def neighbours(self, distribution: Distribution, value: jax.Array) -> Neighbours:
        """With `needs_twin`, the outcomes next to the sample `value`, at which a counterfactual run may start."""
        raise NotImplementedError(f"{type(self).__name__} must define neighbours(distribution, value).")


class Reparameterizing:
    """For `methods/dreg`.

    Attributes:
        reparameterizes_score: Whether the log-probability from `gd.sample_and_log_prob` is treated as `gd.DReG` says.
    """

    reparameterises_score: bool = False
