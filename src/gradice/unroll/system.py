"""An unrolled computation, and the interface of the methods that differentiate it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import remove_weak_type, widen
from gradice.core.checks import as_count, as_key
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Node
from gradice.core.text import format_type
from gradice.unroll.weights import Weights


class Unroll(Node):
    """A computation of `horizon` steps whose summed loss is to be minimised over parameters θ.

    θ and the state are any pytrees. A system is itself a pytree, so it can be an argument of a jitted function.

    ```python
    def step(log_rate, x, t):                       # gradient descent on x², with a learned rate
        x = x - jnp.exp(log_rate) * 2 * x
        return x, x**2

    system = gd.Unroll(lambda log_rate, key: jax.random.normal(key), step, horizon=100)
    ```

    Args:
        init: `init(theta, key) -> state`, the start of an episode. Steps that need randomness keep a key in the state.
        step: `step(theta, state, t) -> (state, loss)`, with `t` an int scalar from 0 to `horizon - 1` and `loss` a
            scalar. The state keeps its shapes and dtypes.
        horizon: The number of steps in an episode.
    """

    def __init__(self, init: Callable[..., Any], step: Callable[..., tuple[Any, Any]], horizon: int) -> None:
        if not callable(init) or not callable(step):
            raise ArgumentError("gd.Unroll takes init(theta, key), then step(theta, state, t), then the horizon.")
        self.init = init
        self.step = step
        self.horizon = as_count(horizon, "The horizon of gd.Unroll")

    def _init_state(self, theta: Any, key: jax.Array) -> Any:
        return jax.tree.map(remove_weak_type, self.init(theta, key))

    def _run(self, theta: Any, state: Any, start: jax.Array, window: int) -> tuple[Any, jax.Array]:
        """The state after the `window` steps from `start`, or at the horizon if that comes first, and their loss."""

        def advance(t: jax.Array, state: Any, total: jax.Array) -> tuple[Any, jax.Array]:
            state, loss = _check_step_result(self.step(theta, state, t), state)
            return state, total + loss.astype(total.dtype)

        def body(carry: tuple[Any, jax.Array], t: jax.Array) -> tuple[tuple[Any, jax.Array], None]:
            if self.horizon % window == 0:
                return advance(t, *carry), None
            return jax.lax.cond(t < self.horizon, advance, lambda _, *carry: carry, t, *carry), None

        return jax.lax.scan(body, (state, jnp.zeros(())), start + jnp.arange(window, dtype=start.dtype))[0]


def _check_step_result(result: Any, before: Any) -> tuple[Any, jax.Array]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError("The step of gd.Unroll must return a pair, (state, loss).")
    state, loss = result
    if not jax.tree_util.all_leaves([loss]) or jnp.ndim(loss) != 0:
        raise ArgumentError(
            f"The step of gd.Unroll must return (state, scalar loss). Its loss is {_format_types(loss)}."
        )
    if jax.tree.flatten(_format_types(state)) != jax.tree.flatten(_format_types(before)):
        raise ArgumentError(
            f"The step of gd.Unroll turned the state {_format_types(before)} into {_format_types(state)}. "
            "Make init return the structure, shapes and dtypes that step does."
        )
    return state, jnp.asarray(loss)


def _format_types(tree: Any) -> Any:
    return jax.tree.map(lambda x: format_type(jax.typeof(x)), tree)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnrollCarry:
    """The state that a method passes between windows: a pytree whose size does not depend on the horizon.

    Attributes:
        t: The step at which the next window starts, an int scalar. At 0 that window opens a new episode.
        state: The system's state after the last window. For `FullES`, `PES` and `ESSingle` each array has a leading
            axis of particles, in which 2i and 2i + 1 are a mirrored pair.
        diverged: How many particles diverged in the last window, an int scalar. Backpropagation counts as one particle.
        noise: What `PES` and `ESSingle` store of this episode's perturbations, `(particles // 2, size of θ)`.
    """

    t: jax.Array
    state: Any
    diverged: jax.Array
    noise: jax.Array | None = None


class UnrollMethod(Node):
    """The interface that all methods for a `gd.Unroll` share. Both functions are pure: jit them, or scan over them.

    Attributes:
        window: The number of steps in one call of `step`, or `None` for the whole horizon.
    """

    window: int | None = None

    def init(self, system: Unroll, theta: Any, key: jax.Array) -> UnrollCarry:
        """The carry before the first window.

        Every episode, the first too, starts from `system.init` at the θ and the key of the `step` that opens it. So
        an initial state that depends on θ has its gradient.
        """
        _check_system(system)
        state, noise = self._allocate_carry(system, Weights.from_leaves(theta), as_key(key))
        return UnrollCarry(jnp.zeros((), jnp.int32), state, jnp.zeros((), jnp.int32), noise)

    def step(
        self, system: Unroll, theta: Any, carry: UnrollCarry, key: jax.Array
    ) -> tuple[jax.Array, Any, UnrollCarry]:
        """Runs one window. The last window of an episode stops at the horizon, and the next starts anew.

        Args:
            system: The computation.
            theta: Its parameters, a pytree. They may change from window to window.
            carry: From `init`, or from the last `step`.
            key: A new key for each call.

        Returns:
            The loss, summed over the window and averaged over particles; the gradient estimate, shaped like `theta`;
            and the next carry. If a particle diverged the loss is NaN, `carry.diverged` counts it, and the gradient
            comes from the pairs that did not, or is zero if there are none.
        """
        _check_system(system)
        if not isinstance(carry, UnrollCarry):
            raise ArgumentError(
                f"step takes (system, theta, carry, key), with a carry from init, not a {type(carry).__name__}."
            )
        weights = Weights.from_leaves(theta)
        window = min(self.window or system.horizon, system.horizon)
        loss, gradient, after = self._run_window(system, weights, carry, as_key(key), window)
        t = jnp.where(carry.t + window < system.horizon, carry.t + window, 0)
        loss = jnp.where(after.diverged > 0, jnp.nan, loss)
        return loss, weights.gradient(gradient), UnrollCarry(t, after.state, after.diverged, after.noise)

    def _allocate_carry(self, system: Unroll, weights: Weights, key: jax.Array) -> tuple[Any, jax.Array | None]:
        """The carry's state and noise."""
        return system._init_state(weights.fill(weights.arrays), key), None

    def _run_window(
        self, system: Unroll, weights: Weights, carry: UnrollCarry, key: jax.Array, window: int
    ) -> tuple[jax.Array, list[jax.Array], UnrollCarry]:
        """The loss, the gradient for `weights.arrays`, and the next carry but for its `t`."""
        raise NotImplementedError("Use one of UnrollMethod's subclasses, such as gd.PES.")


def _check_system(system: Any) -> None:
    if not isinstance(system, Unroll):
        raise ArgumentError(f"The first argument must be a gd.Unroll, not a {type(system).__name__}.")


def get_window_state(carry: UnrollCarry, start: Callable[[], Any]) -> Any:
    """The state at which a window begins."""
    return jax.lax.cond(carry.t == 0, start, lambda: carry.state)


def has_finite_square(x: jax.Array) -> jax.Array:
    """Whether x² is finite. A value on its way to infinity would otherwise overflow in the gradient or in Adam."""
    return jnp.isfinite(jnp.square(widen(x)))
