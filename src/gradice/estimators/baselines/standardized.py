"""Costs in units of their group's standard deviation."""

import jax
import jax.numpy as jnp

from gradice.estimators.baselines.base import Baseline, as_over
from gradice.estimators.draws import Downstream


class Standardized(Baseline):
    """The baseline of GRPO (Shao et al. 2024, "DeepSeekMath"). It is biased.

        A = (c − mean) / (std + 1e-4)

    The mean and the standard deviation, which divides by k − 1, are those of the sample's group. Dividing gives easy
    and hard rows the same weight, which changes the objective. A group of equal costs gives exactly zero.

    Args:
        over: The data plate whose rows are the group. By default the group is the site's samples.
    """

    unbiased = False
    sees_group = True

    def __init__(self, over: str | None = None) -> None:
        self.over = as_over(self, over)

    def advantage(self, costs: Downstream) -> jax.Array:
        members = jnp.ones(costs.value.shape, bool) if costs.members is None else costs.members
        size = members.sum().astype(costs.value.dtype)
        # The mean of equal costs need not round to that cost, and the division would amplify the difference.
        shifted = jnp.where(members, costs.value - costs.value[jnp.argmax(members)], 0)
        # XLA may compute a cost twice with different rounding, so even a cost minus itself need not be zero.
        rounding = 2 * jnp.finfo(shifted.dtype).eps * jnp.abs(costs.value[jnp.argmax(members)])
        shifted = jnp.where(jnp.abs(shifted).max() < rounding, 0, shifted)
        centered = jnp.where(members, shifted - shifted.sum() / jnp.maximum(size, 1), 0)
        return centered / (jnp.sqrt(jnp.square(centered).sum() / jnp.maximum(size - 1, 1)) + 1e-4)
