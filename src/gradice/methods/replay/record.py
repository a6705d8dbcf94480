"""`gd.Record`: one run's samples, and all else that a replay cannot compute again."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float
from gradice.core.errors import ArgumentError
from gradice.engine.ir.axes import Axis


def sort_stored_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The order of axes in a record: data plates, sample plates and time, each outermost first."""
    return sorted(axes, key=lambda axis: (("data", "sample", "time").index(axis.kind), axis.order))


class ArrayType(NamedTuple):
    """The type of a recorded array. The plate that `Record.take` selects from has the size `None`."""

    axes: tuple[tuple[str, int | None], ...]
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        axes = ", ".join(name if size is None else f"{name}[{size}]" for name, size in self.axes)
        return f"{self.dtype}{list(self.shape)}" + (f" over {axes}" if axes else "")


class RecordedSite(NamedTuple):
    """The names of a site, its distribution and its baseline, and the type of its samples."""

    name: str
    distribution: str
    baseline: str
    form: ArrayType


@dataclass(frozen=True)
class RecordSignature:
    """The static part of a record, which a replay compares with that of its program.

    Attributes:
        size: The number of rows that were recorded, or `None` if the program has no data plate.
        sites: Those whose samples it shows.
        costs: The names of the costs.
        kept: The type of each other array.
    """

    size: int | None
    sites: tuple[RecordedSite, ...]
    costs: tuple[str, ...]
    kept: tuple[ArrayType, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Record:
    """What `gd.record` drew, for `gd.replay`. It is a pytree of arrays, and `gd.save` stores it.

    The dicts map site names to arrays, with the axes (data plates, sample plates, time, event). A name's second use,
    in another branch, is `"name#2"`.

    Attributes:
        values: The samples of each site that is not enumerated.
        log_probs: The log-probability of each scored sample, under the distribution that generated it. It is 0 where a
            row is masked or a branch is not taken.
        returns: The cost that each scored sample led to, which a critic is fitted to. In a scan it is the cost-to-go.
        advantages: That cost less its baseline, so lower is better. `PPO` normalizes them only in the replay.
        aux: The costs, metrics and runtime checks of these samples, as `gd.expectation` reports them.
        key: The key that they were made with.
        rows: Which of the recorded rows it holds, or `None` if the program has no data plate.
    """

    values: dict[str, jax.Array]
    log_probs: dict[str, jax.Array]
    returns: dict[str, jax.Array]
    advantages: dict[str, jax.Array]
    aux: Any
    key: jax.Array
    rows: jax.Array | None
    _kept: tuple[jax.Array, ...]
    _outline: RecordSignature = field(metadata={"static": True})
    _taken: bool = field(default=False, metadata={"static": True})

    @property
    def size(self) -> int | None:
        """The number of its rows, or `None` if the program has no data plate."""
        return None if self.rows is None else self.rows.shape[-1]

    @property
    def baselines(self) -> dict[str, jax.Array]:
        """`returns` less `advantages`."""
        return {name: self.returns[name] - advantages for name, advantages in self.advantages.items()}

    def take(self, rows: Any) -> "Record":
        """The record of some rows of the outermost data plate, to go with the same rows of the batch.

        Args:
            rows: A slice, or a vector of integers, which may be traced.
        """
        if self.rows is None:
            raise ArgumentError("This record has no rows to take, since its program has no gd.plate.")
        index = _as_index(rows, len(self.rows))
        forms = {site.name: site.form for site in self._outline.sites}

        def select(array: jax.Array, form: ArrayType) -> jax.Array:
            sizes = [size for _, size in form.axes]
            mode = "fill" if is_float(array) else "clip"  # a traced index that is out of range gives NaN
            return jnp.take(array, index, sizes.index(None), mode=mode) if None in sizes else array

        by_site: dict[str, Any] = {
            part: {name: select(array, forms[name]) for name, array in getattr(self, part).items()}
            for part in ("values", "log_probs", "returns", "advantages")
        }
        stored = tuple(map(select, self._kept, self._outline.kept))
        return dataclasses.replace(self, **by_site, rows=self.rows[index], _kept=stored, _taken=True)

    def __repr__(self) -> str:
        sites = "; ".join(f"{site.name!r}: {site.form}" for site in self._outline.sites)
        return f"Record({sites}" + ("" if self.rows is None else f"; {self.size} rows") + ")"


def _as_index(rows: Any, size: int) -> jax.Array:
    index = np.arange(size)[rows] if isinstance(rows, slice) else rows
    index = index if isinstance(index, jax.core.Tracer) else np.asarray(index)
    if index.ndim != 1 or not index.size or not jnp.issubdtype(index.dtype, jnp.integer):
        raise ArgumentError(
            f"Record.take needs a slice or a vector of row numbers, with at least one row, not {index.dtype}"
            f"{list(index.shape)}. For a boolean mask, pass np.flatnonzero(mask)."
        )
    if isinstance(index, np.ndarray) and not -size <= index.min() <= index.max() < size:
        raise ArgumentError(f"Record.take got rows from {index.min()} to {index.max()}, but the record has {size}.")
    return jnp.asarray(index)
