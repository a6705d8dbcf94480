"""Mutable variables by name."""

import contextlib
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any

import jax

from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_names, format_with_suggestions
from gradice.variables.objects import display
from gradice.variables.objects.children import register_mapping
from gradice.variables.objects.replication import replicate_variables
from gradice.variables.objects.variable import Variable, assign_all
from gradice.variables.trees.filters import Filter, find_first_match, warn_unmatched
from gradice.variables.trees.paths import PathLike, as_pairs, as_path

Renamer = Callable[[str], str] | Mapping[str, str] | Sequence[tuple[str | re.Pattern[str], str]]


class VarCollection(Mapping[str, Variable]):
    """An ordered mapping from dotted names to mutable variables. `Module.vars()` returns one.

    A tied variable has several names. `keys`, `values`, `items` and `len` count every name, but iterating over the
    collection itself yields each *variable* once.

    Args:
        variables: A mapping, or pairs, from names to variables.

    Raises:
        StateError: If two different variables have one name.
    """

    def __init__(self, variables: Mapping[Any, Variable] | Iterable[tuple[Any, Variable]] = ()) -> None:
        self._variables: dict[str, Variable] = {}
        self.update(variables)

    def __getitem__(self, name: PathLike) -> Variable:
        return self._variables[as_path(name)]

    def __setitem__(self, name: PathLike, variable: Variable) -> None:
        self.update([(name, variable)])

    def __delitem__(self, name: PathLike) -> None:
        del self._variables[as_path(name)]

    def __iter__(self) -> Iterator[Variable]:  # type: ignore[override]
        return iter(dict.fromkeys(self._variables.values()))

    def __len__(self) -> int:
        return len(self._variables)

    def __contains__(self, item: object) -> bool:
        return item in (self._variables.values() if isinstance(item, Variable) else self._variables)

    def __copy__(self) -> "VarCollection":
        return VarCollection(self)

    def __add__(self, other: Mapping[str, Variable]) -> "VarCollection":
        return VarCollection([*self.items(), *other.items()]) if isinstance(other, Mapping) else NotImplemented

    def keys(self) -> KeysView[str]:
        """Every name."""
        return self._variables.keys()

    def values(self) -> ValuesView[Variable]:
        """The variable of every name, so a tied one repeats."""
        return self._variables.values()

    def items(self) -> ItemsView[str, Variable]:
        """Every name with its variable."""
        return self._variables.items()

    def _names(self) -> dict[Variable, list[str]]:
        """Each variable's names. The first is the one that states and checkpoints use."""
        names: dict[Variable, list[str]] = {}
        for name, variable in self.items():
            names.setdefault(variable, []).append(name)
        return names

    def _group_by_storage(self) -> dict[Variable, list[str]]:
        """As `_names`, with one entry for each stored value: a `TrainRef`'s names follow those of its `TrainVar`."""
        names = self._names()
        owners = {variable: variable for variable in names if variable._target is variable}
        stores: dict[Variable, list[str]] = {owner: names[owner] for owner in owners}
        for ref in [variable for variable in names if variable not in owners]:
            stores.setdefault(owners.setdefault(ref._target, ref), []).extend(names[ref])
        return stores

    def update(self, variables: Mapping[Any, Variable] | Iterable[tuple[Any, Variable]]) -> None:
        """Adds named variables, all or none.

        Raises:
            StateError: If a name already belongs to another variable.
        """
        added: dict[str, Variable] = {}
        for key, variable in as_pairs(variables, "VarCollection"):
            name = as_path(key)
            if not isinstance(variable, Variable):
                raise ArgumentError(
                    f"{name!r} must be a variable such as gd.TrainVar(x), not {type(variable).__name__}."
                )
            if added.setdefault(name, self._variables.get(name, variable)) is not variable:
                raise StateError(f"Two different variables are named {name!r}. Rename one, or delete the name first.")
        self._variables.update(added)

    def tensors(self, is_a: Filter = ...) -> list[jax.Array]:
        """The value of each variable that the filter `is_a` selects, in order, and a tied one once."""
        return [variable.value for variable in self.subset(is_a)]

    def assign(self, tensors: Sequence[Any]) -> None:
        """Gives each variable a new value, all or none.

        Args:
            tensors: Arrays in the order, and with the shapes and dtypes, of `tensors()`.

        Raises:
            StateError: If the count, a shape or a dtype is wrong.
        """
        if isinstance(tensors, Mapping) or not isinstance(tensors, Iterable):
            raise ArgumentError("assign takes a list of arrays, like tensors(). To assign by name, use gd.update.")
        tensors, names = list(tensors), self._names()
        if len(tensors) != len(names):
            raise StateError(f"assign got {len(tensors)} arrays for {len(names)} variables. A tied variable takes one.")
        self._assign_named({paths[0]: tensor for paths, tensor in zip(names.values(), tensors, strict=True)})

    def _assign_named(self, values: Mapping[str, Any]) -> None:
        assign_all([(self[name], value) for name, value in values.items()], names=values)

    def subset(self, is_a: Filter | None = None, is_not: Filter | None = None) -> "VarCollection":
        """The variables that `is_a` selects and `is_not` does not. With neither, all of them.

        A tied variable is selected by any of its names, and keeps them all.
        """
        filters = [() if is_not is None else is_not, ... if is_a is None else is_a]
        warn_unmatched(filters, self.keys())
        retained = {
            variable
            for variable, names in self._names().items()
            if find_first_match(filters, names, type(variable)) == 1
        }
        return VarCollection((name, variable) for name, variable in self.items() if variable in retained)

    def rename(self, renamer: Renamer) -> "VarCollection":
        """The same variables under new names.

        Args:
            renamer: A function from an old name to a new one; a dict from old names, or their leading parts, to new
                ones, such as `{"encoder": "backbone"}`; or a list of `(pattern, replacement)` pairs for `re.sub`,
                which apply in turn.

        Raises:
            StateError: If two variables get one name, or a dict's key matches nothing.
        """
        rename = _as_function(renamer, list(self.keys()))
        return VarCollection((rename(name), variable) for name, variable in self.items())

    def replicate(self, devices: Sequence[jax.Device] | None = None) -> contextlib.AbstractContextManager[None]:
        """A context in which each variable contains one copy for each device.

        A value of shape `(...)` becomes `(len(devices), ...)`, sharded along its first axis, and a `RandomState`
        becomes one stream for each device. On exit the copies are combined by each variable's `reduce`. After an
        exception, every variable gets back the value that it had on entry.

        Args:
            devices: The devices to use. The default is all local ones.
        """
        return replicate_variables(list(self._group_by_storage()), devices)

    def _iterate_entries(self) -> display.Entries:
        return ((" = ".join(names), type(v), v) for v, names in self._names().items())

    def __repr__(self) -> str:
        return display.format_text(self._iterate_entries())

    def _repr_html_(self) -> str:
        return display.format_html(self._iterate_entries())

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.render_treescope_mapping(self, self.items(), path, subtree_renderer)


