"""The part of a model or a pytree that is perturbed or adapted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import ArgumentError
from gradice.core.pytrees import is_traced
from gradice.distributions.weight_noise import find_vector_dtype
from gradice.transforms.selection import select_weights
from gradice.variables.objects.module import Module, has_variables, is_stateful
from gradice.variables.objects.variable import NonTrainable, TrainVar, Variable
from gradice.variables.staging.structure import GraphWalk
from gradice.variables.trees.filters import Filter, check_globs, matches_filter
from gradice.variables.trees.paths import format_dotted_path
from gradice.variables.trees.snapshot import state


@dataclass(frozen=True)
class Weights:
    """Some float leaves of a pytree, as a list or as one vector, and the way back to the pytree.

    Attributes:
        arrays: The selected leaves.
        positions: The index of each of them in `leaves`.
        names: The dotted path of each of them.
    """

    arrays: list[jax.Array]
    positions: list[int]
    leaves: list[Any]
    treedef: Any
    names: tuple[str, ...]

    @classmethod
    def from_model(cls, model: Any, wrt: Filter, caller: str) -> "Weights":
        """The `TrainVar`s that `wrt` selects, in a `State`; or for a plain pytree, `from_leaves`."""
        if not is_substitutable(model):
            return cls.from_leaves(model.value if isinstance(model, Variable) else model, wrt, caller)
        select_weights(model, wrt, caller)  # for its checks
        return cls.from_leaves(state(model, wrt).filter(TrainVar), ..., caller)

    @classmethod
    def from_leaves(cls, tree: Any, wrt: Filter = ..., caller: str = "A method for gd.Unroll") -> "Weights":
        """The float leaves whose dotted paths `wrt` selects. Those of a module count only if they are trainable."""
        keyed, treedef = jax.tree.flatten_with_path(tree)
        leaves = [leaf for _, leaf in keyed]
        check_globs(wrt, [format_dotted_path(path) for path, _ in keyed], caller)
        positions = [
            position
            for position, ((path, leaf), trainable) in enumerate(
                zip(keyed, _iterate_trainable_flags(tree), strict=True)
            )
            if trainable and _is_real(leaf) and matches_filter(wrt, format_dotted_path(path), TrainVar)
        ]
        if not positions:
            raise ArgumentError(
                f"{caller} found no weights. It needs TrainVars or float arrays (write 1.0 for 1), "
                "and any wrt= must select some of them."
            )
        names = tuple(format_dotted_path(keyed[position][0]) for position in positions)
        return cls([jnp.asarray(leaves[position]) for position in positions], positions, leaves, treedef, names)

    def fill(self, arrays: Sequence[jax.Array]) -> Any:
        """The pytree, with `arrays` in place of the selected leaves."""
        return self._replace(self.leaves, arrays)

    def gradient(self, arrays: Sequence[jax.Array]) -> Any:
        """Like `fill`, with zeros for the other arrays and `None` for static leaves."""
        return self._replace([jnp.zeros_like(leaf) if is_traced(leaf) else None for leaf in self.leaves], arrays)

    def prune_unselected(self) -> Any:
        """The pytree with `None` for the other leaves, so that an optimiser's masks and labels find their paths."""
        return self._replace([None] * len(self.leaves), self.arrays)

    def _replace(self, leaves: Sequence[Any], arrays: Sequence[jax.Array]) -> Any:
        selected = dict(zip(self.positions, arrays, strict=True))
        return self.treedef.unflatten([selected.get(position, leaf) for position, leaf in enumerate(leaves)])

    def ravel(self) -> jax.Array:
        """The selected leaves as one vector, of at least single precision."""
        return jnp.concatenate([array.astype(find_vector_dtype(self.arrays)).ravel() for array in self.arrays])

    def unravel(self, vector: jax.Array) -> list[jax.Array]:
        """Undoes `ravel`."""
        parts = jax.lax.split(vector, [array.size for array in self.arrays])
        return [part.reshape(like.shape).astype(like.dtype) for part, like in zip(parts, self.arrays, strict=True)]

    def at(self, vector: jax.Array) -> Any:
        """The pytree whose `ravel` is `vector`."""
        return self.fill(self.unravel(vector))


def is_substitutable(obj: Any) -> bool:
    """Whether `obj` takes other weights through `gd.use_values`, and not by being rebuilt."""
    return isinstance(obj, Module) or (not isinstance(obj, Variable) and has_variables(obj))


def _iterate_trainable_flags(tree: Any) -> Iterator[bool]:
    """For each leaf, whether it is anything but a module's state."""
    for node in jax.tree.leaves(tree, is_leaf=is_stateful):
        for leaf in GraphWalk(node).leaves if is_stateful(node) else [node]:
            yield not isinstance(leaf, NonTrainable)


def _is_real(leaf: Any) -> bool:
    return is_traced(leaf) and jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating)
