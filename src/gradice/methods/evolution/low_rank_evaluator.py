"""Runs equations on operands of which some are `LowRank`, and follows those into JAX's calls, loops and branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.tracing import jaxprs
from gradice.core.tracing.loops import decompose_scan
from gradice.methods.evolution.low_rank import LowRank, apply_rule, materialize_if_vector


def _is_low_rank(x: Any) -> bool:
    return isinstance(x, LowRank)


class LowRankEvaluator:
    """Calls `on_build(weight, equation)` for each weight that an equation needs materialized."""

    def __init__(self, on_build: Callable[[LowRank, jaxprs.Equation], None]) -> None:
        self._on_build = on_build

    def equation(self, equation: jaxprs.Equation, operands: Sequence[Any]) -> Sequence[Any]:
        """The equation's outputs, of which some may be `LowRank`."""
        while any(map(_is_low_rank, operands)):
            if (outputs := self.apply_factored(equation, operands)) is not None:
                return outputs
            first = next(i for i, x in enumerate(operands) if _is_low_rank(x))
            operands = [*operands[:first], *self._materialize_all(equation, [operands[first]]), *operands[first + 1 :]]
        return jaxprs.apply_equation(equation, *operands)

    def apply_factored(self, equation: jaxprs.Equation, operands: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, or `None` if the equation cannot take its operands as they are."""
        if (call := jaxprs.get_callee(equation)) is not None:
            return self._eval_jaxpr(call[0], [*call[1], *operands])
        if any(body.constvars for body in jaxprs.get_bodies(equation)):
            return None
        match equation.primitive.name:
            case "scan":
                return self._eval_scan(equation, operands)
            case "while":
                return self._eval_while(equation, operands)
            case "cond":
                branches = [functools.partial(self._eval_body, equation, body) for body in jaxprs.get_bodies(equation)]
                return jax.lax.switch(operands[0], branches, operands[1:])
            case "remat2" | "checkpoint":
                body = functools.partial(self._eval_body, equation, *jaxprs.get_bodies(equation))
                policy, prevent_cse = equation.params["policy"], bool(equation.params["prevent_cse"])
                return jax.checkpoint(body, policy=policy, prevent_cse=prevent_cse)(operands)
        return apply_rule(equation, operands)

    def _materialize_all(self, equation: jaxprs.Equation, values: Sequence[Any]) -> list[Any]:
        for weight in filter(_is_low_rank, values):
            self._on_build(weight, equation)
        return [x.materialize() if _is_low_rank(x) else x for x in values]

    def _eval_jaxpr(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, jaxprs.Literal) else values[atom]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _eval_body(self, equation: jaxprs.Equation, body: Any, operands: Sequence[Any]) -> list[Any]:
        return self._materialize_all(equation, self._eval_jaxpr(body, operands))

    def _eval_scan(self, equation: jaxprs.Equation, operands: Sequence[Any]) -> Sequence[Any]:
        body, constants, carried, length, reverse = decompose_scan(equation)
        xs = [
            self._materialize_all(equation, [x])[0] if _is_low_rank(x) and x.is_mixed else x
            for x in operands[constants + carried :]
        ]

        def step(carry: list[Any], x: tuple[jax.Array, list[Any]]) -> tuple[list[Any], list[Any]]:
            rows = [
                _index_stack(whole, row, x[0]) if _is_low_rank(whole) else row
                for whole, row in zip(xs, x[1], strict=True)
            ]
            outputs = self._eval_body(equation, body, [*operands[:constants], *carry, *rows])
            return outputs[:carried], outputs[carried:]

        init = self._materialize_all(equation, operands[constants : constants + carried])
        stacks = jnp.arange(length), [x.base if _is_low_rank(x) else x for x in xs]
        last, ys = jax.lax.scan(step, init, stacks, reverse=reverse)
        return [*last, *ys]

    def _eval_while(self, equation: jaxprs.Equation, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands are the condition's constants, the body's, and then the carry."""
        condition, body = (equation.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
        first, start = len(operands) - len(body.invars), len(operands) - len(body.outvars)
        return jax.lax.while_loop(
            lambda carry: self._eval_body(equation, condition, [*operands[:first], *carry])[0],
            lambda carry: self._eval_body(equation, body, [*operands[first:start], *carry]),
            self._materialize_all(equation, operands[start:]),
        )


def _index_stack(stack: LowRank, base: jax.Array, index: jax.Array) -> Any:
    """`stack[index]`, whose base is known already."""
    return materialize_if_vector(stack.map_factors(base, lambda x: x[index] if len(x) > 1 else x[0]))