register_mapping(VarCollection, lambda collection: collection._variables)


def _as_function(renamer: Any, names: list[str]) -> Callable[[str], str]:
    if isinstance(renamer, Mapping):
        return _make_prefix_renamer({as_path(old): as_path(new) for old, new in renamer.items()}, names)
    if callable(renamer):
        return renamer
    rules = as_pairs(renamer, "rename, if not given a function,")

    def substitute(name: str) -> str:
        for pattern, replacement in rules:
            try:
                name = re.sub(pattern, replacement, name)
            except (re.error, TypeError) as error:
                raise ArgumentError(f"rename cannot replace {pattern!r} by {replacement!r}: {error}.") from error
        return name

    return substitute


def _list_prefixes(name: str) -> list[str]:
    """`name` and its parents, longest first."""
    return [name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1)]


def _make_prefix_renamer(table: dict[str, str], names: list[str]) -> Callable[[str], str]:
    known = {prefix for name in names for prefix in _list_prefixes(name)}
    if unknown := [old for old in table if old not in known]:
        raise StateError(
            f"There is nothing to rename at {format_names(unknown, lambda old: format_with_suggestions(old, known))}."
        )

    def rename(name: str) -> str:
        old = next((prefix for prefix in _list_prefixes(name) if prefix in table), None)
        return name if old is None else (table[old] + name.removeprefix(old)).removeprefix(".")

    return rename
