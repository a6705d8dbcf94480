"""Finds the kinks in continuous noise. A kink is a discontinuity of the gradient, so it biases a pathwise Hessian."""

from collections.abc import Collection

from gradice.core.arrays import is_float
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op
from gradice.lifting.continuous.discontinuities import Discontinuities, get_deciding_slots, is_in_smooth_function
from gradice.lifting.continuous.noise import find_noisy_slots
from gradice.lifting.dataflow import Dataflow, get_arguments


def find_order_limits(
    dataflow: Dataflow, discontinuities: Discontinuities, unstopped: Collection[Slot]
) -> dict[Slot, str]:
    """For each input of the program that moves a kink, the error message for its second derivative."""
    noisy, differentiable = find_noisy_slots(dataflow, pathwise=False), dataflow.differentiable
    continuous, limits = discontinuities.find_continuous(differentiable), dict[Slot, str]()
    pending = set(differentiable)
    for step in dataflow.program.steps:
        if not (step in continuous or (isinstance(step, Op) and _has_kink(dataflow, step))):
            continue
        operands = get_deciding_slots(step)
        if noisy.isdisjoint(operands) or not any(slot in unstopped for slot in step.outputs):
            continue
        if not pending.isdisjoint(operands) and not is_in_smooth_function(step):
            ancestors = dataflow.find_ancestors(
                pending.intersection(operands), lambda *edge: pending.intersection(get_arguments(*edge))
            )
            pending.difference_update(ancestors)
            message = (
                f"A second derivative reached the kink at {jaxprs.format_location(step.origin or step.equation)}, "  # type: ignore[attr-defined]
                "which depends on continuous noise, so it would omit a term. Use a smooth function there, or "
                "gd.Score at that site. To ignore the term, name gd.Pathwise() as the estimator."
            )
            limits |= dict.fromkeys(ancestors.intersection(dataflow.program.constants), message)
    return limits


def _has_kink(dataflow: Dataflow, op: Op) -> bool:
    if not (op.outputs and is_float(dataflow.avals[op.outputs[0]])):
        return False
    if op.traits.control == "custom":  # any other custom derivative is deliberate
        return any(body.debug_info.func_name in ("relu", "relu6") for body in jaxprs.get_bodies(op.equation))
    return op.name == "abs" or (op.traits.selects and not op.traits.linear)
