"""Turns the user's data into a sequence of batches that depends only on the seed and the position.

Batches are transferred in blocks: as many consecutive ones of one shape as fit in a few megabytes. One call of the
compiled loop runs any contiguous range of a block.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.errors import ArgumentError
from gradice.core.text import format_type

BLOCK_BYTES = 2**23
BLOCK_STEPS = 2048
_CHECKSUM_BYTES = 2**28  # of a larger array, evenly spaced rows of this total size are read


@dataclass(frozen=True)
class BatchBlock:
    """Batch i is the rows `indices[i]` of `data`. The compiled loop is compiled for `capacity` batches."""

    data: Any
    indices: np.ndarray
    capacity: int

    @property
    def count(self) -> int:
        return self.indices.shape[0]

    @property
    def rows(self) -> int:
        return self.indices.shape[1]

    def sample(self) -> list[Any]:
        """The first batch, without any array that is sharded over processes."""
        leaves = [leaf for leaf in jax.tree.leaves(self.data) if getattr(leaf, "is_fully_addressable", True)]
        return [np.asarray(leaf)[self.indices[0]] for leaf in leaves]


@dataclass(frozen=True)
class Position:
    """How far a run has read: `step` batches in all, and `seen` rows of arrays that have `length` rows."""

    step: int = 0
    seen: int = 0
    length: int = 0

    def advance(self, steps: int, rows: int) -> "Position":
        return replace(self, step=self.step + steps, seen=self.seen + steps * rows)


class BatchSource:
    """The batches of a program that has no data: `None`, indefinitely."""

    #: The number of batches in one pass, where there are passes of a known length.
    epoch: int | None = None

    def get_options(self) -> dict[str, int]:
        """The sizes that decide which batch each step gets, as far as they are known."""
        return {} if self.epoch is None else {"batches": self.epoch}

    def compute_checksum(self) -> int | None:
        """A checksum of the contents, or `None` if they are not in memory."""
        return None

    def adapt_position(self, position: Position) -> Position:
        """The position at which to resume from `position`, which may have been reached on other data."""
        return replace(position, seen=0, length=0)

    def iterate_blocks(self, position: Position, steps: int) -> Iterator[BatchBlock]:
        """The training batches from `position`. Those from `steps` on will not be used."""
        return itertools.repeat(BatchBlock(None, np.empty((BLOCK_STEPS, 0), int), BLOCK_STEPS))

    def iterate_epoch(self) -> Iterator[BatchBlock]:
        """Every example once, in order."""
        yield BatchBlock(None, np.empty((1, 0), int), 1)


class ArraySource(BatchSource):
    """A pytree of arrays, shuffled for each epoch. An epoch ends with a short batch if it has to."""

    def __init__(self, data: Any, batch_size: int | None, seed: int, what: str) -> None:
        self._data = jax.tree.map(np.asarray, data)
        self._length = _count_rows(self._data, what)
        self._size = min(batch_size or self._length, self._length)
        self._seed = seed
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(self._data))
        self._capacity = min(max(BLOCK_BYTES // max(row_bytes * self._size, 1), 1), BLOCK_STEPS)
        self._order, self._order_start = np.empty(0, int), 0
        self.epoch = -(-self._length // self._size)

    def get_options(self) -> dict[str, int]:
        return {"examples": self._length, "batch_size": self._size}

    def compute_checksum(self) -> int | None:
        return _compute_checksum(self._data)

    def adapt_position(self, position: Position) -> Position:
        return position if position.length == self._length else replace(position, seen=0, length=self._length)

    def iterate_blocks(self, position: Position, steps: int) -> Iterator[BatchBlock]:
        while position.step < steps:
            count, rows = self._count_equal_batches(position.seen)
            count = min(count, steps - position.step)
            yield self._make_block(self._get_shuffled_indices(position.seen, count * rows).reshape(count, rows))
            position = position.advance(count, rows)

    def iterate_epoch(self) -> Iterator[BatchBlock]:
        seen = 0
        while seen < self._length:
            count, rows = self._count_equal_batches(seen)
            count = min(count, (self._length - seen) // rows)
            yield self._make_block(seen + np.arange(count * rows).reshape(count, rows))
            seen += count * rows

    def _count_equal_batches(self, seen: int) -> tuple[int, int]:
        """How many batches of one size come after `seen` rows, up to a block, and that size."""
        remaining_count = self._length - seen % self._length
        if remaining_count < self._size:
            return 1, remaining_count
        if remaining_count % self._size == 0 and self._length % self._size == 0:
            return self._capacity, self._size
        return min(remaining_count // self._size, self._capacity), self._size

    def _make_block(self, indices: np.ndarray) -> BatchBlock:
        return BatchBlock(self._data, indices, self._capacity if indices.shape[1] == self._size else 1)

    def _get_shuffled_indices(self, start: int, count: int) -> np.ndarray:
        """`count` indices from offset `start` in the concatenation of all epochs' permutations."""
        if not self._order_start <= start <= self._order_start + len(self._order) - count:
            first, last = start // self._length, (start + count - 1) // self._length
            # Unlike Generator.permutation, raw bits can be sought, and NumPy promises never to change them.
            bits = np.random.PCG64(self._seed).advance(first * self._length)
            keys = bits.random_raw((last - first + 1, self._length))
            self._order, self._order_start = np.argsort(keys, kind="stable").ravel(), first * self._length
        return self._order[start - self._order_start :][:count]


