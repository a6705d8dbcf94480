"""Measures the model on held-out data or with the user's function, and stores the best one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradice.core.errors import ArgumentError
from gradice.train.data.batches import BatchFeed, BatchSource
from gradice.train.loop import CompiledLoop, LoopResult, NonFiniteError, make_root_key
from gradice.train.metrics.records import VALIDATION_PREFIX, WEIGHT_PREFIX, Records, compute_weighted_means
from gradice.train.multihost import Multihost
from gradice.train.setup import Progress, Setup
from gradice.train.signals import DeferredSignals
from gradice.train.storage.best import Best, get_mode_sign
from gradice.variables.objects.random import get_default_random_state
from gradice.variables.objects.variable import assign_all


class Validator:
    """Runs the compiled evaluation on validation data."""

    def __init__(
        self,
        setup: Setup,
        evaluate: CompiledLoop,
        progress: Progress,
        source: BatchSource,
        hosts: Multihost,
        signals: DeferredSignals,
    ) -> None:
        self._setup, self._evaluate, self._progress = setup, evaluate, progress
        self._source, self._hosts, self._signals = source, hosts, signals

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The names that validation reports. Computing them compiles it, and runs no batch."""
        feed = self._open_feed()
        if not self._hosts.all_max(feed.ensure_batch())[0]:
            raise ArgumentError("There are no examples in validation.")
        return tuple(
            VALIDATION_PREFIX + name
            for name in self._run(feed, count=0, key_index=0).names
            if WEIGHT_PREFIX not in name
        )

    def measure(self) -> Records:
        """The means over the validation data, in which each active row counts once."""
        feed, sums, rows, batches = self._open_feed(), 0, 0.0, 0
        while self._hosts.all_max(feed.ensure_batch())[0]:
            count = feed.remaining_count
            result = self._run(feed, count, key_index=batches)
            if result.checks.failed.any():
                raise NonFiniteError(
                    f"The validation at step {self._progress.step} is not finite, in its batch {batches + result.end}. "
                    f"Training up to that step is preserved.{result.checks.format_runtime_checks()}"
                )
            table = result.values[:count].astype(np.float64)
            table = table[table[:, -1] > 0]
            sums, rows, batches = sums + table[:, -1] @ table[:, :-1], rows + table[:, -1].sum(), batches + count
            feed.advance(count)
        if not rows:
            raise ArgumentError("There are no examples in validation, or its masks leave none.")
        means = compute_weighted_means(dict(zip(result.names, np.asarray(sums) / rows, strict=True)))
        names = tuple(VALIDATION_PREFIX + name for name in means)
        return Records(names, np.array([self._progress.step]), np.asarray([list(means.values())], result.values.dtype))

    def _open_feed(self) -> BatchFeed:
        return BatchFeed(self._source.iterate_epoch(), self._setup.devices.load)

    def _run(self, feed: BatchFeed, count: int, key_index: int) -> LoopResult:
        with self._setup.model.mode(training=False):
            result = self._evaluate(
                feed, count, self._hosts, self._signals, step=self._progress.step, key_index=key_index
            )
        return jax.device_get(result)


def run_user_evaluation(evaluate: Callable[[Any], Any], setup: Setup, step: int) -> Records:
    """What the user's `evaluate(model)` gives. Like any validation, it has a fixed key and changes no variable."""
    before = [(variable, variable.value) for variable in (*setup.state.values(), get_default_random_state())]
    try:
        get_default_random_state().seed(make_root_key(setup.seed, validating=True))
        with setup.model.mode(training=False), setup.model.use_for_inference(setup.update.names is not None) as model:
            results = evaluate(model)
    finally:
        assign_all(before, check=False)
    return Records.from_scalars(results, step, "evaluate", prefix=VALIDATION_PREFIX)


def store_if_best(setup: Setup, progress: Progress, hosts: Multihost, metric: str, mode: str, value: float) -> None:
    best, sign = progress.best, get_mode_sign(mode, "best_mode")
    threshold = sign * best.value if best and (best.metric, best.mode) == (metric, mode) else np.inf
    if hosts.broadcast_decision(sign * value < threshold):
        arrays = {name: setup.devices.snapshot(variable.value) for name, variable in setup.model.variables.items()}
        progress.best = Best(metric, mode, progress.step, value, arrays)
