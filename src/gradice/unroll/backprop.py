"""Backpropagation through an unroll."""

from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.unroll.system import Unroll, UnrollCarry, UnrollMethod, get_window_state, has_finite_square
from gradice.unroll.weights import Weights


class _Backprop(UnrollMethod):
    def _run_window(
        self, system: Unroll, weights: Weights, carry: UnrollCarry, key: jax.Array, window: int
    ) -> tuple[jax.Array, list[jax.Array], UnrollCarry]:
        def window_loss(arrays: list[jax.Array]) -> tuple[jax.Array, Any]:
            theta = weights.fill(arrays)
            state, loss = system._run(
                theta, get_window_state(carry, lambda: system._init_state(theta, key)), carry.t, window
            )
            return loss, state

        (loss, state), gradient = jax.value_and_grad(window_loss, has_aux=True)(weights.arrays)
        finite = jnp.stack([has_finite_square(x).all() for x in (loss, *gradient)]).all()
        return (
            loss,
            [jnp.where(finite, g, 0) for g in gradient],
            UnrollCarry(carry.t, state, (~finite).astype(jnp.int32)),
        )


class FullBackprop(_Backprop):
    """The exact gradient of a whole episode in each `step`. Its memory grows with the horizon."""


class TruncatedBackprop(_Backprop):
    """The gradient of one window's loss, with the state at its start held constant (Williams and Peng 1990).

    It is biased: it misses every effect of θ that persists beyond a window, and can point the wrong way.

    Args:
        window: The number of steps in one call of `step`.
    """

    def __init__(self, window: int) -> None:
        self.window = as_count(window, "window")
