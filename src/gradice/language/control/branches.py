"""`gd.cond` and `gd.switch`: branches whose functions may hold statements and write variables."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_real
from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_type
from gradice.core.tracing.location import enter_branch, in_program
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.core.tracing.traces import evaluate
from gradice.distributions.arrays import find_common_dtype
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import assign_all, describe_variable, is_array_like, read_variable
from gradice.variables.staging.capture import capture


@dataclass(frozen=True, eq=False)
class Switch(Marker):
    """Its operands are the index of the branch to take, and then the constants of each of `bodies` in turn."""

    function = "cond"
    bodies: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Taken(Marker):
    """Its result says whether all the branches around it are taken."""

    function = "blackbox"


def cond(pred: ArrayLike, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`jax.lax.cond` for functions that sample, add costs, call black boxes and write variables.

    In a program, each row and sample takes its own branch. The other branch has no effect there: no cost, no score, no
    write, no call of a black box, and no NaN in the value or in any derivative.

    Args:
        pred: A scalar for one example. A number is true unless it is zero.
        true_fn: What to call if `pred` is true.
        false_fn: What to call otherwise. The two return the same structure, shapes and dtypes.
        operands: The arguments of both functions. A module among them is passed by reference.

    Returns:
        What the chosen function returns.
    """
    index = as_predicate(pred, "The predicate of gd.cond").astype(jnp.int32)
    return call_branch("gd.cond", index, {"false_fn": false_fn, "true_fn": true_fn}, operands)


