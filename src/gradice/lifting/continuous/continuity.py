"""A randomized identity test: whether the two sides of a comparison, a rounding or a sign meet at its boundary.

`where(x > 0, x, 0.2 * x)` is continuous and `where(x > 0, x + 1, x)` is not. The elementwise steps around the op are
evaluated in NumPy, on scalars. Each trial joins two random points on which the op differs, bisects the line down to the
boundary, and compares both sides. Every use of the op's result must end in a value that agrees in all trials.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from gradice.core.arrays import is_float
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Alias, Op, Step
from gradice.lifting.dataflow import Dataflow, get_arguments

_TRIAL_COUNT, _BISECTION_COUNT = 192, 56
_DEPTHS = 0, 3, 12  # how many steps above the op the random inputs lie. A deeper test knows more relations among them.
_TOLERANCE = 1e-5

_UFUNCS = """lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal and:logical_and or:logical_or
xor:logical_xor not:logical_not is_finite:isfinite add add_any:add sub:subtract neg:negative mul:multiply div:divide
rem:fmod pow:power square sqrt cbrt abs sign floor ceil round:rint max:maximum min:minimum exp exp2 expm1 log log1p tanh
sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh copy:positive stop_gradient:positive
gradice_limit:positive"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{entry.partition(":")[0]: getattr(np, entry.rpartition(":")[2]) for entry in _UFUNCS.split()},
    "select_n": lambda index, *cases: np.choose(index.astype(int), cases, mode="clip"),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


def is_continuous(dataflow: Dataflow, op: Op, relevant: Collection[Slot]) -> bool:
    """Whether the values in `relevant` are continuous across the points at which `op` is not."""
    with np.errstate(all="ignore"):
        return _is_scalar(op) and any(_Test(dataflow, op, d).find_differences(relevant) == [] for d in _DEPTHS)


def is_discontinuous(dataflow: Dataflow, step: Step, relevant: Collection[Slot], noisy: Collection[Slot]) -> bool:
    """For a step that is not known to be continuous, whether nothing later can cancel its discontinuity.

    An index into a spline's table can be canceled, since the entry is combined with the very value that chose it.
    """
    if isinstance(step, Op) and _is_scalar(step):
        with np.errstate(all="ignore"):
            if not (differing := _Test(dataflow, step, _DEPTHS[-1]).find_differences(relevant)):
                return False
        untested = [x for slot in differing for x in dataflow.get_consumers(slot) if x and not _is_scalar(x)]
    elif isinstance(step, Op) and (step.traits.discontinuous or step.traits.control):
        return False
    else:
        untested = [step]
    operands = dataflow.find_ancestors(get_arguments(step), lambda x, _: x.inputs if _is_scalar(x) else ())
    below = dataflow.find_descendants(slot for x in untested for slot in x.outputs)
    beside = dataflow.find_descendants(operands.intersection(noisy), lambda x, _: _is_scalar(x) and x is not step)
    beside -= dataflow.find_descendants(step.outputs)
    ops = (x for x in dataflow.program.steps if isinstance(x, Op) and x is not step and x.outputs)
    return not any(
        x.outputs[0] in relevant and below.intersection(x.inputs) and beside.intersection(x.inputs) for x in ops
    )


def _is_scalar(step: Step | None) -> bool:
    return isinstance(step, Alias) or (isinstance(step, Op) and _acts_on_entries(step.equation))


def _acts_on_entries(equation: Any) -> bool:
    """Whether `_evaluate` knows it. A broadcast counts if it cannot pair an entry with another of the same array."""
    name = equation.primitive.name
    if name == "broadcast_in_dim":
        dimensions = equation.params["broadcast_dimensions"]
        return equation.invars[0].aval.size == 1 or dimensions == tuple(range(len(dimensions)))
    if name in ("jit", "custom_jvp_call"):
        return all(map(_acts_on_entries, jaxprs.get_bodies(equation)[0].eqns))
    return name in _FUNCTIONS or name in ("integer_pow", "convert_element_type")


