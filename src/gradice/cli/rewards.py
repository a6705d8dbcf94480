"""The user's reward functions, in TRL's convention: `f(prompts, completions, **columns) -> list[float | None]`."""

import asyncio
import copy
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gradice.cli.prompt_rows import REWARD_ARGUMENTS, PromptRow
from gradice.cli.targets import TargetError, load_functions
from gradice.cli.timeouts import TimeoutInterrupt, enforce_timeout
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.text import escape_unprintable, format_names
from gradice.lm.files import summarize_error

DEFAULT_TIMEOUT_SECONDS = 3600.0
_CANCELLATION_TIMEOUT_SECONDS = 1.0


class RewardError(GradiceError):
    """A reward function cannot be imported, or has failed."""


class Completion(NamedTuple):
    """What the model generated for one row. `tokens` ends with the stop token, if there is one, and `text` lacks it."""

    row: PromptRow
    tokens: list[int]
    text: str


@dataclass
class ScoredBatch:
    """Completions with their rewards, and what the reward functions logged for them.

    Attributes:
        rewards: Of shape `(completions, functions)`, without the weights. NaN stands for `None`.
        totals: The weighted sum for each completion, or NaN if no function applies to it.
        metrics: The values given to `log_metric`, by name.
        extra_columns: The values given to `log_extra`, by column.
    """

    completions: Sequence[Completion]
    rewards: np.ndarray
    totals: np.ndarray
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra_columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        if len(values := list(values)) != len(self.completions):
            raise ValueError(
                f"log_extra needs a value for each of {len(self.completions)} completions, not {len(values)}"
            )
        self.extra_columns[str(column)] = values


class RewardFunction:
    """One reward function, which is checked to be callable with the columns of the data.

    Attributes:
        source: The file or module, as `--reward` spells it.
        name: The function's name.
        path: The file of `source`, if it has one.
    """

    def __init__(
        self, function: Callable[..., Any], source: str, name: str, path: Path | None, columns: Iterable[str]
    ) -> None:
        self._function, self.source, self.name, self.path = function, source, name, path
        self._label = f"The reward {f'{source}:{name}'!r}"
        available = [*REWARD_ARGUMENTS, *columns]
        try:
            signature = inspect.signature(function)
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
            self._arguments = [name for name in available if takes_all or name in signature.parameters]
            signature.bind(**dict.fromkeys(self._arguments))
        except (TypeError, ValueError) as error:
            raise RewardError(
                f"{self._label} cannot be called: {error}. The available keyword arguments are "
                f"{format_names(available)}."
            ) from error

    def evaluate(
        self,
        completions: Sequence[Completion],
        shared_arguments: Mapping[str, Any],
        event_loop: asyncio.AbstractEventLoop,
        timeout_seconds: float,
    ) -> np.ndarray:
        """Returns a float32 for each completion, which is NaN where the function returned `None`."""
        arguments = {
            name: shared_arguments[name]
            if name in shared_arguments
            else [copy.deepcopy(_get_argument(name, completion)) for completion in completions]
            for name in self._arguments
        }
        try:
            with enforce_timeout(timeout_seconds):
                result = self._function(**arguments)
                if inspect.isawaitable(result):
                    result = event_loop.run_until_complete(result)
        except TimeoutInterrupt as error:
            raise RewardError(
                f"{self._label} took more than {timeout_seconds:g} seconds for {len(completions)} completions. Fix it, "
                "or raise --reward-timeout."
            ) from error
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RewardError(f"{self._label} raised {_describe_error(error)}") from error
        return self._convert_result(result, completions)

    def _convert_result(self, result: Any, completions: Sequence[Completion]) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                rewards = np.array(result, np.float32)
        except (TypeError, ValueError, OverflowError) as error:
            raise RewardError(f"{self._label} must return a list of numbers: {summarize_error(error)}") from error
        if rewards.shape != (len(completions),):
            actual = f"a list of {len(rewards)}" if rewards.ndim == 1 else escape_unprintable(repr(result)[:60])
            raise RewardError(
                f"{self._label} must return a number for each of {len(completions)} completions, not {actual}."
            )
        for index in np.flatnonzero(~np.isfinite(rewards)).tolist():
            if (value := list(result)[index]) is not None:
                row, _, text = completions[index]
                raise RewardError(
                    f"{self._label} returned {value} for the completion {text[:60]!r} of {row.location}. Each reward "
                    "must be a finite number, or None where the function does not apply."
                )
        return rewards


