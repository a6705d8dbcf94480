"""What a step reports: its metrics, under their names in the history, and the values that must be finite."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.train.metrics.records import VALIDATION_PREFIX, WEIGHT_PREFIX
from gradice.variables.objects.variable import Variable


def reduce_runtime_checks(aux: Any) -> dict[str, jax.Array]:
    return {message: jnp.any(failed) for message, failed in aux.faults.items()}


def collect_reported_values(loss: jax.Array, aux: Any, *, summable: bool) -> dict[tuple[str, str | None], jax.Array]:
    """Each value by its name in the history and, if it must be finite, a description.

    With `summable`, they are in a form that can be averaged over batches, and that `weighted_means` then undoes.
    """
    metrics = {get_history_name(name, "metric"): value for name, value in aux.metrics.items()}
    for name, weight in aux.metric_weights.items() if summable else ():
        metrics[get_history_name(name, "metric")] *= weight
        metrics[WEIGHT_PREFIX + get_history_name(name, "metric")] = weight
    costs = {} if list(aux.costs) == ["loss"] else aux.costs
    return (
        {("loss", "the loss" if costs else "the cost 'loss'"): loss}
        | {(get_history_name(name, "cost"), f"the cost {name!r}"): value for name, value in costs.items()}
        | {(name, None): value for name, value in metrics.items()}
        | {(f"fit/{name}", f"the fit {name!r}"): value for name, value in aux.fits.items()}
    )


def get_history_name(name: str, kind: str, reserved: tuple[str, ...] = ("loss", "step")) -> str:
    """`name`, with a prefix if the history or the log gives it a meaning of its own."""
    return (
        f"{kind}/{name}"
        if name in reserved or name.startswith((VALIDATION_PREFIX, "fit/", "cost/", "metric/"))
        else name
    )


def collect_updated_values(before: Mapping[Variable, jax.Array], names: Mapping[Variable, str]) -> dict[str, jax.Array]:
    """The variables' values, to be checked. An entry that was infinite `before`, as in a mask, is left out."""
    return {
        f"the new value of {names[variable]!r}": jnp.where(jnp.isfinite(old), variable.value, 0)
        for variable, old in before.items()
        if variable in names and is_float(old)
    }
