"""Partitions the leaves of a pytree into arrays to trace, objects to pass by reference, and static values."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.constants import wrap_constant
from gradice.variables.objects.module import is_stateful
from gradice.variables.staging.scopes import Scope, Stateful
from gradice.variables.staging.structure import GraphWalk, Structure


@dataclass(frozen=True, eq=False)
class LeafMasks:
    """For each leaf, whether it is an array, the root of some variables, or neither."""

    arrays: tuple[bool, ...]
    roots: tuple[bool, ...]
    statics: tuple[bool, ...]
    has_statics: bool
    numpy_indices: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def get_leaf_masks(types: tuple[type, ...]) -> LeafMasks:
    """`is_traced` goes by type alone, so a call of a staged function need not call it on each leaf."""
    arrays = tuple(issubclass(cls, jax.Array | jax.core.Tracer | np.ndarray | np.generic | float) for cls in types)
    roots = tuple(issubclass(cls, Stateful | VarCollection) for cls in types)
    statics = tuple(not (array or root) for array, root in zip(arrays, roots, strict=True))
    numpy_indices = tuple(index for index, cls in enumerate(types) if issubclass(cls, np.ndarray | np.integer))
    return LeafMasks(arrays, roots, statics, any(statics), numpy_indices)


class TreeSignature(NamedTuple):
    """A pytree without its arrays and its roots."""

    treedef: Any
    is_array: tuple[bool, ...]
    is_root: tuple[bool, ...]
    statics: tuple[Any, ...]

    def fill(self, arrays: Iterable[Any], roots: Iterable[Any]) -> Any:
        arrays, roots, statics = iter(arrays), iter(roots), iter(self.statics)
        return self.treedef.unflatten(
            next(arrays) if is_array else next(roots) if is_root else next(statics)[1]
            for is_array, is_root in zip(self.is_array, self.is_root, strict=True)
        )


def partition_tree(tree: Any) -> tuple[list[Any], tuple[Any, ...], TreeSignature]:
    """The arrays of `tree`; its modules, variables and collections; and the rest."""
    leaves, treedef = jax.tree_util.tree_flatten(tree, is_stateful)
    masks = get_leaf_masks(tuple(map(type, leaves)))
    tree_signature = TreeSignature(
        treedef, masks.arrays, masks.roots, tuple(map(wrap_constant, compress(leaves, masks.statics)))
    )
    return list(compress(leaves, masks.arrays)), tuple(compress(leaves, masks.roots)), tree_signature


class OutputSignature(NamedTuple):
    """What a function returned, without its arrays."""

    tree_signature: TreeSignature
    structure: Structure

    def unpack(self, arrays: Sequence[Any], known: Sequence[Any] = ()) -> Any:
        count = sum(self.tree_signature.is_array)
        return self.tree_signature.fill(arrays[:count], self.structure.build(arrays[count:], list(known)))


def pack_output(output: Any, scope: Scope, known: Sequence[Any] = ()) -> tuple[list[Any], OutputSignature]:
    """Takes the arrays out of what is to leave `scope`, including those of any modules made in it.

    Older modules and variables stay themselves, and the objects in `known` become their counterparts in `unpack`.
    """
    arrays, roots, tree_signature = partition_tree(output)
    walk = GraphWalk(roots, known, keep=lambda obj: not scope.has_created(obj))
    return [*arrays, *walk.values()], OutputSignature(tree_signature, walk.structure)
