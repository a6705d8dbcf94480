"""`gd.Environment`: a Gymnasium vector environment as a stateful black box."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.core.tracing.traces import is_top_level
from gradice.language.host.blackbox import wrap_host_function
from gradice.language.host.spaces import as_action, as_arrays, cast_to_space, infer_types, unpack_space
from gradice.language.host.stateful import StatefulFunction
from gradice.language.host.vector_envs import SAME_STEP_HINT, reset_rows, resets_in_same_step, select_info


class Transition(NamedTuple):
    """What one action led to, in one row of an `Environment`.

    Attributes:
        observation: Where the next action starts. If the episode has ended, that is the start of a new one.
        reward: A float.
        terminated: Whether the episode has reached a state with no future.
        truncated: Whether it was cut short, as by a time limit.
        final: Where the action led, before any reset. It differs from `observation` only if the episode has ended.
    """

    observation: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final: Any


class Environment:
    """Lets a program act in a Gymnasium vector environment, whose copies are the rows of a plate.

    The environment goes on from one run of the program to the next, and a copy whose episode ends is reset at once.
    A `Trainer` logs the episodes that end in each of its steps: their mean as `episode/return` and `episode/length`,
    and their number as `episode/count`. No checkpoint holds the environment, so a resumed run resets it and warns.

    ```python
    env = gd.Environment(gymnasium.make_vec("Acrobot-v1", 8))

    def program(policy):
        def step(observation, _):
            action = gd.sample("action", gd.Categorical(logits=policy(observation)), gd.Score(k=1))
            after = env.step(action)
            gd.cost("reward", -after.reward)
            gd.end_episode(after.terminated | after.truncated)
            return after.observation, None

        with gd.plate("envs", env.size):
            gd.scan(step, env.observation(), length=128)
    ```

    Args:
        vector_env: A `gymnasium.vector.VectorEnv`, which is reset now. Unless its mode of automatic reset is
            `SAME_STEP`, it must be able to reset single copies, as `SyncVectorEnv` and `AsyncVectorEnv` are.
        seed: The seed of that reset.
        name: What the names of the logged values start with. Give two environments in one run different names.

    Attributes:
        size: The number of copies.
    """

    def __init__(self, vector_env: Any, seed: int = 0, *, name: str = "episode") -> None:
        if not all(hasattr(vector_env, x) for x in ("num_envs", "single_observation_space", "single_action_space")):
            raise ArgumentError(
                f"gd.Environment takes a Gymnasium vector environment, not {type(vector_env).__name__}. "
                f"{SAME_STEP_HINT}."
            )
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"gd.Environment's name must be a string that is not empty, not {name!r}.")
        self.size, self.name = int(vector_env.num_envs), name
        self._env, self._seed = vector_env, as_count(seed, "gd.Environment's seed", minimum=0)
        self._observations = unpack_space(vector_env.single_observation_space, "observation")
        self._actions = unpack_space(vector_env.single_action_space, "action")
        self._resets_in_same_step = resets_in_same_step(vector_env)
        self._finished = np.zeros(3)  # the episodes that have ended: their number, total return and total length
        self._has_recorder = False  # whether a RecordEpisodeStatistics wrapper has reported an episode
        observations, info = vector_env.reset(seed=self._seed)
        self._observations = infer_types(observations, self._observations)
        self._start_episodes(observations, info)

        self._observe_box = self._wrap(self._observe, "observation", self._observations)
        transition = Transition(self._observations, float, bool, bool, self._observations)  # type: ignore[arg-type]
        self._step_box = self._wrap(self._step, "step", transition)

    def observation(self) -> Any:
        """This row's current observation. Call it in a program, in a plate of `size` rows."""
        return self._observe_box()

    def info(self, name: str, default: ArrayLike | None = None, *, final: bool = False) -> jax.Array:
        """An entry of the `info` that came with this row's current observation, such as `"action_mask"`.

        Call it in a program, in a plate of `size` rows.

        Args:
            name: The entry's key.
            default: The value for a row that lacks the entry. It also gives the entry's shape and dtype, which
                otherwise are those that it has now.
            final: Whether to read the `info` of the latest step, even if the row has since been reset.
        """
        jax.effects_barrier()
        example = np.asarray(self._read_info(name, None, final)[0] if default is None else default)
        if example.dtype.kind not in "biuf":
            raise ArgumentError(f"env.info({name!r}) must be numbers or booleans, but its dtype is {example.dtype}.")
        read = functools.partial(self._read_info, name, None if default is None else example, final)
        return self._wrap(read, f"info({name!r})", example)()

    def step(self, action: Any) -> Transition:
        """Takes this row's `action`. Call it in a program, in a plate of `size` rows.

        A real-valued action is clipped to the bounds of its `Box`. Any other action outside the space is an error.
        """
        return self._step_box(as_action(action, self._actions))

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode in every copy, and forgets the unfinished ones. Call it outside any program."""
        if not is_top_level():
            raise ArgumentError(
                "env.reset acts at once, so in a program or under jit it would act only once, while that is traced. "
                "Call it before the program. An episode that ends is reset without it."
            )
        seed = None if seed is None else as_count(seed, "env.reset's seed", minimum=0)
        jax.effects_barrier()
        self._start_episodes(*self._env.reset(seed=seed))

    def drain(self) -> dict[str, float]:
        """The number, mean return and mean length of the episodes that have ended since the last call, if any have."""
        jax.effects_barrier()
        (count, returns, lengths), self._finished = self._finished.tolist(), np.zeros(3)
        description = {"return": returns / count, "length": lengths / count, "count": count} if count else {}
        return {f"{self.name}/{statistic}": value for statistic, value in description.items()}

    def resumed(self, step: int) -> str:
        """Resets the environment for a run that resumes at `step`, and returns the warning for the trainer to give."""
        self.reset(int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0]))
        self.drain()
        return (
            f"The run resumes at step {step}, and no checkpoint holds the state of {self!r}. It has been reset, so "
            "the run will differ from one that was never stopped."
        )

    def __repr__(self) -> str:
        return f"Environment({self._env})"

    def _wrap(self, function: Callable[..., Any], method: str, result: Any) -> Callable[..., Any]:
        fields = {"batched": True, "owner": self, "rows": self.size}
        return wrap_host_function(StatefulFunction, function, f"gd.Environment.{method}", result, **fields)

    def _start_episodes(self, observations: Any, info: Any) -> None:
        self._current = as_arrays(observations, self._observations)
        self._returns, self._lengths = np.zeros(self.size), np.zeros(self.size)
        # For the current observations and for the latest step: each info, with the rows in which it is valid.
        self._infos = self._final_infos = [(info, np.ones(self.size, bool))]

    def _observe(self) -> Any:
        return self._current

    def _read_info(self, name: str, default: np.ndarray | None, final: bool) -> np.ndarray:
        rows = [default] * self.size
        for info, valid in self._final_infos if final else self._infos:
            values, present = select_info(info, name, valid)
            if isinstance(values, Mapping):
                raise ArgumentError(f"env.info({name!r}) must be an array, but it is a dict of {list(values)}.")
            for row in np.flatnonzero(present):
                rows[row] = values[row]
        if missing := [row for row, value in enumerate(rows) if value is None]:
            raise ArgumentError(
                f"The environment's info has no entry {name!r} in row {missing[0]}. "
                "If it has one only at some steps, pass env.info a default."
            )
        return np.stack(rows)

    def _step(self, actions: Any) -> Transition:
        observation, reward, terminated, truncated, info = self._env.step(
            jax.tree.map(cast_to_space, actions, self._actions)
        )
        reward, terminated, truncated = np.array(reward, float), np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        self._current, final = (as_arrays(observation, self._observations) for _ in range(2))
        self._infos = self._final_infos = [(info, np.ones(self.size, bool))]
        self._returns += reward
        self._lengths += 1
        if not ended.any():
            return Transition(self._current, reward, terminated, truncated, final)  # type: ignore[arg-type]
        if self._resets_in_same_step:
            for row in np.flatnonzero(ended):
                _assign_rows(final, row, as_arrays(_get_final_observations(info)[row], self._observations))
            self._final_infos = [(info, ~ended), (info.get("final_info", {}), ended)]
        else:
            observation, reset_info = reset_rows(self._env, ended)
            fresh = as_arrays(observation, self._observations)
            _assign_rows(self._current, ended, jax.tree.map(lambda x: x[ended], fresh))
            self._infos = [(info, ~ended), (reset_info, ended)]
        self._count_episodes([self._final_infos[-1][0], info], ended)
        return Transition(self._current, reward, terminated, truncated, final)  # type: ignore[arg-type]

    def _count_episodes(self, infos: list[Any], ended: np.ndarray) -> None:
        """Prefers the figures of a RecordEpisodeStatistics wrapper, which may lie below one that scales rewards."""
        for info in infos:
            recorded, rows = select_info(info, "episode", ended)
            if isinstance(recorded, Mapping) and {"r", "l"} <= recorded.keys() and rows.any():
                self._has_recorder = True
                self._finished += rows.sum(), recorded["r"][rows].sum(), recorded["l"][rows].sum()
                break
        if not self._has_recorder:
            self._finished += ended.sum(), self._returns[ended].sum(), self._lengths[ended].sum()
        self._returns[ended] = self._lengths[ended] = 0


def _assign_rows(tree: Any, rows: Any, values: Any) -> None:
    for array, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        array[rows] = value


def _get_final_observations(info: Any) -> Any:
    if not isinstance(info, Mapping) or "final_obs" not in info:
        raise ArgumentError(
            'The environment\'s autoreset mode is SAME_STEP, but an episode ended without info["final_obs"]. '
            "Remove any wrapper that changes the info, such as DictInfoToList."
        )
    return info["final_obs"]
