"""Measurements as tables, and the buffer that collects them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from gradice.core.errors import ArgumentError
from gradice.core.text import format_type

VALIDATION_PREFIX = "validation/"
WEIGHT_PREFIX = (
    "\0weight of "  # the prefix of a column that contains the weight of a metric, until batches are combined
)


@dataclass(frozen=True)
class Records:
    """Values that were measured together: `values[i, j]` is `names[j]` at `steps[i]`."""

    names: tuple[str, ...]
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def from_scalars(cls, scalars: Any, step: int, source: str, prefix: str = "") -> "Records":
        """One row, from a dict of numbers that the user's code gave. `source` names that code in an error."""
        if not isinstance(scalars, Mapping) or not scalars:
            raise ArgumentError(f"{source} must give a dict of numbers by name, not {format_type(scalars)}.")
        for name, value in scalars.items():
            if not isinstance(name, str):
                raise ArgumentError(f"{source} must give numbers by name, and {name!r} is not a string.")
            if not _is_real_scalar(value):
                raise ArgumentError(f"{source} must give one real number for {name!r}, not {format_type(value)}.")
        values = np.array([[float(value) for value in scalars.values()]])
        return cls(tuple(prefix + name for name in scalars), np.array([step]), values)

    @property
    def validation(self) -> bool:
        return any(name.startswith(VALIDATION_PREFIX) for name in self.names)

    def __getitem__(self, rows: Any) -> "Records":
        return replace(self, steps=self.steps[rows], values=self.values[rows])

    def last(self) -> dict[str, float]:
        return dict(zip(self.names, self.values[-1].tolist(), strict=True))


def _is_real_scalar(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer) or not (isinstance(value, int | float) or hasattr(value, "__array__")):
        return False
    array = np.asarray(value)
    return not array.shape and any(jax.dtypes.issubdtype(array.dtype, k) for k in (np.floating, np.integer, np.bool_))


class Recorder:
    """Collects records. It only appends, so a `History` is a view that costs nothing and never changes."""

    def __init__(self, tables: tuple[Records, ...] = ()) -> None:
        self._buffers = {table.names: (table, len(table.steps)) for table in tables}

    def append(self, records: Records) -> None:
        buffer, used = self._buffers.get(records.names, (records[:0], 0))
        end = used + len(records.steps)
        if end > len(buffer.steps):
            buffer = replace(
                buffer, steps=_grow_array(buffer.steps, 2 * end), values=_grow_array(buffer.values, 2 * end)
            )
        buffer.steps[used:end], buffer.values[used:end] = records.steps, records.values
        self._buffers[records.names] = buffer, end

    @property
    def tables(self) -> tuple[Records, ...]:
        return tuple(buffer[:used] for buffer, used in self._buffers.values())

    def has_validated(self, step: int) -> bool:
        """Whether validation has run at `step`, the latest."""
        return any(table.validation and table.steps[-1] == step for table in self.tables)


def _grow_array(array: np.ndarray, length: int) -> np.ndarray:
    grown = np.empty((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


def compute_weighted_means(means: Mapping[str, Any]) -> dict[str, Any]:
    """Divides the mean of each metric that was multiplied by its weight by the mean of that weight, and drops those."""
    result = {name: mean for name, mean in means.items() if WEIGHT_PREFIX not in name}
    for name in result:
        if (weight := means.get(WEIGHT_PREFIX + name)) is not None:
            result[name] = result[name] / (weight + (weight == 0).astype(weight.dtype))
    return result
