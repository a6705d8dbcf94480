"""Checks that a program is well formed. A failure is a bug in a pass, and never in the user's program.

With `GRADICE_VERIFY=1` in the environment, as in the tests, `verify_pass` runs it after every pass.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import (
    Alias,
    Carry,
    Count,
    Exists,
    Final,
    Join,
    Offset,
    Op,
    ScanLoop,
    Split,
    Step,
    get_operands,
)


class MalformedProgram(AssertionError):
    """A pass has broken a rule of the IR."""


def verify_pass(name: str, program: Program) -> Program:
    """Sees the result of each pass, by its name, and returns it. Break here to print the IR between passes."""
    if os.environ.get("GRADICE_VERIFY"):
        verify(program)
    return program


def verify(program: Program) -> None:
    """Checks that slots are filled before they are read, that types agree, and that axes agree once they are known."""
    filled = _Verifier(program).check_steps(program.steps, {program.seed, *program.constants})
    if missing := set(program.list_results()) - filled:
        raise MalformedProgram(f"No step fills the results {sorted(missing)}.")


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program, self.axes = program, set(program.axes)

    def check_steps(self, steps: Sequence[Step], before: Collection[Slot]) -> set[Slot]:
        """Checks the steps, and returns all the slots that are filled after them."""
        filled = set(before)
        for step in steps:
            _require(filled.issuperset(get_operands(step)), step, "reads a slot before it is filled")
            _require(filled.isdisjoint(step.outputs), step, "fills a slot a second time")
            if isinstance(step, ScanLoop):
                inside = self.check_steps([*step.carries, *step.body], step.inputs)
                _require(inside.issuperset(step.stacked), step, "stacks a slot that its body does not fill")
                _require(all(c.next in inside for c in step.carries), step, "has a carry with no next value")
            else:
                self._check_types(step)
                if self.program.varies is not None:
                    self._check_axes(step)
            filled.update(step.outputs)
        return filled

    def _get_types(self, slots: Iterable[Slot]) -> list[tuple[Any, Any]]:
        return [_get_type(self.program.avals[slot]) for slot in slots]

    def _check_types(self, step: Step) -> None:
        inputs, outputs = self._get_types(step.inputs), self._get_types(step.outputs)
        match step:
            case Op(equation=equation):
                agree = [*inputs, *outputs] == [_get_type(atom.aval) for atom in (*equation.invars, *equation.outvars)]
            case Split() | Join():
                (whole,), (element,) = (inputs, outputs) if isinstance(step, Split) else (outputs, inputs)
                agree = whole == ((step.axis.size, *element[0]), element[1])
            case Carry():
                agree = inputs == outputs == self._get_types([step.next])
            case Final():
                agree = inputs == outputs * 2
            case Alias():
                agree = inputs == outputs
            case Exists():
                agree = set(inputs) == set(outputs) == {_BOOLEAN_SCALAR}
            case _:
                agree = True
        _require(agree, step, f"has inputs of {inputs} and outputs of {outputs}")
        _require(
            step.when is None or self._get_types([step.when]) == [_BOOLEAN_SCALAR],
            step,
            "has a `when` that is no boolean",
        )
        _require(not hasattr(step, "axis") or step.axis in self.axes, step, "has an axis that the program lacks")

    def _get_axes(self, slots: Iterable[Slot | None]) -> frozenset[Axis]:
        varies: Any = self.program.varies
        return frozenset().union(*(varies.get(slot, ()) for slot in slots))

    def _check_axes(self, step: Step) -> None:
        given, produced = self._get_axes(step.inputs), self._get_axes(step.outputs)
        match step:
            case Op():
                agree = all(
                    given <= self._get_axes([slot]) <= given | self._get_axes([step.when]) for slot in step.outputs
                )
            case Split():
                agree = step.axis not in given and produced == given | {step.axis}
            case Join() | Final():
                agree = given - {step.axis} <= produced <= (given | self._get_axes([step.when])) - {step.axis}
            case Carry():
                agree = produced == given | self._get_axes([step.next]) | {step.axis}
            case Count():
                agree = produced >= self._get_axes(step.follows).union(step.axes)
            case Offset():
                agree = produced == self._get_axes(step.follows)
            case Exists():
                agree = produced == given.intersection(step.axes)
            case Alias():
                agree = all(
                    self._get_axes([a]) == self._get_axes([b]) for a, b in zip(step.inputs, step.outputs, strict=True)
                )
            case _:
                agree = True
        _require(agree, step, f"takes the axes {set(given)} to {set(produced)}")


_BOOLEAN_SCALAR = (), np.dtype(bool)


def _get_type(aval: Any) -> tuple[Any, Any]:
    return tuple(aval.shape), aval.dtype


def _require(holds: bool, step: Step, otherwise: str) -> None:
    if not holds:
        kind = step.name if isinstance(step, Op) else type(step).__name__
        raise MalformedProgram(f"The step `{kind}` from slots {step.inputs} to {step.outputs} {otherwise}.")
