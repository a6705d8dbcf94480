"""The update and the evaluation that a user gives `Trainer.from_step`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.context import Context
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import is_traced
from gradice.train.data.batches import get_batch_size
from gradice.train.loop import Step, StepResult
from gradice.train.metrics.reporting import collect_updated_values, get_history_name
from gradice.train.step.checks import Checks
from gradice.variables.objects.variable import Variable
from gradice.variables.staging.capture import watch_writes


def wrap_user_update(step: Callable[[Any, Context], Any], names: Mapping[Variable, str]) -> Step:
    """The trainer cannot see this step's gradients, so it checks what the step returns and what it writes."""

    def update(batch: Any, context: Context, key: jax.Array) -> StepResult:
        with watch_writes() as before:
            metrics = _as_metrics(step(batch, context))
        finite = {f"the metric {name!r}": value for name, value in metrics.items()}
        return StepResult(metrics, Checks.create(finite | collect_updated_values(before, names), {}))

    return update


def wrap_user_evaluation(evaluate: Callable[[Any, Context], Any]) -> Step:
    return lambda batch, context, _: StepResult(
        _as_metrics(evaluate(batch, context)), Checks.create({}, {}), get_batch_size(batch)
    )


def _as_metrics(output: Any) -> dict[str, Any]:
    metrics = output if isinstance(output, Mapping) else {} if output is None else {"loss": output}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise ArgumentError(f"A step must return a dict of scalars by name, and {name!r} is not a string.")
        if not ((is_traced(value) or isinstance(value, int)) and jnp.ndim(value) == 0):
            description = f"has shape {value.shape}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
            raise ArgumentError(f"A step must return a dict of scalars by name, but {name!r} {description}.")
    return {get_history_name(name, "metric", reserved=("step",)): value for name, value in metrics.items()}
