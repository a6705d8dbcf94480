"""Filters, which select variables by type or by path."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any

from gradice.core.callers import warn_user
from gradice.core.errors import ArgumentError
from gradice.core.text import format_names, format_with_suggestions
from gradice.variables.objects.variable import Variable

type Filter = type[Variable] | str | Callable[[str, type[Variable]], bool] | Sequence[Filter] | EllipsisType


def matches_filter(filter: Filter, path: str, variable_type: type[Variable]) -> bool:
    """Whether `filter` selects the variable of this type at the dotted `path`.

    A type selects its subclasses too. A glob that matches a parent's path selects everything below that parent.
    """
    if filter is ...:
        return True
    if isinstance(filter, str):
        literal = path == filter or path.startswith(filter + ".")  # a name may itself contain brackets
        return literal or fnmatchcase(path, filter) or fnmatchcase(path, filter + ".*")
    if isinstance(filter, tuple | list):
        return any(matches_filter(part, path, variable_type) for part in filter)
    if isinstance(filter, type):
        if issubclass(filter, Variable):
            return issubclass(variable_type, filter)
    elif callable(filter):
        return bool(filter(path, variable_type))
    raise ArgumentError(
        f"{filter!r} is not a filter. Give a variable type such as gd.TrainVar, a path glob such as 'encoder.*', "
        "a function of (path, variable_type), a tuple of those, or `...`."
    )


def _is_catch_all(filter: Any) -> bool:
    return filter is ... or (isinstance(filter, tuple | list) and any(map(_is_catch_all, filter)))


def check_order(filters: Sequence[Filter]) -> None:
    """Refuses a list of filters in which some could never receive anything."""
    if not filters:
        raise ArgumentError("Give at least one filter. `...` selects everything.")
    if any(map(_is_catch_all, filters[:-1])):
        raise ArgumentError("`...` takes all that is left, so it may only be the last filter.")


def find_first_match(filters: Sequence[Filter], paths: Iterable[str], variable_type: type[Variable]) -> int:
    """The index of the first filter that selects any of a variable's `paths`, or `len(filters)` if none does."""
    paths = list(paths)
    indices = (
        i for i, filter in enumerate(filters) if any(matches_filter(filter, path, variable_type) for path in paths)
    )
    return next(indices, len(filters))


@dataclass(frozen=True)
class PathIn:
    """Selects exactly these paths, reading none of them as a glob."""

    paths: frozenset[str]

    def __call__(self, path: str, variable_type: type[Variable]) -> bool:
        return path in self.paths


def check_globs(wrt: Filter, paths: Collection[str], caller: str) -> None:
    """Refuses a path or glob that selects nothing. Beside one that does, it would leave weights untrained."""
    for glob in _find_unmatched_globs(wrt, paths):
        raise ArgumentError(
            f"{caller} found no weight that wrt={_format_glob(glob, paths)} selects. "
            f"The weights are {format_names(paths)}."
        )


def warn_unmatched(filter: Filter, paths: Collection[str]) -> None:
    """Warns of each path or glob in `filter` that selects none of `paths`, since it is probably misspelt."""
    for glob in _find_unmatched_globs(filter, paths) if paths else ():
        warn_user(f"The filter {_format_glob(glob, paths)} selects nothing. The paths are {format_names(paths)}.")


def _find_unmatched_globs(filter: Filter, paths: Collection[str]) -> Iterator[str]:
    if isinstance(filter, tuple | list):
        for part in filter:
            yield from _find_unmatched_globs(part, paths)
    elif isinstance(filter, str) and not any(matches_filter(filter, path, Variable) for path in paths):
        yield filter


def _format_glob(glob: str, paths: Collection[str]) -> str:
    """`glob`, with the close ones among the paths, their parents, and globs such as "*.weight" for their last parts."""
    parents = {path.rsplit(".", depth)[0] for path in paths for depth in range(path.count(".") + 1)}
    endings = {"*." + path.rpartition(".")[2] for path in parents if "." in path}
    return format_with_suggestions(glob, sorted(parents | endings))
