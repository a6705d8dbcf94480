"""Writes a scalar as a sum of terms, so that each is charged only to the samples that it depends on.

It undoes additions, sums over arrays and over the outputs of a scan, and running totals in a carry.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, is_float, widen
from gradice.distributions.arrays import promote_arrays
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.steps import Alias, Carry, Final, Join, Op, Step
from gradice.lifting.dataflow import Editor
from gradice.lifting.layout import RESHAPES


class Summand(NamedTuple):
    """The sum of all entries of `array`, over the axes `within`, times a number and the scalars `factors`."""

    array: Slot
    within: tuple[Axis, ...] = ()
    coefficient: float = 1.0
    factors: tuple[Slot, ...] = ()


class Decomposer:
    """Finds terms, and emits the increments of running totals.

    Args:
        random: The slots that depend on a site. Nothing else is taken apart.
    """

    def __init__(self, editor: Editor, random: Collection[Slot]) -> None:
        self._editor, self._random, self._slot_count = editor, random, len(editor.avals)
        self._find_increment = functools.cache(self._emit_increment)

    def decompose(self, term: Summand) -> list[Summand]:
        """A shared sum is taken apart once, and then left whole, so that the work is linear."""
        terms, pending, visited = [], [term], set()
        while pending:
            parts = [] if (term := pending.pop()).array in visited else list(self._split(term))
            visited.add(term.array)
            terms += [] if parts else [term]
            pending += reversed(parts)
        return terms

    def _is_random(self, slot: Slot) -> bool:
        return slot in self._random or slot >= self._slot_count

    def _split(self, term: Summand) -> Iterator[Summand]:
        avals, step = self._editor.avals, self._editor.producers.get(term.array)

        def take(slot: Slot, sign: float = 1.0) -> Summand:
            copies = avals[term.array].size / max(avals[slot].size, 1) if name != "reduce_sum" else 1
            return term._replace(array=slot, coefficient=term.coefficient * sign * copies)

        name = step.name if isinstance(step, Op) else None
        # Outside its branch a step's value is junk, which only the selection after it discards.
        if step is None or step.when is not None or not self._is_random(term.array):
            return
        if isinstance(step, Alias):
            yield term._replace(array=step.inputs[step.outputs.index(term.array)])
        elif isinstance(step, Join) and step.axis.kind == "time" and not self._halts(step.axis):
            yield term._replace(array=step.inputs[0], within=(*term.within, step.axis))
        elif isinstance(step, Final):
            carry = self._editor.producers[step.inputs[0]]
            if (increment := self._find_increment(step.inputs[1], step.inputs[0])) not in (None, _ZERO):
                yield from (
                    term._replace(array=carry.inputs[0]),
                    term._replace(array=increment, within=(*term.within, step.axis)),
                )
        elif name in ("reduce_sum", *RESHAPES) or (name == "convert_element_type" and self._preserves_sum(step)):
            yield take(step.inputs[0])
        elif name in ("add", "sub", "neg") and avals[term.array].dtype != bool:
            yield from (
                take(slot, -1.0 if name != "add" and i == len(step.inputs) - 1 else 1.0)
                for i, slot in enumerate(step.inputs)
            )
        elif isinstance(step, Op) and name == "dot_general" and not all(map(self._is_random, step.inputs)):
            contracted, batch = step.equation.params["dimension_numbers"]
            paired = tuple((*b, *c) for b, c in zip(batch, contracted, strict=True))
            if contracted[0] and any(avals[slot].ndim == len(paired[0]) for slot in step.inputs):  # a weighted sum
                yield term._replace(array=self._editor.call(functools.partial(_multiply, paired), *step.inputs))
        elif name in ("mul", "div") and is_float(avals[term.array]):
            for array, factor in (step.inputs, step.inputs[::-1])[: 2 if name == "mul" else 1]:
                if not avals[factor].shape and not self._is_random(factor):
                    factor = factor if name == "mul" else self._editor.call(lambda x: 1 / widen(x), factor)
                    yield term._replace(array=array, factors=(*term.factors, factor))
                    break

    def _halts(self, axis: Axis) -> bool:
        """Whether the loop skips iterations. It then stacks zeros for them, which its steps do not compute."""
        return any(
            isinstance(step, Carry) and step.running and step.axis is axis for step in self._editor.program.steps
        )

    def _preserves_sum(self, conversion: Step) -> bool:
        before, after = (self._editor.avals[slot] for slot in (*conversion.inputs, *conversion.outputs))
        return is_float(after) or before.dtype in (bool, after.dtype)

    def _emit_increment(self, slot: Slot, carry: Slot) -> Slot | None:
        """`slot − carry`, computed without the carry, if `slot` is the carry plus something. It may be `_ZERO`."""
        editor, step = self._editor, self._editor.producers.get(slot)
        if slot == carry or step is None or slot < carry:
            return _ZERO if slot == carry else self._through_alias(step, slot, carry)
        if isinstance(step, Alias):
            return self._through_alias(step, slot, carry)
        if isinstance(step, Final):  # an inner loop that adds to the same total
            inner = editor.producers[step.inputs[0]]
            parts = self._find_increment(inner.inputs[0], carry), self._find_increment(step.inputs[1], step.inputs[0])
            if parts[0] is None or parts[1] is None or parts[1] == _ZERO:
                return None
            with editor.use_context_of(step):
                return self._add(parts[0], editor.call(lambda x: x.sum(0), editor.join(parts[1], step.axis)))
        if not isinstance(step, Op) or editor.avals[slot].shape != editor.avals[carry].shape:
            return None
        with editor.use_context_of(step):
            return self._through_op(step, carry)

    def _through_alias(self, step: Step | None, slot: Slot, carry: Slot) -> Slot | None:
        return self._find_increment(step.inputs[step.outputs.index(slot)], carry) if isinstance(step, Alias) else None

    def _through_op(self, op: Op, carry: Slot) -> Slot | None:
        editor, like = self._editor, self._editor.avals[op.outputs[0]]
        if op.name == "convert_element_type" and editor.avals[op.inputs[0]].dtype == like.dtype:
            return self._find_increment(op.inputs[0], carry)
        if op.name == "select_n":
            cases = [self._find_increment(slot, carry) for slot in op.inputs[1:]]
            if None in cases:
                return None
            cases = [
                editor.call(lambda: jnp.zeros(like.shape, like.dtype)) if case == _ZERO else case for case in cases
            ]
            return editor.call(jax.lax.select_n, op.inputs[0], *cases)
        if op.name in ("add", "sub") and like.dtype != bool:
            for total, other in (op.inputs, op.inputs[::-1])[: 2 if op.name == "add" else 1]:
                if (increment := self._find_increment(total, carry)) is not None:
                    sign = jnp.positive if op.name == "add" else jnp.negative
                    return self._add(increment, editor.call(lambda x: jnp.broadcast_to(sign(x), like.shape), other))  # noqa: B023
        return None

    def _add(self, first: Slot | None, second: Slot) -> Slot:
        return second if first == _ZERO else self._editor.call(jnp.add, first, second)


def _multiply(paired: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """The terms of a product that contracts nothing. It pairs the dimensions `paired`, which lead its result."""
    a, b = (jnp.moveaxis(x, own, range(len(own))) for x, own in zip((a, b), paired, strict=True))
    rank = max(a.ndim, b.ndim)
    return jnp.multiply(*promote_arrays(expand_to_ndim(a, rank), expand_to_ndim(b, rank)))


_ZERO = -1
