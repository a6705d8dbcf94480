"""Central differences of a program's value, with common random numbers.

They read no score and no derivative, and nothing is lifted, so they cannot share a fault with the gradient. The step is
2% of each parameter, or 0.02 for one that is zero.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError
from gradice.engine.build.keys import derive_seed
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.runtime_checks import apply_runtime_checks
from gradice.estimators.score_function.score import Score
from gradice.methods.compiler import make_plan
from gradice.programs.entry import make_entry_point

MAX_PARAMETER_COUNT = 64
_RELATIVE_STEP = 0.02


def make_difference_loss(program: Callable[..., Any]) -> Callable[..., jax.Array]:
    """A function like `gd.expectation(program)`, whose gradient is the central differences of its value."""

    def compute_loss(args: Any, kwargs: Any, key: jax.Array) -> jax.Array:
        plan = make_plan(program, args, kwargs, lambda *_: Score(), guard=False, lifts=False, key=key)
        traced = {slot: x for slot, x in plan.program.constants.items() if isinstance(x, jax.core.Tracer)}

        def compute_value(seed: jax.Array, *arrays: jax.Array) -> jax.Array:
            constants = {**plan.program.constants, **dict(zip(traced, arrays, strict=True))}
            moved = dataclasses.replace(plan, program=dataclasses.replace(plan.program, constants=constants))
            evaluation = Evaluation(moved, moved.execute(seed))
            return apply_runtime_checks(evaluation, sum(evaluation.compute_surrogates().values(), jnp.zeros(())))[0]

        with jax.numpy_dtype_promotion("standard"):
            return _differentiate_numerically(jax.jit(compute_value))(derive_seed(key), *traced.values())

    return make_entry_point(program, compute_loss)


def _differentiate_numerically(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    wrapped = jax.custom_jvp(function)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def compute_jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        moved = [i for i, x in enumerate(arrays) if is_float(x) and not isinstance(tangents[i], SymbolicZero)]
        if (count := sum(arrays[i].size for i in moved)) > MAX_PARAMETER_COUNT:
            raise EstimatorError(
                f"The only independent reference for this program is central differences, which take two runs for each "
                f"of its {count:,} parameters. Check at most {MAX_PARAMETER_COUNT}, with wrt= or a smaller model."
            )

        def compute_difference(index: int, entry: jax.Array) -> jax.Array:
            flat = arrays[index].ravel()
            step = _RELATIVE_STEP * jnp.where(flat[entry] == 0, 1, jnp.abs(flat[entry]))

            def evaluate_at(shift: jax.Array) -> jax.Array:
                shifted = flat.at[entry].add(shift).reshape(arrays[index].shape)
                return function(*arrays[:index], shifted, *arrays[index + 1 :])

            above, below = jax.vmap(evaluate_at)(jnp.stack([step, -step]))
            return (above - below) / (2 * step)

        value = function(*arrays)
        gradients = {
            i: jax.lax.map(functools.partial(compute_difference, i), jnp.arange(arrays[i].size)) for i in moved
        }
        terms = ((gradients[i] * tangents[i].ravel()).sum().astype(value.dtype) for i in moved)
        return value, sum(terms, jnp.zeros_like(value))

    return wrapped
