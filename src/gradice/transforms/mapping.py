"""Variables under a mapped axis, as `vmap` and `parallel` both need them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from gradice.core.errors import ArgumentError, StateError
from gradice.core.tracing.traces import use_trace
from gradice.core.transfer import check_integer_range
from gradice.variables.objects.random import RandomState, advance_stream
from gradice.variables.objects.variable import Reduce, Variable, assign_all, describe_variable
from gradice.variables.staging.arguments import partition_tree
from gradice.variables.staging.scopes import Transaction


class _IndexScope(Transaction):
    """The scope of one index. It shares every variable's starting value, but has its own random streams."""

    def __init__(self, axis_name: Hashable, devices: int) -> None:
        super().__init__()
        self.index, self.devices = jax.lax.axis_index(axis_name), devices

    def has_own_copy(self, variable: Variable) -> bool:
        if self.devices and variable._replicas not in (0, self.devices):
            raise StateError(
                f"{describe_variable(variable)} is replicated on {variable._replicas} devices, and gd.parallel runs on "
                f"{self.devices}. Give both the same devices."
            )
        return bool(self.devices and variable._replicas)

    def fetch(self, variable: Any) -> Any:
        value = super().fetch(variable)
        with use_trace(self.trace):
            if self.has_own_copy(variable):
                return value[self.index]
            return (
                jax.random.fold_in(advance_stream(value)[1], self.index) if isinstance(variable, RandomState) else value
            )


class MappedCall:
    """One call of `function`, made pure for a JAX transform that maps it over `axis_name`.

    Attributes:
        arrays: The arrays in the arguments, for the transform to pass to this object.
        axes: The axis to map for each, or `None`.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, in_axes: Any, axis_name: Hashable
    ) -> None:
        self._function, self._axis_name = function, axis_name
        self.arrays, self._roots, self._signature = partition_tree((args, kwargs))
        for array in self.arrays:
            check_integer_range(array, "An argument")
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        treedef: Any
        try:
            prefix, treedef = jax.tree.flatten((in_axes, 0), is_leaf=lambda axis: axis is None)
            subtrees = treedef.flatten_up_to((args, kwargs))
        except ValueError as error:
            raise ArgumentError(
                f"in_axes={in_axes!r} does not match the {len(args)} positional arguments. "
                "Give one int or None for all of them, or a tuple with an entry for each."
            ) from error
        if not all(axis is None or type(axis) is int for axis in prefix):
            raise ArgumentError(f"in_axes must contain ints and None, not {in_axes!r}.")
        self.axes = [axis for axis, subtree in zip(prefix, subtrees, strict=True) for _ in partition_tree(subtree)[0]]

    def __call__(self, *arrays: Any, devices: int = 0) -> tuple[Any, list[jax.Array]]:
        """The output for one index, and the values that `commit` needs. `devices` counts the indices if they are."""
        args, kwargs = self._signature.fill(arrays, self._roots)
        with _IndexScope(self._axis_name, devices) as scope:
            output = self._function(*args, **kwargs)
        self._streams: list[Variable] = []
        self._reduced: dict[Variable, Reduce] = {}
        for variable in scope.written:
            if scope.has_own_copy(variable):
                self._reduced[variable] = lambda copies: copies
            elif isinstance(variable, RandomState):
                self._streams.append(variable)
            elif variable.reduce is not None:
                self._reduced[variable] = variable.reduce
        return output, [scope.written[variable] for variable in self._reduced]

    def commit(self, stacked: Sequence[jax.Array]) -> None:
        """Assigns the variables written, given their values with a leading axis of all indices."""
        pairs = zip(self._reduced.items(), stacked, strict=True)
        reduced = [(variable, reduce(values)) for (variable, reduce), values in pairs]
        assign_all([*reduced, *((stream, advance_stream(stream.value)[0]) for stream in self._streams)])
