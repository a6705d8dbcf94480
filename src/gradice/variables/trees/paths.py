"""The one spelling of a variable's name: its attribute path, joined by dots."""

import numbers
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import jax

from gradice.core.errors import ArgumentError

PathLike = str | int | tuple[str | int, ...]


def as_path(key: Any) -> str:
    """`key` as a dotted path. An int becomes its string, and a tuple is joined."""
    if isinstance(key, str):
        return key
    if isinstance(key, numbers.Integral):
        return str(key)
    if isinstance(key, tuple) and key:
        return ".".join(map(as_path, key))
    raise ArgumentError(f"A path is a string such as 'layers.0.weight', an int, or a tuple of those, not {key!r}.")


def format_dotted_path(keys: Any) -> str:
    """The path of a pytree's leaf, from JAX's keys."""
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def get_sort_key(path: str) -> list[tuple[int, int, str]]:
    """Orders paths part by part, with "2" before "10"."""
    return [(0, len(part), part) if part.isdecimal() else (1, 0, part) for part in path.split(".")]


def as_pairs(source: Any, what: str) -> list[tuple[Any, Any]]:
    """The items of a mapping, or of an iterable of pairs."""
    if isinstance(source, Mapping):
        return list(source.items())
    pairs = list(source) if isinstance(source, Iterable) else [source]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ArgumentError(f"{what} takes a mapping or (name, value) pairs, not this {type(source).__name__}.")
    return pairs


def iterate_leaves(
    pairs: Iterable[tuple[Any, Any]], leaves: Container[str] = (), prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yields the path and value of each leaf in nested mappings. A mapping at one of the paths `leaves` is a leaf."""
    for key, value in pairs:
        path = prefix + as_path(key)
        if isinstance(value, Mapping) and path not in leaves:
            yield from iterate_leaves(value.items(), leaves, path + ".")
        else:
            yield path, value
