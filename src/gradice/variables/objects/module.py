"""Objects that contain variables."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from gradice.core.errors import StateError
from gradice.core.text import format_type
from gradice.core.tracing.traces import get_trace_state, is_top_level
from gradice.variables.objects.children import iterate_reachable
from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.variable import TrainRef, Variable, describe_variable, is_array_like
from gradice.variables.staging.scopes import STORAGE, Stateful, get_current_scope, get_origin
from gradice.variables.staging.structure import register_pytree

is_stateful = type.__instancecheck__.__get__(Stateful)  # as an is_leaf for JAX, this runs without entering Python


def iterate_named_variables(obj: Any) -> Iterator[tuple[str, Variable]]:
    """Every path from `obj` to a variable, in assignment order, so a tied one repeats. A variable's own path is ""."""
    return ((path, node) for path, node in iterate_reachable(obj) if isinstance(node, Variable))


def has_variables(obj: Any) -> bool:
    return next(iterate_named_variables(obj), None) is not None


def unwrap_variables(tree: Any) -> Any:
    """`tree` with each bare variable replaced by its value. Modules stay as they are."""
    return jax.tree.map(lambda x: x.value if isinstance(x, Variable) else x, tree, is_leaf=is_stateful)


class Module(Stateful):
    """An object whose attributes contain variables: directly, in other modules, or in lists, tuples, dicts and pytrees.

    A subclass need not call `super().__init__()`. A module is a pytree whose leaves are the values of its distinct
    variables. Its other attributes are constants: changing one recompiles the functions that use the module, so keep
    a number that changes often in a `StateVar`.

    Attributes:
        training: `True` until `eval()` is called.

    Example:
        ```python
        class Scale(gd.Module):
            def __init__(self, size):
                self.weight = gd.TrainVar(jnp.ones(size))

            def __call__(self, x):
                return self.weight.value * x
        ```
    """

    training: bool = True
    _flattens_itself = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    def vars(self) -> VarCollection:
        """The variables of this module and those within it, by their dotted attribute paths."""
        return VarCollection(iterate_named_variables(self))

    def train(self) -> Self:
        """Puts this module and all within it in training mode, and returns it."""
        return self._set_training(True)

    def eval(self) -> Self:
        """Puts this module and all within it in evaluation mode, and returns it."""
        return self._set_training(False)

    def _set_training(self, training: bool) -> Self:
        for module in [node for _, node in iterate_reachable(self) if isinstance(node, Module)]:
            module.training = training
        return self

    def __getattribute__(self, name: str) -> Any:
        if (scope := get_current_scope()) is not STORAGE:
            scope.touch(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes, label = vars(self), f"{type(self).__name__}.{name}"
        old = attributes.get(name)
        if isinstance(old, Variable) and is_array_like(value):
            raise StateError(
                f"That would replace {describe_variable(old, label)} by a plain array. Call {name}.assign(value)."
            )
        if value is not old and _would_leak_tracer(self, value):
            raise StateError(
                f"{label} was set to a traced value under a transform, which the module outlives. "
                "Make it a gd.StateVar in __init__, and assign to that."
            )
        if isinstance(value, Variable) and not isinstance(value, TrainRef) and not value._label:
            value._label = label
        if name == "training" and value is type(self).training:
            attributes.pop(name, None)  # so that eval() and then train() give back the very same structure
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        get_current_scope().touch(self)
        object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        return _format_object(self, ())


register_pytree(Module)


def _would_leak_tracer(module: Module, value: Any) -> bool:
    if is_top_level() or get_origin(module).trace == (trace := get_trace_state()):
        return False
    return any(
        get_origin(leaf).trace == trace if is_stateful(leaf) else isinstance(leaf, jax.core.Tracer)
        for leaf in jax.tree.leaves(value, is_leaf=is_stateful)
    )


def _format_object(obj: Any, ancestor_ids: tuple[int, ...]) -> str:
    """`obj` on one line if it fits, and otherwise with a line for each public attribute or item."""
    if id(obj) in ancestor_ids:
        return "..."
    if isinstance(obj, Module) and (not ancestor_ids or type(obj).__repr__ is Module.__repr__):
        opening, closing = f"{type(obj).__name__}(", ")"
        items = [(f"{name}=", value) for name, value in vars(obj).items() if not name.startswith("_")]
    elif type(obj) in (list, tuple):
        opening, closing = "[]" if isinstance(obj, list) else "()"
        items = [("", value) for value in obj]
    elif type(obj) is dict:
        opening, closing = "{", "}"
        items = [(f"{key!r}: ", value) for key, value in obj.items()]
    elif is_array_like(obj) and np.ndim(obj):
        return format_type(obj)
    else:
        return getattr(obj, "__name__", None) or repr(obj)
    parts = [prefix + _format_object(value, (*ancestor_ids, id(obj))) for prefix, value in items]
    if len(line := ", ".join(parts)) <= 100 and "\n" not in line:
        return opening + line + closing
    return opening + "".join("\n  " + part.replace("\n", "\n  ") + "," for part in parts) + "\n" + closing
