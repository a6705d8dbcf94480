"""Python code that runs between steps."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradice.core.checks import as_count, check_signature
from gradice.core.errors import ArgumentError
from gradice.core.text import format_names
from gradice.train.storage.best import get_mode_sign, get_validation_name


class Callback:
    """Hooks into `Trainer.fit`. Override those that you need.

    Each hook gets the running `gd.Trainer`. It may read `trainer.step` and `trainer.history`, use or assign the
    model's variables, and call `trainer.log(...)` and `trainer.stop()`. With several processes, each of them runs every
    hook.

    A callback that defines both `state()` and `restore(state)` is saved with the run. `state()` returns numbers,
    strings, `None` and arrays, in lists, tuples and dicts. When the run resumes, `restore` gets that value back, before
    `on_start` is called.

    Attributes:
        every: The number of steps between calls of `on_step`. The trainer returns to Python that often, so a large
            value keeps small models fast. It has no effect unless `on_step` is overridden.
    """

    every: int = 1

    def on_start(self, trainer: Any) -> None:
        """Called before the first step, once any checkpoint has been restored."""

    def on_step(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called when `trainer.step` reaches a multiple of `every`, with what the last update measured."""

    def on_validation(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called after each validation, with its results under the names `"validation/<name>"`."""

    def on_end(self, trainer: Any) -> None:
        """Called when `fit` has reached its last step or was told to stop."""

    def _get_required_metrics(self) -> Mapping[str, str]:
        """The results of validation that the hooks read, keyed by the consumer's name for error messages."""
        return {}


class Every(Callback):
    """Calls `function(trainer, metrics)` after every `steps` steps. A bare function in `callbacks` is `Every(1, ...)`.

    Args:
        steps: The number of steps between calls.
        function: Receives the trainer, and a dict of the floats that the last update measured.
    """

    def __init__(self, steps: int, function: Callable[[Any, Mapping[str, float]], object]) -> None:
        if isinstance(function, type) or not callable(function):
            raise ArgumentError(
                f"A callback is a gd.Callback object or a function(trainer, metrics), not {function!r}."
            )
        check_signature(function, ("trainer", "metrics"), "A callback")
        self.every, self._function = as_count(steps, "steps"), function

    def on_step(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        self._function(trainer, metrics)


class EarlyStopping(Callback):
    """Stops a run whose validation results no longer improve.

    It decides from the history alone, so a resumed run stops at the same step, and a stopped run stays stopped.

    Args:
        metric: The loss, cost or metric to watch, with or without the prefix `"validation/"`.
        patience: How many validations in a row may fail to improve on the best.
        min_delta: The least change that counts as an improvement.
        mode: `"min"` if lower is better, or `"max"`.
    """

    def __init__(self, metric: str = "loss", *, patience: int = 5, min_delta: float = 0.0, mode: str = "min") -> None:
        self.metric = get_validation_name(metric, "metric")
        self.patience = as_count(patience, "patience")
        self.min_delta = min_delta
        self._sign = get_mode_sign(mode, "mode")
        if not min_delta >= 0:
            raise ArgumentError(f"min_delta must be zero or more, not {min_delta!r}.")

    def on_start(self, trainer: Any) -> None:
        self.on_validation(trainer, {})

    def on_validation(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        best, stale_count = np.inf, 0
        for value in trainer.history.get(self.metric, ()):
            if self._sign * value < best - self.min_delta:
                best, stale_count = self._sign * value, 0
            else:
                stale_count += 1
        if stale_count >= self.patience:
            trainer.stop()

    def _get_required_metrics(self) -> Mapping[str, str]:
        return {"EarlyStopping": self.metric}


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def as_callbacks(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, Callback) or callable(callbacks):
        callbacks = [callbacks]
    callbacks = [callback if isinstance(callback, Callback) else Every(1, callback) for callback in callbacks or ()]
    for callback in callbacks:
        as_count(callback.every, f"{type(callback).__name__}.every")
        _check_hooks(callback)
    return callbacks


def _check_hooks(callback: Callback) -> None:
    """Validates the hooks' names and signatures before any of them is called."""
    for name in dir(type(callback)):
        if name in _HOOKS:
            parameters = list(inspect.signature(getattr(Callback, name)).parameters)[1:]
            check_signature(getattr(callback, name), parameters, f"{type(callback).__name__}.{name}")
        elif name.startswith("on_") and inspect.isfunction(getattr(type(callback), name)):
            raise ArgumentError(
                f"{type(callback).__name__}.{name} would never be called. The hooks are {format_names(_HOOKS, str)}."
            )


def encode_schedule(callbacks: list[Callback]) -> np.ndarray:
    """An integer array with each callback's period and the hooks that it overrides."""
    return np.array([[callback.every, *(overrides_hook(callback, hook) for hook in _HOOKS)] for callback in callbacks])


def overrides_hook(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