def _evaluate(equation: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    match name := equation.primitive.name:
        case "broadcast_in_dim":
            return list(arrays[:1])
        case "integer_pow":
            return [arrays[0] ** float(equation.params["y"])]
        case "convert_element_type":
            kind = np.dtype(equation.params["new_dtype"]).kind
            return [(arrays[0] != 0) * 1.0 if kind == "b" else np.trunc(arrays[0]) if kind in "iu" else arrays[0]]
        case "jit" | "custom_jvp_call":
            body = jaxprs.get_bodies(equation)[0]
            values = dict(zip(body.invars, arrays, strict=True))

            def read(atom: Any) -> np.ndarray:
                return np.asarray(atom.val, float) if isinstance(atom, jaxprs.Literal) else values.get(atom, np.nan)

            for inner in body.eqns:
                values.update(zip(inner.outvars, _evaluate(inner, list(map(read, inner.invars))), strict=True))
            return list(map(read, body.outvars))
    return [np.asarray(_FUNCTIONS[name](*arrays), float)]


def _agree(before: np.ndarray, after: np.ndarray, *ends: np.ndarray) -> bool:
    """Whether the two sides are equal, relative to the values along the line. A NaN would show, so it is skipped."""
    scale = np.nan_to_num(np.abs([before, after, *ends]), posinf=0).max(0)
    is_equal = (before == after) | (np.abs(before - after) <= _TOLERANCE * scale)
    return (is_equal | np.isnan(before) | np.isnan(after)).all() and not (np.isnan(before) & np.isnan(after)).all()


class _Test:
    def __init__(self, dataflow: Dataflow, op: Op, depth: int) -> None:
        self._dataflow, self._op, self._random = dataflow, op, np.random.default_rng(0)
        self._inputs = self._find_inputs(depth)
        self._moving = self._find_moving()
        self._get_fixed = functools.cache(self._sample)

    def find_differences(self, relevant: Collection[Slot]) -> list[Slot] | None:
        """The last slots that the test can compute and whose two sides differ, or `None` if it cannot tell."""
        points, has_boundary = self._find_boundaries()
        if not has_boundary.any():
            return None
        pending: list[tuple[Slot, Slot | None]] = [(slot, None) for slot in self._op.outputs]
        visited, differing = set(), []
        while pending:
            slot, source = pending.pop()
            if slot in visited or slot not in relevant:
                continue
            visited.add(slot)
            values = [self._compute(slot, point)[has_boundary] for point in points]
            if not is_float(self._dataflow.avals[slot]):
                if (values[0] == values[1]).all():  # other conditions mask it in every trial, which proves nothing
                    return None
            elif _agree(*values):
                if not any(self._is_sensitive(slot, source, point) for point in points):  # likewise
                    return None
                continue
            for step in self._dataflow.get_consumers(slot):
                if step is None or not (_is_scalar(step) or all(x not in relevant for x in step.outputs)):
                    differing.append(slot)
                else:
                    pending += ((output, slot) for output in step.outputs)
        return differing

    def _is_sensitive(self, slot: Slot, source: Slot | None, point: dict[Slot, np.ndarray]) -> bool:
        """Whether the slot changes with its operand `source`, in some trial."""
        if source is None or not isinstance(op := self._dataflow.producers[slot], Op):
            return True
        arrays = [self._compute(x, point) for x in op.inputs]
        changed = [1 - x + (x == 0.5) if operand == source else x for operand, x in zip(op.inputs, arrays, strict=True)]
        before, after = (_evaluate(op.equation, inputs)[op.outputs.index(slot)] for inputs in (arrays, changed))
        return not np.array_equal(before, after, equal_nan=True)

    def _find_inputs(self, depth: int) -> set[Slot]:
        inputs = set(self._op.inputs)
        for _ in range(depth):
            producers = {slot: self._dataflow.producers.get(slot) for slot in inputs}
            inputs = {
                x for slot, step in producers.items() for x in (step.inputs if step and _is_scalar(step) else [slot])
            }
        return {slot for slot in inputs if self._get_constant(slot) is None}

    def _get_constant(self, slot: Slot, depth: int = _DEPTHS[-1]) -> Any:
        """The value of an expression of literals."""
        step = self._dataflow.producers.get(slot)
        if not isinstance(step, Op) or not _is_scalar(step) or len(step.outputs) > 1 or not depth:
            return self._dataflow.get_literal(slot)
        constants = []
        for x in step.inputs:
            if (constant := self._get_constant(x, depth - 1)) is None:
                return None
            constants.append(np.asarray(constant))
        return _evaluate(step.equation, constants)[0]

    def _find_moving(self) -> set[Slot]:
        """The inputs, and what elementwise steps compute from them."""
        moving, pending = set(), list(self._inputs)
        while pending:
            if (slot := pending.pop()) not in moving:
                moving.add(slot)
                steps = filter(None, self._dataflow.get_consumers(slot))
                pending += (output for step in steps if _is_scalar(step) for output in step.outputs)
        return moving

    def _sample(self, slot: Slot) -> np.ndarray:
        """Values over many orders of magnitude. In half of the trials all are positive, as a scale must be."""
        if (constant := self._get_constant(slot)) is not None:
            return np.full(_TRIAL_COUNT, constant)
        if not is_float(aval := self._dataflow.avals[slot]):
            return self._random.integers(0, 2 if aval.dtype == bool else 5, _TRIAL_COUNT).astype(float)
        trials = np.arange(_TRIAL_COUNT)
        values = self._random.normal(size=_TRIAL_COUNT) * 10 ** (
            self._random.uniform(-1, 2, _TRIAL_COUNT) * (trials % 3)
        )
        return np.where(trials % 2, np.abs(values), values)

    def _compute(self, slot: Slot, values: dict[Slot, np.ndarray]) -> np.ndarray:
        if slot not in values:
            step = self._dataflow.producers.get(slot)
            if step is None or slot not in self._moving:
                return self._get_fixed(slot)
            arrays = [self._compute(x, values) for x in step.inputs]
            values.update(
                zip(step.outputs, _evaluate(step.equation, arrays) if isinstance(step, Op) else arrays, strict=True)
            )
        return values[slot]

    def _find_boundaries(self) -> tuple[list[dict[Slot, np.ndarray]], np.ndarray]:
        """The inputs just before and after a boundary and at both ends of the line, and the trials that have one."""
        starts = {slot: self._sample(slot) for slot in sorted(self._inputs)}
        ends = {slot: self._sample(slot) if is_float(self._dataflow.avals[slot]) else x for slot, x in starts.items()}

        def interpolate(position: Any) -> dict[Slot, np.ndarray]:
            return {slot: x + position * (ends[slot] - x) for slot, x in starts.items()}

        if self._op.name in ("eq", "ne"):
            return self._find_equalities(starts, ends)

        def compute_piece(position: Any) -> np.ndarray:
            """A number that is constant between two boundaries."""
            values = interpolate(position)
            if self._op.name == "rem":
                return np.trunc(np.divide(*(self._compute(slot, values) for slot in self._op.inputs)))
            return self._compute(self._op.outputs[0], values)

        low, high, start, end = np.zeros(_TRIAL_COUNT), np.ones(_TRIAL_COUNT), compute_piece(0.0), compute_piece(1.0)
        has_boundary = (start != end) & np.isfinite(start + end)
        for _ in range(_BISECTION_COUNT):
            is_before = compute_piece(middle := (low + high) / 2) == start
            low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
        return list(map(interpolate, (low, high, 0.0, 1.0))), has_boundary

    def _find_equalities(
        self, starts: dict[Slot, np.ndarray], ends: dict[Slot, np.ndarray]
    ) -> tuple[list[dict[Slot, np.ndarray]], np.ndarray]:
        """For a test of equality, the inputs on it and just above it. Only its own operands can be set so."""
        first, second = sorted(self._op.inputs, key=lambda slot: slot not in starts)
        if first not in starts:
            return [], np.zeros(_TRIAL_COUNT, bool)
        level = self._compute(second, dict(starts))
        gaps = 0, 1e-15 * np.maximum(np.abs(level), 1e-3), np.abs(starts[first]) + 1e-3, np.abs(ends[first])
        return [starts | {first: level + gap} for gap in gaps], np.ones(_TRIAL_COUNT, bool)
