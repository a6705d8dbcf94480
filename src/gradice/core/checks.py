"""Checks on arguments that several packages share."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float, is_key
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.primitives.runtime_checks import report_check
from gradice.core.text import format_type

_ROUNDING = 1e-2


def as_key(key: Any) -> jax.Array:
    """A single typed key, from a typed or an old-style one."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if isinstance(key, jax.Array) and is_key(key) and shape == ():
        return key
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        with contextlib.suppress(TypeError):  # a wrong length
            return jax.random.wrap_key_data(key)
    received = format_type(key) if isinstance(key, jax.Array | np.ndarray) else repr(key)
    raise ArgumentError(f"key must be one JAX random key, such as jax.random.key(0) or gd.key(), not {received}.")


def as_count(value: Any, what: str, minimum: int = 1, error: type[GradiceError] = ArgumentError) -> int:
    """`value` as a Python int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise error(f"{what} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(value: Any, what: str, error: type[GradiceError] = ArgumentError) -> None:
    """Rejects a `value` that is not above zero throughout. A traced value cannot be inspected, and passes."""
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number) or not np.all(array > 0):
        raise error(f"{what} must be positive, not {value!r}.")


def as_fraction(value: Any, what: str) -> float:
    """`value` as a Python float in [0, 1)."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ArgumentError(f"{what} must be a number from 0 up to, but not including, 1. It is {value!r}.")
    return float(value)


def as_real(value: Any, what: str) -> jax.Array:
    """`value` as an array of floats, integers or booleans."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{what} must be an array of real numbers, not this {type(value).__name__}.") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ArgumentError(f"{what} must be an array of real numbers, not one of {array.dtype}.")
    return array


def as_floats(value: Any, what: str) -> jax.Array:
    """`value` as an array of floats. A Python number stays weakly typed."""
    array = as_real(value, what)
    with jax.numpy_dtype_promotion("standard"):
        return array if is_float(array) else array * 1.0


def as_scalar(value: Any, what: str) -> jax.Array:
    """`value` as one real number."""
    array = as_real(value, what)
    if array.shape:
        raise ArgumentError(
            f"{what} must be a scalar for one example, but has shape {array.shape}. "
            "Sum it, or if that axis holds examples, take one at a time with gd.plate."
        )
    return array


def as_constrained(value: Any, what: str, rule: str, holds: Callable[[Any], Any]) -> jax.Array:
    """`value` as floats that obey `rule`.

    A concrete value that breaks it is an error. A traced one becomes NaN, as do its derivatives.
    """
    array = as_floats(value, what)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return array * jnp.where(report_check(~holds(array), f"{what} must be {rule}."), jnp.nan, 1.0)
    if not np.all(holds(np.asarray(value, dtype=float))):
        raise ArgumentError(f"{what} must be {rule}, not {_summarize_value(value)}.")
    return array


def as_setting(value: Any, what: str, rule: str, holds: Callable[[Any], Any]) -> jax.Array:
    """`value` as one `as_constrained` number."""
    array = as_constrained(value, what, rule, holds)
    if array.size != 1:
        raise ArgumentError(f"{what} must be one number, not an array of shape {array.shape}.")
    return array.reshape(())


def check_unit_interval(value: Any, what: str) -> jax.Array:
    """Zeros to add to a result that needs `value` in [0, 1]. Outside it is an error, or NaN where `value` is traced.

    Unlike a factor, a term lets `jnp.where` keep padding out of the gradient. The tolerance is for resized images.
    """
    checked = as_constrained(value, what, "from 0 to 1", lambda x: ~((x < -_ROUNDING) | (x > 1 + _ROUNDING)))
    return jnp.where(jnp.isnan(checked), jnp.nan, 0.0)


def _summarize_value(value: Any) -> str:
    array = np.asarray(value, dtype=float)
    return repr(value) if array.size <= 8 else f"an array that ranges from {array.min():g} to {array.max():g}"


def as_devices(devices: Any) -> tuple[jax.Device, ...]:
    """`devices` as one or more different JAX devices."""
    given = tuple(devices) if isinstance(devices, Sequence | np.ndarray) else ()
    if not given or not all(isinstance(device, jax.Device) for device in given) or len(set(given)) < len(given):
        raise ArgumentError(f"devices must be a list of different JAX devices, such as jax.devices(), not {devices!r}.")
    return given


def check_callable(function: Any, caller: str) -> None:
    if not callable(function):
        raise ArgumentError(f"The first argument of {caller} must be a function, not {type(function).__name__}.")


def check_signature(
    function: Any, parameters: Sequence[str], what: str, error: type[GradiceError] = ArgumentError
) -> None:
    """Rejects a `function` that cannot be called with these positional arguments."""
    try:
        inspect.signature(function).bind(*parameters)
    except ValueError:  # it has no signature
        return
    except TypeError:
        raise error(f"{what} must take ({', '.join(parameters)}), but takes {inspect.signature(function)}.") from None
