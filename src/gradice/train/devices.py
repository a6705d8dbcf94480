"""Places state and batches on a run's devices: the state replicated or sharded, and each batch sharded by rows."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gradice.core.arrays import is_key
from gradice.core.checks import as_devices
from gradice.core.errors import ArgumentError
from gradice.core.transfer import check_integer_range, copy_through_host, to_host, to_sharding
from gradice.methods.evolution.sharding import shard_populations
from gradice.train.data.batches import BatchBlock


class Placement:
    """Leaves placement to JAX, so the user's arrays are not committed to any device."""

    count = processes = 1
    splits_state = False

    def copy_for_training(self, values: Iterable[Any]) -> Iterable[jax.Array]:
        """Copies of `values` that have no other references, and may therefore be donated."""
        return jax.device_put(list(values), may_alias=False)

    def share(self, value: jax.Array) -> jax.Array:
        """`value` where every device can read it. It may be the same memory, so it must not be donated."""
        return value

    def convert_for_user(self, value: Any) -> Any:
        """`value` as a variable contains it outside the compiled steps."""
        return value

    def snapshot(self, value: Any) -> Any:
        """A copy that no donation can delete. On the host it uses no memory on an accelerator."""
        return copy_through_host(value, np.asarray)

    def load(self, block: BatchBlock) -> Any:
        """The block's batches, with leaves of shape `(capacity, rows or more, ...)`."""
        return jax.tree.map(lambda leaf: self._load(leaf, block), block.data)

    def _load(self, leaf: Any, block: BatchBlock) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf[None]
        return jax.device_put(_gather_rows(leaf, block.indices, block.capacity))

    def configure_tracing(self) -> contextlib.AbstractContextManager[None]:
        """The block in which to trace a step, so that `gd.perturb` shards its population over the devices."""
        return contextlib.nullcontext()

    def shard_rows(self, batch: Any) -> Any:
        """Inside `jit`, shards the leading axis over the devices."""
        return batch

    def replicate(self, values: Any) -> Any:
        """Inside `jit`, replicates `values` on each device."""
        return values

    def shard_state(self, values: Any) -> Any:
        """Inside `jit`, gives each array the sharding of a variable of its shape."""
        return self.replicate(values)


class DeviceMesh(Placement):
    """The state is replicated on each device. The user's code gets ordinary arrays, which one process can use alone."""

    def __init__(self, devices: Sequence[Any]) -> None:
        # In order of process, so that the rows of each process are contiguous.
        devices = sorted(devices, key=lambda device: device.process_index)
        self._mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
        self._local = np.array([device.process_index == jax.process_index() for device in devices])
        self.count = len(devices)
        self.processes = len({device.process_index for device in devices})
        if not self._local.any() or self.processes not in (1, jax.process_count()):
            raise ArgumentError("devices must all be this process's own, or include some of every process.")

    def copy_for_training(self, values: Iterable[Any]) -> Iterable[jax.Array]:
        return map(self._copy, values)

    def share(self, value: jax.Array) -> jax.Array:
        return jax.device_put(value, self._make_sharding()) if self.processes == 1 else self._copy(value)

    def convert_for_user(self, value: Any) -> Any:
        return copy_through_host(value)

    def _copy(self, value: Any) -> jax.Array:
        def to_global_array(host_array: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self._make_sharding(), host_array, host_array.shape)

        return copy_through_host(value if is_key(value) else to_host(value), to_global_array)

    def _load(self, leaf: Any, block: BatchBlock) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf[None]  # the user has built a global array from each process's own rows
        # An array must divide evenly to be sharded. The compiled loop removes the padding rows.
        indices = np.pad(block.indices, [(0, 0), (0, -block.rows % self._mesh.size)], mode="edge")
        is_local = np.repeat(self._local, indices.shape[1] // self._mesh.size)
        rows = _gather_rows(np.asarray(leaf), indices[:, is_local], block.capacity)
        shape = (block.capacity, indices.shape[1], *leaf.shape[1:])
        return jax.make_array_from_process_local_data(self._make_sharding(None, "rows"), rows, shape)

    def configure_tracing(self) -> contextlib.AbstractContextManager[None]:
        return shard_populations(self._mesh)

    def shard_rows(self, batch: Any) -> Any:
        return jax.lax.with_sharding_constraint(batch, self._make_sharding("rows"))

    def replicate(self, values: Any) -> Any:
        return jax.lax.with_sharding_constraint(values, self._make_sharding())

    def _make_sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))


class ShardingMesh(DeviceMesh):
    """Each device has an equal part of each array of the state, and so has the user's code. XLA fetches the rest.

    An array is split along its longest axis that the number of devices divides. Otherwise it is replicated.
    """

    splits_state = True

    def share(self, value: jax.Array) -> jax.Array:
        return self._split(value) if self._select_shard_axes(value) else super().share(value)

    def convert_for_user(self, value: Any) -> Any:
        return self._split(value) if self._select_shard_axes(value) else super().convert_for_user(value)

    def snapshot(self, value: Any) -> Any:
        return self._copy(value) if self._select_shard_axes(value) else super().snapshot(value)

    def shard_state(self, values: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x, self._make_sharding(*self._select_shard_axes(x))), values
        )

    def _copy(self, value: Any) -> jax.Array:
        if not self._select_shard_axes(value):
            return super()._copy(value)
        split = self._split(value)
        return split.copy().block_until_ready() if split is value else split

    def _split(self, value: Any) -> jax.Array:
        """`value` itself if it is split as it should be, and otherwise a copy that is."""
        sharding = self._make_sharding(*self._select_shard_axes(value))
        return value if getattr(value, "sharding", None) == sharding else to_sharding(to_host(value), sharding)

    def _select_shard_axes(self, value: Any) -> tuple[str | None, ...]:
        # Of equal axes the last is taken, since a loop over stacked layers reads the first one slice at a time.
        sizes = [(size, axis) for axis, size in enumerate(value.shape) if size % self.count == 0]
        return (*[None] * max(sizes)[1], "rows") if sizes and 0 not in value.shape and not is_key(value) else ()


def make_placement(devices: Any, shard: Any) -> Placement:
    if not isinstance(shard, bool | np.bool_):
        raise ArgumentError(f"shard must be True or False, not {shard!r}. To choose the devices, pass devices=.")
    if devices is None and not (jax.device_count() > 1 if shard else jax.process_count() > 1):
        return Placement()
    devices = jax.devices() if devices is None else as_devices(devices)
    return ShardingMesh(devices) if shard and len(devices) > 1 else DeviceMesh(devices)


def _gather_rows(leaf: np.ndarray, indices: np.ndarray, capacity: int) -> np.ndarray:
    rows = _allocate_aligned_zeros((capacity, indices.shape[1], *leaf.shape[1:]), leaf.dtype)
    if leaf.flags.c_contiguous:  # np.take writes in place, but would first copy the whole of a strided array
        np.take(leaf, indices, axis=0, out=rows[: len(indices)], mode="clip")
    else:
        rows[: len(indices)] = leaf[indices]
    check_integer_range(rows[: len(indices)], "A batch of the data")
    return rows


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros at a multiple of 64 bytes, which a CPU device can use without copying them."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
