"""Finds the costs that can be computed at the means of a program's samples, and their derivative paths there."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from gradice.core.arrays import is_float, is_key
from gradice.core.primitives.derivatives import infinitesimal_p
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import iter_equations
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.primitives import get_traits
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.steps import Alias, Count, Exists, Join, Op, Split, Step, is_effectful
from gradice.methods.muprop.relaxation import COMBINES_TESTS, KEEPS_TABLE, find_relaxed_operands, find_table_operands
from gradice.methods.muprop.samples import RandomValue, get_mean_run_inputs
from gradice.methods.opaque import find_opaque_ops

MAX_CLASS_COUNT = 64  # a table's work grows with the square of this


class MeanPaths:
    """Facts about the run at the means. `program` has only the steps of that run.

    Attributes:
        roots: For each slot that has a table, the sample whose classes that is over.
        relaxed: The slots that vary continuously with the mean of a sample.
        opaque: The ops whose derivative is taken to be zero.
    """

    def __init__(self, program: Program, samples: Mapping[Step, RandomValue]) -> None:
        self.program, self.samples = program, samples
        self.producers = {slot: step for step in program.steps for slot in step.outputs}
        self._random = self._find_descendants(samples)
        self._obstacles = {step: reason for step in program.steps if (reason := self._describe_obstacle(step))}
        ops = [op for op in program.steps if isinstance(op, Op) and not self._random.isdisjoint(op.inputs)]
        ops = [op for op in ops if op not in self._obstacles and not find_relaxed_operands(op, program.avals)]
        self.opaque = {op for op in ops if _lacks_jvp(op)}
        self.opaque |= find_opaque_ops([op for op in ops if op not in self.opaque])
        self.roots = self._find_roots()
        self.relaxed = self._find_relaxed()

    def find_obstacle(self, cost: Reduction) -> str | None:
        """What keeps `cost` from being computed at the means, if anything does."""
        weights = (self.program.axes[axis].weights for axis in self.program.axes)
        if not self._random.isdisjoint([cost.when, *weights]):
            return _BRANCH
        steps = self.find_steps(cost.slots) if self._obstacles else ()
        return next((reason for step, reason in self._obstacles.items() if step in steps), None)

    def find_steps(self, slots: Iterable[Slot], *, relaxed: bool = False) -> set[Step]:
        """The steps that compute `slots`, or with `relaxed` only those that their derivatives pass through."""
        steps, pending = set[Step](), list(slots)
        while pending:
            step = self.producers.get(slot := pending.pop())
            if step is not None and step not in steps and (slot in self.relaxed or not relaxed):
                steps.add(step)
                pending += self._get_derivative_inputs(step) if relaxed else self._get_inputs(step)
        return steps

    def find_table_inputs(self, op: Op) -> list[int]:
        """The positions of the operands whose table the op averages over. They have the same root."""
        if self.is_averaged_whole(op):
            return [position for position, slot in enumerate(op.inputs) if slot in self.roots]
        roots = {i: self.roots.get(op.inputs[i]) for i in find_table_operands(op, self.program.avals)}
        first = next((root for root in roots.values() if root is not None), None)
        return [position for position, root in roots.items() if root is first and root is not None]

    def is_averaged_whole(self, op: Op) -> bool:
        """Whether the op combines tests of one class, which a blend would treat as independent."""
        root = self.roots.get(op.outputs[0])
        return (
            op.name in COMBINES_TESTS and root is not None and root.is_index and not is_key(op.equation.outvars[0].aval)
        )

    def _get_inputs(self, step: Step) -> Sequence[Slot]:
        return get_mean_run_inputs(step, self.samples.get(step))

    def _get_derivative_inputs(self, step: Step) -> Sequence[Slot]:
        if not isinstance(step, Op) or step in self.samples:
            return () if isinstance(step, Count | Exists) else [x for x in self._get_inputs(step) if x != step.when]
        avals = self.program.avals
        roots = [self.roots[step.inputs[position]].value for position in self.find_table_inputs(step)]
        if slots := [*(step.inputs[position] for position in find_relaxed_operands(step, avals)), *roots]:
            return slots
        return () if step in self.opaque else [slot for slot in step.inputs if is_float(avals[slot])]

    def _find_descendants(self, sources: Mapping[Step, Any]) -> set[Slot]:
        facts: dict[Slot, bool] = {}
        propagate_facts(
            self.program.steps,
            facts,
            lambda step: [step in sources or any(map(facts.get, self._get_inputs(step)))] * len(step.outputs),
        )
        return {slot for slot, is_reached in facts.items() if is_reached}

    def _find_relaxed(self) -> set[Slot]:
        avals, facts = self.program.avals, dict[Slot, bool]()
        inputs = {step: self._get_derivative_inputs(step) for step in self.program.steps}
        ops = (step for step in self.program.steps if isinstance(step, Op) and step not in self.samples)
        without_rule = {op for op in ops if not (find_relaxed_operands(op, avals) or self.find_table_inputs(op))}

        def transfer(step: Step) -> list[bool]:
            if isinstance(step, Alias):
                return [facts.get(slot, False) for slot in step.inputs]
            is_reached = any(map(facts.get, inputs[step]))
            if (sample := self.samples.get(step)) is not None:
                is_continuous = not sample.is_index and (is_reached or sample.has_deviation)
                is_reached = is_continuous or _has_table(sample, avals)
            return [is_reached and (is_float(avals[slot]) or step not in without_rule) for slot in step.outputs]

        propagate_facts(self.program.steps, facts, transfer)
        return {slot for slot, is_relaxed in facts.items() if is_relaxed}

    def _find_roots(self) -> dict[Slot, RandomValue]:
        roots: dict[Slot, RandomValue] = {}
        for step in self.program.steps:
            if (sample := self.samples.get(step)) is not None:
                roots |= {sample.value: sample} if _has_table(sample, self.program.avals) else {}
            elif isinstance(step, Alias | Split | Join):
                roots |= {y: roots[x] for x, y in zip(step.inputs, step.outputs, strict=True) if x in roots}
            elif isinstance(step, Op) and step.name in KEEPS_TABLE:
                own = {roots.get(slot) for slot in step.inputs if slot in self._random}
                if len(own) == 1 and (root := own.pop()) is not None:
                    roots[step.outputs[0]] = root
        return roots

    def _describe_obstacle(self, step: Step) -> str | None:
        if step.when in self._random:
            return _BRANCH
        if any(jnp.issubdtype(self.program.avals[slot].dtype, jnp.complexfloating) for slot in step.outputs):
            return "complex numbers"
        names = _list_primitives(step) if isinstance(step, Op) else ()
        if is_effectful(step) or "pure_callback" in names:
            return "a black box"
        # It may never end on the means of counts.
        return "a while_loop" if "while" in names and not self._random.isdisjoint(step.inputs) else None


_BRANCH = "a branch, loop or weight that a sample decides"


def _has_table(sample: RandomValue, avals: Sequence[Any]) -> bool:
    return sample.is_binary or (sample.is_index and avals[sample.mean].shape[-1] <= MAX_CLASS_COUNT)


def _list_primitives(op: Op) -> list[str]:
    nested = (equation for body in jaxprs.get_bodies(op.equation) for equation in iter_equations(body))
    return [op.name, *(equation.primitive.name for equation in nested)]


def _lacks_jvp(op: Op) -> bool:
    """Whether the op has no forward derivative that tells how its value changes."""
    has_custom_vjp = any(get_traits(name).control == "custom" and "jvp" not in name for name in _list_primitives(op))
    return has_custom_vjp or op.traits.discontinuous or op.traits.piecewise_constant or op.name == infinitesimal_p.name