class RewardSet:
    """The weighted sum of reward functions. As a context manager, it closes their event loop.

    Args:
        targets: Each is `FILE.py:NAME` or `MODULE:NAME`, and names a function or a list of functions.
        rows: The prompts, whose columns the functions may take as arguments.
        weights: One for each function. The default is 1 for all.
        timeout_seconds: The limit for one call of one function, or 0 for none.

    Attributes:
        names: A distinct name for each function, for the log.
    """

    def __init__(
        self,
        targets: Sequence[str],
        rows: Sequence[PromptRow],
        weights: Sequence[float] | None = None,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        # One loop serves every call, since a module-level lock or client is bound to the loop that first uses it.
        self._event_loop, self._timeout_seconds = asyncio.new_event_loop(), timeout_seconds
        asyncio.set_event_loop(self._event_loop)
        columns = list(dict.fromkeys(column for row in rows for column in row.columns))
        namespaces: dict[str, dict[str, Any]] = {}
        try:
            self.functions = [f for target in targets for f in _import_functions(target, columns, namespaces)]
            names = [function.name for function in self.functions]
            self.weights = [1.0] * len(names) if weights is None else list(weights)
            if len(self.weights) != len(names):
                raise ArgumentError(
                    f"--reward-weights needs one number for each reward function, in the order {format_names(names)}: "
                    f"{len(names)}, not {len(self.weights)}."
                )
        except BaseException:
            self.close()
            raise
        self.names = [name if names.count(name) == 1 else f"{name}.{i + 1}" for i, name in enumerate(names)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def score_completions(self, completions: Sequence[Completion], trainer_state: Any = None) -> ScoredBatch:
        count = len(completions)
        batch = ScoredBatch(completions, np.empty((count, len(self.functions)), np.float32), np.empty(count))
        shared = {"trainer_state": trainer_state, "log_metric": batch.log_metric, "log_extra": batch.log_extra}
        for index, function in enumerate(self.functions):
            batch.rewards[:, index] = function.evaluate(completions, shared, self._event_loop, self._timeout_seconds)
        with np.errstate(over="ignore"):
            totals = np.nansum(batch.rewards * np.array(self.weights), axis=1).astype(np.float32)
        if not np.isfinite(totals).all():
            raise RewardError("The weighted sum of the --reward functions overflows float32. Scale them down.")
        batch.totals = np.where(np.isnan(batch.rewards).all(axis=1), np.float32(np.nan), totals)
        return batch

    def close(self) -> None:
        """Cancels unfinished tasks. Unlike `asyncio.Runner`, it does not wait for a blocked executor thread."""
        if tasks := asyncio.all_tasks(self._event_loop):
            for task in tasks:
                task.cancel()
            self._event_loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCELLATION_TIMEOUT_SECONDS))
        self._event_loop.close()
        asyncio.set_event_loop(None)


def _import_functions(target: str, columns: list[str], namespaces: dict[str, dict[str, Any]]) -> list[RewardFunction]:
    source, _, name = target.rpartition(":")
    try:
        functions = load_functions(target, namespaces)
    except TargetError:
        raise
    except (Exception, SystemExit) as error:
        raise RewardError(f"The reward {target!r} cannot be imported: {_describe_error(error)}") from error
    path = Path(namespaces[source].get("__file__") or "")
    names = [name] if callable(namespaces[source][name]) else map(_get_function_name, functions)
    return [
        RewardFunction(function, source, function_name, path if path.is_file() else None, columns)
        for function, function_name in zip(functions, names, strict=True)
    ]


def _get_function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return _get_function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _get_argument(name: str, completion: Completion) -> Any:
    row, tokens, text = completion
    content = text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
    return (row.columns | {"prompts": row.prompt, "completions": content, "completion_ids": tokens}).get(name)


def _describe_error(error: BaseException) -> str:
    """Returns the error and the line that raised it, instead of a traceback."""
    if isinstance(error, SyntaxError):  # its text has the line
        return summarize_error(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if frame.filename != __file__), frames[-1])
    return f"{summarize_error(error)} ({escape_unprintable(frame.filename)}, line {frame.lineno})."
