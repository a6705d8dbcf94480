"""Ops that act entry by entry, and ops that only move entries."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op, Step
from gradice.lifting.dataflow import Dataflow

COMPARISONS = frozenset(("lt", "le", "gt", "ge"))
_ELEMENTWISE_NAMES = """eq ne and or xor not select_n is_finite add add_any sub neg mul div rem pow integer_pow square
sqrt rsqrt cbrt abs sign floor ceil round max min clamp exp exp2 expm1 log log2 log1p logistic tanh sin cos tan asin
acos atan atan2 sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma igamma igammac nextafter copy stop_gradient
convert_element_type reduce_precision shift_left shift_right_logical shift_right_arithmetic gradice_limit"""
ELEMENTWISE = COMPARISONS.union(_ELEMENTWISE_NAMES.split())
RESHAPES = frozenset(("reshape", "squeeze", "transpose", "broadcast_in_dim", "rev"))


def is_permutation(step: Step, avals: Sequence[Any]) -> bool:
    """Whether the step only reorders or reshapes the entries of its one input."""
    is_reshape = isinstance(step, Op) and step.name in RESHAPES and len(step.inputs) == 1
    return is_reshape and avals[step.inputs[0]].size == avals[step.outputs[0]].size


def apply_layout(op: Op, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Lays out `array`, which is shaped like an input of the reshape or elementwise `op`, like its output."""
    return jaxprs.apply_equation(op.equation, array)[0] if op.name in RESHAPES else jnp.broadcast_to(array, shape)


def find_layout_path(dataflow: Dataflow, source: Slot, target: Slot, *also: str) -> list[Op] | None:
    """Reshapes, elementwise ops and ops named in `also` that lead from `source` to `target`.

    They show which entry of a sampler's parameter belongs to which sample, wherever `vmap` has put its dimensions.
    """
    pending, paths = deque([target]), {target: list[Op]()}
    while pending and source not in paths:
        slot = pending.popleft()
        if (op := dataflow.get_op(slot, *ELEMENTWISE, *RESHAPES, *also)) is not None:
            for parent in (parent for parent in op.inputs if parent not in paths):
                paths[parent] = [op, *paths[slot]]
                pending.append(parent)
    return paths.get(source)


def follow_layout(path: Sequence[Op], array: jax.Array) -> jax.Array:
    for op in path:
        array = apply_layout(op, array, op.equation.outvars[0].aval.shape)  # type: ignore[attr-defined]
    return array
