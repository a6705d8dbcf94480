"""Derives the *mean run*: the program with each sample replaced by its mean plus an offset, its deviation.

It has no sample plate, and reads nothing from the true run. Noise that has no mean comes from a constant key.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float, widen
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.dataflow import sort_topologically
from gradice.engine.ir.program import Inspection, Program, Reduction
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Alias, Carry, Count, Exists, Final, Join, Offset, Op, Split, Step
from gradice.lifting.dataflow import KnownCall
from gradice.methods.muprop import relaxation
from gradice.methods.muprop.events import find_joint
from gradice.methods.muprop.paths import MeanPaths
from gradice.methods.muprop.relaxation import Table
from gradice.methods.muprop.samples import RandomValue, get_mean_run_inputs


def derive_mean_run(
    paths: MeanPaths, costs: Sequence[Reduction], deviations: Mapping[RandomValue, Collection[Axis]]
) -> tuple[Program, list[Slot]]:
    """The program whose outputs are the weighted `costs`, and its offset for each of `deviations`, over those axes."""
    builder = _MeanRunBuilder(paths, deviations)
    return builder.build(costs), [builder.offsets[sample] for sample in deviations]


class _MeanRunBuilder(Rewriter):
    def __init__(self, paths: MeanPaths, deviations: Mapping[RandomValue, Collection[Axis]]) -> None:
        super().__init__(paths.program)
        self.steps, self.axes = [], dict.fromkeys(self.axes, Measure())
        self._paths, self._deviations = paths, deviations
        self.offsets: dict[RandomValue, Slot] = {}
        self._values: dict[Slot, Slot] = {}  # for each slot of the program, its own here. A relaxed one holds floats.
        self._tables: dict[Slot, Table] = {}
        self._nexts: dict[Slot, Slot] = {}  # by the output of a carry

    def build(self, costs: Sequence[Reduction]) -> Program:
        program, masks = self.program, [self.masks.get(cost.value) for cost in costs]
        required = self._paths.find_steps([slot for cost in costs for slot in cost.slots])
        steps = [step for step in program.steps if step in required]
        tabulated = self._find_tabulated(steps)
        for step in steps:
            self.origin = step.origin
            with self.use_predicate(self._read_predicate(step.when)):
                self._values.update(zip(step.outputs, self._emit_step(step, tabulated), strict=True))
                if step not in self._paths.samples and not tabulated.isdisjoint(step.outputs):
                    self._emit_tables(step)
        for step in steps:
            if isinstance(step, Carry):
                self.fill([self._nexts[step.outputs[0]]], [self._read_like(step.next, step.outputs[0])])
        outputs = tuple(
            self.call(_weigh_cost, self._read_float(cost.value), weight, self._read_predicate(mask))
            for cost, mask in zip(costs, masks, strict=True)
            for weight in [None if cost.weight is None else self._read_float(cost.weight)]
        )
        self.steps, self.masks, self.checks = sort_topologically(self.steps), {}, []
        self.branches = {self._values.get(slot, slot) for slot in self.branches}
        unused: dict[str, Any] = dict.fromkeys(("costs", "metrics", "writes", "retained"), ())
        return self.finish(outputs=outputs, inspection=Inspection({}), returned=None, **unused)

    def _find_tabulated(self, steps: Sequence[Step]) -> set[Slot]:
        """The slots whose tables are read."""
        slots: set[Slot] = set()
        for step in reversed(steps):
            if step not in self._paths.samples:
                positions = self._paths.find_table_inputs(step) if isinstance(step, Op) else ()
                slots.update(step.inputs[position] for position in positions)
                slots.update(self._paths.roots.keys() & step.inputs if slots.intersection(step.outputs) else ())
        return slots

    # Reading

    def _read(self, slot: Slot) -> Slot:
        return self._values.get(slot, slot)

    def _read_predicate(self, slot: Slot | None) -> Slot | None:
        return None if slot is None else self._read(slot)

    def _read_float(self, slot: Slot) -> Slot:
        value = self._read(slot)
        return value if is_float(self.avals[value]) else self.call(lambda x: x.astype(float), value)

    def _read_rounded(self, slot: Slot) -> Slot:
        value, dtype = self._read(slot), self.avals[slot].dtype
        is_original = self.avals[value].dtype == dtype
        return value if is_original else self.call(functools.partial(relaxation.round_relaxed, dtype), value)

    def _read_like(self, slot: Slot, like: Slot) -> Slot:
        return self._read_float(slot) if like in self._paths.relaxed else self._read_rounded(slot)

    # Emitting

    def _emit_step(self, step: Step, tabulated: Collection[Slot]) -> Sequence[Slot]:
        if (sample := self._paths.samples.get(step)) is not None:
            return self._emit_sample(sample, sample.value in tabulated)
        match step:
            case AbstractSite() | KnownCall():
                return [self._read_like(get_mean_run_inputs(step, None)[0], step.outputs[0])]
            case Op():
                return self._emit_op(step)
            case Alias():
                return [self._read(slot) for slot in step.inputs]
            case Split(axis=axis) if axis.kind == "sample":  # of keys
                like = self.avals[step.outputs[0]]
                return [self.call(lambda: jnp.zeros(like.shape, like.dtype))]
            case Split() | Join():
                return [self._move_axis(step, self._read(step.inputs[0]))]
            case Carry():
                first = self._read_like(step.inputs[0], step.outputs[0])
                self._nexts[step.outputs[0]] = following = self.add_slot(self.avals[first])
                return self.emit_like(Carry, [first], step.axis, following, step.running)
            case Final():
                carry = self._read(step.inputs[0])
                return self.emit(Final, [carry, self._nexts[step.inputs[0]]], [self.avals[carry]], step.axis)
            case Count():
                return [self.emit_count(step.axes, list(map(self._read, step.follows)))]
            case Exists():
                return [self.emit_exists(list(map(self._read_rounded, step.inputs)), step.axes)]
        raise AssertionError(f"A program that is not bound has no step of type {type(step).__name__}.")

    def _move_axis(self, step: Split | Join, slot: Slot) -> Slot:
        return (self.split if isinstance(step, Split) else self.join)(slot, step.axis)

    def _emit_sample(self, sample: RandomValue, has_table: bool) -> Sequence[Slot]:
        step, mean, like = sample.step, self._read(sample.mean), self.avals[sample.value]
        if sample in self._deviations:
            count = self.emit_count(list(self._deviations[sample]))
            (self.offsets[sample],) = self.emit(Offset, [], [self.avals[mean]], (count,))
            mean = self.call(jnp.add, mean, self.offsets[sample])
        if has_table:
            self._tables[sample.value] = self.call(functools.partial(_make_table, like.dtype, sample.is_index), mean)
        dtype = like.dtype if is_float(like) or sample.value not in self._paths.relaxed else float
        value = self.call(functools.partial(_decode_mean, dtype, sample.is_index), mean)
        if not (isinstance(step, AbstractSite) and step.with_log_prob):
            return [value]
        compute = functools.partial(_compute_log_prob, step, like.dtype, self.avals[step.outputs[1]].dtype)
        return [value, self.call(compute, list(map(self._read_rounded, step.parameters)), value)]

    def _emit_op(self, op: Op) -> Sequence[Slot]:
        paths = self._paths
        is_whole = paths.is_averaged_whole(op)
        is_relaxed = not is_whole and not paths.relaxed.isdisjoint(op.outputs)
        floats = relaxation.find_relaxed_operands(op, self.avals) if is_relaxed else ()
        tables = paths.find_table_inputs(op)
        if op.name == "select_n" and op.inputs[0] not in paths.relaxed:  # a blend would pass on the other case's NaN
            floats = [position for position in floats if position]
        operands: list[Any] = [
            self._tables[slot] if i in tables else self._read_float(slot) if i in floats else self._read_rounded(slot)
            for i, slot in enumerate(op.inputs)
        ]
        if tables:
            rule = relaxation.average_over_index if floats else relaxation.average_table
            return self.call(functools.partial(rule, op), *operands)
        if floats and op.name in relaxation.CONNECTIVES and (joint := find_joint(paths.producers, *op.inputs)):
            return [self.call(functools.partial(relaxation.apply_connective, op.name, joint), *operands)]
        is_retyped = any(self.avals[x].dtype != self.avals[y].dtype for x, y in zip(operands, op.inputs, strict=True))
        if floats and (is_retyped or relaxation.is_identity(op)):
            return self.call(functools.partial(relaxation.apply_relaxed, op), *operands)
        if op in paths.opaque:
            operands = self.call(jax.lax.stop_gradient, operands)
        return self.clone(op, {}, inputs=tuple(operands), when=self.when, checkpoints=())

    def _emit_tables(self, step: Step) -> None:
        if isinstance(step, Op):
            operands = [self._tables.get(slot) or self._read_rounded(slot) for slot in step.inputs]
            self._tables[step.outputs[0]] = self.call(functools.partial(relaxation.map_table, step), *operands)
            return
        for source, target in zip(step.inputs, step.outputs, strict=True):
            if (table := self._tables.get(source)) is not None:
                is_moved = isinstance(step, Split | Join)
                self._tables[target] = Table(*(self._move_axis(step, x) for x in table)) if is_moved else table  # type: ignore[arg-type]


def _make_table(dtype: Any, is_index: bool, mean: jax.Array) -> Table:
    probs = mean if is_index else jnp.stack([1 - mean, mean], -1)
    return Table(jnp.broadcast_to(jnp.arange(probs.shape[-1]).astype(dtype), probs.shape), probs)


def _decode_mean(dtype: Any, is_index: bool, mean: jax.Array) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating):
        return (mean @ jnp.arange(mean.shape[-1], dtype=mean.dtype) if is_index else mean).astype(dtype)
    return mean.argmax(-1).astype(dtype) if is_index else relaxation.round_relaxed(dtype, mean)


def _compute_log_prob(
    site: AbstractSite, value_dtype: Any, dtype: Any, parameters: list[jax.Array], value: jax.Array
) -> jax.Array:
    value = value if value.dtype == value_dtype else relaxation.round_relaxed(value_dtype, value)
    return widen(site.distribution.fill(parameters).log_prob(value)).sum().astype(dtype)


def _weigh_cost(value: jax.Array, weight: jax.Array | None, is_active: jax.Array | None) -> jax.Array:
    cost = widen(value) if weight is None else widen(value) * widen(weight)
    return cost if is_active is None else jnp.where(is_active, cost, 0)
