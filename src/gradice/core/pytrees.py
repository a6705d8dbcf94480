"""Pytrees whose arrays are traced and whose other leaves are static."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from gradice.core.text import format_brief


def is_traced(leaf: Any) -> bool:
    """Arrays and Python floats are traced. Every other leaf is static."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float)


class _TracedLeaf:
    """Marks the position of a traced leaf in a `Treedef`."""


@dataclass(frozen=True)
class Treedef:
    """The structure and the static leaves of a pytree. `fill` rebuilds it from its `arity` traced leaves."""

    treedef: Any
    leaves: tuple[Any, ...]

    @property
    def arity(self) -> int:
        return sum(leaf is _TracedLeaf for leaf in self.leaves)

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten([next(remaining) if leaf is _TracedLeaf else leaf for leaf in self.leaves])


def partition(tree: Any) -> tuple[list[Any], Treedef]:
    """Splits `tree` into its traced leaves and the rest."""
    leaves, treedef = jax.tree.flatten(tree)
    static = tuple(_TracedLeaf if is_traced(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if is_traced(leaf)], Treedef(treedef, static)


def _is_setting(value: Any) -> bool:
    """Whether an attribute configures an object, as `k=4` or a plate's name does, and holds no array."""
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, str | int) or (callable(value) and jax.tree_util.all_leaves([value]))


class Node:
    """Makes each subclass a pytree of its attributes. Ints, strings and plain functions are static.

    A subclass that also inherits a `_flattens_itself` flag, as a `Module` does, is left to that base.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not getattr(cls, "_flattens_itself", False):
            jax.tree_util.register_pytree_with_keys(cls, Node._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        settings = tuple((name, value) for name, value in vars(self).items() if _is_setting(value))
        children = {name: value for name, value in vars(self).items() if not _is_setting(value)}
        return [(jax.tree_util.GetAttrKey(name), v) for name, v in children.items()], (tuple(children), settings)

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        names, settings = static
        node = object.__new__(cls)
        vars(node).update(zip(names, children, strict=True), **dict(settings))
        return node

    def __repr__(self) -> str:
        fields = (f"{name}={format_brief(value)}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(fields)})"


def make_placeholder(treedef: Treedef, avals: Sequence[Any]) -> Any:
    """The pytree with placeholder arrays of the types `avals`, which take no memory."""
    return treedef.fill(
        aval
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        else np.broadcast_to(np.ones((), aval.dtype), aval.shape)
        for aval in avals
    )
