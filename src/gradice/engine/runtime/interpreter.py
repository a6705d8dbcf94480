"""Computes the slots. Each equation is vmapped over the axes of its inputs, and no others."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import limit_p
from gradice.core.random import threefry
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.dataflow import group_steps
from gradice.engine.ir.guards import Guards
from gradice.engine.ir.stateful import StatefulCall
from gradice.engine.ir.steps import Count, Eliminate, Exists, Join, Offset, Op, ScanLoop, Split, Step
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.contraction import Contraction
from gradice.engine.runtime.elimination import Elimination
from gradice.engine.runtime.loops import run_loop, saves_black_boxes
from gradice.engine.runtime.masking import MaskedRegion
from gradice.engine.runtime.tensors import Tensor, lift, lift_flat
from gradice.engine.runtime.trace_cache import TraceCache, compute_signature

Values = dict[Slot, Tensor]


def is_free_to_broadcast(op: Op, slot: Slot, avals: Sequence[Any]) -> bool:
    """Whether broadcasting the input `slot` over the op's axes costs nothing, as the op would broadcast it anyway."""
    simple = not op.traits.product and (op.name.startswith("custom_") or not jaxprs.get_bodies(op.equation))
    return simple and avals[slot].size <= max((avals[output].size for output in op.outputs), default=0)


def make_zeros(analysis: Analysis, slot: Slot, without: Collection[Axis] = ()) -> Tensor:
    return _broadcast_zeros(analysis.program.avals[slot], analysis[slot].axes.difference(without))


def _broadcast_zeros(aval: Any, axes: Iterable[Axis]) -> Tensor:
    return Tensor(jnp.zeros(aval.shape, aval.dtype)).broadcast(axes)


def _number_elements(axes: frozenset[Axis]) -> Tensor:
    """A unique integer for each batch element. Sample plates are ordered by name, so other sites cannot change it."""
    ordered = sorted(axes, key=lambda axis: (axis.name if axis.kind == "sample" else "", axis.order))
    count = _make_linear_indices(
        tuple(axis.size for axis in sort_axes(axes)), tuple(map(sort_axes(axes).index, ordered))
    )
    return Tensor(count, sort_axes(axes))


@jax.jit(static_argnums=(0, 1))
def _make_linear_indices(shape: tuple[int, ...], order: tuple[int, ...]) -> jax.Array:
    count, stride = jnp.zeros(shape, jnp.uint32), 1
    for dimension in reversed(order):
        count += jax.lax.broadcasted_iota(jnp.uint32, shape, dimension) * jnp.uint32(stride)
        stride *= shape[dimension]
    return count


