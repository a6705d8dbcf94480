"""Finds the slots that a derivative can reach."""

from typing import Any

import jax

from gradice.core.arrays import is_float
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Op, Step, get_sources


def passes_derivative(step: Step, output: Any) -> bool:
    """Whether an output of that type can be a differentiable function of the step's inputs."""
    return is_float(output) and not (
        isinstance(step, Op) and (step.traits.stops_gradient or step.traits.piecewise_constant)
    )


def find_differentiable_slots(program: Program) -> set[Slot]:
    """The slots that a derivative of the traced inputs can reach."""
    facts = {slot: isinstance(x, jax.core.Tracer) and is_float(x) for slot, x in program.constants.items()}

    def transfer(step: Step) -> list[bool]:
        reached = any(map(facts.get, get_sources(step)))
        return [reached and passes_derivative(step, program.avals[slot]) for slot in step.outputs]

    propagate_facts(program.steps, facts, transfer)
    return {slot for slot, reached in facts.items() if reached}
