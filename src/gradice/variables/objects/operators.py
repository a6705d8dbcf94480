"""The array operators, methods and attributes of a variable."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# What a variable takes from its value. The methods that manage an array's buffer, such as `delete`, are left out.
_ATTRIBUTES = frozenset("T at device imag itemsize mT nbytes real sharding".split())  # noqa: SIM905
_METHODS = frozenset(
    """all any argmax argmin argpartition argsort astype block_until_ready choose clip compress conj conjugate copy
    cumprod cumsum devices diagonal dot flatten item max mean min nonzero prod ptp ravel repeat reshape round
    searchsorted sort squeeze std sum swapaxes take to_device tobytes tolist trace transpose var view
    """.split()  # noqa: SIM905
)


def _unwrap(x: Any) -> Any:
    return x.value if isinstance(x, ArrayOperators) else x


def _make_unary_method(op: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: op(self.value)


def _make_binary_method(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    return lambda self, other: op(self.value, _unwrap(other))


def _make_arithmetic_methods(op: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
    """The plain, reflected and in-place methods for `op`."""

    def in_place(self: Any, other: Any) -> Any:
        self.assign(op(self.value, _unwrap(other)))
        return self  # so that `module.count += 1` leaves a variable in the attribute

    return _make_binary_method(op), _make_binary_method(lambda value, other: op(other, value)), in_place


def _call_method(variable: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(variable.value, name)(*map(_unwrap, args), **{key: _unwrap(x) for key, x in kwargs.items()})


class ArrayOperators:
    """Applies Python's operators and an array's methods to `value`. `==` and `hash` are left to go by identity."""

    __slots__ = ()
    __array_priority__ = 1000  # `numpy_array + variable` then calls __radd__, which works on tracers
    value: Any

    __add__, __radd__, __iadd__ = _make_arithmetic_methods(operator.add)
    __sub__, __rsub__, __isub__ = _make_arithmetic_methods(operator.sub)
    __mul__, __rmul__, __imul__ = _make_arithmetic_methods(operator.mul)
    __matmul__, __rmatmul__, __imatmul__ = _make_arithmetic_methods(operator.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _make_arithmetic_methods(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_arithmetic_methods(operator.floordiv)
    __mod__, __rmod__, __imod__ = _make_arithmetic_methods(operator.mod)
    __pow__, __rpow__, __ipow__ = _make_arithmetic_methods(operator.pow)
    __and__, __rand__, __iand__ = _make_arithmetic_methods(operator.and_)
    __or__, __ror__, __ior__ = _make_arithmetic_methods(operator.or_)
    __xor__, __rxor__, __ixor__ = _make_arithmetic_methods(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _make_arithmetic_methods(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _make_arithmetic_methods(operator.rshift)
    __lt__, __le__ = _make_binary_method(operator.lt), _make_binary_method(operator.le)
    __gt__, __ge__ = _make_binary_method(operator.gt), _make_binary_method(operator.ge)
    __neg__, __pos__ = _make_unary_method(operator.neg), _make_unary_method(operator.pos)
    __abs__, __invert__ = _make_unary_method(abs), _make_unary_method(operator.invert)
    __int__, __float__, __complex__, __len__ = (
        _make_unary_method(int),
        _make_unary_method(float),
        _make_unary_method(complex),
        _make_unary_method(len),
    )
    __getitem__ = _make_binary_method(operator.getitem)
    __divmod__, __rdivmod__ = _make_arithmetic_methods(divmod)[:2]

    def __getattr__(self, name: str) -> Any:
        # Python calls this last, so a subclass may still use one of the names for an attribute of its own.
        if name in _ATTRIBUTES:
            return getattr(self.value, name)
        if name in _METHODS:
            return functools.partial(_call_method, self, name)
        return object.__getattribute__(self, name)  # raises the original error again

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_ATTRIBUTES, *_METHODS})

    def __round__(self, ndigits: int | None = None) -> jax.Array:
        return round(self.value, ndigits)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype=dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return self.value
