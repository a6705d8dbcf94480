"""Running a model at other values than those it stores."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from gradice.core.checks import as_key
from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_names
from gradice.variables.objects.variable import TrainVar, assign_all, conform_value, describe_variable, resolve_variable
from gradice.variables.staging.scopes import Cell, Scope, Transaction, get_current_scope
from gradice.variables.trees.snapshot import collect_variables, index_by_variable
from gradice.variables.trees.state import State

logger = logging.getLogger("gradice")


class _Substitution(Scope):
    def __init__(self, values: dict[Any, Any]) -> None:
        super().__init__()
        self.values = values

    def read(self, variable: Cell) -> Any:
        return self.values[variable] if variable in self.values else self.parent.read(variable)

    def can_write(self, variable: Cell) -> bool:
        return variable not in self.values and self.parent.can_write(variable)

    def find_substitution(self, variable: Cell) -> Scope | None:
        return self.parent.find_substitution(variable) or (self if variable in self.values else None)


@contextlib.contextmanager
def use_values(obj: Any, values: Mapping[Any, Any]) -> Iterator[None]:
    """A context in which some of `obj`'s weights read as `values`, in this thread only.

    Derivatives of any order flow to `values`. Contexts nest, and the innermost wins. A substituted weight cannot be
    assigned. The logger `"gradice"` lists the substitutions at level `DEBUG`.

    Args:
        obj: A module, a `VarCollection`, or lists and dicts of those.
        values: A `State` or a dict, nested or with dotted paths, for any of the `TrainVar`s. Each array has the shape
            and dtype of its variable.

    Raises:
        StateError: For an unknown name, a variable that is not trainable, or a wrong shape or dtype.

    Example:
        ```python
        with gd.use_values(model, {"weight": jnp.zeros(3)}):
            y = model(x)
        ```
    """
    entries = index_by_variable(collect_variables(obj, "gd.use_values"), values, "gd.use_values")
    for variable, (name, _) in entries.items():
        if not isinstance(variable, TrainVar):
            raise StateError(
                f"gd.use_values substitutes only TrainVars, and not {describe_variable(variable, name)}. "
                "Leave it out, as gd.state(model, gd.TrainVar) does, or use gd.functional."
            )
    substituted = {variable: conform_value(value, variable, name) for variable, (name, value) in entries.items()}
    logger.debug("use_values substitutes %r", [name for name, _ in entries.values()])
    with _Substitution(substituted):
        yield


@contextlib.contextmanager
def use_variables(obj: Any) -> Iterator[None]:
    """A context in which `obj`'s variables read as their stored values, whatever `use_values` encloses it.

    Args:
        obj: A module, a `VarCollection`, or lists and dicts of those.
    """
    stored, names = {}, []
    for name, given in collect_variables(obj, "gd.use_variables").items():
        variable = resolve_variable(given)
        if outermost := get_current_scope().find_substitution(variable):
            stored[variable] = outermost.parent.read(variable)
            names.append(name)
    logger.debug("use_variables restores %r", names)
    with _Substitution(stored):
        yield


def functional(model: Any, function: Callable[..., Any] | None = None) -> Callable[..., tuple[Any, State]]:
    """Turns a model into a pure function, which any plain JAX transform accepts.

    Args:
        model: A module, a `VarCollection`, or lists and dicts of those.
        function: What to call, such as `model.encode`. The default is `model` itself.

    Returns:
        `f(values, *args, **kwargs) -> (output, updates)`. `values` is a `State` or a dict for any of the model's
        variables, trainable or not, and the rest keep their own. `updates` is a `State` of those that the call wrote.
        The model does not change.

    Example:
        ```python
        output, updates = jax.jit(gd.functional(model))(gd.state(model), x)
        gd.update(model, updates)
        ```
    """
    collect_variables(model, "gd.functional")
    run = model if function is None else function
    if not callable(run):
        raise ArgumentError(f"{type(run).__name__} is not callable. Say what to call: gd.functional(model, function).")

    @functools.wraps(run, assigned=("__name__", "__doc__"), updated=())
    def pure(values: Mapping[Any, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, State]:
        variables = collect_variables(model, "gd.functional")
        entries = index_by_variable(variables, values, "gd.functional")
        with Transaction({v: conform_value(value, v, name) for v, (name, value) in entries.items()}) as scope:
            output = run(*args, **kwargs)
        names = {resolve_variable(variable): name for name, variable in reversed(list(variables.items()))}
        assign_all(((v, value) for v, value in scope.written.items() if v not in names), check=False)
        updates = {names[v]: value for v, value in scope.written.items() if v in names}
        return output, State.from_flat_path(updates, {name: type(variables[name]) for name in updates})

    del pure.__wrapped__  # or inspect.signature would not show `values`
    return pure


def initial_values(obj: Any, key: jax.Array) -> State:
    """A new sample from the initialiser of each of `obj`'s `TrainVar`s. The variables do not change.

    Args:
        obj: A module, a `VarCollection`, or lists and dicts of those.
        key: A JAX random key.

    Returns:
        A `State` like `gd.state(obj, gd.TrainVar)`, for `gd.use_values` or `gd.update`.

    Raises:
        StateError: If a `TrainVar` was made without `init=`.
    """
    names = collect_variables(obj, "gd.initial_values")._names()
    weights = {paths[0]: variable for variable, paths in names.items() if isinstance(variable, TrainVar)}
    initializers = {name: variable.init for name, variable in weights.items() if variable.init}
    if missing := [name for name in weights if name not in initializers]:
        raise StateError(
            f"There is no initialiser for {format_names(missing)}. Give one as gd.TrainVar(x, init=...), "
            "or pass only the other variables, as model.vars().subset(...) selects them."
        )
    values = {
        name: conform_value(initializers[name](subkey, variable.shape, variable.dtype), variable, name)
        for (name, variable), subkey in zip(weights.items(), jax.random.split(as_key(key), len(weights)), strict=True)
    }
    return State.from_flat_path(values, {name: type(variable) for name, variable in weights.items()})
