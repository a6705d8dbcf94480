"""Makes a `jax.lax.while_loop` under a predicate stop where that is false.

Its inputs are unspecified there, and on such inputs a rejection sampler may never end.

    >>> def program(x):
    ...     gd.cost("c", gd.cond(x > 0, lambda: jax.lax.while_loop(lambda y: y < 9, lambda y: y + x, x), lambda: x))
    >>> show(program, 1.0, after="stop_masked_loops", before=False)
    after:
      ...
      %...: bool[] = alias %...
      %...: f32[] = while ...  when %...
      ...
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim
from gradice.core.tracing import jaxprs
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Op
from gradice.engine.passes.analysis import Analysis


def stop_masked_loops(program: Program, analysis: Analysis) -> Program:
    loops = {step for step in program.steps if isinstance(step, Op) and step.name == "while" and step.when is not None}
    if not loops:
        return program
    rewriter = Rewriter(program)
    rewriter.steps = []
    for step in program.steps:
        if not (isinstance(step, Op) and step in loops and step.when is not None):
            rewriter.steps.append(step)
            continue
        with rewriter.use_context_of(step):
            (is_active,) = rewriter.emit_like(Alias, [step.when], None)  # a step that reads its predicate has none
            rewriter.fill(step.outputs, rewriter.call(functools.partial(_run, step.equation), is_active, step.inputs))
    return rewriter.finish()


def _run(equation: jaxprs.Equation, is_active: jax.Array, inputs: tuple[Any, ...]) -> list[jax.Array]:
    condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    first, start = len(inputs) - len(body.invars), len(inputs) - len(equation.outvars)

    def test(state: list[jax.Array]) -> jax.Array:
        return jaxprs.as_function(condition)(*inputs[:first], *state)[0]

    def advance(state: list[jax.Array]) -> list[jax.Array]:
        updated = jaxprs.as_function(body)(*inputs[first:start], *state)
        if not condition.outvars[0].aval.shape:  # under `vmap` it has a value for each row
            return updated
        rows = test(state)
        return [jnp.where(expand_to_ndim(rows, x.ndim), x, y) for x, y in zip(updated, state, strict=True)]

    return jax.lax.while_loop(lambda state: is_active & test(state).any(), advance, list(inputs[start:]))
