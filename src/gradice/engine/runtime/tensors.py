"""Arrays whose leading dimensions are named axes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.engine.ir.axes import Axis, sort_axes


@dataclass(frozen=True, eq=False)
class Tensor:
    """`array` has one leading dimension for each of `axes`, ordered by `sort_axes`, and then those of one example."""

    array: Any
    axes: tuple[Axis, ...] = ()

    def map(self, function: Callable[[Any], Any]) -> "Tensor":
        return Tensor(function(self.array), self.axes)

    def broadcast(self, axes: Iterable[Axis]) -> "Tensor":
        """The same values, broadcast over those of `axes` that it lacks."""
        axes = sort_axes({*axes, *self.axes})
        if axes == self.axes:
            return self
        event = jnp.shape(self.array)[len(self.axes) :]
        retained = [*map(axes.index, self.axes), *range(len(axes), len(axes) + len(event))]
        return Tensor(jax.lax.broadcast_in_dim(self.array, (*(a.size for a in axes), *event), retained), axes)

    def reduce(self, axes: Iterable[Axis], combine: Callable[..., Any] = jnp.sum) -> "Tensor":
        """Reduces over those of `axes` that it has."""
        removed = set(axes)
        positions = tuple(i for i, axis in enumerate(self.axes) if axis in removed)
        if not positions:
            return self
        return Tensor(combine(self.array, axis=positions), tuple(axis for axis in self.axes if axis not in removed))

    def join(self, axis: Axis) -> "Tensor":
        """Makes `axis` the first dimension of the example."""
        full = self.broadcast([axis])
        rest = tuple(other for other in full.axes if other is not axis)
        return Tensor(move_axis(full.array, full.axes.index(axis), len(rest)), rest)

    def split(self, axis: Axis) -> "Tensor":
        """Makes the first dimension of the example `axis`."""
        axes = sort_axes([*self.axes, axis])
        return Tensor(move_axis(self.array, len(self.axes), axes.index(axis)), axes)


def move_axis(array: Any, source: int, destination: int) -> Any:
    order = [i for i in range(jnp.ndim(array)) if i != source]
    order.insert(destination, source)
    return array if source == destination else jax.lax.transpose(array, order)


def map_pointwise(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """Applies a function of scalars, over the union of the tensors' axes."""
    axes = sort_axes({axis for tensor in tensors for axis in tensor.axes})
    return Tensor(function(*(t.broadcast(axes).array if t.axes else t.array for t in tensors)), axes)


def add_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return map_pointwise(lambda *arrays: functools.reduce(operator.add, arrays), *tensors)


def lift(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies a function of one example to pytrees of tensors, vmapped over their axes and no others."""
    tensors, treedef = jax.tree.flatten(trees)
    axes = sort_axes({axis for tensor in tensors for axis in tensor.axes})
    mapped = [tensor for tensor in tensors if tensor.axes]

    def apply_one(*arrays: Any) -> Any:
        remaining = iter(arrays)
        return function(*jax.tree.unflatten(treedef, [next(remaining) if t.axes else t.array for t in tensors]))

    for axis in reversed(axes):
        apply_one = jax.vmap(apply_one, [0 if axis in tensor.axes else None for tensor in mapped])
    return jax.tree.map(lambda array: Tensor(array, axes), apply_one(*(tensor.array for tensor in mapped)))


def lift_flat(function: Callable[..., Any], *trees: Any) -> Any:
    """`lift`, with all axes flattened into one. XLA then needs no transposes around a matrix product."""
    axes = sort_axes({axis for tensor in jax.tree.leaves(trees) for axis in tensor.axes})
    sizes = tuple(axis.size for axis in axes)
    flat = Axis("flat", "data", math.prod(sizes), 0)

    def flatten(tensor: Tensor) -> Tensor:
        array = tensor.broadcast(axes).array
        return Tensor(array.reshape(flat.size, *array.shape[len(axes) :]), (flat,))

    results = lift(function, *jax.tree.map(lambda tensor: flatten(tensor) if tensor.axes else tensor, trees))
    return jax.tree.map(lambda tensor: Tensor(tensor.array.reshape(*sizes, *tensor.array.shape[1:]), axes), results)
