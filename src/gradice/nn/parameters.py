"""Parameter creation and input validation for layers."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradice.core.checks import as_key
from gradice.core.errors import ArgumentError
from gradice.distributions.arrays import find_common_dtype, promote_arrays
from gradice.variables.objects.random import next_default_key
from gradice.variables.objects.variable import Initializer, TrainVar


# JAX's own are closures, which would keep a layer from being pickled.
def lecun_normal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


def unit_rows(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jax.random.normal(key, shape, dtype) * shape[-1] ** -0.5


def _resolve_key(key: jax.Array | None) -> jax.Array:
    return next_default_key() if key is None else as_key(key)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array]:
    return list(jax.random.split(_resolve_key(key), count))


def as_float_dtype(dtype: DTypeLike) -> Any:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(dtype, jnp.inexact):
            return jax.dtypes.canonicalize_dtype(dtype)
    raise ArgumentError(f"A layer's dtype must be a floating-point one, not {dtype!r}.")


def make_parameter(init: Initializer, key: jax.Array | None, shape: tuple[int, ...], dtype: DTypeLike) -> TrainVar:
    if not callable(init):
        raise ArgumentError(f"An initialiser must be a function of (key, shape, dtype), not {init!r}.")
    value = init(_resolve_key(key), shape, as_float_dtype(dtype))
    if getattr(value, "shape", None) != shape:
        raise ArgumentError(f"The initialiser {init!r} must return an array of the shape that it is given, {shape}.")
    return TrainVar(value, init=init)


def make_constant_parameter(fill: int, size: int, dtype: DTypeLike) -> TrainVar:
    """A vector of zeros or ones. It takes no key, so that adding one does not change other layers' weights."""
    init = jax.nn.initializers.ones if fill else jax.nn.initializers.zeros
    return TrainVar(jnp.full(size, fill, as_float_dtype(dtype)), init=init)


def add_bias(y: jax.Array, bias: TrainVar | None) -> jax.Array:
    return y if bias is None else jnp.add(*promote_arrays(y, bias.value))


def apply_affine(x: jax.Array, weight: TrainVar, bias: TrainVar | None = None) -> jax.Array:
    """`x @ weight + bias`. Every promotion is explicit, so it also works under JAX's strict flags."""
    matrix = weight.value
    dtype = find_common_dtype(x, matrix)
    return add_bias(x.astype(dtype) @ matrix.astype(dtype), bias)


def as_input(layer: Any, x: Any) -> jax.Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{type(layer).__name__} takes an array, not this {type(x).__name__}.") from error


def as_features(layer: Any, x: Any, features: int, spatial: int = 0, what: str = "an input") -> jax.Array:
    """`x` as an array with `spatial` axes or more, and then one of length `features`."""
    x = as_input(layer, x)
    if x.ndim <= spatial or x.shape[-1] != features:
        expected = ", ".join(["...", *["size"] * spatial, str(features)])
        raise ArgumentError(f"This {type(layer).__name__} takes {what} of shape ({expected}), not {x.shape}.")
    return x
