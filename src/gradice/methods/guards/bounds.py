"""Interval arithmetic: bounds on each value that hold whatever the program's arguments and samples are.

They show that the denominator of a softmax is never zero, that `exp(x) < 0` never changes, and that a factor is the
constant 2. None of those can create a discontinuity or cancel one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Join, Op, Split

_TINY = 1e-100  # stands for "above zero"


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def is_nonzero(self) -> bool:
        return self.low > 0 or self.high < 0

    def overlaps(self, other: "Interval") -> bool:
        """Whether a value in this interval can be on either side of one in the other."""
        return self.low < other.high and other.low < self.high


ANY = Interval()


def _enclose(*ends: float) -> Interval:
    return ANY if any(map(math.isnan, ends)) else Interval(min(ends), max(ends))


def _multiply(a: Interval, b: Interval) -> Interval:
    return _enclose(*(x * y if x and y else 0.0 for x in a for y in b))


def _abs(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0.0), max(a.high, -a.low))


def _square(a: Interval) -> Interval:
    return _multiply(_abs(a), _abs(a))


def _invert(a: Interval) -> Interval:
    return _enclose(*(1 / x if math.isfinite(x) else math.copysign(_TINY, x) for x in a)) if a.is_nonzero else ANY


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: _enclose(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: _enclose(a.low - b.high, a.high - b.low),
    "neg": lambda a: Interval(-a.high, -a.low),
    "mul": _multiply,
    "div": lambda a, b: _multiply(a, _invert(b)),
    "abs": _abs,
    "square": _square,
    "sqrt": lambda a: Interval(*(math.sqrt(max(x, 0.0)) for x in a)),
    "max": lambda a, b: Interval(*map(max, a, b)),
    "min": lambda a, b: Interval(*map(min, a, b)),
    "clamp": lambda low, _, high: _enclose(*low, *high),
    "select_n": lambda _, *cases: _enclose(*([end for case in cases for end in case if not math.isnan(end)] or ANY)),
    "exp": lambda _: Interval(_TINY, math.inf),
    "cosh": lambda _: Interval(1.0, math.inf),
    "logistic": lambda _: Interval(_TINY, 1.0),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), lambda _: Interval(-1.0, 1.0)),
}


def find_bounds(program: Program) -> Mapping[Slot, Interval]:
    """The bounds of every slot. They say nothing of integers, of complex numbers, or of a loop's carry."""
    bounds: dict[Slot, Interval] = defaultdict(Interval)
    for slot, value in program.constants.items():
        # Reading an array on a device would wait for it.
        if not isinstance(value, jax.Array) and program.avals[slot].shape == () and not jnp.iscomplexobj(value):
            bounds[slot] = Interval(float(value), float(value))
    for step in program.steps:
        if isinstance(step, Alias | Split | Join):
            bounds.update(zip(step.outputs, [bounds[slot] for slot in step.inputs], strict=False))
        elif isinstance(step, Op) and len(step.outputs) == 1 and _is_real(program.avals[step.outputs[0]]):
            bounds[step.outputs[0]] = _bound_output(step, [bounds[slot] for slot in step.inputs], program)
    return bounds


def _is_real(aval: Any) -> bool:
    return is_float(aval) and not jnp.issubdtype(aval.dtype, jnp.complexfloating)


def _bound_output(op: Op, operands: list[Interval], program: Program) -> Interval:
    if len(operands) == 1 and op.name not in ("reduce_sum", "neg") and (op.traits.stops_gradient or op.traits.additive):
        return operands[0]
    if op.name == "mul" and op.inputs[0] == op.inputs[1]:
        return _square(operands[0])
    if op.name == "integer_pow" and op.equation.params["y"] == 2:
        return _square(operands[0])
    if op.name in _RULES:
        return _RULES[op.name](*operands)
    if op.name == "reduce_sum":
        terms = program.avals[op.inputs[0]].size // max(program.avals[op.outputs[0]].size, 1)
        return _multiply(operands[0], _enclose(terms))
    return ANY
