"""The base class of rewrites."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from gradice.core.pytrees import make_placeholder, partition
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import find_required_steps
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import Estimated
from gradice.engine.ir.steps import Step
from gradice.estimators.base import Estimator


class Rewriter(Builder):
    """A builder that appends to an existing program. Clear `steps` to rebuild the program from its start."""

    def __init__(self, program: Program) -> None:
        super().__init__(_reject_marker)
        self.program = program
        self.steps, self.avals = list(program.steps), list(program.avals)
        self.axes, self.constants = dict(program.axes), dict(program.constants)
        self.reserve_orders(max((axis.order + 1 for axis in program.axes), default=0))
        self.branches, self.masks, self.checks = set(program.branches), dict(program.masks), list(program.checks)

    def clone(self, step: Step, renamed: Mapping[Slot, Slot], **changes: Any) -> tuple[Slot, ...]:
        """Emits a copy of `step` that fills new slots, and reads `renamed[slot]` for each input that has one."""
        inputs = tuple(renamed.get(slot, slot) for slot in step.inputs)
        outputs = tuple(self.add_slot(self.avals[slot]) for slot in step.outputs)
        copy = dataclasses.replace(step, **{"inputs": inputs, "outputs": outputs, **changes})
        self.steps.append(copy)
        return copy.outputs

    def add_estimator(self, estimator: Estimator, *, is_default: bool = False) -> Estimated:
        """Makes the estimator's arrays constants of the program."""
        arrays, treedef = partition(estimator)
        settings = tuple(map(self.add_constant, arrays))
        placeholder = make_placeholder(treedef, [self.avals[slot] for slot in settings])
        return Estimated(placeholder, treedef, settings, estimator.observer, is_default)

    @contextlib.contextmanager
    def use_context_of(self, step: Step) -> Iterator[None]:
        """A block whose steps have the predicate, the checkpoints and the user's line of `step`."""
        before, self.origin = self.origin, step.origin
        with self.use_predicate(step.when, step.checkpoints):
            yield
        self.origin = before

    def finish(self, **changes: Any) -> Program:
        """The new program, with `changes` to its fields, and without the steps that it no longer needs."""
        program = dataclasses.replace(self.program, **{**self.get_program_fields(), **changes})
        return dataclasses.replace(program, steps=tuple(find_required_steps(self.steps, program.list_results())))


def _reject_marker(*_: Any) -> NoReturn:
    raise AssertionError("A rewrite emits plain JAX, and no statements.")
