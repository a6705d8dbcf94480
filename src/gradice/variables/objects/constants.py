"""Comparing the attributes of modules that are not variables."""

import functools
import types
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import unwrap_keys

_PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_MAX_DEPTH = 8  # a recursive function is in its own closure


def wrap_constant(value: Any) -> Any:
    """A hashable wrapper of `value`, as its item 1, that is equal to another if either value could serve for both."""
    return (type(value), value) if type(value) in _PRIMITIVE_TYPES else _ComparableConstant((type(value), value))


class _ComparableConstant(tuple[type, Any]):
    __slots__ = ()

    def __hash__(self) -> int:
        return hash(self[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ComparableConstant) and _is_equivalent(self[1], other[1], _MAX_DEPTH)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _is_equivalent(a: Any, b: Any, depth: int) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or not depth or isinstance(a, jax.core.Tracer):
        return False
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_is_equivalent(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict):
        return list(a) == list(b) and _is_equivalent(list(a.values()), list(b.values()), depth)
    if isinstance(a, functools.partial):
        return _is_equivalent((a.func, a.args, a.keywords), (b.func, b.args, b.keywords), depth)
    if isinstance(a, types.FunctionType):  # each run of an __init__ makes its lambdas and initialisers anew
        return (
            a.__code__ is b.__code__
            and a.__globals__ is b.__globals__
            and _is_equivalent(_get_bound_values(a), _get_bound_values(b), depth)
        )
    if isinstance(a, jax.Array | np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and _get_array_bytes(a) == _get_array_bytes(b)
    try:
        return (a == b) is True or (isinstance(a, np.generic) and bool(a == b))
    except (TypeError, ValueError):  # it contains arrays
        return False


def _get_bound_values(function: types.FunctionType) -> list[Any]:
    """The defaults and closure values of `function`."""
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a cell is still empty
        return [id(function)]
    return [function.__defaults__, function.__kwdefaults__, *cells]


def _get_array_bytes(array: Any) -> bytes:
    with jax.core.eval_context():
        return np.asarray(unwrap_keys(array)).tobytes()
