"""The host's side of a black box: it calls the user's function on NumPy arrays, and checks what that returns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import overflows
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Treedef
from gradice.core.text import format_type
from gradice.core.tracing.hosts import HostCall
from gradice.language.host.errors import DeferredErrors, record_errors


@dataclass(frozen=True, eq=False)
class HostFunction(HostCall):
    """One call in a trace. Each enclosing vmap adds a leading axis, of size 1 on the operands that it leaves out.

    In a branch the first operand says whether the branch is taken. Where it is not, the results are zeros.

    Attributes:
        arguments: The function's arguments, without their arrays.
        ranks: How many dimensions each operand has in one row.
        results: The type of each result in one row.
        structure: The pytree that the results make up.
    """

    fn: Callable[..., Any]
    name: str
    arguments: Treedef
    ranks: Sequence[int]
    results: Sequence[jax.ShapeDtypeStruct]
    structure: Any
    batched: bool
    deferred: DeferredErrors | None = None

    def __call__(self, *operands: Any) -> list[np.ndarray]:
        arrays = [np.asarray(x) for x in operands]
        batch = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in zip(arrays, self.ranks, strict=True)))
        return self.call_eagerly(arrays, batch)

    def call_eagerly(self, operands: Sequence[Any], batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """The results, with leading dimensions `batch`."""
        pairs = zip(map(np.asarray, operands), self.ranks, strict=True)
        arrays = [np.broadcast_to(x, batch + x.shape[x.ndim - rank :]) for x, rank in pairs]
        taken = arrays.pop(0) if len(arrays) > self.arguments.arity else np.ones(batch, bool)
        outputs = [np.zeros(batch + result.shape, result.dtype) for result in self.results]
        # The function gets copies, so that it may write to its arguments.
        with record_errors(self.deferred):
            if self.batched and taken.any():
                values = self._evaluate([x[taken] for x in arrays], (int(taken.sum()),))
                for output, value in zip(outputs, values, strict=True):
                    output[taken] = value
            elif not self.batched:
                for index in filter(taken.__getitem__, np.ndindex(batch)):
                    values = self._evaluate([x[index].copy() for x in arrays], ())
                    for output, value in zip(outputs, values, strict=True):
                        output[index] = value
        return outputs

    def _evaluate(self, arrays: Sequence[Any], rows: tuple[int, ...]) -> list[np.ndarray]:
        args, kwargs = self.arguments.fill(arrays)
        returned = self.fn(*args, **kwargs)
        try:
            values = [np.asarray(value) for value in self.structure.flatten_up_to(returned)]
        except ValueError as error:
            raise ArgumentError(f"{self.name} returned a structure that its `result` does not have: {error}") from None
        for value, result in zip(values, self.results, strict=True):
            fits = _can_cast(value.dtype, result.dtype) and not overflows(value, result.dtype)
            if value.shape != rows + result.shape or not fits:
                description = repr(value.item()) if value.ndim == 0 else format_type(value)
                raise ArgumentError(
                    f"{self.name} returned {description} where {result.dtype}{list(rows + result.shape)} was expected. "
                    "Describe what it returns for one row with result=jax.ShapeDtypeStruct(shape, dtype)."
                )
        return values


@functools.cache
def _can_cast(actual: np.dtype, expected: np.dtype) -> bool:
    """Whether a cast keeps the kind of number: an int may become a float, and not the reverse."""
    kinds: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return any(
        jnp.issubdtype(actual, low) and jnp.issubdtype(expected, high)
        for i, low in enumerate(kinds)
        for high in kinds[i:]
    )
