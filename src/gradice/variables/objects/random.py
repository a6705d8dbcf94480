"""Streams of random keys, and the default one, which serves wherever `key=None`."""

import contextvars
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_key
from gradice.core.checks import as_count, as_key
from gradice.core.errors import ArgumentError, StateError
from gradice.core.tracing.location import in_program
from gradice.core.tracing.markers import make_fresh_key
from gradice.core.transfer import copy_through_host
from gradice.variables.objects.variable import NonTrainable, describe_variable

_key_lock = threading.RLock()


class RandomState(NonTrainable):
    """A stream of random keys. Under a plate, `gd.vmap` or `gd.parallel`, each index has a stream of its own.

    Args:
        seed: An int, or a JAX random key.
    """

    def __init__(self, seed: ArrayLike) -> None:
        super().__init__(_make_seed_key(seed))

    def seed(self, seed: ArrayLike) -> None:
        """Restarts the stream from an int or a JAX random key."""
        self.assign(_make_seed_key(seed), check=False)

    def next_key(self) -> jax.Array:
        """A new key, of shape `()`. The stream advances."""
        if self.shape:
            raise StateError(
                f"{describe_variable(self)} has one stream for each device inside replicate(). "
                "Draw from it in a function under gd.parallel, or outside the block."
            )
        with _key_lock:  # or two threads could draw the same key
            state, key = advance_stream(self.value)
            self.assign(state)
        return make_fresh_key(key) if in_program() else key

    def split(self, n: int) -> jax.Array:
        """`n` new keys, of shape `(n,)`. The stream advances."""
        n = as_count(n, "n")
        return jax.random.split(self.next_key(), n)


@jax.jit
def advance_stream(state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next state of a random stream, and a key to use."""
    state, key = jax.random.split(state)
    return state, key


def _make_seed_key(seed: Any) -> jax.Array:
    dtype = getattr(seed, "dtype", type(seed))
    if is_key(seed) or getattr(seed, "ndim", 0) == 1:
        return as_key(seed)
    if getattr(seed, "ndim", 0) or not (dtype is int or (hasattr(seed, "dtype") and jnp.issubdtype(dtype, np.integer))):
        raise ArgumentError(f"A seed is a whole number or one JAX random key, not {seed!r}.")
    if not isinstance(seed, jax.Array) and not -(2**31) <= seed < 2**32:
        raise ArgumentError(f"A seed must fit in 32 bits, as JAX would drop the higher bits of {seed}.")
    return jax.random.key(seed)


class DefaultRandomState(RandomState):
    """The one stream that the whole process shares."""

    __slots__ = ("_key",)
    _write_hint = (
        "Every call would repeat one sample. Pass key=, or use gd.jit, gd.grad, gd.vmap or gd.scan in its place."
    )

    @property
    def _value(self) -> Any:
        return self._key

    @_value.setter
    def _value(self, key: Any) -> None:
        # A key that stayed on the devices of one computation would pin every later one to them.
        if not isinstance(key, jax.core.Tracer) and key.committed:
            key = copy_through_host(key)
        self._key = key


_default: list[RandomState] = []
_creation_lock = threading.Lock()


def get_default_random_state() -> RandomState:
    """The default stream. It is made on first use, because making a key starts JAX's backend."""
    with _creation_lock:
        if not _default:
            with jax.core.eval_context():  # it belongs to no transform that may be running
                _default.append(contextvars.Context().run(DefaultRandomState, 0))
            _default[0]._label = "gd.key"
    return _default[0]


def seed(n: ArrayLike) -> None:
    """Restarts the default stream of keys, which `gd.key()` and `key=None` draw from. It starts at seed 0.

    Args:
        n: An int, or a JAX random key.
    """
    get_default_random_state().seed(n)


def next_default_key() -> jax.Array:
    """A new key from the default stream."""
    return get_default_random_state().next_key()
