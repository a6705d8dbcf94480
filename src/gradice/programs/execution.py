"""Executes a plan for one of the public entry points, and assigns the variables that its program writes."""

import contextlib
from collections.abc import Iterator, Mapping

import jax

from gradice.core.arrays import is_float, widen
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.primitives.derivatives import inner_estimate
from gradice.core.tracing.location import in_program
from gradice.engine.build.keys import derive_seed
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.plan import Plan
from gradice.engine.runtime.tensors import Tensor, lift
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.language.inner_expectation import mark_inner_score
from gradice.programs.inner_expectation import add_outer_site
from gradice.variables.objects.variable import Variable, default_reduce


@contextlib.contextmanager
def evaluate(plan: Plan, key: jax.Array, offsets: Mapping[Slot, Tensor] | None = None) -> Iterator[Evaluation]:
    """Executes the plan, for a block that reads the result. Inside another program, the samples become a site of it."""
    with jax.numpy_dtype_promotion("standard"):
        if not in_program():
            yield Evaluation(plan, plan.execute(derive_seed(key), offsets))
            return
        with inner_estimate(True):
            marker, bits = add_outer_site(plan.program, [*plan.program.constants.values(), key])
            evaluation = Evaluation(plan, plan.execute(derive_seed(key) ^ bits, offsets))
            mark_inner_score(marker, evaluation.sum_scores())
            yield evaluation


def check_has_cost(program: Program, name: str) -> None:
    if not program.costs:
        raise GradiceError(
            f"The program {name} has no cost. Return one, or add gd.cost(name, value). "
            "To run a program for its output, use gd.run."
        )


def check_is_scalar(program: Program, caller: str) -> None:
    if program.returned is not None and program.costs and not program.returned.is_scalar:
        shapes = jax.tree.unflatten(program.returned.structure, [list(x.shape) for x in program.returned.arrays])
        raise ArgumentError(
            f"{caller} needs one scalar cost, but the function returns arrays of shape {shapes}. Return their sum."
        )


def write_variables(evaluation: Evaluation) -> None:
    for variable, slot in zip(evaluation.plan.traced.writes, evaluation.plan.program.writes, strict=True):
        variable.assign(_reduce_write(evaluation, variable, slot), check=False)


def _reduce_write(evaluation: Evaluation, variable: Variable, slot: Slot) -> jax.Array:
    """One value from those of all rows and samples. Samples are averaged, whatever the variable's `reduce`."""
    value = evaluation.values[slot].map(jax.lax.stop_gradient)
    if not value.axes:
        return value.array
    if variable.reduce is None:
        return variable.value
    floats = is_float(value.array)
    for axis in reversed(value.axes):
        if axis.kind == "data" and not (floats and variable.reduce is default_reduce):
            value = lift(variable.reduce, value.join(axis))
        elif not floats:
            value = lift(lambda samples: samples[0], value.join(axis))
    if not floats:
        return value.array
    return evaluation.mean(value, evaluation.analysis.reach([slot]), widen(variable.value)).astype(value.array.dtype)
