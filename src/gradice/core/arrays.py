"""Predicates and conversions on arrays that every package needs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


def is_float(x: Any) -> bool:
    """Whether `x`, an array or anything with a dtype, can carry a derivative."""
    return jnp.issubdtype(x.dtype if hasattr(x, "dtype") else type(x), jnp.inexact)


def is_key(x: Any) -> bool:
    """Whether `x` holds typed random keys."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_raw_key(x: Any) -> bool:
    """Whether `x` has the type of what `jax.random.PRNGKey` returns, or of an array of those."""
    return x.dtype == np.uint32 and x.shape[-1:] == (2,)


def is_single_key(x: Any) -> bool:
    """Whether `x` is one key, typed or raw."""
    return isinstance(x, jax.Array) and (x.shape == () if is_key(x) else is_raw_key(x) and x.ndim == 1)


def overflows(x: Any, dtype: DTypeLike | None = None) -> bool:
    """Whether `x` is host integers that a cast to `dtype`, by default JAX's own for them, would overflow."""
    if not isinstance(x, int | np.ndarray | np.generic) or (array := np.asarray(x)).dtype.kind not in "iu":
        return False
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    return dtype != array.dtype and dtype.kind in "iu" and bool((array.astype(dtype) != array).any())


def widen(x: ArrayLike) -> jax.Array:
    """`x` as floats of at least 32 bits, in which sums are taken. Integers become JAX's default float."""
    x = jnp.asarray(x)
    return x.astype(float if not is_float(x) else x.dtype if x.dtype.itemsize >= 4 else jnp.float32)


def remove_weak_type(x: ArrayLike) -> jax.Array:
    """`x` with a strong dtype. A weak one adapts to other operands, which can cause a second compilation."""
    x = jnp.asarray(x)
    return jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x


def expand_to_ndim(array: jax.Array, ndim: int) -> jax.Array:
    """Adds trailing dimensions of size 1, up to `ndim`."""
    return jnp.reshape(array, array.shape + (1,) * (ndim - array.ndim))


@jax.jit
def safe_divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """`numerator / denominator`, or zero where `denominator` is zero."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


def unwrap_keys(x: Any) -> Any:
    """`x`, or the integers in it if it holds random keys, which NumPy cannot take."""
    return jax.random.key_data(x) if is_key(x) else x
