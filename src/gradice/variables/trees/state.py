"""A snapshot of variables in its two forms, each of which converts to the other: flat, and nested."""

import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_names, format_type, format_with_suggestions
from gradice.variables.objects import display
from gradice.variables.objects.variable import Variable
from gradice.variables.trees.entries import Entry, group_entries, iterate_entries, sort_entries, unwrap_single
from gradice.variables.trees.filters import Filter, PathIn, warn_unmatched
from gradice.variables.trees.paths import PathLike, as_pairs, as_path, get_sort_key, iterate_leaves


@jax.tree_util.register_pytree_with_keys_class
class FlatState(Mapping[str, Any]):
    """An immutable mapping from dotted paths to arrays, which remembers each one's variable type.

    It is a pytree with the same leaves, in the same order, as the `State` that nests those paths.

    Args:
        leaves: A mapping, or pairs, from paths to arrays of any shape. A variable gives its value and its type.
        types: The variable type at each path. Where none is known it is `gd.Variable`.

    Raises:
        StateError: If a path occurs twice, or is both a leaf and the parent of another.
    """

    __slots__ = ("_leaves", "_types")
    _leaves: dict[str, Any]
    _types: dict[str, type[Variable]]

    def __init__(self, leaves: Any = (), types: Mapping[Any, type[Variable]] | None = None) -> None:
        given = {as_path(path): variable_type for path, variable_type in (types or {}).items()}
        self._fill((path, given.get(path, inferred), leaf) for path, inferred, leaf in iterate_entries(leaves))

    def _fill(self, entries: Iterable[Entry]) -> None:
        entries = sort_entries(entries)
        self._leaves = {path: leaf for path, _, leaf in entries}
        self._types = {path: variable_type for path, variable_type, _ in entries}

    @classmethod
    def _from_entries(cls, entries: Iterable[Entry]) -> "FlatState":
        flat = object.__new__(cls)
        flat._fill(entries)
        return flat

    def _entries(self) -> Iterator[Entry]:
        return zip(self._leaves, self._types.values(), self._leaves.values(), strict=True)

    def __getitem__(self, path: PathLike) -> Any:
        return self._leaves[as_path(path)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    @property
    def paths(self) -> tuple[str, ...]:
        """The dotted paths, in leaf order."""
        return tuple(self._leaves)

    @property
    def leaves(self) -> list[Any]:
        """The arrays, in leaf order."""
        return list(self._leaves.values())

    @property
    def types(self) -> dict[str, type[Variable]]:
        """The variable type at each path."""
        return dict(self._types)

    def to_nested_state(self) -> "State":
        """The `State` with these paths, types and leaves."""
        return State(self)

    def map(self, function: Callable[[str, Any], Any]) -> "FlatState":
        """A copy in which each leaf is `function(path, leaf)`."""
        return self._from_entries((path, kind, function(path, leaf)) for path, kind, leaf in self._entries())

    def _group_by_filter(self, filters: Sequence[Filter]) -> list["FlatState"]:
        warn_unmatched(filters, self._leaves)
        return [self._from_entries(group) for group in group_entries(self._entries(), filters)]

    def split(self, *filters: Filter) -> Any:
        """As `State.split`: one `FlatState` for each filter, and an error if any leaf is left over."""
        *groups, rest = self._group_by_filter(filters)
        if rest:
            raise StateError(f"No filter takes {format_names(rest)}. End with `...` to keep the rest, or use filter().")
        return unwrap_single(groups)

    def filter(self, *filters: Filter) -> Any:
        """As `State.filter`: one `FlatState` for each filter, without the leaves that none takes."""
        return unwrap_single(self._group_by_filter(filters)[:-1])

    def merge(*states: Mapping[Any, Any]) -> "FlatState":
        """As `State.merge`: the leaves of all `states`, where the last wins at a shared path."""
        merged: dict[str, Entry] = {}
        for state in states:
            for path, variable_type, leaf in FlatState(state)._entries():
                untyped = variable_type is Variable and path in merged
                merged[path] = (path, merged[path][1] if untyped else variable_type, leaf)
        return FlatState._from_entries(merged.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(path), leaf) for path, leaf in self._leaves.items()]
        return children, tuple(self._types.items())

    @classmethod
    def tree_unflatten(cls, types: Any, leaves: Iterable[Any]) -> "FlatState":
        flat = object.__new__(cls)
        flat._types = dict(types)
        flat._leaves = dict(zip(flat._types, leaves, strict=True))
        return flat

    def __repr__(self) -> str:
        lines = [f"  {path!r}: {kind.__name__} {format_type(leaf)},\n" for path, kind, leaf in self._entries()]
        return "FlatState({\n" + "".join(lines) + "})" if lines else "FlatState({})"

    def _repr_html_(self) -> str:
        return display.format_html(self._entries())

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.render_treescope_mapping(self, self.items(), path, subtree_renderer)


