"""Dropout."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_fraction, as_key
from gradice.language import keys
from gradice.nn.parameters import as_input
from gradice.variables.objects.module import Module


class Dropout(Module):
    """Zeroes each entry with probability `rate`, and divides the rest by `1 - rate`. After `eval()` it does nothing.

    It has no state. The mask comes from `gd.key()`, so each call, row and step has its own.

    Args:
        rate: The probability of dropping an entry, at least 0 and below 1.
    """

    def __init__(self, rate: float) -> None:
        self.rate = as_fraction(rate, "Dropout's rate")

    def __call__(self, x: ArrayLike, *, key: jax.Array | None = None) -> jax.Array:
        """Maps any shape to the same shape. Pass `key` to fix the mask, or under a plain `jax.jit`."""
        x = as_input(self, x)
        if not self.training or self.rate == 0:
            return x
        keep = jax.random.bernoulli(keys.key() if key is None else as_key(key), 1 - self.rate, x.shape)
        return jnp.where(keep, x / (1 - self.rate), 0)
