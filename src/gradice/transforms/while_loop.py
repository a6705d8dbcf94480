"""Loops of random length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.core.primitives.runtime_checks import raise_if
from gradice.core.tracing import jaxprs
from gradice.core.tracing.location import enter_branch, in_program
from gradice.language.control.branches import as_predicate, call_branch, is_taken
from gradice.language.control.scan import mark_overrun, scan_in_program
from gradice.transforms.loops import StatefulLoop
from gradice.variables.staging.capture import capture


def while_loop(
    cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any, *, max_steps: int, truncate: bool = False
) -> Any:
    """`jax.lax.while_loop` for functions that sample, add costs, call black boxes and write variables.

    In a program, each row and sample stops independently, and the loop has derivatives of every order. It stays
    rolled, and does no more work once all have stopped. Outside a program it has only forward derivatives, as in JAX.

    Args:
        cond_fn: `cond_fn(state)` is a scalar that says whether to continue.
        body_fn: `body_fn(state)` is the next state, with the same structure, shapes and dtypes.
        init: The first state, a pytree of arrays. A module in it is passed by reference.
        max_steps: The iteration limit. Exceeding it fails a runtime check in a loss, and raises an error elsewhere.
        truncate: Whether to stop at `max_steps` without an error.

    Returns:
        The last state.
    """
    if not (callable(cond_fn) and callable(body_fn)):
        raise ArgumentError("gd.while_loop takes two functions and then the first state: cond_fn, body_fn, init.")
    if not isinstance(truncate, bool):
        raise ArgumentError(f"gd.while_loop's truncate must be True or False, not {truncate!r}.")
    max_steps = as_count(max_steps, "gd.while_loop's max_steps")

    def test(state: Any) -> jax.Array:
        return as_predicate(cond_fn(state), "What the cond_fn of gd.while_loop returns")

    def advance(is_running: jax.Array, state: Any) -> Any:
        functions = {"the state": lambda state: state, "body_fn": body_fn}
        return call_branch("gd.while_loop", is_running.astype(jnp.int32), functions, [state])

    def step_then_test(carry: Any, t: jax.Array) -> tuple[Any, None]:
        state = advance(*carry)
        return (carry[0] & test(state), state), None

    def test_then_step(carry: Any, t: jax.Array) -> tuple[Any, None]:
        is_running = call_branch(
            "gd.while_loop", carry[0].astype(jnp.int32), {"": lambda _: False, "cond_fn": test}, [carry[1]]
        )
        return (is_running, advance(is_running & (t < max_steps), carry[1])), None

    is_running = is_taken() if in_program() else jnp.asarray(True)
    if _has_effects(test, init):  # it may be written only once, so it needs a step of its own at the end
        step, length = test_then_step, max_steps + 1
    else:
        step, length, is_running = step_then_test, max_steps, is_running & test(init)
    loop = StatefulLoop("gd.while_loop", step, (is_running, init), jnp.arange(length))
    message = (
        f"gd.while_loop was still running after max_steps={max_steps}. "
        "Raise max_steps, or pass truncate=True if it should stop there."
    )

    def drive(step: Any, start: list[jax.Array], xs: list[jax.Array]) -> tuple[Any, Any]:
        last, _ = (
            scan_in_program(step, start, xs, length, None, halts=True)
            if in_program()
            else _run_plain_loop(step, start, length)
        )
        if not truncate:  # before the variables are assigned, so that an error changes none
            (mark_overrun if in_program() else raise_if)(last[0], message)
        return last, []

    (_, state), _ = loop.run(drive)
    return state


def _has_effects(test: Callable[[Any], jax.Array], init: Any) -> bool:
    with enter_branch():
        captured = capture(lambda: [test(init)])
    return bool(captured.writes) or jaxprs.has_statements(captured.jaxpr)


def _run_plain_loop(step: Any, start: list[jax.Array], length: int) -> tuple[list[jax.Array], jax.Array]:
    def body(pair: Any) -> Any:
        return step(pair[0], [pair[1]])[0], pair[1] + 1

    return jax.lax.while_loop(lambda pair: pair[0][0] & (pair[1] < length), body, (start, jnp.zeros((), int)))