class State(MutableMapping[str, Any]):
    """A nested mapping of arrays that remembers each one's variable type. `gd.state` and `gd.grad` return one.

    Keys are strings, and an int key means its string. `state.layers[0].weight`, `state["layers"]["0"]["weight"]` and
    `state["layers.0.weight"]` are the same leaf. Reach a key that is also a method's name, such as `filter`, with
    brackets. A `State` is a pytree whose leaves are ordered by path, whatever order they were added in.

    Args:
        mapping: Nested mappings of arrays of any shape. A variable gives its value and its type, and a bare array has
            the type `gd.Variable`. The mappings are copied and the arrays are not.
    """

    __slots__ = ("_children", "_types")
    _children: dict[str, Any]
    _types: dict[str, type[Variable]]  # it has the same keys in the same order; a subtree's entry means nothing

    def __init__(self, mapping: Any = ()) -> None:
        self._set_contents({}, {})
        for path, variable_type, leaf in FlatState(mapping)._entries():
            self._insert(path, leaf, variable_type)

    @classmethod
    def from_flat_path(cls, flat: Any, types: Mapping[Any, type[Variable]] | None = None) -> "State":
        """Nests a flat mapping. It undoes `flat_state`.

        Args:
            flat: A mapping, or pairs, from dotted paths or tuples of parts to arrays or variables.
            types: The variable type at each path, for bare arrays.
        """
        return cls(FlatState(flat, types))

    def _set_contents(self, children: dict[str, Any], types: dict[str, type[Variable]]) -> None:
        object.__setattr__(self, "_children", children)
        object.__setattr__(self, "_types", types)

    def _insert(self, path: str, child: Any, variable_type: type[Variable] | None) -> None:
        """Puts a leaf or a `State` at `path`. Without a type, a leaf takes that of the one it replaces."""
        key, dot, below = path.partition(".")
        if dot:
            if key not in self._children:
                self._insert(key, State(), Variable)
            if not isinstance(self._children[key], State):
                raise StateError(f"{key!r} is a leaf, so {path!r} cannot be set. Delete the leaf first.")
            return self._children[key]._insert(below, child, variable_type)
        in_order = key in self._children or not self or get_sort_key(next(reversed(self._children))) < get_sort_key(key)
        self._children[key] = child
        self._types[key] = variable_type or self._types.get(key, Variable)
        if not in_order:  # sorting here keeps it out of flattening, which runs on every jitted call
            keys = sorted(self._children, key=get_sort_key)
            self._set_contents({k: self._children[k] for k in keys}, {k: self._types[k] for k in keys})

    def _locate(self, key: PathLike) -> tuple["State", str]:
        """The `State` that directly contains `key`, and the last part of its path."""
        *parents, last = as_path(key).split(".")
        node: Any = self
        for part in parents:
            node = node._children.get(part) if isinstance(node, State) else None
        if not isinstance(node, State) or last not in node._children:
            raise KeyError(as_path(key))
        return node, last

    def _entries(self) -> Iterator[Entry]:
        for key, child in self._children.items():
            if isinstance(child, State):
                yield from iterate_entries(child, key + ".")
            else:
                yield key, self._types[key], child

    def __getitem__(self, key: PathLike) -> Any:
        node, last = self._locate(key)
        return node._children[last]

    def __setitem__(self, key: PathLike, value: Any) -> None:
        path = as_path(key)
        if isinstance(value, Variable):
            self._insert(path, value.value, type(value))
        elif isinstance(value, Mapping | list):
            subtree = State(value if isinstance(value, Mapping) else dict(enumerate(value)))
            if isinstance(old := self.get(path), State):  # its leaves keep their types, as a single leaf would
                new = subtree.flat_state()
                subtree = State.merge(old.filter(PathIn(frozenset(new))), new)
            self._insert(path, subtree, Variable)
        else:
            self._insert(path, value, None)

    def __delitem__(self, key: PathLike) -> None:
        node, last = self._locate(key)
        del node._children[last], node._types[last]

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)

    def __getattr__(self, name: str) -> Any:
        if name not in self._children:
            raise AttributeError(f"This State has no key {format_with_suggestions(name, self)}.")
        return self._children[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        self.__getattr__(name)
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.flat_state(),)

    @property
    def raw_mapping(self) -> Mapping[str, Any]:
        """A read-only mapping from this level's keys to its arrays and nested states."""
        return MappingProxyType(self._children)

    def flat_state(self) -> FlatState:
        """The same leaves in the same order, by dotted path."""
        return FlatState(self)

    def map(self, function: Callable[[str, Any], Any]) -> "State":
        """A copy in which each leaf is `function(path, leaf)`, where `path` is dotted."""
        return State(self.flat_state().map(function))

    def to_pure_dict(self, extract_fn: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """Plain nested dicts with string keys, holding each leaf or `extract_fn(leaf)`."""

        def convert(child: Any) -> Any:
            if isinstance(child, State):
                return child.to_pure_dict(extract_fn)
            return child if extract_fn is None else extract_fn(child)

        return {key: convert(child) for key, child in self._children.items()}

    def replace_by_pure_dict(
        self,
        pure_dict: Mapping[Any, Any],
        replace_fn: Callable[[Any, Any], Any] | None = None,
        *,
        partial: bool = False,
    ) -> None:
        """Replaces the leaves in place, and keeps their types. It undoes `to_pure_dict`.

        Args:
            pure_dict: Nested dicts with this state's paths, and arrays of its leaves' shapes.
            replace_fn: Makes each new leaf from the old one and the dict's value.
            partial: Whether the dicts may leave paths out.

        Raises:
            StateError: For a path that is missing or unknown, or a wrong shape. Nothing is changed then.
        """
        old = self.flat_state()
        new: dict[str, Any] = {}
        for path, value in iterate_leaves(as_pairs(pure_dict, "replace_by_pure_dict"), leaves=old):
            if path not in old:
                raise StateError(f"This State has no leaf {format_with_suggestions(path, old)}.")
            if path in new:
                raise StateError(f"The path {path!r} is given twice. An int key and its string are the same key.")
            new[path] = value if replace_fn is None else replace_fn(old[path], value)
            if hasattr(old[path], "shape") and (shape := np.shape(new[path])) != old[path].shape:
                raise StateError(f"{path!r} has shape {old[path].shape}, but its new value has shape {shape}.")
        if not partial and (missing := [path for path in old if path not in new]):
            raise StateError(f"The dict lacks {format_names(missing)}. Pass partial=True to keep the old values there.")
        for path, value in new.items():
            self._insert(path, value, None)

    def split(self, *filters: Filter) -> Any:
        """Divides the leaves among `filters`. Each leaf goes to the first filter that selects it.

        Returns:
            One `State` for one filter, and a tuple of them for several.

        Raises:
            StateError: If a leaf is left over. A last filter `...` takes all that is left.
        """
        return _nest_states(self.flat_state().split(*filters))

    def filter(self, *filters: Filter) -> Any:
        """As `split`, but drops the leaves that no filter selects."""
        return _nest_states(self.flat_state().filter(*filters))

    def merge(*states: Mapping[Any, Any]) -> "State":
        """A new `State` with the leaves of all `states`. The last wins at a shared path.

        `State.merge(a, b)`, `a.merge(b)` and `a | b` are the same.

        Raises:
            StateError: If a path is a leaf in one and a subtree in another.
        """
        return State(FlatState.merge(*states))  # type: ignore[arg-type]

    def __or__(self, other: Mapping[Any, Any]) -> "State":
        return self.merge(other) if isinstance(other, Mapping) else NotImplemented

    def __sub__(self, other: Mapping[Any, Any]) -> "State":
        """The leaves whose paths are not in `other`."""
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.split(PathIn(frozenset(FlatState(other))), ...)[1]

    def _format_body(self) -> str:
        lines = []
        for key, child in self._children.items():
            text = (
                child._format_body()
                if isinstance(child, State)
                else f"{self._types[key].__name__} {format_type(child)}"
            )
            lines.append(f"{key!r}: {text},\n")
        return "{\n" + textwrap.indent("".join(lines), "  ") + "}" if lines else "{}"

    def __repr__(self) -> str:
        return f"State({self._format_body()})"

    def _repr_html_(self) -> str:
        return self.flat_state()._repr_html_()

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.render_treescope_mapping(self, self.items(), path, subtree_renderer)


def _nest_states(flat: FlatState | tuple[FlatState, ...]) -> State | tuple[State, ...]:
    return tuple(map(State, flat)) if isinstance(flat, tuple) else State(flat)


def _flatten(state: State) -> tuple[Iterable[Any], Any]:
    return state._children.values(), tuple(state._types.items())


def _flatten_with_keys(state: State) -> tuple[Iterable[tuple[Any, Any]], Hashable]:
    children, types = _flatten(state)
    return list(zip(map(jax.tree_util.DictKey, state), children, strict=True)), types


def _unflatten(types: Any, children: Iterable[Any]) -> State:
    state, types = object.__new__(State), dict(types)
    state._set_contents(dict(zip(types, children, strict=True)), types)
    return state


jax.tree_util.register_pytree_with_keys(State, _flatten_with_keys, _unflatten, _flatten)


def create_path_filters(labels: Mapping[Any, Any]) -> dict[Any, Filter]:
    """Turns a state of labels, as `optax.multi_transform` takes, into one filter for each label.

    Args:
        labels: A `State`, or nested dicts, whose leaves are hashable labels such as strings.

    Returns:
        A dict from each label to a filter that selects exactly the paths that have it.

    Example:
        ```python
        labels = gd.state(model).map(lambda path, x: "decay" if x.ndim > 1 else "plain")
        decayed = gd.state(model, gd.create_path_filters(labels)["decay"])
        ```
    """
    groups: dict[Any, set[str]] = {}
    for path, label in FlatState(labels).items():
        if not isinstance(label, Hashable):
            raise ArgumentError(f"The label at {path!r} is {format_type(label)}. Use strings or ints as labels.")
        groups.setdefault(label, set()).add(path)
    return {label: PathIn(frozenset(paths)) for label, paths in groups.items()}
