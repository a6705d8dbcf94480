"""The weight of a term: a number, a scalar array, or a function of the step."""

import contextlib
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.errors import ArgumentError
from gradice.variables.objects.variable import Variable

Weight = ArrayLike | Variable | Callable[[Any], ArrayLike]


def allow_dtype_promotion() -> contextlib.AbstractContextManager[None]:
    """A block in which weights and values of any dtypes combine, even if JAX's promotion is set to be strict."""
    return jax.numpy_dtype_promotion("standard")


def check_weight(weight: Any) -> None:
    if not callable(weight):
        _check_scalar(weight)


def _check_scalar(value: Any) -> None:
    if isinstance(value, numbers.Real):
        return
    shape = getattr(value, "shape", None)
    if shape != ():
        found = repr(value) if shape is None else f"an array of shape {shape}. Weigh single examples inside the term"
        raise ArgumentError(f"A weight must be a scalar, or a function from the step to a scalar, not {found}.")


def evaluate_weight(weight: Weight, step: ArrayLike) -> Any:
    """The scalar that `weight` is at `step`."""
    value = weight.value if isinstance(weight, Variable) else weight(step) if callable(weight) else weight
    _check_scalar(value)
    return value


@dataclass(frozen=True, eq=False)
class _Product:
    factors: tuple[Weight, ...]

    def __call__(self, step: ArrayLike) -> Any:
        return math.prod(evaluate_weight(factor, step) for factor in self.factors)

    def __repr__(self) -> str:
        return " * ".join(map(format_weight, self.factors))


@dataclass(frozen=True, eq=False)
class _Reciprocal:
    divisor: Weight

    def __call__(self, step: ArrayLike) -> Any:
        return jnp.divide(1, evaluate_weight(self.divisor, step))

    def __repr__(self) -> str:
        return f"(1 / {format_weight(self.divisor)})"


def _is_dynamic(weight: Weight) -> bool:
    """Whether the weight has to be evaluated again at each call."""
    return callable(weight) or isinstance(weight, Variable)


def is_number(weight: Any, number: float) -> bool:
    return isinstance(weight, numbers.Real) and weight == number


def multiply_weights(first: Any, second: Any) -> Weight:
    if is_number(first, 1) or is_number(second, 1):
        return second if is_number(first, 1) else first
    with allow_dtype_promotion():
        return _Product((first, second)) if _is_dynamic(first) or _is_dynamic(second) else first * second


def invert_weight(weight: Any) -> Weight:
    if is_number(weight, 0):
        raise ArgumentError("An objective cannot be divided by zero.")
    with allow_dtype_promotion():
        return _Reciprocal(weight) if _is_dynamic(weight) else 1 / weight


def format_weight(weight: Weight) -> str:
    return f"{weight.__name__}(step)" if hasattr(weight, "__name__") else str(weight)
