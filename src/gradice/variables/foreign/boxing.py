"""Represents the plain arrays of a model as variables, so that they can be trained and saved.

To *box* an array is to replace it by a variable. A pytree is boxed by making a copy. A module is passed by reference,
so an attribute that contains an Equinox or Flax layer is replaced in place, and only for the duration of a block.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradice.core.arrays import is_float
from gradice.core.errors import PlateError, StateError
from gradice.core.pytrees import is_traced
from gradice.variables.foreign.libraries import (
    LINEN_STATISTICS,
    LINEN_WEIGHTS,
    is_foreign_model,
    is_instance_of,
    is_linen_variables,
)
from gradice.variables.objects.children import OBJECT, Borrowed, Children, get_children, iterate_reachable
from gradice.variables.objects.variable import StateVar, TrainVar, Variable
from gradice.variables.staging.scopes import Stateful, get_current_scope
from gradice.variables.staging.structure import GraphWalk

# The collections that Linen's own API and documentation use for arrays that no optimiser updates.
_LINEN_CONSTANTS = frozenset({"constants", "cache", "intermediates", "perturbations"})


class Statistic(StateVar):
    """Stores an array that another library's model marks as state."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, reduce=_reject_plate_update)


def _reject_plate_update(_: jax.Array) -> jax.Array:
    raise PlateError(
        "An Equinox or Flax layer updated its statistics inside a plate, where it sees only one row. Call the layer on "
        "the whole batch before the plate, or use gd.nn.BatchNorm, which averages over the plate."
    )


def is_boxed(node: Any) -> bool:
    """Whether `node` is a variable that represents a plain array. The attribute survives a transform's cloning."""
    return isinstance(node, Variable) and "_is_boxed" in vars(node)


