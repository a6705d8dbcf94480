"""One level of any object that may contain variables, and the paths through such objects."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from gradice.variables.staging.scopes import Cell, Stateful

OBJECT = "object"

_MAPPINGS: dict[type, Callable[[Any], dict[Any, Any]]] = {dict: lambda mapping: mapping}


def register_mapping(cls: type, entries: Callable[[Any], dict[Any, Any]]) -> None:
    """Makes `cls` a container, as `dict` is. `entries(obj)` is the dict that it wraps, and `cls(pairs)` makes one."""
    _MAPPINGS[cls] = entries


class Borrowed(tuple[Any, ...]):
    """Variables that a module uses and does not own. They get no name from it, so it neither saves nor trains them."""


class Children(NamedTuple):
    """One level of an object: its children with their names, and `rebuild(static, values)`, which makes one like it.

    An object with attributes has `OBJECT` for that, since it must exist before the children that refer back to it.
    """

    rebuild: Any
    static: Any
    names: Iterable[Any]
    values: Iterable[Any]


def _build_sequence(cls: type, children: Iterator[Any]) -> Any:
    return cls(children)


def _build_mapping(static: Any, children: Iterator[Any]) -> Any:
    cls, keys = static
    return cls(zip(keys, children, strict=True))


def _build_method(function: Any, children: Iterator[Any]) -> Any:
    return types.MethodType(function, *children)


def _build_partial(_: None, children: Iterator[Any]) -> Any:
    function, args, keywords = children
    return functools.partial(function, *args, **keywords)


def _build_pytree(treedef: Any, children: Iterator[Any]) -> Any:
    return treedef.unflatten(list(children))


def get_children(obj: Any) -> Children | None:
    """The next level of `obj`, or `None` if it is a leaf: a variable that stores a value, or a constant."""
    cls = type(obj)
    if isinstance(obj, Stateful):
        return None if isinstance(obj, Cell) and obj._target is obj else _get_attribute_children(obj)
    if cls in (list, tuple, Borrowed, set):
        return Children(_build_sequence, cls, range(len(obj)), obj)
    if cls in _MAPPINGS:
        return Children(_build_mapping, (cls, tuple(obj.keys())), obj.keys(), obj.values())
    if cls is types.MethodType and isinstance(obj.__self__, Stateful):
        return Children(_build_method, obj.__func__, ["__self__"], [obj.__self__])
    if cls is functools.partial:
        return Children(_build_partial, None, ["func", "args", "keywords"], [obj.func, obj.args, obj.keywords])
    if obj is not None and not jax.tree_util.all_leaves([obj]):
        seen = iter([False])  # the first call is for obj itself
        keyed, treedef = jax.tree_util.tree_flatten_with_path(obj, is_leaf=lambda _: next(seen, True))
        names = [jax.tree_util.keystr(path, simple=True) for path, _ in keyed]
        return Children(_build_pytree, treedef, names, [child for _, child in keyed])
    if cls is types.SimpleNamespace or (dataclasses.is_dataclass(cls) and hasattr(obj, "__dict__")):
        return _get_attribute_children(obj)
    return None


def _get_attribute_children(obj: Any) -> Children:
    attributes = vars(obj)
    return Children(OBJECT, (type(obj), tuple(attributes)), attributes.keys(), attributes.values())


def get_child_storage(obj: Any) -> dict[Any, Any] | list[Any] | set[Any] | None:
    """The dict, list or set in which `obj` keeps its children, or `None` if they cannot be replaced."""
    if type(obj) in _MAPPINGS:
        return _MAPPINGS[type(obj)](obj)
    if isinstance(obj, list | dict | set):
        return obj
    return None if isinstance(obj, types.MethodType) else getattr(obj, "__dict__", None)


def iterate_reachable(obj: Any, path: str = "", ancestor_ids: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every path from `obj`, with what is there, in assignment order. A cycle is followed once."""
    if id(obj) in ancestor_ids:
        return
    yield path, obj
    if not isinstance(obj, Cell | Borrowed) and (children := get_children(obj)):
        for name, child in zip(children.names, children.values, strict=True):
            yield from iterate_reachable(
                child, f"{path}.{name}" if ancestor_ids else str(name), (*ancestor_ids, id(obj))
            )
