"""One row of a matrix of normal noise, drawn without the other rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradice.core.random import threefry


@jax.jit(static_argnums=(1, 3))
@functools.partial(jax.checkpoint, static_argnums=(1, 3))  # so that the IR has one step for it, not about 200
def sample_normal_row(seed: jax.Array, shape: tuple[int, int], row: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`jax.random.normal(key, shape, dtype)[row]`, for floats of 32 or 64 bits.

    JAX makes each entry from the key and the entry's position alone. A position has 64 bits, in two words.

    `seed` is the `jax.random.key_data` of a Threefry key. JAX 0.10 fails to differentiate a loop that holds a branch,
    if a checkpoint in that branch takes a typed key.
    """
    rows, size = shape
    starts = np.arange(rows, dtype=np.uint64) * np.uint64(size)
    high, low = (jnp.asarray(word.astype(np.uint32))[row] for word in np.divmod(starts, np.uint64(2**32)))
    lows = low + jnp.arange(size, dtype=jnp.uint32)
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    x, y = threefry.encrypt(key, high + (lows < low).astype(jnp.uint32), lows)

    info = jnp.finfo(dtype)
    bits = x ^ y if info.bits == 32 else x.astype(jnp.uint64) << 32 | y.astype(jnp.uint64)
    one = np.ones((), dtype)
    fraction = jax.lax.bitcast_convert_type(bits >> (info.bits - info.nmant) | one.view(bits.dtype), dtype) - one
    lowest = np.nextafter(-one, one)
    uniform = _materialize(jnp.maximum(lowest, fraction * (one - lowest) + lowest))
    return _materialize(np.sqrt(2 * one) * jax.lax.erf_inv(uniform))


def _materialize(x: jax.Array) -> jax.Array:
    """`x`, in a form that XLA computes once and stores.

    On CPUs XLA copies cheap operations into every loop that reads their result, and so would run the whole cipher again
    in each layer of a model. In JAX 0.10 it ignores `optimization_barrier` there, but it never copies a division.
    """
    return x / (x == x).astype(x.dtype)
