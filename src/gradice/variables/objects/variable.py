"""Variables: arrays that can change."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_key, overflows, remove_weak_type
from gradice.core.errors import ArgumentError, StateError
from gradice.core.pytrees import is_traced
from gradice.core.text import format_type
from gradice.variables.objects.operators import ArrayOperators
from gradice.variables.staging.scopes import Cell, Scope, get_current_scope, get_origin, read_variable, resolve_variable
from gradice.variables.staging.structure import register_pytree

Reduce = Callable[[jax.Array], jax.Array]
Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


def default_reduce(values: jax.Array) -> jax.Array:
    """Combines `(n, *shape)` values into `shape`, in their own dtype.

    Floats give their mean, integers their rounded mean, booleans whether any is true, and random keys the first.
    """
    if jnp.issubdtype(values.dtype, jnp.inexact):
        return values.mean(0)
    if jnp.issubdtype(values.dtype, jnp.integer):
        least = values.min(0)  # the mean of the values themselves would round a large counter to float32
        return least + jnp.round((values - least[None]).mean(0)).astype(values.dtype)
    return values.any(0) if values.dtype == bool else values[0]


class Variable(ArrayOperators, Cell):
    """An array that can change. Make a `TrainVar` or a `StateVar`; this is their base, and a filter for all of them.

    A variable has an array's operators, methods and attributes, such as `w.T` and `w.sum()`. They act on its current
    value and return plain arrays. Only the in-place operators, such as `+=`, assign. `==` and `hash` go by identity.
    Functions in `jax.nn` and `jax.lax` need its `.value`.

    Args:
        value: An array of any shape, or a number.
        reduce: Combines the `(n, *shape)` values written under a plate, `gd.vmap` or `gd.parallel` into one. The
            default is the mean, rounded for integers. `None` keeps the old value.
    """

    __slots__ = ()
    _replicas = 0  # the length of its device axis, inside VarCollection.replicate

    def __init__(self, value: ArrayLike, *, reduce: Reduce | None = default_reduce) -> None:
        if reduce is not None and not callable(reduce):
            raise ArgumentError(f"reduce must be a function of the stacked values, or None, not {reduce!r}.")
        self._label = ""
        self._value = _as_array(value, self)
        self.reduce = reduce

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @property
    def value(self) -> jax.Array:
        """The current array."""
        value = read_variable(self)
        return jax.lax.stop_gradient(value) if self._stops_gradient(value) else value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        self.assign(value)

    def assign(self, value: ArrayLike, *, check: bool = True) -> None:
        """Replaces the array.

        Args:
            value: An array of the same shape and dtype. A Python number takes the variable's dtype if it fits.
            check: `False` allows another shape or dtype.

        Raises:
            StateError: If `value` does not fit, or a plain JAX transform would lose the write.
        """
        assign_all([(self, value)], check=check)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return read_variable(self).shape

    @property
    def dtype(self) -> Any:
        """The dtype of the value."""
        return read_variable(self).dtype

    @property
    def ndim(self) -> int:
        """The number of axes of the value."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements in the value."""
        return read_variable(self).size

    def _stops_gradient(self, value: Any) -> bool:
        return False

    def __bool__(self) -> bool:
        raise StateError(
            f"{describe_variable(self)} has no truth value. Test `variable is not None`, or use its `.value`."
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return self.value, self._label, vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._value, self._label, attributes = state
        vars(self).update(attributes)

    def __repr__(self) -> str:
        value = read_variable(self)
        if not hasattr(value, "dtype"):  # jax.tree.map may put anything here
            return f"{type(self).__name__}({value!r})"
        concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_deleted()
        small = concrete and value.size <= 8 and not is_key(value)
        shown = " = " + np.array2string(np.asarray(value), separator=", ").replace("\n", "") if small else ""
        return f"{type(self).__name__}({format_type(value)}{shown})"


register_pytree(Variable)


class TrainVar(Variable):
    """A weight: what `gd.grad` differentiates and `gd.Optimizer` trains. Only `assign` changes it.

    Args:
        value: An array of floats, of any shape.
        init: `init(key, shape, dtype)`, such as one of `jax.nn.initializers`, for `gd.initial_values`.
        reduce: As for `Variable`.
    """

    def __init__(
        self, value: ArrayLike, *, init: Initializer | None = None, reduce: Reduce | None = default_reduce
    ) -> None:
        super().__init__(value, reduce=reduce)
        if not jnp.issubdtype(self._value.dtype, jnp.inexact):
            raise ArgumentError(
                f"A TrainVar holds floats, not {self._value.dtype}. Write 1.0 for 1, or use gd.StateVar for a count."
            )
        if init is not None and not callable(init):
            raise ArgumentError(f"init must be a function of (key, shape, dtype), or None, not {init!r}.")
        self.init = init

    @property
    def value(self) -> jax.Array:
        """The current array. It is read-only."""
        return read_variable(self)

    @value.setter
    def value(self, value: ArrayLike) -> None:
        raise StateError(
            f"The value of {describe_variable(self)} is read-only, against accidents. Call its assign(value)."
        )


class NonTrainable(Variable):
    """The base of `StateVar`, `RandomState` and `TrainRef`, and so the filter for all that is not trained."""


class StateVar(NonTrainable):
    """State that code writes and no optimiser trains, such as a running mean or a counter. It gets no gradient.

    Args:
        value: An array of any shape, or a number.
        reduce: As for `Variable`.
    """

    def _stops_gradient(self, value: Any) -> bool:
        # gd.grad never selects it. jax.grad differentiates every leaf of a module, so its copy stops the gradient.
        return get_origin(self).is_copy and isinstance(value, jax.core.Tracer)


class TrainRef(NonTrainable):
    """A handle that reads and writes a `TrainVar` and is not itself trainable, as a hand-written optimiser contains.

    Args:
        ref: The variable to refer to.
    """

    def __init__(self, ref: TrainVar) -> None:
        if not isinstance(ref, TrainVar):
            raise ArgumentError(f"TrainRef takes a gd.TrainVar, not {type(ref).__name__}.")
        self.ref = ref

    @property
    def _target(self) -> Variable:
        return self.ref

    @property
    def reduce(self) -> Reduce | None:  # type: ignore[override]
        """The `reduce` of the variable referred to."""
        return self.ref.reduce

    def __getstate__(self) -> tuple[Any, ...]:
        return None, "", vars(self)


def assign_all(pairs: Iterable[tuple[Variable, Any]], *, check: bool = True, names: Iterable[str] = ()) -> None:
    """Assigns each variable its value, or raises `StateError` and assigns none. `names` are for the message."""
    scope, iterator = get_current_scope(), iter(names)
    ready = []
    for given, value in pairs:
        variable, name = resolve_variable(given), next(iterator, "")
        check_writable(variable, name)
        ready.append((variable, conform_value(value, variable, name) if check else _as_array(value, variable, name)))
    for variable, value in ready:
        scope.write(variable, value)


@contextlib.contextmanager
def mark_replicated(variables: Sequence[Variable], count: int) -> Iterator[None]:
    """Tells `gd.parallel` that the leading axis of each variable contains a copy for each of `count` devices."""
    targets = [variable._target for variable in variables]
    for variable in targets:
        variable._replicas = count
    try:
        with Scope():  # inside any scope, a staged function looks at its arguments' variables again
            yield
    finally:
        for variable in targets:
            vars(variable).pop("_replicas", None)


def check_writable(variable: Variable, name: str = "") -> None:
    """Refuses a write to a resolved `variable` that would be dropped or would leak a tracer."""
    scope = get_current_scope()
    if scope.can_write(variable):
        return
    if scope.find_substitution(variable):
        raise StateError(
            f"{describe_variable(variable, name)} cannot be assigned while gd.use_values gives it another value."
        )
    fix = getattr(variable, "_write_hint", "Use gd.jit, gd.grad, gd.vmap or gd.scan in its place, or gd.functional.")
    raise StateError(
        f"{describe_variable(variable, name)} was written under a plain JAX transform (jax.jit, jax.grad, jax.vmap, "
        f"lax.scan, lax.cond or the like), which would lose the write. {fix}"
    )


def conform_value(value: Any, variable: Variable, name: str = "") -> jax.Array:
    """`value` as an array with the shape and dtype of `variable`, or a `StateError`."""
    old = read_variable(variable)
    if _is_weak(value) and not is_key(old) and _can_take_dtype(value, old.dtype):
        value = jnp.asarray(value, old.dtype)
    new = _as_array(value, variable, name)
    if new.shape != old.shape or new.dtype != old.dtype:
        raise StateError(
            f"{describe_variable(variable, name)} holds {format_type(old)} and cannot take {format_type(new)}. "
            "Reshape or cast the value, or call assign(value, check=False) to change the variable's type."
        )
    return new


def describe_variable(variable: Variable, name: str = "") -> str:
    """The name of `variable` in error messages."""
    name = name or variable._target._label
    return f"{type(variable).__name__} {name!r}" if name else f"A {type(variable).__name__}"


def _as_array(value: Any, variable: Variable, name: str = "") -> jax.Array:
    if isinstance(value, Variable):
        value = value.value
    if not isinstance(value, jax.Array):
        if overflows(value):
            raise StateError(
                f"{describe_variable(variable, name)} cannot hold integers beyond 32 bits. Enable jax_enable_x64."
            )
        try:
            value = jnp.array(value)  # a copy, since the caller may go on to change a NumPy array
        except (TypeError, ValueError, OverflowError) as error:
            raise StateError(
                f"{describe_variable(variable, name)} holds an array, not this {type(value).__name__}."
            ) from error
    return remove_weak_type(value) if _is_weak(value) else value


def is_array_like(value: Any) -> bool:
    return is_traced(value) or isinstance(value, int | complex)


def _can_take_dtype(number: Any, dtype: Any) -> bool:
    """Whether a weakly typed `number` takes `dtype`, as 1 takes float32 and 1.5 does not take int32."""
    with jax.numpy_dtype_promotion("standard"):  # under strict promotion, the query itself would be an error
        return jnp.result_type(number, dtype) == dtype


def _is_weak(value: Any) -> bool:
    return type(value) in (int, float, complex) or (isinstance(value, jax.Array) and jax.typeof(value).weak_type)
