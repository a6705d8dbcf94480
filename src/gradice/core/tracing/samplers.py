"""Recognizes the equations that `jax.random`'s samplers and some of JAX's other functions leave in a jaxpr.

This depends on JAX's internal function names. A sampler that is no longer recognized leaves plain random bits, which
lifting rejects wherever they matter. `tests/core/test_samplers.py` names what has changed.
"""

import os
from collections.abc import Iterator
from typing import Any

import jax

from gradice.core.tracing.jaxprs import Equation, get_bodies

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep

CONTINUOUS_SAMPLERS = ("uniform", "normal", "exponential", "gumbel", "laplace", "logistic", "cauchy", "gamma")
DISCRETE_SAMPLERS = ("bernoulli", "poisson", "geometric", "randint", "shuffle")
SEARCHES = ("searchsorted", "digitize")
_JIT_NAMES = {f"_{name}": name for name in (*CONTINUOUS_SAMPLERS, *DISCRETE_SAMPLERS)} | {
    name: name for name in SEARCHES
}


def identify_call(equation: Equation) -> str | None:
    """For a `jit` equation that is one of the functions above, its name. A sampler's first operand is its key."""
    if equation.primitive.name != "jit" or (name := _JIT_NAMES.get(equation.params["name"])) is None:
        return None
    return name if (equation.params["jaxpr"].debug_info.func_filename or "").startswith(_JAX_DIRECTORY) else None


def is_inlined_from(equation: Equation, name: str) -> bool:
    """Whether the equation is a part of JAX's function `name`, such as `binomial`, which leaves no `jit` equation."""
    return any(code.co_name == name for code in iter_frames(equation) if code.co_filename.startswith(_JAX_DIRECTORY))


def iter_frames(equation: Equation) -> Iterator[Any]:
    """The code objects on the stack when the equation was traced, innermost first."""
    traceback = equation.source_info.traceback
    return iter(() if traceback is None else traceback.raw_frames()[0])


def iter_equations(jaxpr: Any) -> Iterator[Equation]:
    """The equations of a jaxpr at any depth, and in the bodies of markers. A shared body is visited once."""
    pending, visited = [jaxpr], {id(jaxpr)}
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            marker = equation.params.get("marker")
            for body in (*get_bodies(equation), *getattr(marker, "bodies", ()), getattr(marker, "body", None)):
                if body is not None and id(body) not in visited:
                    visited.add(id(body))
                    pending.append(body)
