"""Several updates on the samples of one run of the program, as in PPO."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.core.context import Context, takes_context
from gradice.core.errors import ArgumentError, PlateError
from gradice.engine.surrogate.loss import Aux
from gradice.methods.compiler import find_source
from gradice.methods.replay.record import Record
from gradice.programs.record import record, replay
from gradice.train.data.repeat import repeat_action, run_unless
from gradice.train.loop import StepResult
from gradice.train.metrics.reporting import collect_reported_values, collect_updated_values, reduce_runtime_checks
from gradice.train.step.checks import Check, Checks
from gradice.train.step.steps import ProgramSteps
from gradice.transforms.grad import value_and_grad
from gradice.variables.staging.capture import watch_writes

UPDATES = "reuse/updates"
_RATIO_METRICS = ("kl", "clipped", "ess", "log_ratio")
_SHUFFLE_STREAM = 2**31 - 4  # folded into the step's key, like the numbers in loop.py


@dataclass(frozen=True)
class Reuse:
    """Makes each step of a `Trainer` record the program's samples once, and then make several updates on them.

    Args:
        epochs: The number of passes over the record.
        minibatches: The number of updates in a pass. Each pass shuffles the rows of the outermost data plate, and
            partitions them. If they do not divide evenly, the last minibatch is padded with rows of the first. There
            are never more minibatches than rows.
        target_kl: Ends a record's updates once the policy has moved this far. Before each update but the first, the
            divergence from the recorded policy is estimated at each site, on that update's rows. If one is above
            `target_kl`, that update and the rest are left out.

    Example:
        ```python
        gd.Trainer(rollout, agent, optax.adam(3e-4), reuse=gd.Reuse(epochs=4, minibatches=4)).fit(steps=500)
        ```
    """

    epochs: int
    minibatches: int = 1
    _: KW_ONLY
    target_kl: float | None = None

    def __post_init__(self) -> None:
        as_count(self.epochs, "Reuse's epochs")
        as_count(self.minibatches, "Reuse's minibatches")
        limit = self.target_kl
        if limit is not None and (
            isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0
        ):
            raise ArgumentError(f"Reuse's target_kl must be a positive number or None, not {limit!r}.")


class ReusingSteps(ProgramSteps):
    """The steps of a trainer with `reuse=`. It validates as any other does."""

    def __init__(self, reuse: Reuse, *args: Any) -> None:
        if not isinstance(reuse, Reuse):
            raise ArgumentError(f"reuse must be a gd.Reuse, such as gd.Reuse(epochs=4), not {reuse!r}.")
        super().__init__(*args)
        if self._parts > 1:
            raise ArgumentError(
                "accumulate= does not work with reuse=, which records the whole batch at once. To differentiate fewer "
                "rows at a time, raise Reuse's minibatches. To add up the gradients of several, use optax.MultiSteps."
            )
        self._reuse = reuse
        self._names: dict[Any, str] = {weight: name for name, weight in self._weights.items()}
        self._names |= {variable: f"optimizer.state.{name}" for name, variable in self._optimizer.state.items()}

    def update(self, batch: Any, context: Context, key: jax.Array) -> StepResult:
        """Makes one record and all its updates. If any check fails, the loop undoes all of them."""
        self._trace_for_inspection(batch, context, key)
        batch, program, model = self._shard_batch(batch, context, key), self.get_program(batch), self._model
        kwargs = {"context": context} if takes_context(find_source(program).function, (model.value, batch)) else {}
        recorded = record(program, self._estimators)(model.value, batch, key=key, **kwargs)
        initial_metrics, checks = _collect_metrics_and_checks(
            sum(jnp.asarray(cost, float) for cost in recorded.aux.costs.values()), recorded.aux
        )
        if UPDATES in initial_metrics:
            raise ArgumentError(f"With reuse=, the trainer records {UPDATES!r} itself. Rename that cost or metric.")
        replayed = replay(program, self._estimators, has_aux=True)

        def loss(_: Any, minibatch: Record) -> Any:
            try:
                return replayed(model.value, batch, record=minibatch, **kwargs)
            except PlateError as error:
                if minibatch is not recorded:
                    error.add_note(
                        "The trainer takes rows of the record to make minibatches. Try Reuse(minibatches=1)."
                    )
                raise

        means, update_checks = self._run_updates(
            loss, recorded, jax.random.fold_in(key, _SHUFFLE_STREAM), skip=checks.failed.any()
        )
        return StepResult(initial_metrics | means, checks + update_checks)

    def _run_updates(
        self, loss: Any, recorded: Record, key: jax.Array, skip: jax.Array
    ) -> tuple[dict[str, Any], Checks]:
        """Makes the updates. Returns the means of what they measured, and their checks."""
        count, rows = self._make_minibatches(recorded.size, key)
        names: list[str] = []
        check_names: list[Check] = []

        def run_update(i: jax.Array) -> list[jax.Array]:
            minibatch = recorded if rows is None else recorded.take(self._devices.shard_rows(rows[i]))
            (value, aux), grads = value_and_grad(loss, has_aux=True)(self._weights, minibatch)
            exceeds_target = self._exceeds_target_kl(_select_site_metrics("kl", aux, recorded)) & (i > 0)
            ratios = {
                name: x for kind in _RATIO_METRICS for name, x in _select_site_metrics(kind, aux, recorded).items()
            }
            measured, checks = _collect_metrics_and_checks(value, replace(aux, metrics=ratios))
            optional_args = {"value": value, "value_fn": _reject_line_search}
            stop = exceeds_target | checks.failed.any()
            run_unless(stop, lambda: self._optimizer._update(self._devices.shard_state(grads), {}, optional_args))
            names[:] = (name for name in measured if name in ratios or name.startswith("fit/"))
            check_names[:] = checks.names
            values = jnp.stack([jnp.asarray(x, float) for x in (*(measured[name] for name in names), 1)])
            return [~stop, jnp.where(stop, 0, values), checks.failed & ~exceeds_target]

        with watch_writes() as before:
            sums, failed = repeat_action(run_update, jnp.where(skip, 0, count))
        # A gradient that is not finite propagates to what it updates, so one final check replaces one per update.
        # Non-finite weights also make the next loss non-finite, which is then not reported as the cause.
        state = Checks.create(collect_updated_values(before, self._names), {})
        checks = state + Checks(failed & ~state.failed.any(), tuple(check_names))
        return dict(zip(names, sums[:-1] / sums[-1], strict=True)) | {UPDATES: sums[-1]}, checks

    def _make_minibatches(self, size: int | None, key: jax.Array) -> tuple[int, jax.Array | None]:
        """The number of updates, and the rows of each. `None` stands for all the rows, in order."""
        epochs, minibatches = self._reuse.epochs, self._reuse.minibatches
        if minibatches == 1:
            return epochs, None
        if size is None:
            raise ArgumentError(
                f"Reuse(minibatches={minibatches}) splits the rows of the program's outermost data plate, and it has "
                "none. Put its examples or environments in a gd.plate, or leave minibatches at 1."
            )
        minibatches = min(minibatches, size)
        length = math.ceil(size / minibatches)
        orders = jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, epochs))
        filled = jnp.concatenate([orders, orders[:, : minibatches * length - size]], axis=1)
        return epochs * minibatches, filled.reshape(-1, length)

    def _exceeds_target_kl(self, divergences: Mapping[str, jax.Array]) -> jax.Array:
        if (target := self._reuse.target_kl) is None:
            return jnp.zeros((), bool)
        if not divergences:
            raise ArgumentError(
                "Reuse's target_kl measures how far the distribution of a site with gd.Score or gd.PPO has moved, and "
                "this program has no such site. Leave target_kl out."
            )
        return jnp.array([divergence > float(target) for divergence in divergences.values()]).any()


def _collect_metrics_and_checks(loss: Any, aux: Aux) -> tuple[dict[str, jax.Array], Checks]:
    """The values of a record or a replay, by their names in the history, and the checks on them."""
    values = collect_reported_values(loss, aux, summable=False)
    finite = {label: value for (_, label), value in values.items() if label}
    return {name: value for (name, _), value in values.items()}, Checks.create(finite, reduce_runtime_checks(aux))


def _select_site_metrics(kind: str, replayed: Aux, recorded: Record) -> dict[str, jax.Array]:
    """One of the `_RATIO_METRICS`, for each site that has it."""
    names = (f"{site}/{kind}" for site in recorded.values)
    return {name: replayed.metrics[name] for name in names if name in replayed.metrics}


def _reject_line_search(params: Any) -> NoReturn:
    raise ArgumentError(
        "The optimiser has a line search, which does not work with reuse=. Use one without, such as optax.adam."
    )
