"""What `expectation`, `run` and `trace` share: the calling convention, and compiling once."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from gradice.core.arrays import is_key, is_single_key
from gradice.core.checks import as_key
from gradice.core.context import Context, takes_context
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.tracing.location import bypass_trace_cache
from gradice.language import keys
from gradice.methods.compiler import find_source
from gradice.variables.staging.closure_snapshot import ClosureSnapshot
from gradice.variables.staging.compilation import stage_function
from gradice.variables.staging.recompilation import make_recompilation_counter


def make_entry_point(
    program: Any, body: Callable[[tuple[Any, ...], dict[str, Any], jax.Array], Any]
) -> Callable[..., Any]:
    """Makes `f(*args, key=None, **kwargs)`, which calls `body(args, kwargs, key)` compiled."""
    if not callable(program):
        raise ArgumentError(f"A program is a function, but got {type(program).__name__}. Pass it without calling it.")
    snapshot, is_retrace = ClosureSnapshot(), False

    @functools.wraps(body)
    def trace_body(args: tuple[Any, ...], kwargs: dict[str, Any], key: jax.Array) -> Any:
        nonlocal snapshot
        # A helper under jax.jit would otherwise reuse a trace that contains the old values.
        with bypass_trace_cache() if is_retrace else contextlib.nullcontext():
            output = body(args, kwargs, key)
        snapshot = ClosureSnapshot(program)
        return output

    compiled = stage_function(
        trace_body, inline=True, on_first_compile=make_recompilation_counter(program, _describe_options(body, program))
    )
    has_context = takes_context(find_source(program).function)

    def call(*args: Any, key: Any = None, **kwargs: Any) -> Any:
        nonlocal compiled, is_retrace
        if snapshot.has_changed():
            compiled, is_retrace = stage_function(trace_body, inline=True), True
        if has_context:
            kwargs = add_default_context(program, args, kwargs)
        return compiled(args, kwargs, _find_key(args, kwargs) if key is None else as_key(key))

    vars(call)["_program"] = program  # for the snapshot of another program that calls this one
    call.__name__ = call.__qualname__ = get_program_name(program)
    call.__doc__ = getattr(program, "__doc__", None)
    return call


def _find_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> jax.Array:
    """The seed of a call without `key=`: the first argument that is one key, or else a fresh key."""
    if (key := next(filter(is_single_key, (*args, *kwargs.values())), None)) is not None:
        return as_key(key)
    try:
        return keys.key()
    except GradiceError:  # the default stream cannot advance under JAX's own transforms
        leaves = jax.tree.leaves((args, kwargs))
        if (key := next((x for x in leaves if is_key(x) and x.size), None)) is None:
            raise
        return key.ravel()[0]


def _describe_options(body: Any, program: Any) -> str:
    """The structure of the options that `body` closes over. A loop over estimators differs in it, and must compile."""
    options = [value for value in inspect.getclosurevars(body).nonlocals.values() if value is not program]
    return str(jax.tree.structure([getattr(option, "__dict__", option) for option in options]))


def add_default_context(program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"context": Context(), **kwargs} if takes_context(find_source(program).function, args) else kwargs


def get_program_name(program: Any) -> str:
    return getattr(program, "__name__", type(program).__name__)
