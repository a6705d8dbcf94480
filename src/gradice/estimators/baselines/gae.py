"""Generalized advantage estimation."""

import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_setting
from gradice.estimators.baselines.base import Trajectory
from gradice.estimators.baselines.learned import Learned


class GAE(Learned):
    """A critic that also predicts the cost of distant steps (Schulman et al. 2016), for a site in a `gd.scan`.

        δₜ = cₜ + γ · Vₜ₊₁ − Vₜ,    Aₜ = δₜ + γ · λ · Aₜ₊₁

    The critic is fitted to A + V. With λ = 1 this is `gd.Learned`. It is biased for λ < 1, or with a discount of its
    own. After an episode's last step, V is the `remaining` of `gd.end_episode`, and after the scan's last it is 0.

    Args:
        value: V, the predicted cost-to-go at this step, a scalar.
        lam: λ, from 0 to 1. Lower values trust the critic more, for less variance and more bias.
        discount: γ. By default the scan's, which also weighs step t by γᵗ. The usual PPO code leaves that weight
            out: it is an undiscounted scan with a discount here.
        weight: The weight of the fitting term. 0 leaves the critic alone.
    """

    def __init__(
        self, value: ArrayLike, lam: ArrayLike = 0.95, *, discount: ArrayLike | None = None, weight: ArrayLike = 1.0
    ) -> None:
        super().__init__(value, weight)
        self.lam = _as_unit_setting(lam, "GAE's lam")
        self.discount = None if discount is None else _as_unit_setting(discount, "GAE's discount")
        self.unbiased = isinstance(lam, numbers.Real) and bool(lam == 1) and discount is None
        self.sees_steps = not self.unbiased

    def returns(self, steps: Trajectory) -> jax.Array:
        """A + V, which obeys Rₜ = cₜ + γ · ((1 − λ) · Vₜ₊₁ + λ · Rₜ₊₁)."""
        discount = steps.discount if self.discount is None else self.discount

        def step(following: jax.Array, x: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            ends, drawn, cost, remaining, discount, lam, value = x
            own = cost + discount * jnp.where(ends, remaining, following)
            return jnp.where(drawn, (1 - lam) * value + lam * own, own), own

        floats = (x.astype(steps.costs.dtype) for x in (steps.costs, steps.remaining, discount, self.lam, self.value))
        return jax.lax.scan(step, jnp.zeros((), steps.costs.dtype), (steps.ends, steps.drawn, *floats), reverse=True)[1]


def _as_unit_setting(value: ArrayLike, what: str) -> jax.Array:
    return as_setting(value, what, "from 0 to 1", lambda x: (x >= 0) & (x <= 1))
