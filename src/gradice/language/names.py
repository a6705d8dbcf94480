"""`gd.deterministic` and `gd.scope`: names for values, and prefixes for names."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Treedef, partition
from gradice.core.tracing.location import enter_scope
from gradice.core.tracing.markers import Marker, bind_marker


@dataclass(frozen=True, eq=False)
class Deterministic(Marker):
    function = "deterministic"
    name: str
    value: Treedef


@dataclass(frozen=True, eq=False)
class Prefix(Marker):
    """Enters the scope `name`, or leaves the innermost one if that is `None`."""

    function = "scope"
    name: str | None


def deterministic[T](name: str, value: T) -> T:
    """Names `value`, any array or pytree, as a node of the graph that `gd.trace` builds, and returns it."""
    check_name(name, "deterministic")
    arrays, treedef = partition(value)
    return treedef.fill(bind_marker(Deterministic(name, treedef), arrays, [jax.typeof(array) for array in arrays]))


@contextlib.contextmanager
def scope(prefix: str) -> Iterator[None]:
    """A block in which the name of each site, cost, metric and data plate becomes `"prefix/name"`."""
    check_name(prefix, "scope")
    bind_marker(Prefix(prefix))
    try:
        with enter_scope(prefix):
            yield
    finally:
        bind_marker(Prefix(None))


def check_name(name: Any, function: str) -> None:
    if not isinstance(name, str) or not name:
        description = "an empty one" if isinstance(name, str) else type(name).__name__
        raise ArgumentError(f"The first argument of gd.{function} is its name, a string, but it got {description}.")
