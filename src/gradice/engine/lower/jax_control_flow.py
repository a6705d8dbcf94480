"""Lowers JAX's own `scan`, `cond` and `while` to the steps of `gd.scan`, `gd.switch` and `gd.while_loop`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim
from gradice.core.errors import ArgumentError
from gradice.core.tracing import jaxprs
from gradice.core.tracing.loops import decompose_scan
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import RuntimeCheck
from gradice.engine.lower.branches import lower_branches
from gradice.engine.lower.loops import emit_loop

OPENED_PRIMITIVES = ("scan", "cond", "while", "remat2", "checkpoint")
ANY_ROW_RUNS = "whether any row is running"  # a carry that only ends a loop under `vmap`, and changes no row
MISSING_MAX_STEPS = (
    "A jax.lax.while_loop that samples, or that compares a continuous sample, needs a bound on its iterations, since "
    "its gradient stores each of them. Pass max_steps= to gd.expectation."
)


@dataclass
class ControlFlow:
    """Decides which of JAX's loops, branches and checkpoints become steps. One that holds a statement always does.

    Attributes:
        max_steps: The most iterations of a `while` that does.
        should_open: Whether one without statements does.
        allows_unbounded: Whether a `while` without statements may lack `max_steps`, in a program that will not run.
        opened: The equation of each time axis that was made from one.
    """

    max_steps: int | None = None
    should_open: Callable[[jaxprs.Equation], bool] = lambda equation: False
    allows_unbounded: bool = False
    opened: dict[Axis, jaxprs.Equation] = field(default_factory=dict)

    def lower(self, b: Builder, equation: jaxprs.Equation, inputs: list[Slot]) -> Sequence[Slot] | None:
        """The outputs of the equation, or `None` if it is to stay one step."""
        kind = equation.primitive.name
        if kind not in OPENED_PRIMITIVES or not (jaxprs.has_statements(equation) or self.should_open(equation)):
            return None
        if kind in ("remat2", "checkpoint"):
            return b.inline_call(equation, inputs)
        if kind == "cond":
            bodies = jaxprs.get_bodies(equation)
            return lower_branches(b, inputs[0], [functools.partial(b.inline_closed, x, inputs[1:]) for x in bodies])
        return (self._lower_scan if kind == "scan" else self._lower_while)(b, equation, inputs)

    def _add_axis(self, b: Builder, equation: jaxprs.Equation, length: int) -> Axis:
        self.opened[axis := b.add_time_axis(length)] = equation
        return axis

    def _lower_scan(self, b: Builder, equation: jaxprs.Equation, inputs: list[Slot]) -> list[Slot]:
        body, start, carried, length, reverse = decompose_scan(equation)

        def orient(slots: Sequence[Slot]) -> list[Slot]:
            return [b.call(lambda x: x[::-1], slot) if reverse else slot for slot in slots]

        def run_step(carry: Sequence[Slot], xs: Sequence[Slot]) -> list[Slot]:
            return b.inline_closed(body, [*inputs[:start], *carry, *xs])

        axis, end = self._add_axis(b, equation, length), start + carried
        results = emit_loop(b, axis, inputs[start:end], orient(inputs[end:]), run_step)
        return [*results[:carried], *orient(results[carried:])]

    def _lower_while(self, b: Builder, equation: jaxprs.Equation, inputs: list[Slot]) -> list[Slot]:
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        with jaxprs.annotate_error(equation):
            if jaxprs.has_statements(condition):
                raise ArgumentError("The condition of a jax.lax.while_loop holds a statement. Use gd.while_loop.")
            if self.max_steps is None and (jaxprs.has_statements(body) or not self.allows_unbounded):
                raise ArgumentError(MISSING_MAX_STEPS)
        first, start = len(inputs) - len(body.invars), len(inputs) - len(equation.outvars)

        def test(is_running: Slot | None, state: Sequence[Slot]) -> list[Slot]:
            """Whether the loop goes on, and whether each row does. Under `vmap` the condition has a value for each."""
            with b.use_predicate(is_running):
                (rows,) = b.inline_closed(condition, [*inputs[:first], *state])
            with b.use_predicate(None):
                return b.call(_combine_conditions, is_running, rows)

        def run_step(carry: Sequence[Slot], _: Sequence[Slot]) -> list[Slot]:
            is_running, rows, *state = carry
            with b.enter_branch(is_running):
                updated = b.inline_closed(body, [*inputs[first:start], *state])
            with b.use_predicate(None):
                state = b.call(_select_rows, rows, updated, state)
            return [*test(is_running, state), *state]

        axis, init = self._add_axis(b, equation, self.max_steps or 2), [*test(b.when, inputs[start:]), *inputs[start:]]
        names = [ANY_ROW_RUNS if b.avals[init[1]].shape else "the carry", *["the carry"] * (len(init) - 1)]
        is_running, _, *state = emit_loop(b, axis, init, [], run_step, halts=True, names=names)
        message = f"A jax.lax.while_loop was still running after max_steps={self.max_steps}. Raise max_steps."
        b.checks.append(RuntimeCheck(message, is_running))
        return state


def _combine_conditions(is_running: jax.Array | None, rows: jax.Array) -> list[jax.Array]:
    rows = rows if is_running is None else rows & is_running
    return [rows.any() if rows.ndim else rows, rows]


def _select_rows(rows: jax.Array, new: list[Any], old: list[Any]) -> list[jax.Array]:
    return [jnp.where(expand_to_ndim(rows, x.ndim), x, y) for x, y in zip(new, old, strict=True)]
