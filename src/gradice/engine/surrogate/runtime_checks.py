"""Evaluates a program's runtime checks, and makes the loss NaN if one fails."""

import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp

from gradice.core.primitives.runtime_checks import report_check
from gradice.engine.ir.program import RuntimeCheck
from gradice.engine.runtime.tensors import Tensor, map_pointwise
from gradice.engine.surrogate.downstream import compute_downstream_costs
from gradice.engine.surrogate.evaluation import Evaluation


def apply_runtime_checks(evaluation: Evaluation, loss: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The loss, which is NaN with all its derivatives if a check fails, and by message whether each check failed."""
    checks = evaluation.plan.program.checks
    failures = find_failures(evaluation, [check for check in checks if not check.explains_nan])
    for method in evaluation.plan.methods:
        failures |= method.run_checks(evaluation)
    if failures:
        failed = _any(report_check(flag, message) for message, flag in failures.items())
        loss *= jnp.where(failed, jnp.nan, 1.0)
    for check in checks:
        if check.explains_nan:
            flag = jnp.any(evaluation.values[check.flag].array) & jnp.isnan(loss)
            failures[check.message] = failures.get(check.message, False) | flag
    return loss, failures


def find_failures(evaluation: Evaluation, checks: list[RuntimeCheck]) -> dict[str, jax.Array]:
    """By message, whether each check failed. A site's check counts only if an active cost depends on the sample."""
    costs = evaluation.plan.program.costs
    always = {
        dep.site for cost in costs if cost.weight is None and cost.when is None for dep in evaluation.reach(cost).deps
    }
    reached = {dep.site for cost in costs for dep in evaluation.reach(cost).deps}
    flags = {check: evaluation.values[check.flag] for check in checks if check.site is None or check.site in reached}
    failures = {check: jnp.any(flag.array) for check, flag in flags.items()}
    if conditional := [check for check in flags if check.site is not None and check.site not in always]:
        exact = functools.partial(_reaches_active_cost, evaluation, {check: flags[check] for check in conditional})
        upper_bounds = [failures[check] for check in conditional]
        failures.update(zip(conditional, jax.lax.cond(_any(upper_bounds), exact, lambda: upper_bounds), strict=True))
    by_message: dict[str, jax.Array] = {}
    for check, flag in failures.items():
        by_message[check.message] = by_message[check.message] | flag if check.message in by_message else flag
    return by_message


def _reaches_active_cost(evaluation: Evaluation, flags: Mapping[RuntimeCheck, Tensor]) -> list[jax.Array]:
    """Whether each flag is true for a sample that reaches a cost in a batch element where that cost is active."""
    evaluation = Evaluation(evaluation.plan, evaluation.values)  # its caches must not outlive this branch
    on = {}
    for cost in evaluation.plan.program.costs:
        switch = cost.weight if cost.weight is not None else cost.when
        on[cost] = Tensor(1.0) if switch is None else evaluation.read_result(switch, cost.value).map(jnp.abs)
    reached = compute_downstream_costs(
        evaluation, on, sorted({check.site for check in flags if check.site is not None})
    )
    return [
        jnp.any(map_pointwise(lambda flag, count: flag & (count != 0), flag, reached[check.site]).array)  # type: ignore[index]
        for check, flag in flags.items()
    ]


def _any(flags: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags)
