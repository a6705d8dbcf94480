"""JAX's random bits, computed in one fused loop.

On CPUs JAX runs Threefry's rounds as a `while` loop over whole arrays, which is slow to compile and goes through memory
five times. This is the same function with the rounds written out (Salmon et al. 2011), so the bits are the same.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_prng_impl

from gradice.core.tracing.jaxprs import Equation
from gradice.core.tracing.markers import get_key_type

IMPLEMENTATION = threefry_prng_impl
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def can_replace(equation: Equation) -> bool:
    """Whether `equation` is `random_bits(key, equation.params["shape"])`."""
    if equation.primitive.name != "random_bits" or equation.params["bit_width"] != 32 or len(equation.outvars) > 1:
        return False
    key: Any = equation.invars[0].aval
    shape = equation.params["shape"]
    small = all(isinstance(n, int) for n in shape) and math.prod(shape) < 2**32
    return small and (key.shape, key.dtype) == ((), get_key_type().dtype) and jax.threefry_partitionable.value


@jax.jit(static_argnums=1)
def generate_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`jax.random.bits(key, shape, uint32)`."""
    x, y = encrypt(key, np.uint32(0), jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))
    return x ^ y


def encrypt(key: jax.Array, high: Any, low: Any) -> tuple[jax.Array, jax.Array]:
    """The two random words of the entry whose position in an array has these high and low 32 bits."""
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ _PARITY
    x, y = first + high, second + low
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            x = x + y
            y = x ^ (y << np.uint32(bits) | y >> np.uint32(32 - bits))
        x, y = x + schedule[i % 3], y + schedule[(i + 1) % 3] + np.uint32(i)
    return x, y
