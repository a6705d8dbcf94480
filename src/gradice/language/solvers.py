"""A site of `gd.Argmax`: it draws the noisy scores, and the solver is applied to them afterwards.

So the score of the site is a function of its sample, and the solver is ordinary code, which a branch can skip.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.arrays import widen
from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.tracing import jaxprs
from gradice.core.tracing.location import enter_program, get_location, in_program
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.core.tracing.traced_functions import trace_closure
from gradice.distributions.structured.argmax import Argmax, NoisyScores, Solver, as_solution


@dataclass(frozen=True, eq=False)
class Solved(Marker):
    """Its operand is what the solver made of the latest sample of `site`. That becomes the site's value."""

    function = "sample"
    site: Marker


def mark_solution(name: str, argmax: Argmax, mark_site: Callable[[NoisyScores], tuple[Any, ...]]) -> tuple[Any, ...]:
    """The marker of a site, and its solution. `mark_site` returns the marker and the sample of an ordinary site."""
    in_branch, scores = get_location().in_branch, widen(argmax.scores)
    # An estimator may solve again after tracing, so its copy must not depend on the enclosing branch.
    with enter_program() if in_program() else contextlib.nullcontext():
        anywhere = _trace_solver(argmax.solver, scores)
        if jaxprs.has_statements(jax.make_jaxpr(anywhere)(scores).jaxpr):
            raise ArgumentError(
                f"The solver of site {name!r} must be a plain function of the scores, but it holds a gradice statement "
                "or a stateful black box. Make that call before the site, and let the solver close over its result."
            )
    here = _trace_solver(argmax.solver, scores) if in_branch else anywhere
    marker, noisy = mark_site(NoisyScores(jax.lax.stop_gradient(anywhere), scores, argmax.scale))
    message = (
        f"A derivative reached a value that the solver of site {name!r} closes over, where no estimator can follow it. "
        "Make that value a part of the scores, or apply jax.lax.stop_gradient to it."
    )
    solution = limit_order(here, 0, message)(noisy)
    return marker, *bind_marker(Solved(marker), [solution], [solution])


def _trace_solver(solver: Solver, scores: jax.Array) -> Solver:
    """`solver`, as a pytree whose leaves are the arrays that it closes over."""
    like = jax.ShapeDtypeStruct(scores.shape, scores.dtype)
    return trace_closure(lambda x: as_solution(solver(x)), like).function