def get_tree_children(node: Any) -> Children | None:
    """The children of a node that can be copied. An object that is passed by reference counts as a leaf."""
    children = None if isinstance(node, Stateful | Borrowed) else get_children(node)
    return None if children is None or children.rebuild is OBJECT else children


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function(leaf)` at each leaf. Unlike `jax.tree.map`, it preserves the order of a dict."""
    if (children := get_tree_children(tree)) is None:
        return function(tree)
    return children.rebuild(children.static, (map_leaves(function, child) for child in children.values))


def iterate_nodes(tree: Any) -> Iterator[Any]:
    """Every node of `tree`, down to the leaves of `map_leaves` and in the same order."""
    yield tree
    if children := get_tree_children(tree):
        for child in children.values:
            yield from iterate_nodes(child)


def unbox_arrays(tree: Any) -> Any:
    """A copy of `tree` with the current value in place of each boxed array."""
    return map_leaves(lambda leaf: leaf.value if is_boxed(leaf) else leaf, tree)


def box_arrays(tree: Any, *, foreign_only: bool = False) -> Any:
    """`tree` with a variable for each array, or `tree` itself if it has none.

    A float array becomes a `TrainVar` unless its library does not train it. With `foreign_only`, arrays outside
    Equinox and Flax objects remain constants.
    """
    flax_variables: dict[int, tuple[Any, Any]] = {}  # by id, since one that occurs twice is tied

    def box(node: Any, parent: Any, variable_type: type[Variable] | None) -> Any:
        if is_traced(node):
            # A Python float in a dataclass, such as the rate of an Equinox dropout layer, is a hyperparameter.
            if variable_type is None or (type(node) is float and dataclasses.is_dataclass(parent)):
                return node
            variable = StateVar(node) if variable_type is TrainVar and not is_float(node) else variable_type(node)
            vars(variable)["_is_boxed"] = True
            return variable
        if id(node) in flax_variables:
            return flax_variables[id(node)][1]
        if (children := get_tree_children(node)) is None:
            return node
        boxed = [
            box(child, node, _select_variable_type(node, name, variable_type))
            for name, child in zip(children.names, children.values, strict=True)
        ]
        is_unchanged = all(new is old for new, old in zip(boxed, children.values, strict=True))
        result = node if is_unchanged else children.rebuild(children.static, iter(boxed))
        if is_instance_of(node, "flax.nnx", "Variable"):
            flax_variables[id(node)] = node, result
        return result

    return box(tree, None, None if foreign_only else TrainVar)


def _select_variable_type(parent: Any, name: Any, inherited: type[Variable] | None) -> type[Variable] | None:
    """The type of variable for the arrays under the child `name` of `parent`."""
    if is_instance_of(parent, "flax.nnx", "Variable"):
        if is_instance_of(parent, "flax.nnx", "Param"):
            return TrainVar
        return StateVar if is_instance_of(parent, "flax.nnx", "RngState") else Statistic
    if is_instance_of(parent, "flax.nnx", "Pytree"):
        return StateVar
    if is_instance_of(parent, "equinox.nn", "State"):
        return Statistic
    if is_instance_of(parent, "equinox", "Module") and inherited is not Statistic:
        return TrainVar
    if is_linen_variables(parent):
        return Statistic if name == LINEN_STATISTICS else StateVar if name in _LINEN_CONSTANTS else TrainVar
    return Statistic if name == LINEN_STATISTICS and inherited is not None else inherited


def find_unknown_collections(model: Any) -> list[str]:
    """The paths of the Linen collections in `model` of which it is unknown whether they are to be trained."""
    known = {LINEN_WEIGHTS, LINEN_STATISTICS, *_LINEN_CONSTANTS}
    return [
        f"{path}.{name}".removeprefix(".")
        for path, node in iterate_reachable(model)
        if is_linen_variables(node)
        for name, collection in node.items()
        if name not in known and LINEN_WEIGHTS not in collection
    ]


@dataclasses.dataclass(eq=False)
class ForeignAttribute:
    """An attribute of a module that contains Equinox or Flax objects. `path` is its dotted path in the model."""

    owner: Any
    name: str
    path: str

    def get_value(self) -> Any:
        return vars(self.owner)[self.name]

    def set_value(self, value: Any) -> None:
        vars(self.owner)[self.name] = value


def find_foreign_attributes(model: Any) -> list[ForeignAttribute]:
    """The attributes that contain Equinox or Flax objects, of all modules that `model` contains."""
    attributes: dict[tuple[int, str], ForeignAttribute] = {}
    for path, node in iterate_reachable(model):
        if not isinstance(node, Variable) and (children := get_children(node)) and children.rebuild is OBJECT:
            for name, value in vars(node).items():
                if any(map(is_foreign_model, iterate_nodes(value))):
                    attribute = ForeignAttribute(node, name, f"{path}.{name}".removeprefix("."))
                    attributes.setdefault((id(node), name), attribute)
    return list(attributes.values())


@contextlib.contextmanager
def replace_attributes(attributes: list[ForeignAttribute], function: Callable[[Any], Any]) -> Iterator[None]:
    """A block in which each attribute has the value `function(value)`."""
    originals = [attribute.get_value() for attribute in attributes]
    for attribute in attributes:
        if isinstance(attribute.owner, Stateful):  # so that an enclosing trace records the original value
            get_current_scope().touch(attribute.owner)
    try:
        for attribute, original in zip(attributes, originals, strict=True):
            attribute.set_value(function(original))
        yield
    finally:
        for attribute, original in zip(attributes, originals, strict=True):
            attribute.set_value(original)


class BoxedModel:
    """A model with a variable for each of its arrays.

    Attributes:
        source: The model that was given.
        tree: A boxed copy of `source` that shares its modules, or `source` itself if no array is outside a module.
        attributes: The attributes of those modules that contain Equinox or Flax objects.
    """

    def __init__(self, model: Any) -> None:
        self.source, self.tree = model, box_arrays(model)
        self.attributes = find_foreign_attributes(self.tree)
        # In one call, so that a Flax variable that two attributes share remains tied.
        self._boxed = box_arrays([attribute.get_value() for attribute in self.attributes], foreign_only=True)
        self._is_active = False

    def box_attributes(self) -> None:
        """Replaces each attribute by its boxed form, which takes over any change that was made to the attribute."""
        if not self._is_active:
            self._boxed = list(map(_update_boxed, self.attributes, self._boxed))
            for attribute, boxed in zip(self.attributes, self._boxed, strict=True):
                attribute.set_value(boxed)
            self._is_active = True

    def unbox_attributes(self) -> None:
        """Replaces each attribute by an ordinary Equinox or Flax object with the variables' current values."""
        if self._is_active:
            for attribute, value in zip(self.attributes, _unbox_with_ties(self._boxed), strict=True):
                attribute.set_value(value)
            self._is_active = False

    @contextlib.contextmanager
    def expose_variables(self, *, write_back: bool = False) -> Iterator[None]:
        """A block in which all variables are reachable from `tree`. With `write_back`, assignments to them persist."""
        if self._is_active:
            yield
            return
        with contextlib.nullcontext() if write_back else replace_attributes(self.attributes, lambda value: value):
            self.box_attributes()
            try:
                yield
            finally:
                self.unbox_attributes()


def _unbox_with_ties(tree: Any) -> Any:
    """As `unbox_arrays`, but a Flax variable that occurs twice remains one object."""
    flax_variables: dict[int, Any] = {}

    def unbox(node: Any) -> Any:
        if is_instance_of(node, "flax.nnx", "Variable"):
            return flax_variables.setdefault(id(node), unbox_arrays(node))
        if children := get_tree_children(node):
            return children.rebuild(children.static, map(unbox, children.values))
        return node.value if is_boxed(node) else node

    return unbox(tree)


def _update_boxed(attribute: ForeignAttribute, boxed: Any) -> Any:
    """Assigns the attribute's arrays to the variables of `boxed`, and returns the attribute's boxed form."""
    current = box_arrays(attribute.get_value(), foreign_only=True)
    old, new = (list(filter(is_boxed, iterate_nodes(tree))) for tree in (boxed, current))
    if [(x.shape, x.dtype) for x in old] != [(x.shape, x.dtype) for x in new]:
        raise StateError(
            f"The arrays in {attribute.path!r} have changed in number, shape or dtype since the trainer or optimiser "
            "was created. Create a new one for the changed model."
        )
    for variable, replacement in zip(old, new, strict=True):
        variable.assign(replacement.value)
    variables = dict(zip(new, old, strict=True))
    updated = map_leaves(lambda leaf: variables[leaf] if is_boxed(leaf) else leaf, current)
    # A compiled step remains valid only while the attribute is the same object.
    return boxed if GraphWalk(updated).structure == GraphWalk(boxed).structure else updated
