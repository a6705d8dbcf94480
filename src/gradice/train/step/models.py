"""The trained model, represented as variables whether it is a module or a plain pytree."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import ArgumentError
from gradice.train.step.statistics import Statistics
from gradice.variables.checkpoints.checkpoint import save
from gradice.variables.foreign.boxing import (
    BoxedModel,
    find_foreign_attributes,
    is_boxed,
    replace_attributes,
    unbox_arrays,
)
from gradice.variables.foreign.layers import copy_for_inference
from gradice.variables.foreign.libraries import LINEN_STATISTICS, is_foreign_model
from gradice.variables.objects.children import Borrowed, iterate_reachable
from gradice.variables.objects.module import Module, is_stateful, iterate_named_variables
from gradice.variables.objects.variable import TrainVar, Variable
from gradice.variables.staging.scopes import Transaction

_LINEN_STATISTICS = (jax.tree_util.DictKey(LINEN_STATISTICS),)
_CONTAINER_KEYS = (jax.tree_util.DictKey, jax.tree_util.SequenceKey)


class Model:
    """Wraps the user's model. A plain array cannot change in place, so each one gets a variable.

    Args:
        model: Any mixture of gradice's modules, pytrees, and Equinox and Flax layers.
        boxed: The variables for its plain arrays. With `None` those are constants.

    Attributes:
        stateful: The model, with those variables in it. A module contains them only after `box_attributes`.
        variables: Each distinct variable, by its first name.
        statistics: Those that store the batch statistics of an Equinox or Flax model.
        has_own_variables: Whether the model had any variables when it was given.
    """

    def __init__(self, model: Any, boxed: BoxedModel | None) -> None:
        self._boxed = boxed or BoxedModel(None)
        self.stateful = boxed.tree if boxed else model
        self._has_boxed_tree = boxed is not None and boxed.tree is not boxed.source
        self.box_attributes, self.unbox_attributes = self._boxed.box_attributes, self._boxed.unbox_attributes
        self.expose_variables = self._boxed.expose_variables
        with self.expose_variables():
            self.variables = collect_distinct_variables(self.stateful)
            self.statistics = Statistics(self.stateful if boxed else None)
        self.has_own_variables = not all(map(is_boxed, self.variables.values()))
        self._has_foreign_layers = any(is_foreign_model(node) for _, node in iterate_reachable(self.stateful))

    @property
    def value(self) -> Any:
        """The model in the structure that the user passed."""
        return unbox_arrays(self.stateful) if self._has_boxed_tree else self.stateful

    def adapt_program(self, program: Callable[..., Any], *, training: bool) -> Callable[..., Any]:
        """`program` as a function of `value`. It receives ordinary Equinox and Flax layers, in the requested mode."""
        if not (self._has_foreign_layers or self.statistics.variables):
            return program
        storing = self.statistics.wrap_program(program)

        def copy_layers(tree: Any) -> Any:
            copy = unbox_arrays(tree)
            return copy if training else copy_for_inference(copy, use_running_statistics=self.statistics.updated)

        @functools.wraps(program, updated=())
        def run_on_copy(model: Any, *args: Any, **kwargs: Any) -> Any:
            # A Flax object can be modified only in the trace that created it.
            with replace_attributes(find_foreign_attributes(model), copy_layers):
                return storing(copy_layers(model), *args, **kwargs)

        return run_on_copy

    def find_borrowed(self, besides: Collection[Variable] = ()) -> dict[str, Variable]:
        """The variables that the model uses and does not own, such as the frozen base of a model with adapters."""
        borrowed = [item for _, node in iterate_reachable(self.stateful) if isinstance(node, Borrowed) for item in node]
        own = {*self.variables.values(), *besides}
        return {
            name: node for name, node in collect_distinct_variables({"frozen": borrowed}).items() if node not in own
        }

    @contextlib.contextmanager
    def use_for_inference(self, is_traced: bool) -> Iterator[Any]:
        """Yields `value`, with Equinox and NNX layers in inference mode. `mode` does that for gradice's own layers.

        Unless a training step `is_traced`, it is assumed that training updates the running statistics.
        """
        use_running_statistics = self.statistics.updated or not is_traced
        copy_layers = functools.partial(copy_for_inference, use_running_statistics=use_running_statistics)
        with replace_attributes(self._boxed.attributes, copy_layers):
            yield copy_layers(self.value) if self._has_foreign_layers else self.value

    def check_trainable(self) -> None:
        """Refuses a model with no weights, and warns of numbers that look like weights but are integers."""
        if not any(isinstance(variable, TrainVar) for variable in self.variables.values()):
            raise ArgumentError(
                "The second argument of gd.Trainer must be a module or a pytree with float weights (write 1.0 for 1), "
                f"and this {type(self.value).__name__} has none."
            )
        leaves = jax.tree.leaves_with_path(self.value, is_leaf=_is_opaque) if self._has_boxed_tree else []
        for path, leaf in leaves:
            in_containers = all(isinstance(key, _CONTAINER_KEYS) and key not in _LINEN_STATISTICS for key in path)
            if (
                in_containers
                and not _is_opaque(leaf)
                and jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.integer)
            ):
                name = f"model{jax.tree_util.keystr(path)}"
                warnings.warn(f"{name} is an integer, and is not trained. For a weight, write 1.0 for 1.", stacklevel=3)

    def export(self, path: Path, values: Mapping[str, Any]) -> None:
        """Saves the model, at other `values`, for `gd.load(path, model)`."""
        with Transaction({variable: values[name] for name, variable in self.variables.items()}):
            save(path, self.value)

    @contextlib.contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        """Sets every module's mode, and afterwards gives each its own back, such as a frozen layer's."""
        before = [(node, node.training) for _, node in iterate_reachable(self.stateful) if isinstance(node, Module)]
        try:
            for module, _ in before:
                module.training = training
            yield
        finally:
            for module, was_training in before:
                module.training = was_training


def _is_opaque(node: Any) -> bool:
    """Whether `node` declares for itself which of its arrays are weights."""
    return is_stateful(node) or is_foreign_model(node)


def collect_distinct_variables(obj: Any) -> dict[str, Variable]:
    names: dict[Variable, str] = {}
    for name, variable in iterate_named_variables(obj):
        names.setdefault(variable._target, name)
    return {name: variable for variable, name in names.items()}
