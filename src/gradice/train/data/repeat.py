"""A loop inside a compiled step, whose body writes variables."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.tracing.traces import ClosedJaxpr, evaluate
from gradice.variables.objects.variable import assign_all
from gradice.variables.staging.capture import capture


def repeat_action(action: Callable[[jax.Array], Sequence[Any]], times: Any, *, hoist: bool = True) -> list[jax.Array]:
    """Calls `action(i)` for each i below `times`, and returns the totals of what it measured.

    `action` returns whether to continue, and then any arrays to sum. The total of booleans is whether any was true.
    Without `hoist`, XLA cannot move loop-invariant computations out of the loop.
    """
    first = jnp.zeros((), jnp.int32)
    captured = capture(lambda i: list(map(jnp.asarray, action(i))), first)
    initial = {variable: variable.value for variable in (*captured.reads, *captured.writes)}
    outputs = len(captured.jaxpr.out_avals) - len(captured.writes)

    def should_continue(carry: Any) -> jax.Array:
        i, continues, _, _ = carry
        return continues & (i < jnp.asarray(times, i.dtype))

    def advance(carry: Any) -> Any:
        i, _, totals, written = carry
        current = initial | dict(zip(captured.writes, written, strict=True))
        body = captured.jaxpr
        if not hoist:
            i, constants = jax.lax.optimization_barrier((i, body.consts))
            body = ClosedJaxpr(body.jaxpr, constants)
        results = evaluate(body, [i, *(current[variable] for variable in captured.reads)])
        return i + 1, results[0], list(map(jnp.add, totals, results[1:outputs])), results[outputs:]

    zeros = [jnp.zeros(like.shape, like.dtype) for like in captured.jaxpr.out_avals[1:outputs]]
    start = first, True, zeros, [initial[variable] for variable in captured.writes]
    _, _, totals, written = jax.lax.while_loop(should_continue, advance, start)
    assign_all(zip(captured.writes, written, strict=True))
    return totals


def run_unless(skip: jax.Array, action: Callable[[], None]) -> None:
    """Calls `action` if `skip` is false.

    This is a loop of zero or one iterations, which XLA runs in place. For a `cond` it would first copy every array that
    `action` writes, which with Adam is three for each weight.
    """

    def run_once(_: jax.Array) -> list[Any]:
        action()
        return [True]

    repeat_action(run_once, ~skip, hoist=False)  # hoisted values would be stored, not fused
