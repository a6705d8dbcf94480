"""The batch statistics of Equinox and Flax models: finding their new values in what a program did, and storing them.

A program may change them in place, as an NNX layer does, or return them, as Equinox and Linen layers do.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import StateError
from gradice.core.text import format_names
from gradice.engine.lower.tracing import check_unchanged
from gradice.variables.foreign.boxing import ForeignAttribute, Statistic, find_foreign_attributes
from gradice.variables.foreign.libraries import LINEN_STATISTICS
from gradice.variables.objects.module import is_stateful
from gradice.variables.trees.paths import format_dotted_path

Path = tuple[str, ...]


class Statistics:
    """The `Statistic`s of a model.

    Attributes:
        variables: Each of them, by its path in the model.
        updated: Whether a program that was traced through `wrap_program` has given any of them a value.
    """

    def __init__(self, model: Any) -> None:
        self._leaves = {
            _as_path(keys): leaf for keys, leaf in _flatten_model(model, find_foreign_attributes(model), is_stateful)[0]
        }
        self.variables = {path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, Statistic)}
        self.updated = False

    def wrap_program(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """`program`, followed by the assignment of the statistics that it changed in its model or returned.

        It must be called with a copy of the model.
        """
        if not self.variables:
            return program

        @functools.wraps(program, updated=())
        def run_and_store(model: Any, *args: Any, **kwargs: Any) -> None:
            attributes = find_foreign_attributes(model)
            # Equinox invalidates a state once it has made the next one, so the copy's states are not flattened.
            before = _flatten_model(model, attributes, _is_state_or_module)
            output = program(model, *args, **kwargs)
            after = _flatten_model(model, attributes, _is_state_or_module)
            check_unchanged("model", before, after, may_change=self._contains_statistics)
            new: dict[Path, Any] = {}
            for (keys, old), (_, leaf) in zip(before[0], after[0], strict=True):
                if leaf is not old:
                    new |= _index_by_path(leaf, _as_path(keys))
            for path, value in (new | dict(self._iterate_returned(output))).items():
                if (variable := self.variables.get(path)) is not None:
                    variable.assign(jnp.asarray(value, variable.dtype))
                    self.updated = True

        return run_and_store

    def _contains_statistics(self, keys: Any) -> bool:
        return any(path[: len(keys)] == _as_path(keys) for path in self.variables)

    def _iterate_returned(self, output: Any) -> Iterator[tuple[Path, Any]]:
        """Each array of the statistics in `output`, with the path that it has in the model."""
        for keys, part in jax.tree.leaves_with_path(output, is_leaf=_is_collection):
            if _is_collection(part):
                arrays = _index_by_path({LINEN_STATISTICS: part[LINEN_STATISTICS]} if _is_linen(part) else part)
                if (owner := self._find_owner(arrays, _as_path(keys))) is not None:
                    yield from ((owner + path, array) for path, array in arrays.items())

    def _find_owner(self, arrays: Mapping[Path, Any], returned_at: Path) -> Path | None:
        """The path of the part of the model that has a leaf like each of `arrays`, and some statistics among them."""

        def is_match(owner: Path) -> bool:
            return any(owner + path in self.variables for path in arrays) and all(
                owner + path in self._leaves and _get_shape(self._leaves[owner + path]) == _get_shape(array)
                for path, array in arrays.items()
            )

        prefixes = dict.fromkeys(path[:end] for path in self.variables for end in range(len(path)))
        owners = list(filter(is_match, prefixes))
        if returned_at in owners:
            return returned_at
        if len(owners) > 1:
            raise StateError(
                f"The program returns statistics that fit several parts of the model: "
                f"{format_names(['.'.join(owner) for owner in owners])}. Return them in dicts or lists with the "
                "model's own keys, so that each stands at the path of its part."
            )
        return owners[0] if owners else None


def _flatten_model(model: Any, attributes: list[ForeignAttribute], is_leaf: Callable[[Any], bool]) -> tuple[Any, Any]:
    """As `jax.tree.flatten_with_path`, followed by the leaves in the `attributes` of the model's modules."""
    leaves, treedef = jax.tree.flatten_with_path(model, is_leaf=is_leaf)
    treedefs = [treedef]
    for attribute in attributes:
        prefix = tuple(map(jax.tree_util.GetAttrKey, attribute.path.split(".")))
        inner_leaves, treedef = jax.tree.flatten_with_path(attribute.get_value(), is_leaf=is_leaf)
        leaves += [((*prefix, *keys), leaf) for keys, leaf in inner_leaves]
        treedefs.append(treedef)
    return leaves, treedefs


def _is_state_or_module(node: Any) -> bool:
    return is_stateful(node) or _is_equinox_state(node)


def _as_path(keys: Any) -> Path:
    return tuple(format_dotted_path([key]) for key in keys)


def _index_by_path(tree: Any, prefix: Path = ()) -> dict[Path, Any]:
    return {prefix + _as_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_stateful)}


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


def _is_collection(node: Any) -> bool:
    """Whether `node` is one of the forms in which a library returns statistics."""
    nnx = sys.modules.get("flax.nnx")
    return _is_equinox_state(node) or bool(nnx and isinstance(node, nnx.State | nnx.Module)) or _is_linen(node)


def _is_equinox_state(node: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return bool(equinox and isinstance(node, equinox.nn.State))


def _is_linen(node: Any) -> bool:
    return isinstance(node, Mapping) and LINEN_STATISTICS in node
