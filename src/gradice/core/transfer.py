"""Moves one array at a time between the host's memory and devices, which may belong to several processes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import is_key, unwrap_keys
from gradice.core.errors import ArgumentError

_NARROWED_DTYPES = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}
_SMALL_ARRAY_SIZE = 4096


def check_integer_range(value: Any, description: str) -> None:
    """Rejects NumPy integers that JAX would truncate to 32 bits. `description` names `value` in the message."""
    if not isinstance(value, np.ndarray | np.integer) or (narrow := _NARROWED_DTYPES.get(value.dtype)) is None:
        return
    # This runs for every batch. On a small array, a round trip is several times faster than two reductions.
    if value.size <= _SMALL_ARRAY_SIZE and value.astype(narrow).astype(value.dtype).tobytes() == value.tobytes():
        return
    if jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype:
        return
    for extreme in (value.max(), value.min()):
        if not np.iinfo(narrow).min <= int(extreme) <= np.iinfo(narrow).max:
            raise ArgumentError(
                f"{description} contains the {value.dtype} value {extreme}, which JAX would truncate to {narrow}. "
                'Subtract an offset, convert it to floats, or call jax.config.update("jax_enable_x64", True).'
            )


def is_distributed(value: Any) -> bool:
    """Whether some of `value` is only in other processes."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and not (value.is_fully_addressable or value.is_fully_replicated)


def to_host(value: Any) -> np.ndarray:
    """All of `value`, which must not hold keys. If it `is_distributed`, every process must make this call."""
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    if is_distributed(value):
        return gather_from_processes(value)
    own = value.addressable_data(0) if value.is_fully_replicated else value
    # An array caches its host copy for its whole lifetime, so NumPy converts a temporary copy instead.
    return np.asarray(jax.device_put(own, may_alias=False))


def gather_from_processes(value: Any) -> np.ndarray:
    """The whole of a global array, or every process's own array joined along the first axis."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(value, tiled=True)


def to_sharding(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Gives each of this process's devices a copy of its own part of `array`."""
    placed = jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))
    return placed.block_until_ready()  # or the host's copies of many arrays could be waiting at once


def copy_through_host(x: Any, put: Callable[[np.ndarray], Any] = jax.device_put) -> Any:
    """A copy of `x`, which may hold keys, made by `put` from NumPy. By default it is committed to no device."""
    copy = put(np.array(unwrap_keys(x)))
    return jax.random.wrap_key_data(copy, impl=jax.random.key_impl(x)) if is_key(x) else copy
