"""Which weights a gradient or an optimiser is for."""

import types
from collections.abc import Collection, Iterator
from typing import Any

from gradice.core.errors import ArgumentError
from gradice.variables.foreign.boxing import box_arrays, find_unknown_collections
from gradice.variables.foreign.libraries import is_foreign_model
from gradice.variables.objects.children import get_children, iterate_reachable
from gradice.variables.objects.closures import get_referenced_objects
from gradice.variables.objects.module import iterate_named_variables
from gradice.variables.objects.variable import TrainVar, Variable, resolve_variable
from gradice.variables.trees.filters import Filter, check_globs
from gradice.variables.trees.snapshot import collect_variables


def select_weights(obj: Any, wrt: Filter, caller: str) -> dict[str, Variable]:
    """The distinct `TrainVar`s of `obj` that `wrt` selects, each by its first name."""
    weights = collect_variables(obj, caller).subset(TrainVar)
    if wrt is TrainVar:
        # Not a set: the order in which they are resolved becomes that of a compiled function's arguments.
        _check_no_hidden_weights(obj, list(weights.values()), caller)
        _check_collections(obj, weights.keys(), caller)
    check_globs(wrt, list(weights.keys()), caller)
    selected = weights.subset(wrt)
    if not selected:
        which = "" if wrt is TrainVar else f" that wrt={getattr(wrt, '__name__', repr(wrt))} selects"
        raise ArgumentError(f"{caller} found no TrainVar{which} in this {type(obj).__name__}.")
    return {names[0]: variable for variable, names in selected._names().items()}


def _check_no_hidden_weights(obj: Any, seen: Collection[Variable], caller: str) -> None:
    """Rejects weights that are constants to the module that refers to them, and so would never be trained."""
    fix = "If it is meant to be frozen, name the weights to train with wrt=."
    visible = {resolve_variable(variable) for variable in seen}
    for path, node in iterate_reachable(obj):
        if _has_plain_weights(node):
            raise ArgumentError(
                f"{caller} cannot differentiate the {type(node).__name__} at {path!r}, whose arrays are not gradice's "
                f"variables. Train the model with gd.Trainer. {fix}"
            )
        if isinstance(node, type | types.ModuleType | Variable) or get_children(node):
            continue
        for name, hidden in _find_hidden_objects(node, node, {}):
            if (isinstance(hidden, TrainVar) and resolve_variable(hidden) not in visible) or _has_plain_weights(hidden):
                raise ArgumentError(
                    f"{caller} cannot see the weight {name!r} inside {path!r}, as a {type(node).__name__} is no "
                    "module, so it would be neither trained nor saved. Keep it in a gd.Module or in an attribute of "
                    f"one, and access it through that attribute. {fix}"
                )


def _has_plain_weights(node: Any) -> bool:
    """Whether `node` is an Equinox or Flax object with trainable arrays that have no variables."""
    if not is_foreign_model(node):
        return False
    existing = {variable for _, variable in iterate_named_variables(node)}
    return any(isinstance(x, TrainVar) and x not in existing for _, x in iterate_named_variables(box_arrays(node)))


def _find_hidden_objects(node: Any, root: Any, visited: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """What is reachable from the attributes or the closure of `node`, a leaf of a model, with its dotted path."""
    visited[id(node)] = node
    if isinstance(node, types.MethodType):
        contents = {"self": node.__self__} if get_children(node.__self__) else getattr(node.__self__, "__dict__", {})
    else:
        contents = getattr(node, "__dict__", {})
    if isinstance(node, types.FunctionType):
        contents = contents | get_referenced_objects(node)
    for name, value in contents.items():
        descendants = list(iterate_reachable(value, name, (0,)))
        # As in `lambda x: self.layer(x)`: the model itself, or a larger one of which it is a part.
        if any(descendant is root for _, descendant in descendants):
            continue
        for path, descendant in descendants:
            yield path, descendant
            if isinstance(descendant, types.FunctionType) and id(descendant) not in visited:
                yield from _find_hidden_objects(descendant, root, visited)


def _check_collections(obj: Any, seen: Collection[str], caller: str) -> None:
    for path in find_unknown_collections(obj):
        if any(name.startswith(f"{path}.") for name in seen):
            raise ArgumentError(
                f"{caller} cannot determine whether to train {path!r}. Beside 'params' it looks like a Linen "
                "collection, which Flax does not train. Pass gd.Optimizer(model, transform, wrt=...) with the paths "
                "to train, such as wrt='params', or wrt='*' for all."
            )
