"""Applies a step's predicate, `when`, at run time.

A batch element is one index of a value's axes. It is *active* where the predicate is true, and *masked* elsewhere.
Arrays hold all elements, so the masked ones are computed too. A NaN there would reach the gradient of a shared weight
as 0 · NaN. So each masked element gets the inputs of an active one, under `stop_gradient`. It then computes finite
numbers, which the readers of the result discard.
"""

import functools

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, is_float
from gradice.engine.runtime.tensors import Tensor, lift


class MaskedRegion:
    """The steps that run under one predicate, `mask`."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    @functools.cached_property
    def any_active(self) -> jax.Array:
        return jnp.any(self.mask.array)

    @functools.cached_property
    def _active_index(self) -> tuple[jax.Array, ...]:
        return jnp.unravel_index(jnp.argmax(self.mask.array), self.mask.array.shape)

    def enter(self, tensor: Tensor) -> Tensor:
        """`tensor` as the steps under this predicate see it."""
        if set(tensor.axes).isdisjoint(self.mask.axes):  # all batch elements share it, so it is never copied
            if not (isinstance(tensor.array, jax.core.Tracer) and is_float(tensor.array)):
                return tensor
            return tensor.map(lambda x: jax.lax.select(self.any_active, x, jax.lax.stop_gradient(x)))
        full = tensor.broadcast(self.mask.axes)
        fallback = jax.lax.stop_gradient(full.array)
        for axis, index in zip(self.mask.axes, self._active_index, strict=True):
            fallback = jax.lax.dynamic_index_in_dim(
                fallback, index, full.axes.index(axis), allow_negative_indices=False
            )
        mask = expand_to_ndim(self.mask.broadcast(full.axes).array, full.array.ndim)
        return Tensor(jnp.where(mask, full.array, fallback), full.axes)


def apply_mask(mask: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, with zeros in the masked batch elements."""
    return lift(lambda mask, x: jnp.where(mask, x, jnp.zeros_like(x)), mask, tensor)
