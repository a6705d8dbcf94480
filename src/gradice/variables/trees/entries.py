"""The leaves of a state as a flat list, the form in which they are read, sorted and divided among filters."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gradice.core.errors import ArgumentError, StateError
from gradice.variables.objects.variable import Variable
from gradice.variables.staging.scopes import Stateful
from gradice.variables.trees.filters import Filter, check_order, find_first_match
from gradice.variables.trees.paths import as_pairs, as_path, get_sort_key

Entry = tuple[str, type[Variable], Any]
"""A path, the type of the variable that was there, and its value."""


def iterate_entries(source: Any, prefix: str = "") -> Iterator[Entry]:
    """The entries of a `State`, a `FlatState`, or mappings that nest those, arrays and variables."""
    if hasattr(type(source), "_entries"):
        yield from ((prefix + path, variable_type, leaf) for path, variable_type, leaf in source._entries())
        return
    for key, value in as_pairs(source, "A state"):
        path = prefix + as_path(key)
        if isinstance(value, Mapping):
            yield from iterate_entries(value, path + ".")
        elif isinstance(value, list):
            yield from iterate_entries(dict(enumerate(value)), path + ".")
        elif isinstance(value, Variable):
            yield path, type(value), value.value
        elif isinstance(value, Stateful):
            raise ArgumentError(f"A state contains values, but {path!r} is a module. Use gd.state to take its values.")
        else:
            yield path, Variable, value


def sort_entries(entries: Iterable[Entry]) -> list[Entry]:
    """`entries`, sorted. It rejects a path that occurs twice, or that is both a leaf and the parent of another."""
    entries = sorted(entries, key=lambda entry: get_sort_key(entry[0]))
    for (before, _, _), (after, _, _) in itertools.pairwise(entries):  # sorting puts any conflict side by side
        if before == after:
            raise StateError(f"The path {before!r} is given twice. An int key and its string are the same key.")
        if after.startswith(before + "."):
            raise StateError(f"{before!r} cannot be both a leaf and the parent of {after!r}. Rename or drop one.")
    return entries


def group_entries(entries: Iterable[Entry], filters: Sequence[Filter]) -> list[list[Entry]]:
    """The entries that each filter takes, and then the rest."""
    check_order(filters)
    groups: list[list[Entry]] = [[] for _ in range(len(filters) + 1)]
    for path, variable_type, leaf in entries:
        groups[find_first_match(filters, [path], variable_type)].append((path, variable_type, leaf))
    return groups


def unwrap_single(groups: Sequence[Any]) -> Any:
    """One filter gives one result, and several give a tuple."""
    return groups[0] if len(groups) == 1 else tuple(groups)
