"""What `gd.scan` and `gd.while_loop` share: a body that reads and writes variables, as a pure function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_type
from gradice.core.tracing.traces import evaluate
from gradice.core.transfer import check_integer_range
from gradice.distributions.arrays import find_common_dtype
from gradice.variables.objects.module import is_stateful, iterate_named_variables
from gradice.variables.objects.variable import assign_all, describe_variable, is_array_like
from gradice.variables.staging.capture import Captured, capture
from gradice.variables.staging.structure import mark_as_copies


class StatefulLoop:
    """The arguments of a loop as flat lists of arrays. `caller` is for messages."""

    treedef: Any
    x_treedef: Any
    y_treedef: Any
    labels: list[str]  # the name in messages of each array of the carry, and each variable that the body writes

    def __init__(self, caller: str, body: Callable[[Any, Any], Any], init: Any, xs: Any) -> None:
        self.caller, self.body = caller, body
        self.keyed, self.treedef = jax.tree.flatten_with_path(init, is_leaf=is_stateful)
        self.carry = [self._as_array(leaf, "init", path) for path, leaf in self.keyed if not is_stateful(leaf)]
        self.keyed_xs, self.x_treedef = jax.tree.flatten_with_path(xs)
        self.xs = [self._as_array(leaf, "xs", path) for path, leaf in self.keyed_xs]

    def infer_length(self, given: int | None) -> int:
        lengths = {} if given is None else {"length": as_count(given, "length", minimum=0)}
        for (path, _), x in zip(self.keyed_xs, self.xs, strict=True):
            if not x.ndim:
                raise ArgumentError(
                    f"{_format_path('xs', path)} is a scalar, so gd.scan has no axis to scan. "
                    "Give one array and not a list of numbers, or a number of steps as length=."
                )
            lengths[_format_path("xs", path)] = len(x)
        if not lengths:
            raise ArgumentError("gd.scan needs xs, or a number of steps as length=.")
        if len(set(lengths.values())) > 1:
            description = ", ".join(f"{name} has {size}" for name, size in lengths.items())
            raise ArgumentError(f"The inputs of gd.scan disagree on the number of steps: {description}.")
        return next(iter(lengths.values()))

    def run(self, drive: Callable[[Any, list[jax.Array], list[jax.Array]], tuple[Any, Any]]) -> tuple[Any, Any]:
        """The last carry and the stacked results. `drive(step, start, xs)` is like `jax.lax.scan`, on flat lists."""
        captured = self.trace()
        values = {variable: variable.value for variable in (*captured.reads, *captured.writes)}
        carried, written = len(self.carry), len(captured.writes)

        def step(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            current = values | dict(zip(captured.writes, carry[carried:], strict=True))
            results = evaluate(captured.jaxpr, [*carry[:carried], *x, *(current[v] for v in captured.reads)])
            end = len(results) - written
            return [*results[:carried], *results[end:]], results[carried:end]

        final, ys = drive(step, [*self.carry, *(values[variable] for variable in captured.writes)], self.xs)
        assign_all(zip(captured.writes, final[carried:], strict=True))
        return self.fill(final[:carried]), self.y_treedef.unflatten(ys)

    def fill(self, arrays: Sequence[jax.Array]) -> Any:
        iterator = iter(arrays)
        return self.treedef.unflatten(leaf if is_stateful(leaf) else next(iterator) for _, leaf in self.keyed)

    def trace(self) -> Captured:
        """Captures the body, after giving each weakly typed carry, such as 0, the dtype that the body returns."""
        slices = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=jax.typeof(x).weak_type) for x in self.xs]
        while True:
            captured = capture(self._step, *self.carry, *slices)
            results = captured.jaxpr.out_avals
            promoted = [_promote_weak_carry(old, new) for old, new in zip(self.carry, results, strict=False)]
            is_converged = all(old.dtype == new.dtype for old, new in zip(self.carry, promoted, strict=True))
            self.carry = promoted
            if is_converged:
                break
        paths = [path for path, leaf in self.keyed if not is_stateful(leaf)]
        for path, old, new in zip(paths, self.carry, results, strict=False):
            if format_type(old) != format_type(new):
                raise ArgumentError(
                    f"{_format_path('carry', path)} enters the body of {self.caller} as {format_type(old)} and leaves "
                    f"as {format_type(new)}. Give init the shape and dtype that the body returns."
                )
        for variable, new in zip(reversed(captured.writes), reversed(results), strict=False):
            if format_type(variable) != format_type(new):
                raise StateError(
                    f"{describe_variable(variable)} cannot change its shape or dtype inside {self.caller}."
                )
        self.labels = [*(_format_path("carry", path) for path in paths), *map(describe_variable, captured.writes)]
        return captured

    def _step(self, *arrays: jax.Array) -> list[jax.Array]:
        """The new carry and then y."""
        x = self.x_treedef.unflatten(arrays[len(self.carry) :])
        mark_as_copies(variable for _, variable in iterate_named_variables(x))
        output = self.body(self.fill(arrays[: len(self.carry)]), x)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ArgumentError(
                "The body of gd.scan must return a pair (carry, y). Return None for y if there is none."
            )
        leaves, treedef = jax.tree.flatten(output[0], is_leaf=is_stateful)
        if treedef != self.treedef:
            raise ArgumentError(
                f"The body of gd.scan took a carry like {self.treedef} and returned one like {treedef}."
            )
        carry = []
        for (path, old), new in zip(self.keyed, leaves, strict=True):
            if not is_stateful(old):
                carry.append(self._as_array(new, "carry", path))
            elif new is not old:
                raise StateError(
                    f"{_format_path('carry', path)} is a {type(old).__name__}, which gd.scan passes by reference, and "
                    "the body returned another object. Change it in place, or carry gd.state(model) in its place."
                )
        ys, self.y_treedef = jax.tree.flatten_with_path(output[1])
        return [*carry, *(self._as_array(y, "y", path) for path, y in ys)]

    def _as_array(self, leaf: Any, root: str, path: Any) -> jax.Array:
        if not is_array_like(leaf):
            raise ArgumentError(
                f"{_format_path(root, path)} in {self.caller} must be an array, not {type(leaf).__name__}."
            )
        check_integer_range(leaf, f"{_format_path(root, path)} in {self.caller}")
        return jnp.asarray(leaf)


def _promote_weak_carry(old: jax.Array, new: Any) -> jax.Array:
    if not jax.typeof(old).weak_type or old.shape != new.shape or (old.dtype == new.dtype and new.weak_type):
        return old
    like: Any = jax.ShapeDtypeStruct((), new.dtype, weak_type=new.weak_type)
    return jax.lax.convert_element_type(old, find_common_dtype(old, like))


def _format_path(root: str, path: Any) -> str:
    return root + jax.tree_util.keystr(path)
