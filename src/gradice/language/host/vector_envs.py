"""Resets single rows of a Gymnasium vector environment, without disturbing the statistics of its wrappers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradice.core.errors import ArgumentError

SAME_STEP_HINT = (
    'Make it with gymnasium.make_vec(name, n, vectorization_mode="sync", vector_kwargs={"autoreset_mode": "SameStep"})'
)


def resets_in_same_step(env: Any) -> bool:
    """Whether `env` resets a row in the step that ends its episode. If not, `reset_rows` must be able to.

    In the mode NEXT_STEP a row that is not reset spends its next step on the reset, and ignores that step's action.
    """
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

    base = getattr(env, "unwrapped", env)
    # The metadata belongs to the class of the sub-environments, so a later vector environment overwrites it.
    declared = getattr(base, "autoreset_mode", None) or getattr(env, "metadata", {}).get("autoreset_mode")
    try:
        mode = AutoresetMode(declared)
    except ValueError:
        raise ArgumentError(
            f'{env} does not say how it resets: its metadata["autoreset_mode"] is {declared!r}. '
            "Set that to a gymnasium.vector.AutoresetMode."
        ) from None
    if mode is AutoresetMode.SAME_STEP:
        return True
    if isinstance(base, AsyncVectorEnv):
        # Without shared memory, a worker of Gymnasium 1.4 keeps its autoreset flag after a reset, and resets again.
        supports_mask = base.shared_memory
    else:
        supports_mask = isinstance(base, SyncVectorEnv) or mode is AutoresetMode.DISABLED or env.num_envs == 1
    if not supports_mask:
        raise ArgumentError(
            f"{env} has the autoreset mode {mode.name}, and cannot reset one sub-environment when its episode ends. "
            f"{SAME_STEP_HINT}."
        )
    return False


def reset_rows(env: Any, mask: np.ndarray) -> tuple[Any, Any]:
    """Resets the rows in the boolean `mask`. Returns the observations and the info, which are valid in those rows.

    Gymnasium's vector wrappers expect that the next `step` does this. Their `reset` restarts the statistics of every
    row, or rejects a mask. So each wrapper is reset on its own, and gets back its state for the other rows.
    """
    from gymnasium.vector import VectorWrapper
    from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

    if not isinstance(env, VectorWrapper):
        return env.reset(options={"reset_mask": mask.copy()})
    observations, info = reset_rows(env.env, mask)
    if isinstance(env, NormalizeObservation):
        return _normalize_reset_observations(env, observations, mask), info
    states = {
        name: value.copy()
        for name, value in vars(env).items()
        if isinstance(value, np.ndarray) and value.shape[:1] == mask.shape and value.flags.writeable
    }
    with _replace_inner_reset(env, (observations, info)):
        result = env.reset(options={"reset_mask": mask.copy()})
    for name, state in states.items():
        # Under autoreset, NormalizeReward continues its discounted return across episodes.
        restored = slice(None) if isinstance(env, NormalizeReward) and name == "accumulated_reward" else ~mask
        getattr(env, name)[restored] = state[restored]
    return result


def _normalize_reset_observations(env: Any, observations: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Applies a `NormalizeObservation`, whose statistics have already counted the rows outside `mask`."""
    if updating := env.update_running_mean:
        env.obs_rms.update(observations[mask])
    env.update_running_mean = False
    try:
        return env.observations(observations)
    finally:
        env.update_running_mean = updating


@contextlib.contextmanager
def _replace_inner_reset(wrapper: Any, result: tuple[Any, Any]) -> Iterator[None]:
    """A block in which the `reset` of the environment inside `wrapper` only returns `result`."""
    inner = wrapper.env
    inner.reset = lambda *args, **kwargs: result
    try:
        yield
    finally:
        del inner.reset


def select_info(info: Any, name: str, rows: np.ndarray) -> tuple[Any, np.ndarray]:
    """The entry `name` of a vector environment's `info`, and a boolean mask of those `rows` that have it."""
    if isinstance(info, list):  # from DictInfoToList
        present = rows & [name in entry for entry in info]
        if not present.any():
            return None, present
        example = info[present.argmax()][name]
        return _stack([entry.get(name, example) for entry in info]), present
    if name not in info:
        return None, np.zeros_like(rows)
    return info[name], rows & info.get(f"_{name}", True)


def _stack(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {name: _stack([value[name] for value in values]) for name in values[0]}
    return np.asarray(values)
