"""Recognizes another library's distributions by the names of their classes, so that the library is never imported."""

from collections.abc import Iterator
from typing import Any


def list_families(obj: Any, library: str) -> list[str]:
    """The names of the classes from `library` that `obj` is an instance of."""
    return [cls.__name__ for cls in type(obj).__mro__ if cls.__module__.partition(".")[0] == library]


def is_any_family(obj: Any, library: str, *names: str) -> bool:
    """Whether `obj` is an instance of one of these classes from `library`."""
    return not set(names).isdisjoint(list_families(obj, library))


def get_exact_family(obj: Any, library: str) -> str | None:
    """The name of `obj`'s class, unless that is a user's subclass, which may sample in its own way."""
    return type(obj).__name__ if type(obj).__module__.partition(".")[0] == library else None


def iter_parts(obj: Any, library: str) -> Iterator[Any]:
    """The distributions from `library` in `obj`, at any depth: itself, the base of a transform, a mixture's parts."""
    if is_any_family(obj, library, "Distribution"):
        yield obj
        obj = [child for _, child in sorted(vars(obj).items())]  # an order that flattening a pytree keeps
    for child in obj if isinstance(obj, list | tuple) else ():
        yield from iter_parts(child, library)
