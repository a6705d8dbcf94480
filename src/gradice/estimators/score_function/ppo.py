"""Proximal policy optimization."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_setting
from gradice.core.errors import ArgumentError
from gradice.estimators.baselines.base import Baseline
from gradice.estimators.draws import Downstream
from gradice.estimators.score_function.score import Score


class PPO(Score):
    """The clipped surrogate of Schulman et al. (2017), "Proximal Policy Optimization Algorithms".

        max(ρ · A, clip(ρ, 1 − low, 1 + high) · A)

    ρ is the ratio of a sample's probability to the one that it was made with, at one step, and A is its advantage, as
    it was then. A sample contributes no gradient once its ratio has left the range in the direction that it favours. On
    fresh samples ρ is 1, and the gradient is `Score`'s. On reused ones it is biased. Costs are not weighted by ρ, so
    the direct derivative of one, such as an entropy bonus, is added as it is.

    Args:
        k: The number of samples. `None` takes the size that other sites give the plate, or 4.
        clip: One number for both sides, or `(low, high)`.
        baseline: As for `gd.Score`.
        normalize: Whether to give the advantages mean 0 and deviation 1, over all the site's samples in the batch.
        plate: The sample plate, shared with other sites that name it.
    """

    unbiased = False
    order = 1
    scores_plainly = True
    weighs_costs = False

    def __init__(
        self,
        k: int | None = None,
        *,
        clip: ArrayLike | tuple[ArrayLike, ArrayLike] = 0.2,
        baseline: Baseline | Literal["auto"] | None = "auto",
        normalize: bool = False,
        plate: str = "samples",
    ) -> None:
        super().__init__(k, baseline=baseline, plate=plate)
        sides: Any = clip if isinstance(clip, tuple | list) else (clip, clip)
        if len(sides) != 2:
            raise ArgumentError(f"PPO's clip must be one number or (low, high), not {clip!r}.")
        self.low, self.high = (as_setting(side, "PPO's clip", "positive", lambda x: x > 0) for side in sides)
        self.normalizes_advantages = bool(normalize)

    def reweighed(self, ratio: jax.Array, costs: Downstream) -> jax.Array:
        advantage = self._advantage(costs).astype(ratio.dtype)
        plain, clipped = ratio * advantage, self.clipped(ratio) * advantage
        return jnp.where(clipped > plain, clipped, plain) - advantage

    def clipped(self, ratio: jax.Array) -> jax.Array:
        return jnp.clip(ratio, 1 - self.low.astype(ratio.dtype), 1 + self.high.astype(ratio.dtype))
