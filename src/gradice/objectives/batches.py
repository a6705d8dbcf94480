"""Reductions over a batch. Inside a plate a value is one example's, and outside one its first axis is the batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.checks import check_positive
from gradice.core.context import Context
from gradice.core.errors import ArgumentError, PlateError
from gradice.core.pytrees import is_traced
from gradice.language.plates import get_open_plates


def reduce_per_example(reduce: Callable[..., jax.Array], losses: jax.Array) -> jax.Array:
    """Applies `reduce`, such as `jnp.sum`, within each example."""
    return reduce(losses, axis=tuple(range(0 if get_open_plates() else 1, losses.ndim)))


def compute_batch_mean(name: str, value: Any, context: Context) -> jax.Array:
    """The scalar that the term `name` adds for the `value` that it returned."""
    if not (is_traced(value) or isinstance(value, int)):
        raise ArgumentError(f"The term {name!r} must return an array, not this {type(value).__name__}.")
    value = widen(value)
    if value.ndim == 0:
        return value
    if plates := get_open_plates():
        raise PlateError(
            f"The term {name!r} has shape {value.shape} inside the plate {plates[-1]!r}, which already averages over "
            "examples. Return a scalar for the one example, for instance with .sum()."
        )
    if value.ndim > 1:
        raise ArgumentError(
            f"The term {name!r} has shape {value.shape}. Return a scalar or one value per example, "
            "by summing or averaging over the other axes."
        )
    size = len(value) if context.global_batch_size is None else context.global_batch_size
    check_positive(size, f"The batch size for the term {name!r}")
    if not isinstance(size, jax.core.Tracer) and jnp.ndim(size):
        raise ArgumentError(f"global_batch_size must be a scalar, not {size!r}.")
    return value.sum() / jnp.asarray(size, value.dtype)
