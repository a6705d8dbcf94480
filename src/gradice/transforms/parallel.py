"""Running a function on several devices, each with its own part of the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.checks import as_devices, check_callable
from gradice.core.errors import ArgumentError
from gradice.transforms.mapping import MappedCall
from gradice.variables.staging.compilation import stage_function
from gradice.variables.staging.recompilation import make_recompilation_counter


def parallel(
    function: Callable[..., Any],
    in_axes: Any = 0,
    *,
    reduce: Callable[[jax.Array], jax.Array] | None = None,
    devices: Sequence[jax.Device] | None = None,
    axis_name: str = "device",
) -> Callable[..., Any]:
    """Compiles `function` to run on each device with an equal part of its arguments, by `jax.shard_map`.

    Every device sees the same modules, variables and scalars. Each has its own stream from a `RandomState` and from
    `gd.key()`. The devices' writes to a variable are combined by its `reduce`. Inside
    `VarCollection.replicate()`, each device reads and writes its own copy instead.

    A gradient taken *inside* is that of the device's own part, and nothing sums it for you: average it with
    `jax.lax.pmean(grads, "device")` before an optimiser's update. A gradient taken *outside* is the true one of the
    combined output, so it sums the contributions of all devices.

    Args:
        function: A function of one device's part. An argument of shape `(n, ...)` arrives as `(n / devices, ...)`.
        in_axes: The axis to split, or `None` to share: one for all positional arguments, or a tuple with one for each,
            or a deeper pytree prefix. Keyword arguments are split along axis 0.
        reduce: Combines each output from shape `(devices, ...)`, as `lambda x: x.mean(0)` does. By default the parts
            are concatenated, and a scalar becomes `(devices,)`.
        devices: The devices to use. The default is all of them.
        axis_name: The name that collectives such as `jax.lax.pmean` take.

    Returns:
        A function of the whole arguments.
    """
    check_callable(function, "gd.parallel")
    if reduce is not None and not callable(reduce):
        raise ArgumentError(f"reduce must be a function of the stacked outputs, or None, not {reduce!r}.")
    devices = None if devices is None else as_devices(devices)

    @functools.wraps(function, updated=())
    def sharded(*args: Any, **kwargs: Any) -> Any:
        mesh = jax.sharding.Mesh(np.array(devices or jax.devices()), (axis_name,))
        call = MappedCall(function, args, kwargs, in_axes, axis_name)
        specs = tuple(_make_partition_spec(x.shape, axis, mesh) for x, axis in zip(call.arrays, call.axes, strict=True))

        def on_device(*arrays: jax.Array) -> Any:
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), call(*arrays, devices=mesh.size))

        # Every result leaves with a device axis, so nothing relies on the replication that check_vma would verify.
        run = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=jax.P(axis_name), check_vma=False)
        output, written = run(*call.arrays)
        call.commit(written)
        return jax.tree.map(reduce or _concatenate_shards, output)

    return stage_function(sharded, on_first_compile=make_recompilation_counter(function, devices and tuple(devices)))


def _make_partition_spec(shape: tuple[int, ...], axis: int | None, mesh: jax.sharding.Mesh) -> jax.P:
    if axis is None or not shape:
        return jax.P()
    if not -len(shape) <= axis < len(shape) or shape[axis] % mesh.size:
        raise ArgumentError(
            f"gd.parallel cannot split axis {axis} of an argument of shape {shape} evenly among {mesh.size} devices. "
            "Pad it, choose other devices=, or share it with None in in_axes."
        )
    return jax.P(*[None] * (axis % len(shape)), *mesh.axis_names)


def _concatenate_shards(parts: jax.Array) -> jax.Array:
    return jax.lax.collapse(parts, 0, 2)
