"""`gd.expectation`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from gradice.core.checks import as_count
from gradice.engine.plan import MAX_SAMPLES
from gradice.engine.surrogate.loss import estimate_loss
from gradice.lifting.credit.arrays import estimate_arrays
from gradice.methods.compiler import SOURCES, Source, find_source, make_plan
from gradice.programs.entry import get_program_name, make_entry_point
from gradice.programs.execution import check_has_cost, evaluate, write_variables
from gradice.programs.overrides import Estimators, Overrides
from gradice.programs.plated import compute_plate_weights, make_plated


def expectation(
    program: Callable[..., Any],
    *,
    num_samples: int | None = None,
    max_steps: int | None = None,
    estimators: Estimators = None,
    has_aux: bool = False,
    fit: bool = True,
    max_samples: int = MAX_SAMPLES,
) -> Callable[..., Any]:
    """Turns a function that samples into one whose value and derivatives estimate those of its expectation.

    The function may be ordinary JAX, with `jax.random`'s samplers, or use gradice's statements, or both. If it has no
    `gd.cost`, what it returns is its cost: a scalar, an array or a pytree of them.

    The result is compiled on its first call, and works under `jit`, `grad`, `jvp`, `hessian` and `vmap`, and inside
    another program. Arrays and Python floats among its arguments are traced, and other leaves are static.

    Args:
        program: The function.
        num_samples: How many independent runs to average. By default 4 if a sample must be scored, and otherwise 1.
        max_steps: The most iterations of a `jax.lax.while_loop` that samples.
        estimators: Overrides the program's choice: one estimator for all sites, or a dict by site name or glob. The
            last match wins.
        has_aux: Whether the result comes with an `Aux`. A function without `gd.cost` then returns a pair, and its
            second element is `aux.output`.
        fit: Whether the loss trains critics and control variates, and updates moving averages.
        max_samples: The most combinations of sample plates that one value may have.

    Returns:
        `loss(*args, key=None, **kwargs)`, which is called as `program` is. It returns an estimate of the expected sum
        of the costs, or of each returned array.
    """
    options = {
        "num_samples": None if num_samples is None else as_count(num_samples, "num_samples"),
        "max_steps": None if max_steps is None else as_count(max_steps, "max_steps"),
        "max_samples": as_count(max_samples, "max_samples"),
        "has_aux": has_aux,
    }
    overrides = Overrides(estimators)
    # A loss passed as the program keeps the options that this call leaves unset.
    loss = make_loss(program, overrides, fit=fit, reports=has_aux, **{name: x for name, x in options.items() if x})
    inner = find_source(program)
    SOURCES[loss] = Source(
        inner.function,
        lambda *site: overrides(*site) or inner.policy(*site),
        {**inner.options, **{name: x for name, x in options.items() if x}},
    )
    return loss


def make_loss(
    program: Callable[..., Any], overrides: Overrides, *, fit: bool, reports: bool, **options: Any
) -> Callable[..., Any]:
    """`expectation`, given fields of the compiler's `Options`. With `reports`, the loss also returns an `Aux`."""

    def loss(args: Any, kwargs: Any, key: jax.Array) -> Any:
        plan = make_plan(
            program, args, kwargs, overrides, keep_output=options.get("has_aux", False), key=key, **options
        )
        overrides.check_used(plan.program.sites)
        check_has_cost(plan.program, get_program_name(program))
        with evaluate(plan, key) as evaluation:
            if (returned := plan.program.returned) is None or returned.is_scalar:
                value, aux = estimate_loss(evaluation, fit=fit, differentiable_costs=reports)
            else:
                value, aux = estimate_arrays(evaluation, returned)
        write_variables(evaluation)
        if not options.get("has_aux"):
            return (value, aux) if reports else value
        weights = compute_plate_weights(evaluation)
        output = plan.traced.output.fill(make_plated(evaluation.values[slot], weights) for slot in plan.program.outputs)
        return value, dataclasses.replace(aux, output=output)

    return make_entry_point(program, loss)
