"""Recognizes `hard + soft - stop_gradient(soft)`, in any order, which gives a discontinuity a derivative on purpose."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Op, Step

# A term is an expression's number, whether its gradient is stopped, and whether it is subtracted or divided by.
_Term = tuple[int, bool, bool]


def find_straight_through(program: Program) -> set[Op]:
    """The sums and products in which a value cancels a stopped copy of itself."""
    ops = [step for step in program.steps if isinstance(step, Op)]
    if not any(op.traits.stops_gradient for op in ops):
        return set()
    numbers = _number_expressions(program, ops)
    stopped = {numbers.get(op.inputs[0], op.inputs[0]) for op in ops if op.traits.stops_gradient}
    terms: dict[Slot, set[_Term]] = {}

    def terms_of(slot: Slot, inverted: bool) -> set[_Term]:
        own = {(number, False, False)} if (number := numbers.get(slot, slot)) in stopped else set()
        return {(n, stop, inverse != inverted) for n, stop, inverse in own.union(terms.get(slot, ()))}

    result, producers = set(), {slot: op for op in ops for slot in op.outputs}
    for op in ops:
        if is_branch_operand(producers, op):
            terms[op.outputs[0]] = terms.get(op.inputs[2], set())
        elif op.traits.stops_gradient:
            terms[op.outputs[0]] = {(numbers.get(op.inputs[0], op.inputs[0]), True, False)}
        elif op.traits.additive or op.name in ("mul", "div", "select_n", "exp"):
            inverted = len(op.inputs) - 1 if op.name in ("sub", "neg", "div") else None
            joined = {term for i, slot in enumerate(op.inputs) for term in terms_of(slot, i == inverted)}
            terms.update(dict.fromkeys(op.outputs, joined))
            if any((n, not stop, not inverse) in joined for n, stop, inverse in joined):
                result.add(op)
    return result


def is_branch_operand(producers: Mapping[Slot, Step], step: Step) -> bool:
    """Whether it is `select(is_taken, stop_gradient(x), x)`, by which a branch under `vmap` reads its operand x."""
    if not (isinstance(step, Op) and step.name == "select_n" and len(step.inputs) == 3):
        return False
    stop = producers.get(step.inputs[1])
    return isinstance(stop, Op) and stop.name == "stop_gradient" and stop.inputs == step.inputs[2:]


def _number_expressions(program: Program, ops: list[Op]) -> dict[Slot, int]:
    """One number for the slots that hold one expression written twice."""
    seen: dict[Any, int] = {}
    literals = {slot: x for slot, x in program.constants.items() if not isinstance(x, jax.Array)}
    numbers = {slot: seen.setdefault(np.asarray(x).tobytes(), slot) for slot, x in literals.items()}
    for op in ops:
        operands = tuple(numbers.get(slot, slot) for slot in op.inputs)
        params = [body.debug_info.func_name for body in jaxprs.get_bodies(op.equation)] or op.equation.params
        for position, slot in enumerate(op.outputs):
            numbers[slot] = seen.setdefault((op.name, str(params), operands, position), slot)
    return numbers
