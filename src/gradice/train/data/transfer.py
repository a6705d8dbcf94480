"""Moves a run's variables between the devices that train them and the user's code."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping

import jax

from gradice.core.arrays import is_key
from gradice.core.text import format_names, format_type
from gradice.train.devices import Placement
from gradice.train.multihost import Multihost
from gradice.variables.objects.variable import Variable, assign_all

DIFFERENT_WEIGHTS_MESSAGE = "The processes have different weights. Make the model from one seed."
_LARGE_BYTES = 2**24  # an array of this size that cannot be split causes a warning


class VariableTransfer:
    """Transfers the arrays of a run's variables to and from its devices, during one call of `fit`.

    Args:
        devices: The placement of the run.
        state: The variables that a step may write. Training has its own copies of their arrays, which it donates.
        borrowed: Variables that a step only reads, such as the frozen base of a model with adapters. They may be
            large, so they are sent to the devices once, and on a single device they are never copied.
    """

    def __init__(self, devices: Placement, state: Collection[Variable], borrowed: Collection[Variable]) -> None:
        self._devices, self._state, self._borrowed = devices, state, borrowed
        self._sent: dict[Variable, tuple[jax.Array, jax.Array]] = {}  # the user's array, and that on the devices

    def to_devices(self) -> None:
        self._assign(self._devices.copy_for_training(self._read_values()))
        for variable in self._borrowed:
            if variable not in self._sent or self._sent[variable][0] is not variable.value:
                self._sent[variable] = variable.value, self._devices.share(variable.value)
        assign_all(((variable, shared) for variable, (_, shared) in self._sent.items()), check=False)

    def to_user(self) -> None:
        """Gives the variables ordinary arrays, which stay valid."""
        self._assign(map(self._devices.convert_for_user, self._read_values()))
        assign_all(((v, own) for v, (own, shared) in self._sent.items() if v.value is shared), check=False)

    def _read_values(self) -> Iterator[jax.Array]:
        return (variable.value for variable in self._state)

    def _assign(self, values: Iterable[jax.Array]) -> None:
        """One at a time, so that each old array can be freed before the next copy is made."""
        for variable, value in zip(self._state, values, strict=True):
            variable.assign(value, check=False)


def shard_variables(variables: Mapping[str, Variable], devices: Placement) -> None:
    """With `shard=True`, permanently shards the variables' arrays, which frees the unsharded ones."""
    if not devices.splits_state:
        return
    Multihost(devices).require_same([variable.value for variable in variables.values()], DIFFERENT_WEIGHTS_MESSAGE)
    for variable in variables.values():
        variable.assign(devices.convert_for_user(variable.value), check=False)
    values = {name: variable.value for name, variable in variables.items() if not is_key(variable.value)}
    if unsharded := [name for name, x in values.items() if x.is_fully_replicated and x.nbytes >= _LARGE_BYTES]:
        warnings.warn(
            "shard=True cannot split "
            f"{format_names(unsharded, lambda name: f'{name!r} ({format_type(values[name])})')}, so each device stores "
            f"a full copy. An array needs an axis whose length is a multiple of {devices.count}, the "
            "number of devices.",
            stacklevel=3,
        )
