"""Keys for sites, rows and steps.

Threefry is a block cipher, so any two distinct keys give independent streams (Salmon et al. 2011). Keys therefore
need to be distinct, and not hashed: each is the program's seed plus the hash of a name plus a row's number. That makes
a key for each row as cheap as one key for all.
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot

_ROUNDS = np.array([0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x9E3779B1], np.uint32)


def derive_seed(key: jax.Array) -> jax.Array:
    """Two words from `key`, scattered so that neighboring keys, such as `key(0)` and `key(1)`, end far apart."""
    data = jax.random.key_data(key)
    if data.shape != (2,):
        return jax.random.bits(key, (2,), jnp.uint32)
    left, right = data
    for constant in _ROUNDS:  # a Feistel network: a bijection
        mixed = (right + constant) * constant
        left, right = right, left ^ (mixed ^ (mixed >> 15)) * constant ^ (mixed >> 17)
    return jnp.stack([left, right])


def hash_name(name: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest(), "<u4")


def emit_key(builder: Builder, seed: Slot, name: str, count: Slot) -> Slot:
    """Emits a key that differs for each `name` and `count`."""
    salt = builder.add_constant(hash_name(name))
    with builder.use_label("key"):
        return builder.call(derive_key, seed, salt, count)


def derive_key(seed: jax.Array, salt: jax.Array, count: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed + salt + count * np.array([0, 1], np.uint32), impl="threefry2x32")
