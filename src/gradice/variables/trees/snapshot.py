"""Copying values out of mutable variables, and back in."""

from collections.abc import Mapping
from typing import Any

from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_with_suggestions
from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.module import Module, iterate_named_variables
from gradice.variables.objects.variable import Variable, resolve_variable
from gradice.variables.trees.entries import unwrap_single
from gradice.variables.trees.filters import Filter, check_order, find_first_match, warn_unmatched
from gradice.variables.trees.state import FlatState, State


def collect_variables(obj: Any, caller: str) -> VarCollection:
    """The variables of `obj`, which must be an object that can contain them."""
    variables = obj if isinstance(obj, VarCollection) else VarCollection(iterate_named_variables(obj))
    if not variables and not isinstance(obj, Module | VarCollection):
        raise ArgumentError(
            f"The first argument of {caller} must be a module, a VarCollection, or a list or dict of those. "
            f"This {type(obj).__name__} contains no variables."
        )
    return variables


def index_by_variable(variables: VarCollection, values: Any, caller: str) -> dict[Variable, tuple[str, Any]]:
    """The name and the value that `values` gives each variable."""
    if not isinstance(values, Mapping):
        raise ArgumentError(
            f"{caller} takes the values as a State or a dict by name, such as gd.state(model, gd.TrainVar), "
            f"not as {type(values).__name__}."
        )
    entries: dict[Variable, tuple[str, Any]] = {}
    for name, value in FlatState(values).items():
        if name not in variables:
            raise StateError(f"{caller} found no variable named {format_with_suggestions(name, variables.keys())}.")
        first_name, first_value = entries.setdefault(resolve_variable(variables[name]), (name, value))
        if first_value is not value:
            raise StateError(f"{first_name!r} and {name!r} are one tied variable. Give a value for only one.")
    return entries


def state(obj: Any, *filters: Filter) -> Any:
    """A snapshot of the values of `obj`'s variables. Later changes to either do not affect the other.

    A tied variable appears once, under its first path, and a filter may select it by any of its paths.

    Args:
        obj: A module, a `VarCollection`, or lists and dicts of modules and variables.
        *filters: Each variable goes to the first filter that selects it, and is left out if none does. With no
            filter, all are taken. A path that selects nothing gives a warning.

    Returns:
        A `State`, or for several filters a tuple with one for each.

    Example:
        ```python
        weights, rest = gd.state(model, gd.TrainVar, ...)
        gd.update(model, jax.tree.map(jnp.zeros_like, weights))
        ```
    """
    filters = filters or (...,)
    check_order(filters)
    groups: list[dict[str, Variable]] = [{} for _ in range(len(filters) + 1)]
    variables = collect_variables(obj, "gd.state")
    warn_unmatched(filters, variables.keys())
    for variable, names in variables._group_by_storage().items():
        groups[find_first_match(filters, names, type(variable))][names[0]] = variable
    return unwrap_single([State(group) for group in groups[:-1]])


def update(obj: Any, *states: Mapping[Any, Any] | Module) -> None:
    """Assigns the values in `states` to `obj`'s variables, all or none. Variables that they leave out are unchanged.

    Args:
        obj: A module, a `VarCollection`, or lists and dicts of modules and variables.
        *states: Each is a `State`, a `FlatState`, a dict that is nested or has dotted paths, or another module. Its
            arrays have the variables' shapes and dtypes. Where several give one variable a value, the last wins.

    Raises:
        StateError: For an unknown path, a wrong shape or dtype, or a state with two values for one tied variable.
    """
    variables = collect_variables(obj, "gd.update")
    latest: dict[Variable, tuple[str, Any]] = {}
    for values in states:
        latest |= index_by_variable(variables, state(values) if isinstance(values, Module) else values, "gd.update")
    variables._assign_named(dict(latest.values()))