def switch(index: ArrayLike, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`jax.lax.switch` for functions that hold statements and write variables: `gd.cond` with any number of branches.

    Args:
        index: An integer scalar for one example. One that is out of range picks the nearest branch.
        branches: Functions that return the same structure, shapes and dtypes.
        operands: Their arguments. A module among them is passed by reference.

    Returns:
        What `branches[index]` returns.
    """
    index = as_real(index, "The index of gd.switch")
    if index.shape or not jnp.issubdtype(index.dtype, jnp.integer):
        raise ArgumentError(f"The index of gd.switch must be one integer, not {format_type(index)}.")
    if not isinstance(branches, Sequence) or not branches:
        raise ArgumentError(f"The branches of gd.switch must be a list of one or more functions, not {branches!r}.")
    index = jnp.clip(index, 0, min(len(branches) - 1, jnp.iinfo(index.dtype).max)).astype(jnp.int32)
    return call_branch("gd.switch", index, {f"branches[{i}]": branch for i, branch in enumerate(branches)}, operands)


def as_predicate(value: Any, what: str) -> jax.Array:
    array = as_real(value, what)
    if array.shape:
        raise ArgumentError(
            f"{what} must be a scalar for one example, but has shape {array.shape}. "
            "Reduce it with .any() or .all(), or take one row at a time with gd.plate."
        )
    return array.astype(bool)


def is_taken() -> jax.Array:
    """Inside a program, whether all the branches around the caller are taken."""
    return bind_marker(Taken(), [], [jax.ShapeDtypeStruct((), bool)])[0]


def call_branch(
    caller: str, index: jax.Array, functions: dict[str, Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    """Calls the function at position `index`. `caller` and the keys of `functions` are for messages."""
    branches = [_Branch(caller, name, function, operands) for name, function in functions.items()]
    first = branches[0]
    dtypes = _find_result_dtypes(caller, branches)
    writes = list({variable: None for branch in branches for variable in branch.captured.writes})
    values = {v: read_variable(v) for branch in branches for v in (*branch.captured.reads, *writes)}

    def run(branch: _Branch) -> list[jax.Array]:
        results = evaluate(branch.captured.jaxpr, [values[variable] for variable in branch.captured.reads])
        written = dict(zip(branch.captured.writes, results[len(dtypes) :], strict=True))
        outputs = [
            x if x.dtype == dtype else x.astype(dtype)
            for x, dtype in zip(map(jnp.asarray, results), dtypes, strict=False)
        ]
        return [*outputs, *(written.get(variable, values[variable]) for variable in writes)]

    thunks = [functools.partial(run, branch) for branch in branches]
    if in_program():
        bodies = [jax.make_jaxpr(thunk)() for thunk in thunks]
        like = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in bodies[0].out_avals]
        constants = [constant for body in bodies for constant in body.consts]
        results = bind_marker(Switch(tuple(body.jaxpr for body in bodies)), [index, *constants], like)
    else:
        results = jax.lax.switch(index, thunks)
    assign_all(zip(writes, results[len(dtypes) :], strict=True))
    remaining = iter(results)
    return first.treedef.unflatten(next(remaining) if module is None else module for module in first.modules)


class _Branch:
    """One function, traced.

    Attributes:
        modules: For each leaf of its result, the module or variable that it is, or `None` for an array.
        types: The type of each of those arrays, by its path.
    """

    treedef: Any

    def __init__(self, caller: str, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        if not callable(function):
            raise ArgumentError(f"{name} of {caller} must be a function, not {type(function).__name__}.")
        self.name = name
        self.modules: list[Any] = []
        self.types: dict[str, Any] = {}

        def call_flattened() -> list[jax.Array]:
            own = jax.tree.map(lambda x: jnp.asarray(x) if _is_number(x) else x, operands, is_leaf=is_stateful)
            with enter_branch():
                leaves, self.treedef = jax.tree.flatten_with_path(function(*own), is_leaf=is_stateful)
            self.modules = [leaf if is_stateful(leaf) else None for _, leaf in leaves]
            arrays = {f"result{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves if not is_stateful(leaf)}
            for path, leaf in arrays.items():
                if not is_array_like(leaf):
                    raise ArgumentError(f"{path} of {name} in {caller} must be an array, not {type(leaf).__name__}.")
            self.types = {path: jax.typeof(jnp.asarray(leaf)) for path, leaf in arrays.items()}
            return [jnp.asarray(leaf) for leaf in arrays.values()]

        self.captured = capture(call_flattened)
        for variable, new in zip(reversed(self.captured.writes), reversed(self.captured.jaxpr.out_avals), strict=False):
            if format_type(variable) != format_type(new):
                raise StateError(f"{describe_variable(variable)} cannot change its shape or dtype inside {caller}.")


def _is_number(leaf: Any) -> bool:
    return is_array_like(leaf) and not is_stateful(leaf)


def _find_result_dtypes(caller: str, branches: list[_Branch]) -> list[Any]:
    """The dtype of each result. A Python number, such as 0, takes the dtype that the other branches return."""
    first = branches[0]
    for branch in branches[1:]:
        if branch.treedef != first.treedef:
            raise ArgumentError(
                f"In {caller}, {first.name} returns {first.treedef} and {branch.name} returns {branch.treedef}. "
                "Return the same structure from both."
            )
        if any(a is not b for a, b in zip(first.modules, branch.modules, strict=True)):
            raise StateError(
                f"In {caller}, {first.name} and {branch.name} return different modules or variables, which are passed "
                "by reference. Call the module inside its branch, or return arrays such as gd.state(model)."
            )
    dtypes = []
    for path in first.types:
        types = [branch.types[path] for branch in branches]
        strong = {x.dtype for x in types if not x.weak_type}
        fits = len(strong) <= 1 and len({x.shape for x in types}) == 1
        dtype = fits and (types[0].dtype if len({x.dtype for x in types}) == 1 else find_common_dtype(*types))
        if not fits or not strong <= {dtype}:
            description = " and ".join(
                f"{format_type(x)} from {branch.name}" for x, branch in zip(types, branches, strict=True)
            )
            raise ArgumentError(f"In {caller}, the {path} is {description}. Return the same shape and dtype from all.")
        dtypes.append(dtype)
    return dtypes
