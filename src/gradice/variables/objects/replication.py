"""One copy of each variable for each device."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.checks import as_devices
from gradice.core.transfer import copy_through_host
from gradice.variables.objects.random import RandomState
from gradice.variables.objects.variable import Variable, assign_all, mark_replicated


@contextlib.contextmanager
def replicate_variables(variables: Sequence[Variable], devices: Sequence[jax.Device] | None) -> Iterator[None]:
    """The context behind `VarCollection.replicate`."""
    devices = jax.local_devices() if devices is None else as_devices(devices)
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("device",)), jax.P("device"))
    final = [(variable, variable.value) for variable in variables]
    try:
        copies = [
            (variable, jax.device_put(_make_replicas(variable, len(devices)), sharding)) for variable in variables
        ]
        on_entry = [variable.value for variable in variables]  # by now, each random stream has moved on
        assign_all(copies, check=False)
        with mark_replicated(variables, len(devices)):
            yield
        final = [(variable, _reduce_replicas(variable, old)) for variable, old in zip(variables, on_entry, strict=True)]
    finally:
        assign_all(final, check=False)


def _make_replicas(variable: Variable, count: int) -> jax.Array:
    if isinstance(variable, RandomState):
        return variable.split(count)
    return jnp.broadcast_to(variable.value, (count, *variable.shape))


def _reduce_replicas(variable: Variable, old: jax.Array) -> jax.Array:
    """The one value that the copies leave, placed as `old` was."""
    if variable.reduce is None or isinstance(variable, RandomState):
        return old
    new = jnp.asarray(variable.reduce(variable.value), old.dtype)
    # An array that stayed committed to these devices would pin every later computation to them.
    return jax.device_put(new, old.sharding) if old.committed else copy_through_host(new)
