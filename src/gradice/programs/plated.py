"""Values together with their plates, as users see them."""

import graphlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import expand_to_ndim, widen
from gradice.core.errors import PlateError
from gradice.core.text import escape_unprintable
from gradice.engine.ir.axes import Axis
from gradice.engine.runtime.contraction import Contraction
from gradice.engine.runtime.tensors import Tensor
from gradice.engine.surrogate.evaluation import Evaluation


@dataclass(frozen=True, eq=False)
class Plate:
    """A data plate, a sample plate, or the time of a scan.

    Attributes:
        name: Its name. A coupled site's plate has the site's, and a scan's is `"time"`.
        size: The number of its rows, samples or steps.
        kind: `"data"`, `"sample"` or `"time"`.
        weights: What each index weighs in the objective, of shape `(*sizes of the parents, size)`.
        parents: The plates that its weights vary over.
    """

    name: str
    size: int
    kind: str
    weights: jax.Array
    parents: tuple["Plate", ...] = ()

    def __repr__(self) -> str:
        return f"Plate({self.name!r}, size={self.size}, parents={[parent.name for parent in self.parents]})"


class PlateSpec(NamedTuple):
    """The static part of a `Plate`. `order` identifies it, since blocks that disagree share a name."""

    order: int
    name: str
    size: int
    kind: str
    parents: tuple[int, ...]


class Plated:
    """An array with one leading axis for each plate that it varies over. It is a pytree.

    Attributes:
        array: Of shape `(*plate_shape, *event_shape)`.
    """

    def __init__(self, array: jax.Array, own: tuple[int, ...], weights: Mapping[PlateSpec, jax.Array]) -> None:
        self.array, self._own, self._weights = array, own, weights  # with the weights of all the plates' ancestors

    @property
    def plates(self) -> tuple[Plate, ...]:
        """One for each leading axis, in the order in which the program opened them."""
        plates = build_plates(self._weights)
        return tuple(plates[order] for order in self._own)

    @property
    def plate_shape(self) -> tuple[int, ...]:
        """The sizes of the plates."""
        return self.array.shape[: len(self._own)]

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of the value for one example and one sample."""
        return self.array.shape[len(self._own) :]

    def axis(self, name: str) -> int:
        """The position of the plate `name` among the axes of `array`."""
        names = [plate.name for plate in self.plates]
        if name not in names:
            raise PlateError(f"This value has no plate {name!r}. Its plates are {names}.")
        return names.index(name)

    def indices(self) -> Iterator[tuple[int, ...]]:
        """Each index of the plates, so that `array[index]` is the value for one example and one sample."""
        return itertools.product(*map(range, self.plate_shape))

    def reduce(self, *names: str, stop_gradient: bool = False) -> "Plated":
        """The weighted sum over the named plates, or over all plates if none is named.

        The result gains the plates that those weights vary over.

        Args:
            names: Plates of this value.
            stop_gradient: Whether to stop the derivative of the weights, such as `Enumerate`'s probabilities.
        """
        axes = {spec.order: Axis(spec.name, "data", spec.size, spec.order) for spec in self._weights}
        removed = {self._own[self.axis(name)] for name in names} if names else set(axes)
        retained = {spec: weights for spec, weights in self._weights.items() if spec.order not in removed}
        factors = []
        for spec, weights in self._weights.items():
            if spec.order in removed:
                orders = [*spec.parents, spec.order]
                weights = jnp.transpose(
                    jax.lax.stop_gradient(weights) if stop_gradient else weights, np.argsort(orders).tolist()
                )
                factors.append(Tensor(weights, tuple(axes[order] for order in sorted(orders))))
            elif removed.intersection(spec.parents) and spec.order in self._own:
                raise PlateError(f"The weights of plate {spec.name!r} vary over one of {names}. Reduce it too.")
        if not factors:
            return self
        value = Tensor(widen(self.array), tuple(axes[order] for order in self._own))
        keep = {*value.axes, *(axes[spec.order] for spec in retained)}
        mass = Contraction(max_samples=1)(factors, keep).broadcast(value.axes)  # no axis counts as a sample plate here
        weights, value = expand_to_ndim(mass.array, len(mass.axes) + len(self.event_shape)), value.broadcast(mass.axes)
        terms = weights * jnp.where((weights == 0) & ~jnp.isfinite(value.array), 0, value.array)
        result = Tensor(terms, mass.axes).reduce(axes[order] for order in removed)
        own = tuple(axis.order for axis in result.axes)
        return Plated(result.array, own, _select_with_ancestors(own, retained))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.array)

    def __repr__(self) -> str:
        if not hasattr(self.array, "dtype"):
            return f"Plated({self.array!r})"
        plates = ", ".join(f"{escape_unprintable(plate.name)}={plate.size}" for plate in self.plates)
        return f"Plated({self.array.dtype}{list(self.event_shape)}{' over ' if plates else ''}{plates})"


jax.tree_util.register_pytree_node(
    Plated,
    lambda value: ((value.array, *value._weights.values()), (value._own, tuple(value._weights))),
    lambda static, arrays: Plated(arrays[0], static[0], dict(zip(static[1], arrays[1:], strict=True))),
)


def build_plates(weights: Mapping[PlateSpec, jax.Array]) -> dict[int, Plate]:
    specs = {spec.order: spec for spec in weights}
    plates: dict[int, Plate] = {}
    for order in graphlib.TopologicalSorter({order: spec.parents for order, spec in specs.items()}).static_order():
        spec = specs[order]
        plates[order] = Plate(spec.name, spec.size, spec.kind, weights[spec], tuple(plates[p] for p in spec.parents))
    return plates


def _select_with_ancestors(
    orders: tuple[int, ...], weights: Mapping[PlateSpec, jax.Array]
) -> dict[PlateSpec, jax.Array]:
    specs = {spec.order: spec for spec in weights}
    pending, result = list(orders), {}
    while pending:
        if (spec := specs[pending.pop()]) not in result:
            result[spec] = weights[spec]
            pending += spec.parents
    return result


def to_program_order(tensor: Tensor, last: Axis | None = None) -> tuple[jax.Array, tuple[int, ...]]:
    """The array with its axes in the order in which they were opened, and their orders."""
    axes = sorted(tensor.axes, key=lambda axis: (axis is last, axis.order))
    array = jnp.asarray(tensor.array)
    permutation = [*map(tensor.axes.index, axes), *range(len(axes), array.ndim)]
    return jnp.transpose(array, permutation), tuple(axis.order for axis in axes)


def compute_plate_weights(evaluation: Evaluation) -> dict[PlateSpec, jax.Array]:
    result = {}
    for axis in evaluation.plan.program.axes:
        weights, orders = to_program_order(evaluation.weights.get(axis, Tensor(1.0)).broadcast([axis]), last=axis)
        result[PlateSpec(axis.order, axis.name, axis.size, axis.kind, orders[:-1])] = weights * axis.scale
    return result


def make_plated(tensor: Tensor, weights: Mapping[PlateSpec, jax.Array]) -> Plated:
    array, own = to_program_order(tensor)
    return Plated(array, own, _select_with_ancestors(own, weights))
