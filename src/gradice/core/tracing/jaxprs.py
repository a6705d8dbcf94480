"""What the engine needs to read and replay a jaxpr."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from gradice.core.errors import GradiceError
from gradice.core.tracing.markers import STATEMENT

Equation = core.JaxprEqn
Literal = core.Literal
as_function = core.jaxpr_as_fun

# So that the line of an equation is the user's, and not ours.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))


def apply_equation(equation: Equation, *inputs: Any) -> Sequence[Any]:
    """Binds the equation's primitive to new inputs."""
    primitive, mesh = equation.primitive, jax.sharding.get_abstract_mesh()
    # The equation's context has the mesh under which it was traced, but it may be applied inside a `shard_map`.
    here = jax.sharding.use_abstract_mesh(mesh) if mesh.manual_axes else contextlib.nullcontext()
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager, here:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def format_location(equation: Equation) -> str:
    """The file, line and function of the user's code that made the equation."""
    return source_info_util.summarize(equation.source_info)


def get_file_and_line(equation: Equation) -> tuple[str, int]:
    """The file name and line number of the user's code that made `equation`, for `warnings.warn_explicit`."""
    match = re.match(r"(.*?):(\d+)(:\d+)? \(", format_location(equation))
    return (match[1], int(match[2])) if match else ("<unknown>", 0)


@contextlib.contextmanager
def annotate_error(equation: Equation | None) -> Iterator[None]:
    """Adds the user's source line to a `GradiceError` raised in the block, since tracing has lost that frame."""
    try:
        yield
    except GradiceError as error:
        if equation is not None:
            error.add_note(f"In {_format_label(equation)} at {format_location(equation)}")
        raise


def _format_label(equation: Equation) -> str:
    """The statement that the equation marks, or the name of the compiled function or primitive that it calls."""
    if "marker" in equation.params:
        return str(equation.params["marker"])
    return f"`{equation.params['name'] if equation.primitive.name == 'jit' else equation.primitive.name}`"


def has_statements(code: Any) -> bool:
    """Whether a jaxpr or an equation holds a marker, at any depth."""
    return STATEMENT in code.effects


def get_callee(equation: Equation) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr and constants of a call that may be replaced by its body.

    A `jax.checkpoint` keeps its meaning unless it holds a statement.
    """
    name = equation.primitive.name
    if name == "jit" or (name in ("remat2", "checkpoint") and has_statements(equation)):
        return equation.params["jaxpr"], equation.params["jaxpr"].consts
    return None


def get_bodies(equation: Equation) -> list[Any]:
    """The jaxprs inside an equation: its branches, or its loop's body."""
    return list(core.jaxprs_in_params(equation.params))


def find_used_inputs(jaxpr: Any, output: int | None = None) -> list[bool]:
    """For each argument of `jaxpr`, whether the output at that position, or by default any output, reads it."""
    used = partial_eval.dce_jaxpr(jaxpr, [output in (None, i) for i in range(len(jaxpr.outvars))])[1]
    return used[len(used) - len(jaxpr.invars) :]


def iter_live_equations(jaxpr: Any) -> Iterator[Equation]:
    """The equations, at any depth, that the outputs of `jaxpr` need."""
    for equation in partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns:
        yield equation
        for body in get_bodies(equation):
            yield from iter_live_equations(body)


def is_user_code(jaxpr: Any) -> bool:
    """Whether the jaxpr was traced from a function outside JAX, whose equations then have lines of their own."""
    return not (jaxpr.debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep)
