"""Flattens a graph of modules into its variables and a hashable structure, and unflattens it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from gradice.variables.objects.children import OBJECT, get_children, iterate_reachable
from gradice.variables.objects.constants import wrap_constant
from gradice.variables.staging.guard import Guard
from gradice.variables.staging.scopes import Cell, Origin, Stateful, get_current_scope, get_origin, read_variable

_CONSTANT, _TRACER, _VARIABLE, _REFERENCE = "constant", "tracer", "variable", "again"


class _Label(str):
    """A variable's name for messages, which is no part of the structure."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class GraphWalk:
    """The result of one walk from `root`.

    Args:
        root: Any object.
        known: Objects to refer to by position, and not to enter.
        keep: Whether to treat a module or a variable as a constant, and so keep it by reference.

    Attributes:
        structure: All but the leaves.
        leaves: The distinct variables, and any tracers in plain attributes, which could not be constants.
        objects: `known`, and then the distinct modules, variables and other objects that have an identity.
        guard: Whether the walk would still give the same result.
    """

    def __init__(self, root: Any, known: Sequence[Any] = (), keep: Callable[[Stateful], bool] | None = None) -> None:
        self.leaves: list[Any] = []
        self.objects = list(known)
        self.guard = Guard()
        self._keep = keep
        self._positions = {id(obj): position for position, obj in enumerate(known)}
        self.structure = Structure(self._visit(root))

    def _visit(self, obj: Any) -> tuple[Any, ...]:
        if id(obj) in self._positions:
            return _REFERENCE, self._positions[id(obj)]
        if self._keep and isinstance(obj, Stateful) and self._keep(obj):
            return _CONSTANT, wrap_constant(obj)
        if children := get_children(obj):
            if children.rebuild is OBJECT:
                self._register_object(obj)
            self.guard.add(obj)
            return children.rebuild, children.static, tuple(map(self._visit, children.values))
        if isinstance(obj, Cell):
            variable = get_current_scope().resolve(obj)
            if variable is not obj:
                return self._visit(variable)
            self._register_object(obj)
            self.leaves.append(obj)
            attributes = tuple((name, wrap_constant(value)) for name, value in vars(obj).items())
            return _VARIABLE, type(obj), attributes, _Label(obj._label)
        if isinstance(obj, jax.core.Tracer):
            self.leaves.append(obj)
            return (_TRACER,)
        return _CONSTANT, wrap_constant(obj)

    def _register_object(self, obj: Any) -> None:
        self._positions[id(obj)] = len(self.objects)
        self.objects.append(obj)

    def values(self) -> list[Any]:
        """The current value of each leaf."""
        return [read_variable(leaf) if isinstance(leaf, Cell) else leaf for leaf in self.leaves]


class Structure(NamedTuple):
    """A graph without its leaves. Graphs that differ only in their leaves have equal structures."""

    plan: tuple[Any, ...]

    def build(self, values: Iterable[Any], objects: list[Any]) -> Any:
        """A new graph with these leaves. `objects` starts as `GraphWalk`'s `known`, and grows as its `objects` did."""
        return _build_node(self.plan, iter(values), objects)

    def unflatten(self, values: Iterable[Any]) -> Any:
        objects: list[Any] = []
        root = self.build(values, objects)
        if not get_current_scope().owns_trace():
            mark_as_copies(objects)
        return root

    def __repr__(self) -> str:
        return _format_plan(self.plan)


def _build_node(plan: tuple[Any, ...], values: Iterator[Any], objects: list[Any]) -> Any:
    kind = plan[0]
    if kind == _CONSTANT:
        return plan[1][1]
    if kind == _REFERENCE:
        return objects[plan[1]]
    if kind == _TRACER:
        return next(values)
    if kind == _VARIABLE:
        _, cls, attributes, label = plan
        objects.append(variable := Stateful.__new__(cls))
        variable._value, variable._label = next(values), str(label)
        vars(variable).update((name, values_in_use[1]) for name, values_in_use in attributes)
        return variable
    _, static, plans = plan
    children = (_build_node(child, values, objects) for child in plans)
    if kind != OBJECT:
        return kind(static, children)
    cls, names = static
    objects.append(obj := Stateful.__new__(cls) if issubclass(cls, Stateful) else cls.__new__(cls))
    vars(obj).update(zip(names, children, strict=True))
    return obj


def _format_plan(plan: tuple[Any, ...]) -> str:
    """A structure in brief, for JAX's messages about pytrees that do not match."""
    kind = plan[0]
    if kind == _CONSTANT:
        return repr(plan[1][1])
    if kind in (_VARIABLE, _TRACER, _REFERENCE):
        return plan[1].__name__ if kind == _VARIABLE else "..."
    children = list(map(_format_plan, plan[2]))
    if kind != OBJECT:
        return f"[{', '.join(children)}]"
    cls, names = plan[1]
    return f"{cls.__name__}({', '.join(f'{name}={child}' for name, child in zip(names, children, strict=True))})"


def mark_as_copies(objects: Iterable[Any]) -> None:
    """Makes writes to the variables among `objects` errors, since the transform that made them will drop them."""
    for obj in objects:
        if isinstance(obj, Cell):
            obj._gradice_origin = Origin(*get_origin(obj)[:2], is_copy=True)


def register_pytree(cls: type[Stateful]) -> None:
    """Makes `cls` a pytree whose leaves are the values of its distinct variables."""
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, Structure.unflatten, _flatten)


def _flatten(obj: Stateful) -> tuple[list[Any], Structure]:
    walk = GraphWalk(obj)
    return walk.values(), walk.structure


def _flatten_with_keys(obj: Stateful) -> tuple[list[tuple[Any, Any]], Structure]:
    walk = GraphWalk(obj)
    paths: dict[int, str] = {}
    for path, node in iterate_reachable(obj):
        paths.setdefault(id(node._target if isinstance(node, Cell) else node), path or "value")
    keys = [jax.tree_util.GetAttrKey(paths.get(id(leaf), f"borrowed.{i}")) for i, leaf in enumerate(walk.leaves)]
    return list(zip(keys, walk.values(), strict=True)), walk.structure
