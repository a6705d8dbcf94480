"""The options that may change when a run is resumed: its data, and the optimiser's injected hyperparameters."""

from collections.abc import Collection, Mapping
from typing import Any

from gradice.core.errors import CheckpointError
from gradice.core.transfer import to_host
from gradice.variables.checkpoints.archive import StoredArray
from gradice.variables.objects.variable import Variable

_DATA_OPTIONS = {"examples": "the number of examples", "batch_size": "batch_size", "batches": "the loader's length"}


def find_hyperparameters(state: Mapping[str, Variable]) -> dict[str, Any]:
    """The constants that `optax.inject_hyperparams` keeps in an optimiser's state, as JSON values by name.

    A scheduled one is left out. Each step computes it again from the schedule, so its saved value has no effect.
    """
    scheduled = {name.rpartition(".")[0] for name in state if ".hyperparams_states." in name}
    result = {}
    for name, variable in state.items():
        owner, _, own_name = name.rpartition(".hyperparams.")
        # optax keeps a count beside them, which distinguishes them from a model's attribute of the same name.
        is_injected = ".state." in f".{owner}." and f"{owner}.count" in state
        if is_injected and f"{owner}.hyperparams_states.{own_name}" not in scheduled:
            result[name] = _as_json(variable.value)
    return result


def find_changed_hyperparameters(
    given: Mapping[str, Any], original: Mapping[str, Any], saved: Mapping[str, StoredArray]
) -> dict[str, Any]:
    """The values in `given` that differ from the `original` ones, with which the run was last started.

    The `saved` value of any other remains in effect, since a callback may have assigned it.
    """
    return {
        name: value
        for name, value in given.items()
        if value != (original[name] if name in original else _as_json(saved[name].read()))
    }


def check_same_data(
    saved: Mapping[str, int],
    earlier_checksums: Collection[int],
    given: Mapping[str, int],
    step: int,
    *,
    is_finished: bool,
) -> None:
    """Rejects data that differs from that of the run's checkpoint. The mappings are `Source.options` and a checksum.

    A finished run trains nothing, so it accepts no data, and the data of any earlier call of `fit`.
    """
    changed = (
        [] if is_finished else [name for name in _DATA_OPTIONS if name in saved and saved[name] != given.get(name)]
    )
    changes = [f"{_DATA_OPTIONS[name]} was {saved[name]} and is now {given.get(name, 'not set')}" for name in changed]
    if not changes and "checksum" in saved and "checksum" in given:
        accepted = {saved["checksum"], *(earlier_checksums if is_finished else ())}
        changes = [] if given["checksum"] in accepted else ["the arrays have different contents"]
    if changes:
        raise CheckpointError(
            f"The run in this directory was trained to step {step} on other data: {'; '.join(changes)}. To start a "
            f"new run, choose another directory. To continue this one on the new data, pass new_data=True to fit, with "
            f"steps above {step}."
        )


def _as_json(array: Any) -> Any:
    return to_host(array).real.astype(float).tolist()
