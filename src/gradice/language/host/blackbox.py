"""Plain Python functions inside traced programs."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import unwrap_keys
from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.pytrees import partition
from gradice.core.tracing.location import get_location, in_program
from gradice.core.tracing.traces import is_top_level
from gradice.core.transfer import check_integer_range
from gradice.language.control.branches import is_taken
from gradice.language.host.errors import get_deferred_errors
from gradice.language.host.function import HostFunction
from gradice.language.host.stateful import StatefulFunction, call_stateful
from gradice.variables.staging.closure_snapshot import register_host_function


def blackbox(
    fn: Callable[..., Any], result: Any = None, *, batched: bool = False, stateful: bool = False
) -> Callable[..., Any]:
    """Wraps a Python function on NumPy arrays, so that a program can use it as a cost or as a step of a simulator.

    The function runs on the host, also under `jit`. Unless it is `stateful` it must be pure, because it is called once
    for each distinct index of its arguments' plates, and not at all if its result goes unused. For randomness pass it
    `gd.key()`, which arrives as integers that `np.random.default_rng` accepts.

    It has no derivative. Draw its arguments with an estimator such as `Score`: a derivative that reaches it on the
    way to a cost is an `EstimatorError`. An exception that it raises in compiled code reaches the caller as JAX's
    runtime error, with the original message and traceback. `Trainer.fit` raises the exception itself.

    ```python
    vowels = gd.blackbox(lambda letters: sum(chr(97 + i) in "aeiou" for i in letters))

    def program(logits):
        letters = gd.sample("letters", gd.Categorical(logits=logits))
        gd.cost("reward", -vowels(letters))
    ```

    Args:
        fn: Takes any pytrees. Arrays and Python floats arrive as NumPy values, and other leaves as they are.
        result: What `fn` returns for one row: a pytree of `jax.ShapeDtypeStruct`s, example arrays, or scalar types
            such as `int`. By default one float.
        batched: Whether `fn` takes all rows at once. Every array that it takes or returns then has one more leading
            axis, `(rows, ...)`, into which all plates are flattened.
        stateful: Whether `fn` remembers its calls, as a simulator or a server does. It then runs exactly once for each
            step, in order, with all the rows of the open data plates, even if its result goes unused. A row's result
            counts as depending on that row's arguments in all earlier stateful calls. Rows must not affect each other.

    Returns:
        A function with the arguments of `fn`, for one row, that returns JAX arrays.
    """
    if not callable(fn):
        raise ArgumentError(f"gd.blackbox takes a function as its first argument, not {fn!r}.")
    name = f"gd.blackbox({getattr(fn, '__name__', type(fn).__name__)})"
    if not isinstance(stateful, bool):
        raise ArgumentError(f"stateful= of {name} must be True or False, not {stateful!r}.")
    return wrap_host_function(StatefulFunction if stateful else HostFunction, fn, name, result, batched=batched)


def wrap_host_function(
    kind: type[HostFunction], fn: Callable[..., Any], name: str, result: Any, **fields: Any
) -> Callable[..., Any]:
    """`gd.blackbox`, for a function that messages call `name`. Each call makes a `kind`, with these other `fields`."""
    register_host_function(fn)
    leaves, structure = jax.tree.flatten(float if result is None else result)
    results = [_as_shape(leaf, name) for leaf in leaves]
    if not results and not kind.stateful:
        raise ArgumentError(f"{name} has an empty `result`, so it would never be called.")
    no_derivative = (
        f"A derivative reached {name}, which has none. Draw its arguments with gd.Score, use gd.perturb for weights "
        "that it reads, or wrap the arguments in jax.lax.stop_gradient if they are meant to be constants."
    )

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays, treedef = partition((args, kwargs))
        arrays = list(map(unwrap_keys, arrays))
        host = kind(fn, name, treedef, [np.ndim(x) for x in arrays], results, structure, **fields)
        traced = in_program() or any(isinstance(x, jax.core.Tracer) for x in arrays)
        if not traced and (is_top_level() or not host.stateful):  # nothing to compile, and exceptions keep their type
            if host.stateful:
                jax.effects_barrier()  # compiled calls that are still running come first
            return jax.tree.unflatten(structure, [jnp.asarray(x) for x in host.call_eagerly(arrays)])
        for array in arrays:
            check_integer_range(array, f"An argument of {name}")
        operands = [*([is_taken()] if get_location().in_branch else []), *limit_order(arrays, 0, no_derivative)]
        host = replace(host, deferred=get_deferred_errors(), ranks=[0] * get_location().in_branch + list(host.ranks))
        if isinstance(host, StatefulFunction):
            return jax.tree.unflatten(structure, call_stateful(host, operands))
        return jax.tree.unflatten(structure, jax.pure_callback(host, results, *operands, vmap_method="expand_dims"))

    return call


def _as_shape(leaf: Any, name: str) -> jax.ShapeDtypeStruct:
    example = np.zeros((), leaf) if isinstance(leaf, type | np.dtype) else leaf
    shape, dtype = getattr(example, "shape", None), getattr(example, "dtype", None)
    if shape is None or dtype is None or not (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)):
        raise ArgumentError(
            f"The `result` of {name} holds {leaf!r}. Describe each array that the function returns with "
            "jax.ShapeDtypeStruct(shape, dtype), an example array, or one of float, int and bool."
        )
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
