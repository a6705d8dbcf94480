"""A program's loss on one batch, with the count of rows that a trainer needs to combine batches."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.context import Context, takes_context
from gradice.core.errors import ArgumentError, PlateError
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import Sampled
from gradice.engine.ir.steps import Split, Step, get_sources
from gradice.engine.plan import Plan
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.loss import Aux, estimate_loss
from gradice.estimators.base import Estimator
from gradice.methods.compiler import find_source, make_plan
from gradice.methods.muprop.coefficient import GainTracker
from gradice.programs.entry import get_program_name
from gradice.programs.execution import check_has_cost, check_is_scalar, evaluate, write_variables
from gradice.programs.overrides import Overrides
from gradice.variables.objects.module import is_stateful, iterate_named_variables
from gradice.variables.staging.compilation import stage_function


def make_batch_loss(
    program: Callable[..., Any],
    *,
    estimators: Mapping[str, Estimator] | None = None,
    true_draws: bool = False,
    is_part: bool = False,
    tracker: GainTracker | None = None,
    on_trace: Callable[[Program], None] = lambda _: None,
) -> Callable[..., tuple[jax.Array, tuple[Aux, jax.Array]]]:
    """Makes `f(model, batch, *, key, context) -> (loss, (aux, rows))`.

    `rows` counts the active rows of the outermost data plate fed from `batch`, or is the batch's length if none is.
    With `true_draws` each site makes one true sample, whatever its estimator. With `is_part` the batch is a part of
    one, and the losses of the parts will be averaged. `on_trace` is shown the program's IR whenever that is built.
    """
    overrides = Overrides(None if true_draws else estimators)
    policy = (lambda *_: Sampled()) if true_draws else overrides

    def loss(model: Any, batch: Any, *, key: jax.Array, context: Context) -> tuple[jax.Array, tuple[Aux, jax.Array]]:
        kwargs = {"context": context} if takes_context(find_source(program).function, (model, batch)) else {}
        options: dict[str, Any] = {
            "guard": not true_draws,
            "lifts": not true_draws,
            "has_data": True,
            "tracker": tracker,
        }
        plan = make_plan(program, (model, batch), kwargs, policy, **options)
        overrides.check_used(plan.program.sites)
        check_has_cost(plan.program, get_program_name(program))
        check_is_scalar(plan.program, "A Trainer")
        if not true_draws:
            _check_reads(plan, model, get_program_name(program))
        on_trace(plan.program)
        axis = _find_batch_plate(plan.program, batch)
        if is_part and axis is not None and axis.has_explicit_weights:
            raise PlateError(
                f"Plate {axis.name!r} has weights=, which cannot be divided among the parts of accumulate=. "
                "Make the weights a column of the plate's data, and give each cost its row's with weight=."
            )
        with evaluate(plan, key) as evaluation:
            value, aux = estimate_loss(evaluation, fit=not true_draws)
        write_variables(evaluation)
        return value, (aux, jnp.asarray(_count_active_rows(evaluation, axis, batch), jnp.float32))

    return stage_function(loss, inline=True)


def _check_reads(plan: Plan, model: Any, name: str) -> None:
    own = [
        *(variable._target for _, variable in iterate_named_variables(model)),
        *jax.tree.leaves(model, is_leaf=is_stateful),
    ]
    if set(map(id, own)).isdisjoint(map(id, [*plan.traced.reads, *plan.traced.inputs])):
        raise ArgumentError(
            f"The program {name} reads nothing of the trainer's model, so it would train nothing. "
            "Use its first argument, and not another model that it closes over."
        )


def _find_batch_plate(program: Program, batch: Any) -> Axis | None:
    """The outermost data plate that is fed from `batch`."""
    arrays = jax.tree.leaves(batch)
    is_from_batch: dict[Slot, bool] = {
        slot: any(x is array for array in arrays) for slot, x in program.constants.items()
    }

    def transfer(step: Step) -> list[bool]:
        return [any(is_from_batch.get(slot) for slot in get_sources(step))] * len(step.outputs)

    propagate_facts(program.steps, is_from_batch, transfer)
    splits = (step for step in program.steps if isinstance(step, Split) and is_from_batch[step.outputs[0]])
    plates = {step.axis for step in splits if step.axis.kind == "data"} - {block.particles for block in program.filters}
    return min(plates, key=lambda a: a.order, default=None)


def _count_active_rows(evaluation: Evaluation, axis: Axis | None, batch: Any) -> Any:
    if axis is None:
        return next(map(len, jax.tree.leaves(batch)), 1)
    if (mask := evaluation.plan.program.axes[axis].mask) is None:
        return axis.size
    active = evaluation.values[mask].map(lambda active: active.astype(jnp.float32)).reduce([axis])
    return evaluation.mean(active, evaluation.analysis.reach([mask]))
