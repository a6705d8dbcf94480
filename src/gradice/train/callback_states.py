"""The state of a run's callbacks, and its serialized form in a checkpoint."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradice.core.arrays import is_key
from gradice.core.checks import check_signature
from gradice.core.errors import ArgumentError, CheckpointError
from gradice.core.transfer import to_host
from gradice.train.callbacks import Callback, Every
from gradice.variables.checkpoints.tensors import is_numeric

_MAX_STATE_DEPTH = 60  # a dict takes three of the manifest's levels


class SavedState(NamedTuple):
    """What a callback's `state()` returned, as JSON in which each array is an index into `arrays`."""

    structure: Any
    arrays: list[Any]

    @classmethod
    def create(cls, state: Any, owner: str) -> "SavedState":
        arrays: list[Any] = []

        def encode_node(node: Any, depth: int = 0) -> Any:
            if depth > _MAX_STATE_DEPTH:
                raise ArgumentError(f"{owner}.state() exceeds the limit of {_MAX_STATE_DEPTH} levels of nesting.")
            if isinstance(node, jax.Array | np.ndarray | np.generic) and (is_key(node) or is_numeric(node.dtype)):
                arrays.append(node if is_key(node) else np.array(to_host(node)))
                kind = "jax" if isinstance(node, jax.Array) else "numpy" if isinstance(node, np.ndarray) else "scalar"
                return {kind: len(arrays) - 1}
            if type(node) is float and not math.isfinite(node):
                return {"float": str(node)}
            if node is None or type(node) in (bool, int, float, str):
                return node
            if type(node) is list:
                return [encode_node(item, depth + 1) for item in node]
            if type(node) is tuple:
                return {"tuple": [encode_node(item, depth + 1) for item in node]}
            if type(node) is dict:
                return {
                    "dict": [
                        [encode_node(key, depth + 1), encode_node(value, depth + 1)] for key, value in node.items()
                    ]
                }
            raise ArgumentError(
                f"{owner}.state() contains this {type(node).__name__}, which cannot be saved. Use numbers, strings, "
                "None and arrays of numbers, in plain lists, tuples and dicts."
            )

        return cls(encode_node(state), arrays)

    def value(self) -> Any:
        """A copy of the state, with the types that it had."""

        def decode_node(node: Any) -> Any:
            match node:
                case list():
                    return list(map(decode_node, node))
                case {"tuple": items}:
                    return tuple(map(decode_node, items))
                case {"dict": pairs}:
                    return {decode_node(key): decode_node(value) for key, value in pairs}
                case {"float": text}:
                    return float(text)
                case {"jax": index}:
                    return jax.device_put(self.arrays[index])
                case {"numpy": index}:
                    return np.array(self.arrays[index])
                case {"scalar": index}:
                    return self.arrays[index][()]
            return node

        return decode_node(self.structure)


class CallbackStates:
    """The callbacks of a run that have `state()` and `restore(state)`, by name, and what was last saved of them.

    A saved state persists through a `fit` that lacks its callback, so loading a run for inspection loses nothing.
    """

    def __init__(self, saved: Mapping[str, SavedState] | None = None) -> None:
        self._saved = dict(saved or {})
        self._attached: dict[str, Any] = {}

    def attach(self, callbacks: Sequence[Callback], *, resuming: bool) -> None:
        """Gives each callback the state saved under its name, unless that came from this very object."""
        for name, instance in _find_stateful_callbacks(callbacks).items():
            if self._attached.get(name) is instance:
                continue
            check_signature(instance.state, (), f"{name}.state")
            check_signature(instance.restore, ("state",), f"{name}.restore")
            if name in self._saved:
                instance.restore(self._saved[name].value())
            elif resuming:
                warnings.warn(f"The run has no saved state for the callback {name}, which starts anew.", stacklevel=2)
            SavedState.create(instance.state(), name)  # fails early if the state is not serializable
            self._attached[name] = instance

    def collect(self) -> dict[str, SavedState]:
        """Every state, for a checkpoint."""
        for name, instance in self._attached.items():
            try:
                self._saved[name] = SavedState.create(instance.state(), name)
            except Exception as error:  # it is the user's code
                raise CheckpointError(f"The state of the callback {name} could not be saved: {error}") from error
        return dict(self._saved)


def _find_stateful_callbacks(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """The objects that have state, each under its class's name. A second of one class is `Name#2`."""
    instances, counts = {}, Counter[str]()
    for callback in callbacks:
        for instance in [callback, callback._function] if isinstance(callback, Every) else [callback]:
            name = type(instance).__name__
            has_state, has_restore = (callable(getattr(instance, method, None)) for method in ("state", "restore"))
            if has_state and has_restore:
                counts[name] += 1
                instances[name if counts[name] == 1 else f"{name}#{counts[name]}"] = instance
            elif has_state or has_restore:
                message = f"{name} is not saved with the run, as it needs both state() and restore(state) for that."
                warnings.warn(message, stacklevel=2)
    return instances
