"""Traces once the ops that a program repeats, as it does in each iteration of a Python loop.

JAX batches, differentiates and transposes a `jax.jit` once, however often it is called. XLA then inlines the calls.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op
from gradice.engine.runtime.tensors import Tensor


class TraceCache:
    """Caches a jitted version of each function that is called during one trace."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def call(self, key: Hashable, function: Callable[..., Any], *trees: Any) -> Any:
        """`function(*trees)`, from and to pytrees of tensors. Functions with equal keys must compute the same.

        The first call is a plain one, so a program that repeats nothing is left as it is.
        """
        tensors, treedef = jax.tree.flatten(trees)
        key = key, treedef, *(tensor.axes for tensor in tensors)
        try:
            known = key in self._compiled
        except TypeError:  # a parameter of some equations, such as those of a jax.custom_vjp, has no hash
            return function(*trees)
        if known:
            return self._compiled[key]([tensor.array for tensor in tensors])
        self._compiled[key] = _jit_tensors(function, treedef, [tensor.axes for tensor in tensors])
        return function(*trees)


def _jit_tensors(function: Callable[..., Any], treedef: Any, axes: Sequence[Any]) -> Callable[..., Any]:
    results: list[Any] = []

    @jax.jit
    def repeated(arrays: list[Any]) -> list[Any]:
        tensors, signature = jax.tree.flatten(function(*treedef.unflatten(map(Tensor, arrays, axes))))
        results[:] = signature, [tensor.axes for tensor in tensors]
        return [tensor.array for tensor in tensors]

    def call(arrays: list[Any]) -> Any:
        arrays = repeated(arrays)
        return results[0].unflatten(map(Tensor, arrays, results[1]))

    return call


def compute_signature(ops: Sequence[Op], inputs: Sequence[Slot], exports: Sequence[Slot]) -> Hashable:
    """A cache key for what `ops` compute, with their slots renumbered from zero."""
    number = {slot: i for i, slot in enumerate([*inputs, *(slot for op in ops for slot in op.outputs)])}.__getitem__
    equations = (
        (op.equation.primitive, op.equation.ctx, *op.equation.params.items(), *map(number, op.inputs)) for op in ops
    )
    return *equations, *map(number, exports)
