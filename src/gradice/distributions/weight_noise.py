"""The distribution of `gd.perturb`, for estimators that must know where each weight lies in its vector."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_constrained
from gradice.distributions.arrays import find_common_dtype
from gradice.distributions.normal import Normal


def find_vector_dtype(arrays: Sequence[Any]) -> Any:
    """The dtype of one vector that holds these weights. It has at least single precision."""
    return jnp.float64 if any(array.dtype == jnp.float64 for array in arrays) else jnp.float32


class WeightNoise(Normal):
    """A `Normal` over several arrays, flattened into one vector. It concatenates them only on demand.

    Args:
        weights: The means.
        scales: One standard deviation for all, or for each of the weights an array that broadcasts to it.
        names: The name of each of the weights in messages.
    """

    def __init__(self, weights: Sequence[jax.Array], scales: jax.Array | list[jax.Array], names: Sequence[str]) -> None:
        dtype = find_common_dtype(jnp.zeros((), find_vector_dtype(weights)), *jax.tree.leaves(scales))
        check_scale = functools.partial(as_constrained, what="Normal's scale", rule="positive", holds=lambda s: s >= 0)
        self.weights, self.names = list(weights), tuple(names)
        self.scales = jax.tree.map(lambda scale: check_scale(scale).astype(dtype), scales)

    @property
    def parts(self) -> list[tuple[jax.Array, jax.Array]]:
        """Each of the weights, with its scale."""
        scales = self.scales if isinstance(self.scales, list) else [self.scales] * len(self.weights)
        return list(zip(self.weights, scales, strict=True))

    @property
    def loc(self) -> jax.Array:  # type: ignore[override]
        return jnp.concatenate([jnp.ravel(weight).astype(self._like().dtype) for weight in self.weights])

    @property
    def scale(self) -> jax.Array:  # type: ignore[override]
        if not isinstance(self.scales, list):
            return self.scales
        return jnp.concatenate([jnp.broadcast_to(scale, weight.shape).ravel() for weight, scale in self.parts])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (sum(weight.size for weight in self.weights),)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, self.parts[0][1].dtype)

    @property
    def _name(self) -> str:
        return "Normal"
