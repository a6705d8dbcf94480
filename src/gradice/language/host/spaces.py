"""Gymnasium's spaces as pytrees of arrays. Gymnasium is imported only once an environment is made."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradice.core.checks import as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_type


def unpack_space(space: Any, what: str) -> Any:
    """The space as a pytree of dicts and tuples, whose leaves are spaces of one array each."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {name: unpack_space(part, what) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unpack_space(part, what) for part in space)
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ArgumentError(
            f"The environment's {what} space holds a {type(space).__name__}, which is not an array of fixed shape. "
            "Wrap the environment so that it uses only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
        )
    return space


def infer_types(observations: Any, spaces: Any) -> Any:
    """The shape and dtype of one row of `observations`, as exactly the pytree of `spaces`.

    A wrapper may transform the observations and leave their space as it was, so the values decide.
    """
    if isinstance(spaces, dict):
        return {name: infer_types(observations[name], part) for name, part in spaces.items()}
    if isinstance(spaces, tuple):
        return tuple(infer_types(x, part) for x, part in zip(observations, spaces, strict=True))
    array = np.asarray(observations)
    return jax.ShapeDtypeStruct(array.shape[1:], array.dtype if _loses_values(array, spaces.dtype) else spaces.dtype)


def as_arrays(value: Any, types: Any) -> Any:
    """A copy of `value`, as exactly the pytree `types`. Gymnasium may return any mapping, and reuses its arrays."""
    if isinstance(types, dict):
        return {name: as_arrays(value[name], part) for name, part in types.items()}
    if isinstance(types, tuple):
        return tuple(as_arrays(x, part) for x, part in zip(value, types, strict=True))
    array = np.asarray(value)
    if array.dtype != types.dtype and _loses_values(array, types.dtype):
        raise ArgumentError(
            f"The environment returned an observation of {array.dtype} that does not fit {types.dtype}, the dtype of "
            "its first one. Give its observation space the dtype that it returns."
        )
    return array.astype(types.dtype)


def _loses_values(array: np.ndarray, dtype: Any) -> bool:
    """Whether a cast to `dtype` could do more than round to another floating-point precision."""
    if np.issubdtype(dtype, np.floating):
        return False
    return array.dtype.kind == "f" or not np.array_equal(array, array.astype(dtype))


def as_action(action: Any, spaces: Any, path: str = "action") -> Any:
    """One row's traced action, as exactly the pytree of `spaces`."""
    if isinstance(spaces, dict):
        if not isinstance(action, Mapping) or action.keys() != spaces.keys():
            raise ArgumentError(f"env.step's {path} must be a dict with the keys {list(spaces)}.")
        return {name: as_action(action[name], part, f"{path}[{name!r}]") for name, part in spaces.items()}
    if isinstance(spaces, tuple):
        if not isinstance(action, tuple | list) or len(action) != len(spaces):
            raise ArgumentError(f"env.step's {path} must be a tuple of {len(spaces)} parts.")
        return tuple(as_action(action[i], part, f"{path}[{i}]") for i, part in enumerate(spaces))
    array = as_real(action, f"env.step's {path}")
    if array.shape != spaces.shape:
        raise ArgumentError(
            f"env.step's {path} is {format_type(array)}, but one environment takes the shape {spaces.shape}, in "
            f"{spaces}."
        )
    return array


def cast_to_space(actions: np.ndarray, space: Any) -> np.ndarray:
    """All rows' actions, with the dtype of `space`. Real numbers are clipped to its bounds, and all else must fit."""
    if np.issubdtype(space.dtype, np.floating):
        actions = np.clip(actions.astype(space.dtype), space.low, space.high)
        valid = np.isfinite(actions)
    else:
        low, high = _get_integer_bounds(space)
        valid = (actions >= low) & (actions <= high) & (actions == np.round(actions.astype(float)))
    if not valid.all():
        row = np.argwhere(~valid)[0, 0]
        raise ArgumentError(f"env.step was given the action {actions[row]} in row {row}, which is not in {space}.")
    return actions.astype(space.dtype)


def _get_integer_bounds(space: Any) -> tuple[Any, Any]:
    if hasattr(space, "low"):
        return space.low, space.high
    if hasattr(space, "start"):
        return space.start, space.start + (space.nvec if hasattr(space, "nvec") else space.n) - 1
    return 0, 1