@dataclass(frozen=True)
class Interpreter:
    """Runs steps.

    Attributes:
        offsets: The value of each `Offset` that is not zero, by its slot.
        any_order: Whether to lift the estimators' limits on the order of derivatives.
        executors: The methods' `execute` hooks. Each gets an interpreter that has the later ones.
        slices: For each axis of which an executor runs only some indices, the shorter axis that arrays have.
    """

    analysis: Analysis
    guards: Guards = field(default_factory=dict)
    offsets: Mapping[Slot, Tensor] = field(default_factory=dict)
    any_order: bool = False
    executors: Sequence[Callable[..., None]] = ()
    slices: Mapping[Axis, Axis] = field(default_factory=dict)
    trace_cache: TraceCache = field(default_factory=TraceCache)

    def run(self, steps: Sequence[Step], values: Values, requested: Collection[Slot]) -> None:
        """Adds the `requested` slots to `values`."""
        if self.executors:
            self.executors[0](dataclasses.replace(self, executors=self.executors[1:]), steps, values, requested)
        else:
            _TraceScope(self, values, frozenset(), 0).run(steps, requested)

    def get_array_axes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes that an array has here, if its slot varies over `axes`."""
        return sort_axes(self.slices.get(axis, axis) for axis in axes)

    def run_ops(self, ops: Sequence[Op], inputs: Mapping[Slot, Tensor], exports: Sequence[Slot]) -> list[Tensor]:
        """Runs ops that have the same axes, under one vmap."""

        def apply_one(given: list[Any]) -> list[Any]:
            arrays = dict(zip(inputs, given, strict=True))
            for op in ops:
                arrays.update(zip(op.outputs, self._apply(op, [arrays[slot] for slot in op.inputs]), strict=True))
            return [arrays[slot] for slot in exports]

        lifted = functools.partial(lift_flat if self._should_flatten(ops, inputs) else lift, apply_one)
        if any(op in self.guards or op.equation.effects for op in ops):
            return lifted([*inputs.values()])
        return self.trace_cache.call(compute_signature(ops, [*inputs], exports), lifted, [*inputs.values()])

    def _should_flatten(self, ops: Sequence[Op], inputs: Mapping[Slot, Tensor]) -> bool:
        """Whether the ops hold a matrix product, and lose nothing if each input with an axis is broadcast over all."""
        axes, avals = {axis for tensor in inputs.values() for axis in tensor.axes}, self.analysis.program.avals
        if len(axes) < 2 or not any(op.traits.product for op in ops):
            return False
        partial = {slot for slot, tensor in inputs.items() if 0 < len(tensor.axes) < len(axes)}
        return all(is_free_to_broadcast(op, slot, avals) for op in ops for slot in partial.intersection(op.inputs))

    def _apply(self, op: Op, inputs: list[Any]) -> Sequence[Any]:
        if op in self.guards:
            return self.guards[op].apply(op, inputs)
        if self.any_order and op.equation.primitive is limit_p and op.equation.params["order"]:
            return inputs
        if threefry.can_replace(op.equation):
            return [threefry.generate_bits(inputs[0], op.equation.params["shape"])]
        return jaxprs.apply_equation(op.equation, *inputs)


class _TraceScope:
    """Steps that run in one JAX trace: the whole program, or the inside of a loop, a branch or a checkpoint.

    Args:
        inside: The time axes of the loops around, which arrays lack.
        depth: How many of the steps' checkpoints have been entered.
        taken: The predicate of the branch that has been entered, which all batch elements share.
    """

    def __init__(
        self, interpreter: Interpreter, values: Values, inside: frozenset[Axis], depth: int, taken: Slot | None = None
    ) -> None:
        self.interpreter, self.analysis, self.values = interpreter, interpreter.analysis, values
        self.inside, self.depth, self.taken = inside, depth, taken
        self._contract = Contraction(self.analysis.max_samples)
        self._entered: dict[Slot, tuple[MaskedRegion, Values]] = {}  # by predicate, the values as its steps see them

    def run(self, steps: Sequence[Step], requested: Collection[Slot]) -> None:
        for (checkpoints, when, ordinary), run, exports in group_steps(steps, requested, self._classify_step):
            if checkpoints:
                options = dict(checkpoints[0].options)
                options["policy"] = functools.partial(saves_black_boxes, options.get("policy"))
                self._run_nested(
                    run, exports, lambda f, o=options: jax.checkpoint(f, **o)(), self.depth + 1, self.taken
                )
            elif not ordinary:
                for step in run:
                    self.values.update(zip(step.outputs, self._run_step(step), strict=True))
            elif when in self.analysis.program.branches and when != self.taken and not self.values[when].axes:
                self._run_nested(run, exports, functools.partial(self._run_if_taken, when, exports), self.depth, when)
            else:
                self._run_grouped(run, exports, when)

    def _classify_step(self, step: Step) -> tuple[Any, Any, bool]:
        if checkpoints := step.checkpoints[self.depth : self.depth + 1]:
            return checkpoints, None, False
        return (), step.when, isinstance(step, Op) and not isinstance(step, StatefulCall)

    def _get_axes(self, slot: Slot) -> tuple[Axis, ...]:
        return self.interpreter.get_array_axes(self.analysis[slot].axes - self.inside)

    def _make_zeros(self, slot: Slot) -> Tensor:
        return _broadcast_zeros(self.analysis.program.avals[slot], self._get_axes(slot))

    def _run_nested(
        self, steps: Sequence[Step], exports: list[Slot], transform: Any, depth: int, taken: Slot | None
    ) -> None:
        """Runs the steps as `transform(function)`, where `function()` returns the arrays of `exports`."""

        def function() -> list[Any]:
            block = _TraceScope(self.interpreter, dict(self.values), self.inside, depth, taken)
            block.run(steps, exports)
            return [block.values[slot].broadcast(self._get_axes(slot)).array for slot in exports]

        arrays = transform(function)
        self.values.update((slot, Tensor(x, self._get_axes(slot))) for slot, x in zip(exports, arrays, strict=True))

    def _run_if_taken(self, when: Slot, exports: list[Slot], function: Callable[[], list[Any]]) -> list[Any]:
        def skip() -> list[Any]:
            return [self._make_zeros(slot).array for slot in exports]

        return jax.lax.cond(self.values[when].array, function, skip)

    def _run_grouped(self, ops: Sequence[Any], requested: Collection[Slot], when: Slot | None) -> None:
        readers = Counter([*requested, *(slot for op in ops for slot in op.inputs)])
        groups: dict[frozenset[Axis], list[Op]] = {}
        for op in ops:
            groups.setdefault(self.analysis.get_step_axes(op), []).append(op)
        for axes in sorted(groups, key=len):  # an op has at least its inputs' axes, so the fewest go first
            group = groups[axes]
            own = Counter(slot for op in group for slot in op.inputs)
            produced = dict.fromkeys(slot for op in group for slot in op.outputs)
            inputs = {slot: self._read_input(slot, when) for slot in own if slot not in produced}
            exports = [slot for slot in produced if readers[slot] > own[slot]]
            results = dict(zip(exports, self.interpreter.run_ops(group, inputs, exports), strict=True))
            self.values.update(results)
            if when in self._entered:
                self._entered[when][1].update(results)

    def _read_input(self, slot: Slot, when: Slot | None) -> Tensor:
        if when is None:
            return self.values[slot]
        region, seen = self._entered.setdefault(when, (MaskedRegion(self.values[when]), {}))
        if slot not in seen:
            seen[slot] = region.enter(self.values[slot])
        return seen[slot]

    def _run_step(self, step: Step) -> list[Tensor]:
        inputs = [self.values[slot] for slot in step.inputs]
        match step:
            case Split():
                return [inputs[0].split(step.axis)]
            case Join():
                return [inputs[0].join(step.axis)]
            case StatefulCall():
                arrays = [tensor.broadcast(step.rows).array for tensor in inputs]
                return [Tensor(result, sort_axes(step.rows)) for result in step.host.run(*arrays)]
            case Eliminate():
                return [Elimination(step.graph, inputs, self.analysis.max_samples).compute_cost()]
            case Exists():
                return [self._contract(inputs, keep=self.interpreter.get_array_axes(step.axes))]
            case Count():  # it reads no carry, so no loop is around it
                return [_number_elements(self.analysis[step.outputs[0]].axes)]
            case Offset():
                return [self.interpreter.offsets.get(step.outputs[0]) or make_zeros(self.analysis, step.outputs[0])]
            case ScanLoop():
                body = functools.partial(
                    _TraceScope, self.interpreter, inside=self.inside | {step.axis}, depth=self.depth
                )
                return run_loop(
                    step,
                    self.values,
                    body({})._make_zeros,
                    body({})._get_axes,
                    lambda values, requested: body(values).run(step.body, requested),
                )
        return inputs
