"""Pass 1: traces a program once, to a jaxpr with markers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.context import find_unbound_parameter
from gradice.core.errors import ExposeError, StateError
from gradice.core.pytrees import Treedef, partition
from gradice.core.tracing.location import enter_program
from gradice.core.tracing.markers import STATEMENT, make_fresh_key
from gradice.engine.build.builder import make_misplaced_error
from gradice.variables.foreign.layers import adapt_flax_layers
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import Variable
from gradice.variables.staging.capture import capture

_CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass(frozen=True)
class Traced:
    """A jaxpr from `inputs` to the arrays of `output` and then the new values of `writes`."""

    jaxpr: Any
    inputs: Sequence[Any]  # constants and arguments, and then the values of `reads`
    output: Treedef
    reads: tuple[Variable, ...]
    writes: tuple[Variable, ...]


def trace_program(program: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    """If `program` has a parameter `key` that the arguments leave open, it gets `gd.key()`."""
    needs_key = "key" not in kwargs and find_unbound_parameter(program, "key", args) is not None
    treedefs: list[Treedef] = []

    def thunk() -> list[jax.Array]:
        # Flax objects belong to the trace that built them, so the copy is made here.
        own_args, own_kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs), is_leaf=is_stateful)
        before = _flatten_arguments(own_args, own_kwargs)
        with enter_program(), adapt_flax_layers((own_args, own_kwargs)):
            output = program(*own_args, **own_kwargs, **({"key": make_fresh_key()} if needs_key else {}))
        for name, after in _flatten_arguments(own_args, own_kwargs).items():
            check_unchanged(name, before[name], after)
        arrays, treedef = partition(output)
        treedefs.append(treedef)
        return [jnp.asarray(array) for array in arrays]

    try:
        captured = capture(thunk)
    except _CONCRETIZATION_ERRORS as error:
        raise ExposeError(
            "The program asked Python for the concrete value of a sample or another traced value, as `if z:`, "
            "`float(z)`, `np.asarray(z)` and `range(z)` do. Choose with gd.cond or jnp.where, loop with "
            "gd.while_loop, and call code that is not JAX through gd.blackbox."
        ).with_traceback(error.__traceback__) from error
    except NotImplementedError as error:
        if repr(STATEMENT) not in str(error):
            raise
        construct = str(error).partition("`")[2].partition("`")[0] or "transform"
        raise make_misplaced_error(construct).with_traceback(error.__traceback__) from None
    inputs = [*captured.jaxpr.consts, *(variable.value for variable in captured.reads)]
    return Traced(captured.jaxpr.jaxpr, inputs, treedefs[-1], captured.reads, captured.writes)


def _flatten_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    named = {f"args[{i}]": arg for i, arg in enumerate(args)} | dict(kwargs)
    return {name: jax.tree.flatten_with_path(arg, is_leaf=is_stateful) for name, arg in named.items()}


def check_unchanged(name: str, before: Any, after: Any, may_change: Callable[[Any], bool] = lambda path: False) -> None:
    """Rejects a change in place to the argument `name`, given its `jax.tree.flatten_with_path` before and after."""
    (old_leaves, old_structure), (new_leaves, new_structure) = before, after
    old, new = dict(old_leaves), dict(new_leaves)
    changed = [path for path in old | new if old.get(path) is not new.get(path) and not may_change(path)]
    if changed or old_structure != new_structure:
        where = name + jax.tree_util.keystr(changed[0] if changed else ())
        raise StateError(
            f"The program changed its argument {where} in place, and that change would be lost. Keep state in a "
            "gd.StateVar, or change a copy and return it with has_aux=True. Give dropout a key from gd.key()."
        )
