"""Steps as text, one a line:

    %2: f32[] {data} = mul in0 %1  when %0

That is the slot, its type for one example, the axes that it varies over once they are known, and the step that fills
it. Slots are numbered in order of appearance. `in0`, `in1` and so on are the program's arrays.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gradice.core.text import escape_unprintable
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.dataflow import group_steps
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Alias, Carry, Op, ScanLoop, Step


def format_axes(axes: Iterable[Axis]) -> str:
    return "{" + ", ".join(escape_unprintable(axis.name) for axis in sort_axes(axes)) + "}"


class Printer:
    """Prints the steps of one program.

    Args:
        avals: The type of each slot.
        constants: The values of the slots that no step fills.
        seed: The slot of the program's key.
        varies: The axes of each slot, or `None` before the analysis.
        brief: Whether consecutive steps with the same label are printed as one line, under that label.
    """

    def __init__(
        self,
        avals: Sequence[Any],
        constants: Mapping[Slot, Any],
        seed: Slot,
        varies: Mapping[Slot, frozenset[Axis]] | None,
        brief: bool,
    ) -> None:
        self._avals, self._constants, self._varies, self._brief = avals, constants, varies, brief
        self._names, self._numbers, self._inputs = {seed: "key"}, itertools.count(), itertools.count()

    def get_name(self, slot: Slot) -> str:
        if slot not in self._names:
            if slot not in self._constants:
                self._names[slot] = f"%{next(self._numbers)}"
            elif self._is_literal(slot) and not self._avals[slot].shape:
                self._names[slot] = str(np.asarray(self._constants[slot]))
            else:
                self._names[slot] = f"in{next(self._inputs)}"
        return self._names[slot]

    def format_steps(self, steps: Sequence[Step], requested: Collection[Slot]) -> Iterator[str]:
        """One line for each step or fold. A fold shows only the slots that are read later or in `requested`."""
        for _, group, outputs in group_steps(steps, requested, self._get_fold_key):
            first = group[0]
            if isinstance(first, ScanLoop):
                yield f"loop over {escape_unprintable(first.axis.name)}:"
                body = self.format_steps(
                    [*first.carries, *first.body], [*first.stacked, *(c.next for c in first.carries)]
                )
                yield from (f"  {line}" for line in body)
                yield from self.format_steps(first.finals, ())
            elif not self._brief or first.label is None:
                yield self._format_line(first, first.outputs, _format_operation(first), first.inputs)
            elif outputs:
                produced = {slot for step in group for slot in step.outputs}
                inputs = {slot: None for step in group for slot in step.inputs if slot not in produced}
                named = [slot for slot in inputs if not self._is_literal(slot)]
                yield self._format_line(first, outputs, f"<{escape_unprintable(first.label)}>", named)

    def _get_fold_key(self, step: Step) -> Any:
        return (step.label, step.when) if self._brief and step.label is not None else step

    def _is_literal(self, slot: Slot) -> bool:
        value = self._constants.get(slot)
        known = value is not None and not isinstance(value, jax.core.Tracer)
        return known and not jax.dtypes.issubdtype(self._avals[slot].dtype, jax.dtypes.extended)

    def _format_line(self, step: Step, outputs: Sequence[Slot], verb: str, inputs: Sequence[Slot]) -> str:
        words = [", ".join(map(self._format_declaration, outputs)) or "_", "=", verb, *map(self.get_name, inputs)]
        if isinstance(step, Carry):
            words += ["then", self.get_name(step.next)]
        if step.when is not None:
            words += [" when", self.get_name(step.when)]
        return " ".join(words + [" checkpointed"] * bool(step.checkpoints))

    def _format_declaration(self, slot: Slot) -> str:
        aval = self._avals[slot]
        dtype = str(aval.dtype).replace("float", "f").replace("uint", "u").replace("int", "i").partition("<")[0]
        axes = self._varies and self._varies.get(slot)
        return f"{self.get_name(slot)}: {dtype}[{','.join(map(str, aval.shape))}]" + (
            f" {format_axes(axes)}" if axes else ""
        )


def _format_operation(step: Step) -> str:
    if isinstance(step, Op):
        return step.name
    verb = getattr(step, "verb", re.sub(r"\B([A-Z])", r"_\1", type(step).__name__).lower())
    if isinstance(step, AbstractSite) and isinstance(step.binding, Estimated):
        return f"{verb} {step.name!r} by {type(step.binding.estimator).__name__}"
    if isinstance(step, Alias | AbstractSite) and step.name is not None:
        return f"{verb} {step.name!r}"
    axes = [step.axis] if hasattr(step, "axis") else getattr(step, "axes", None)
    return verb if axes is None else verb + format_axes(axes)