class IterableSource(BatchSource):
    """An iterable of batches, read again from its start whenever it ends."""

    def __init__(self, data: Any, batch_size: int | None, what: str) -> None:
        self._data, self._batch_size, self._what = data, batch_size, what
        try:
            self.epoch = len(data) or None
        except TypeError:  # a loader may define __len__ and still not know it
            self.epoch = None

    def compute_checksum(self) -> int | None:
        return _compute_checksum(self._data) if isinstance(self._data, list) else None

    def iterate_blocks(self, position: Position, steps: int) -> Iterator[BatchBlock]:
        if isinstance(self._data, Iterable):
            # Only reading the same batches again leaves a loader's own shuffling as it was.
            batches = itertools.islice(self._cycle_batches(self._data), position.step, None)
        else:
            batches = iter(self._data(position.step))
        return map(self._make_block, batches)

    def iterate_epoch(self) -> Iterator[BatchBlock]:
        return map(self._make_block, self._data if isinstance(self._data, Iterable) else self._data(0))

    @staticmethod
    def _cycle_batches(batches: Iterable[Any]) -> Iterator[Any]:
        empty = False
        while not empty:
            empty = True
            for batch in batches:
                empty = False
                yield batch

    def _make_block(self, batch: Any) -> BatchBlock:
        batch = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), batch)
        rows = _count_rows(batch, f"a batch of {self._what}")
        if self._batch_size is not None and rows > self._batch_size:
            raise ArgumentError(
                f"A batch of {self._what} has {rows} rows, but batch_size is {self._batch_size}. A list or a loader is "
                "read as ready-made batches. Pass arrays that are to be split as a tuple or a dict."
            )
        return BatchBlock(batch, np.arange(rows)[None], 1)


def is_array_dataset(data: Any) -> bool:
    """Whether `data` is examples to be split into batches. A list counts as batches, although it is a pytree."""
    if data is None or isinstance(data, list):
        return False
    return hasattr(data, "__array__") or not jax.tree_util.all_leaves([data])


def as_source(data: Any, batch_size: int | None, seed: int, what: str) -> BatchSource:
    if data is None:
        return BatchSource()
    if is_array_dataset(data):
        return ArraySource(data, batch_size, seed, what)
    if isinstance(data, list) and not data:
        raise ArgumentError(f"There are no examples in {what}.")
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or callable(data)):
        raise ArgumentError(
            f"{what} must be a pytree of arrays or an iterable of batches, such as a data loader, not {data!r}."
        )
    return IterableSource(data, batch_size, what)


def _compute_checksum(data: Any) -> int | None:
    """The CRC-32 of the arrays in `data`, or `None` if it has one that is sharded over processes."""
    checksum = 0
    for leaf in jax.tree.leaves(data):
        if not getattr(leaf, "is_fully_addressable", True):
            return None
        array = np.atleast_1d(np.asarray(leaf))
        if array.size and not array.dtype.hasobject:
            rows = np.ascontiguousarray(array[:: -(-array.nbytes // _CHECKSUM_BYTES)])
            checksum = zlib.crc32(rows.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _count_rows(tree: Any, what: str) -> int:
    """The length that all the leaves of `tree` share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = what + jax.tree_util.keystr(path)
        if leaf.ndim == 0 or not (leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)):
            raise ArgumentError(
                f"Each leaf must be an array of numbers with a row for each example, but {name} is "
                f"{format_type(leaf)}. Convert lists with np.array, and leave text out."
            )
        lengths[name] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ArgumentError(f"Each leaf must have a row for each example, but their lengths differ: {lengths}.")
    if not any(lengths.values()):
        raise ArgumentError(f"There are no examples in {what}.")
    return next(iter(lengths.values()))


class BatchFeed:
    """A cursor into a source's blocks, with the batches already on their devices.

    Attributes:
        block: The current block.
        batches: Its batches, from `load`.
        cursor: The index there of the next batch.
    """

    block: BatchBlock
    batches: Any

    def __init__(self, blocks: Iterator[BatchBlock], load: Callable[[BatchBlock], Any]) -> None:
        self._blocks, self._load = blocks, load
        self._fetched: tuple[BatchBlock, Any] | None = None
        self.cursor = self.remaining_count = 0
        self.failed = False

    def prefetch(self) -> None:
        """Reads the next block, for instance while the devices work on this one."""
        if self._fetched is None:
            self.failed = True  # a generator that has raised cannot be resumed
            block = next(self._blocks, None)
            self._fetched = None if block is None else (block, self._load(block))
            self.failed = False

    def ensure_batch(self) -> bool:
        """Makes a batch available, unless the data has ended."""
        if not self.remaining_count:
            self.prefetch()
            if self._fetched is None:
                return False
            (self.block, self.batches), self._fetched = self._fetched, None
            self.cursor, self.remaining_count = 0, self.block.count
        return True

    def advance(self, count: int) -> None:
        self.cursor += count
        self.remaining_count -= count


def get_batch_size(batch: Any) -> int:
    return next(map(len, jax.tree.leaves(batch)), 0)
