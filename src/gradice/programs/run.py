"""`gd.run`: the program itself, with one true sample at each site."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import is_float
from gradice.core.errors import ArgumentError
from gradice.core.primitives.runtime_checks import raise_if
from gradice.distributions.base import Distribution
from gradice.engine.ir.statements import Binding, Mode, Sampled, Substituted
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.runtime_checks import find_failures
from gradice.methods.compiler import make_plan
from gradice.programs.entry import make_entry_point
from gradice.programs.execution import evaluate, write_variables
from gradice.programs.overrides import make_unknown_site_error
from gradice.programs.plated import to_program_order


def run(
    program: Callable[..., Any], *, greedy: bool = False, values: Mapping[str, ArrayLike] | None = None
) -> Callable[..., Any]:
    """Turns a program into a function that returns its output, for predictions and rollouts.

    Estimators and `gd.marginalize` are ignored, and no cost is needed.

    Args:
        program: A function that may call `gd.sample`.
        greedy: Whether each site takes its distribution's mode, and not a sample.
        values: Fixes sites, by name. A value has the shape of one sample, or has the site's data plates and scans as
            leading axes, outermost first.

    Returns:
        `f(*args, key=None, **kwargs)`. Each array of its result has a leading axis for each data plate it varies over.
    """
    if not isinstance(values, Mapping | None):
        raise ArgumentError(f'values must be a dict such as {{"z": array}}, not {type(values).__name__}.')
    given = dict(values or {})

    def policy(name: str, distribution: Distribution) -> Binding:
        return Substituted(given[name]) if name in given else Mode() if greedy else Sampled()

    def output(args: Any, kwargs: Any, key: jax.Array) -> Any:
        options = {"keep_output": True, "is_estimated": False, "lifts": greedy or bool(given), "key": key}
        plan = make_plan(program, args, kwargs, policy, guard=False, **options)
        sites = plan.program.sites
        for name in given.keys() - {site.name for site in sites}:
            raise make_unknown_site_error("values", name, [site.name for site in sites])
        with evaluate(plan, key) as evaluation:
            write_variables(evaluation)
        arrays = [to_program_order(evaluation.values[slot])[0] for slot in plan.program.outputs]
        if checks := find_fatal_checks(evaluation):  # for `jax.export`, which cannot raise
            failed = jnp.stack([flag for _, flag in checks]).any()
            arrays = [jnp.where(failed, jnp.nan, x) if is_float(x) else x for x in arrays]
        return plan.traced.output.fill(arrays), checks

    return raise_on_failure(make_entry_point(program, output))


def find_fatal_checks(evaluation: Evaluation) -> list[tuple[str, jax.Array]]:
    """The runtime checks that invalidate a result, each with whether it failed.

    A site's check counts where it would make the loss NaN. If no cost depends on the site, it counts if a result does.
    """
    program = evaluation.plan.program
    with_cost = {dep.site for cost in program.costs for dep in evaluation.reach(cost).deps}
    with_result = {dep.site for dep in evaluation.analysis.of([*program.outputs, *program.writes]).deps}
    checks = [
        check if check.site in with_cost else dataclasses.replace(check, site=None)
        for check in program.checks
        if not check.explains_nan and (check.site is None or check.site in with_result or program.blocks)
    ]
    return list(find_failures(evaluation, checks).items())


def raise_on_failure(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that returns a result and its `find_fatal_checks`, one that returns the result or raises."""

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        result, flags = compiled(*args, **kwargs)
        for message, flag, *index in flags:
            raise_if(flag, message, *index)
        return result

    return call
