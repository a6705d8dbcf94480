"""Training variables with optax."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from gradice.core.errors import ArgumentError, StateError
from gradice.core.text import format_names
from gradice.transforms.optax_support import (
    call_with_required_arguments,
    check_no_inner_lookahead,
    initialize_transform,
    wrap_lookahead,
)
from gradice.transforms.selection import select_weights
from gradice.variables.foreign.boxing import BoxedModel, is_boxed
from gradice.variables.objects.children import Borrowed
from gradice.variables.objects.module import Module, is_stateful, iterate_named_variables
from gradice.variables.objects.variable import StateVar, TrainVar, assign_all
from gradice.variables.trees.filters import Filter
from gradice.variables.trees.paths import format_dotted_path
from gradice.variables.trees.snapshot import state
from gradice.variables.trees.state import FlatState, State

if TYPE_CHECKING:
    import optax


class Optimizer(Module):
    """Updates a model's weights in place with any optax transform.

    Its own variables are the arrays of the optax state, with names such as `state.0.mu.encoder.weight`, so
    `gd.save(path, {"model": model, "optimizer": optimizer})` stores all that it takes to resume.

    Args:
        model: A module, a `VarCollection`, or lists and dicts of those. For `gd.Trainer`, any model that it takes.
        transform: Such as `optax.adam(1e-3)`. It gets the weights and their gradients as `State`s. If it has a mask or
            labels in the form of dicts, or of the model itself, it gets them in that form.
        wrt: A filter that narrows the `TrainVar`s to train, such as `"decoder"`.

    Attributes:
        state: The variables of the optax state, by path.
    """

    _treedef: Any
    _params_treedef: Any
    _boxed_model: BoxedModel | None = None  # set if some of the weights are plain arrays in the model

    def __init__(self, model: Any, transform: "optax.GradientTransformation", *, wrt: Filter = TrainVar) -> None:
        if isinstance(transform, Module) or not (hasattr(transform, "init") and hasattr(transform, "update")):
            raise ArgumentError(
                "gd.Optimizer takes a model and then an optax transform, such as optax.adam(1e-3), "
                f"not {type(transform).__name__}."
            )
        self._transform = wrap_lookahead(transform)
        given_variables, boxed = {variable for _, variable in iterate_named_variables(model)}, BoxedModel(model)
        with boxed.expose_variables():
            weights = select_weights(boxed.tree, wrt, "gd.Optimizer")
            names, initial = initialize_transform(self._transform, boxed.tree, weights)
        if not given_variables.issuperset(weights.values()):
            self._boxed_model = boxed
        check_no_inner_lookahead(initial)
        order, self._params_treedef = jax.tree.flatten(names)
        self._names, self._weights = tuple(order), Borrowed(weights[name] for name in order)
        leaves, self._treedef = jax.tree.flatten_with_path(initial)
        self.state = {format_dotted_path(path) or "value": StateVar(leaf) for path, leaf in leaves}

    def update(self, grads: Mapping[Any, Any] | Module, **extra_args: Any) -> None:
        """Takes one step.

        Args:
            grads: The `State` from `gd.grad`, or the module from `jax.grad`, with an array shaped like each weight.
                Gradients of weights that this optimiser does not train are ignored. Pass complex ones as JAX
                returns them: the optimiser conjugates them, which gives the ascent direction.
            **extra_args: Passed on to the transform's `update`, such as the loss as `value=`. A line search also needs
                `value_fn=`, a function from a `State` of the weights to the loss. `grad=` is supplied automatically.

        Raises:
            StateError: If a gradient is missing or has the wrong shape. Nothing is changed then.
            ArgumentError: If the transform needs an extra argument that was not given.
        """
        if self._boxed_model is not None:
            names = [name for name, weight in zip(self._names, self._weights, strict=True) if is_boxed(weight)]
            raise StateError(
                f"update cannot modify {format_names(names)} in place, since only gradice's variables allow that. Pass "
                "this optimiser to gd.Trainer, use optax on those arrays, or select only gradice's weights with wrt=."
            )
        self._update(grads, extra_args, {})

    def _get_boxed_model(self, model: Any) -> BoxedModel | None:
        """The variables that this optimiser created for the plain arrays of `model`, if it was given that model."""
        if self._boxed_model is None:
            return None
        own, given = (jax.tree.flatten(tree, is_leaf=is_stateful) for tree in (self._boxed_model.source, model))
        is_same = operator.eq(own[1], given[1]) and all(map(operator.is_, own[0], given[0]))
        return self._boxed_model if is_same else None

    def _update(self, grads: Any, given: dict[str, Any], optional_args: dict[str, Any]) -> None:
        """The transform gets all the extra arguments in `given`, and those in `optional_args` that it needs."""
        params = self._params_treedef.unflatten(weight.value for weight in self._weights)
        grads = self._as_params(grads)
        old = self._treedef.unflatten(variable.value for variable in self.state.values())
        update = functools.partial(self._transform.update, grads, old, params)
        updates, new = call_with_required_arguments(
            update, self._adapt_arguments(given), self._adapt_arguments(optional_args) | {"grad": grads}
        )
        steps = self._params_treedef.flatten_up_to(updates)
        results = [
            (weight, _apply_update(weight.value, step)) for weight, step in zip(self._weights, steps, strict=True)
        ]
        results += zip(self.state.values(), self._treedef.flatten_up_to(new), strict=True)
        # optax promotes, as when a float32 rate meets bfloat16 weights, and a variable keeps its dtype.
        assign_all((v, x if getattr(x, "dtype", None) == v.dtype else jnp.asarray(x, v.dtype)) for v, x in results)

    def _as_params(self, grads: Any) -> Any:
        """The direction of steepest ascent, in the form in which the transform takes the weights."""
        if not isinstance(grads, Mapping | Module):
            raise ArgumentError(f"update takes the gradients that gd.grad returns, not {type(grads).__name__}.")
        given = FlatState(state(grads) if isinstance(grads, Module) else grads)
        if missing := [name for name in self._names if name not in given]:
            raise StateError(
                f"There is no gradient for {format_names(missing)}. Give gd.grad and gd.Optimizer the same model and "
                "wrt=."
            )
        for name, weight in zip(self._names, self._weights, strict=True):
            if (shape := getattr(given[name], "shape", ())) != weight.shape:
                raise StateError(f"The gradient for {name!r} has shape {shape}, and the weight has {weight.shape}.")
        # For a weight x + iy, JAX's gradient is ∂/∂x − i ∂/∂y.
        leaves = (given[name] for name in self._names)
        return self._params_treedef.unflatten(jnp.conj(g) if jnp.iscomplexobj(g) else g for g in leaves)

    def _adapt_arguments(self, extra_args: dict[str, Any]) -> dict[str, Any]:
        """Converts the extra arguments that concern the weights between `State`s and the transform's form."""
        adapted = dict(extra_args)
        if isinstance(adapted.get("grad"), State | Module):
            adapted["grad"] = self._as_params(adapted["grad"])
        if callable(adapted.get("value_fn")):
            adapted["value_fn"] = self._wrap_value_fn(adapted["value_fn"])
        return adapted

    def _wrap_value_fn(self, value_fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(value_fn, updated=())  # optax reads the signature, to pass on further arguments
        def on_params(params: Any, *args: Any, **kwargs: Any) -> Any:
            values = dict(zip(self._names, jax.tree.leaves(params), strict=True))
            types = dict(zip(self._names, map(type, self._weights), strict=True))
            return value_fn(State.from_flat_path(values, types), *args, **kwargs)

        return on_params

    def __repr__(self) -> str:
        return f"Optimizer({len(self._weights)} weights, {len(self.state)} arrays of state)"


def _apply_update(weight: jax.Array, step: Any) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return weight + step
