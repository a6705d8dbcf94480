"""A function that has been traced once, as a pytree of the arrays that it closed over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Closure(NamedTuple):
    """What `trace_closure` returns.

    Attributes:
        function: It computes what the original did, for arguments of the same types, and runs none of its Python. Its
            leaves are the arrays that the original read, so the engine can pass them as operands.
        result: The types of its result.
        jaxpr: Its code.
    """

    function: Callable[..., Any]
    result: Any
    jaxpr: Any


def trace_closure(function: Callable[..., Any], *like: Any) -> Closure:
    """Traces `function` for arguments with the types of `like`."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*like)
    jaxpr, treedef = closed.jaxpr, jax.tree.structure(result)

    def run(arrays: list[jax.Array], *args: Any) -> Any:
        return jax.tree.unflatten(treedef, jax.core.eval_jaxpr(jaxpr, arrays, *jax.tree.leaves(args)))

    return Closure(jax.tree_util.Partial(run, [jnp.asarray(x) for x in closed.consts]), result, jaxpr)
