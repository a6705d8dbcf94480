"""One call of `Trainer.fit`: resume, then alternate compiled ranges of steps with host code."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradice.core.errors import ArgumentError, CheckpointError, StateError
from gradice.core.text import format_names
from gradice.train.black_boxes import BlackBoxOwners
from gradice.train.callbacks import Callback, encode_schedule, overrides_hook
from gradice.train.data.batches import BLOCK_STEPS, BatchFeed, BatchSource, IterableSource
from gradice.train.data.transfer import DIFFERENT_WEIGHTS_MESSAGE, VariableTransfer
from gradice.train.loop import LoopResult, NonFiniteError
from gradice.train.metrics.logger import MetricLogger
from gradice.train.metrics.logs import is_terminal
from gradice.train.metrics.records import Records
from gradice.train.multihost import Multihost, PeerError
from gradice.train.options import check_same_data
from gradice.train.setup import Progress, Setup
from gradice.train.signals import DeferredSignals
from gradice.train.storage.saving import Saver
from gradice.train.validation import Validator, run_user_evaluation, store_if_best
from gradice.variables.staging.closure_snapshot import ClosureSnapshot

TARGET_CALL_SECONDS = 0.25  # the duration of one compiled call, and so the latency of Ctrl-C


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`, checked."""

    data: Any
    source: BatchSource
    steps: int
    validation: BatchSource | None
    evaluate: Callable[[Any], Any] | None
    validate_every: int
    best: tuple[str, str] | None
    callbacks: list[Callback]
    checkpoint_every: int | None
    progress: bool
    new_data: bool

    @property
    def validates(self) -> bool:
        return self.validation is not None or self.evaluate is not None


class Run:
    """One call of `fit`. It has `trainer` only to hand it to the callbacks."""

    def __init__(self, trainer: object, setup: Setup, progress: Progress, request: Request) -> None:
        self._trainer, self._setup, self._progress, self._request = trainer, setup, progress, request
        self._devices, self._hosts, self._signals = setup.devices, Multihost(setup.devices), DeferredSignals()
        self._saver = Saver(setup, progress, self._hosts, self._signals)
        state = setup.state.values()
        self._transfer = VariableTransfer(setup.devices, state, setup.model.find_borrowed(besides=set(state)).values())
        self._validator = None
        if setup.evaluate and request.validation:
            self._validator = Validator(setup, setup.evaluate, progress, request.validation, self._hosts, self._signals)
        self._logger = MetricLogger(setup, progress, self._saver)
        self._owners = BlackBoxOwners(setup.update.black_boxes)
        self._step_callbacks = [callback for callback in request.callbacks if overrides_hook(callback, "on_step")]
        self._is_compiled = self._in_user_code = self._arrays_lost = False
        self._data_options = request.source.get_options()
        if setup.run_directory and (checksum := request.source.compute_checksum()) is not None:
            self._data_options["checksum"] = checksum
        self.stopping = False

    def execute(self) -> None:
        setup = self._setup
        with self._signals, contextlib.ExitStack() as stack, self._hosts.propagate_failure():
            if self._saver.run_directory:
                stack.enter_context(self._saver.run_directory.acquire_lock())
            stack.callback(self._enter_user_state)
            self._enter_training_state()
            self._saver.resume(self._check_data, is_finished=self._progress.step >= self._request.steps)
            self._retrace_if_closures_changed(include_large_arrays=True)
            self._hosts.require_same([variable.value for variable in setup.state.values()], DIFFERENT_WEIGHTS_MESSAGE)
            if self._hosts.share_state:
                self._hosts.require_same(encode_schedule(self._request.callbacks), _DIFFERENT_CALLBACKS_MESSAGE)
            if not getattr(setup.model.stateful, "training", True):
                stack.enter_context(setup.model.mode(training=True))
            self._transfer.to_devices()
            try:
                self._train(stack)
            except BaseException as error:
                self._finish_after(error)
                raise
            self._finish()
            self._hosts.all_max()  # a process that left now could terminate the one that is saving

    def log(self, scalars: Mapping[str, Any], step: int) -> None:
        if not self._in_user_code:
            raise StateError(NOT_IN_CALLBACK_MESSAGE)
        with self._signals.uninterruptible():
            self._logger.log(scalars, step, "trainer.log")

    def _train(self, stack: contextlib.ExitStack) -> None:
        progress, request = self._progress, self._request
        unfinished = progress.step < request.steps
        self._check_validation(unfinished)
        if self._setup.run_directory:
            progress.callbacks.attach(request.callbacks, resuming=progress.resumed)
        shows_bar = request.progress and self._hosts.is_primary and unfinished and is_terminal()
        self._logger.open(stack, bar_until=request.steps if shows_bar else None)
        self._notify("on_start", request.callbacks)
        self._validate_if_due()  # the last run may have been interrupted between a step and its validation
        feed, step_budget, checked = self._open_feed(), 1, False
        while True:
            done = self.stopping or bool(self._signals.number) or progress.step >= request.steps
            if not done and not feed.ensure_batch():
                raise ArgumentError(
                    f"The data ran out at step {progress.step} of {request.steps}. An iterator can be read only once: "
                    "pass a list, a loader or arrays, which are repeated."
                )
            signal, any_done, negated_budget = self._hosts.all_max(self._signals.number, done, -step_budget)
            self._signals.number = signal or self._signals.number
            if any_done:
                break
            if not checked:
                self._prepare_first_step(feed)
                checked = True
            step_budget = self._run_steps(feed, -negated_budget)
        self._saver.save_final()  # first, so that a callback which restores the best model does not alter the run
        if not signal:
            self._notify("on_end", request.callbacks)

    def _enter_training_state(self) -> None:
        """Gives the model the form in which it is trained and checkpointed."""
        self._setup.model.box_attributes()
        self._setup.schedule_free.use_training_weights()

    def _enter_user_state(self) -> None:
        """Gives the model the form in which the user's code reads it."""
        if not self._arrays_lost:
            self._setup.schedule_free.use_evaluation_weights()
        self._setup.model.unbox_attributes()

    def _retrace_if_closures_changed(self, *, include_large_arrays: bool = False) -> None:
        setup, closures = self._setup, self._progress.closures
        if closures and closures.has_changed(include_large_arrays=include_large_arrays):
            for loop in filter(None, (setup.update, setup.evaluate, setup.explain)):
                loop.clear_cache()
            self._snapshot_closures()

    def _snapshot_closures(self) -> None:
        self._progress.closures = ClosureSnapshot(self._setup.functions)

    def _check_data(self, saved: Mapping[str, int], earlier_checksums: Collection[int], step: int) -> None:
        if not self._request.new_data:
            is_finished = step >= self._request.steps
            check_same_data(saved, earlier_checksums, self._data_options, step, is_finished=is_finished)

    def _finish(self) -> None:
        self._enter_training_state()  # an exception may have left the user's code
        self._transfer.to_user()
        self._saver.save()

    def _finish_after(self, error: BaseException) -> None:
        """Saves what can be saved. A failure to do so becomes a note on `error`, which it must not hide."""
        try:
            jax.block_until_ready([variable.value for variable in self._setup.state.values()])
        except (RuntimeError, ValueError):
            resume = "Call fit again, to resume from the last checkpoint." if self._setup.run_directory else ""
            error.add_note(f"The devices failed during a step, and the model's arrays are lost. {resume}".strip())
            self._progress.saved_step, self._arrays_lost = None, True
            return
        if self._hosts.share_state and not self._hosts.broadcast_failure(error):
            self._transfer.to_user()
            error.add_note("The run was not saved, as that takes every process, and the others could not be notified.")
            return
        try:
            self._finish()
        except (CheckpointError, PeerError) as failure:
            error.add_note(f"The run could not be saved: {failure}")

    # Steps

    def _prepare_first_step(self, feed: BatchFeed) -> None:
        update, step = self._setup.update, self._progress.step
        self._hosts.require_same(feed.block.sample(), _DIFFERENT_DATA_MESSAGE)
        if update.names is None:
            update(feed, 0, self._hosts, self._signals, step=step, key_index=step)  # runs no batch, but traces the step
            self._snapshot_closures()
        self._logger.check_logged()
        if self._progress.resumed:
            self._owners.notify_resume(step)
            self._progress.resumed = False

    def _open_feed(self) -> BatchFeed:
        progress, request = self._progress, self._request
        if progress.step < request.steps:
            checksum = progress.data.get("checksum")
            if checksum is not None and checksum != self._data_options.get("checksum"):
                progress.earlier_checksums = list(dict.fromkeys([*progress.earlier_checksums, checksum]))
            progress.data, progress.restored = self._data_options, False
        elif progress.step == request.steps and progress.data == self._data_options:
            progress.restored = False  # the script has caught up with the checkpoint, and may continue on any data
        progress.position = request.source.adapt_position(progress.position)
        data, feed = progress.feed or (None, None)
        if feed is None or data is not request.data or feed.failed:
            feed = BatchFeed(request.source.iterate_blocks(progress.position, request.steps), self._devices.load)
        progress.feed = (request.data, feed) if isinstance(request.source, IterableSource) else None
        return feed

    def _find_next_host_step(self) -> int:
        """The next step at which Python has work to do."""
        request, step = self._request, self._progress.step
        periods = [
            request.validates and request.validate_every,
            request.checkpoint_every,
            *(c.every for c in self._step_callbacks),
        ]
        return min([request.steps, *((step // period + 1) * period for period in periods if period)])

    def _run_steps(self, feed: BatchFeed, step_budget: int) -> int:
        """Runs up to `step_budget` steps and any host work that is then due. Returns the next call's budget."""
        progress = self._progress
        step, host_step, start_time = progress.step, self._find_next_host_step(), time.monotonic()
        count = min(feed.remaining_count, host_step - step, step_budget)
        # The first call may compile for minutes, before it touches any weight, so it can still be interrupted.
        with self._signals.uninterruptible(self._is_compiled):
            result = self._setup.update(feed, count, self._hosts, self._signals, step=step, key_index=step)
            try:
                if count == feed.remaining_count and step + count < host_step:
                    with self._signals.uninterruptible(False):
                        feed.prefetch()
            finally:
                result = jax.device_get(result)
                records = self._commit_steps(result, feed)
        self._is_compiled = True
        if result.checks.failed.any():
            raise NonFiniteError(self._describe_failure(result, feed))
        with self._signals.uninterruptible():  # a call has made just one step if there is a black box
            metrics = records.last() | self._owners.log(self._logger, step)
        seconds = time.monotonic() - start_time

        due = [callback for callback in self._step_callbacks if progress.step % callback.every == 0]
        self._notify("on_step", due, metrics)
        self._validate_if_due()
        self._saver.save_if_due(self._request.checkpoint_every)
        return min(max(int(len(records.steps) * TARGET_CALL_SECONDS / max(seconds, 1e-6)), 1), BLOCK_STEPS)

    def _commit_steps(self, result: LoopResult, feed: BatchFeed) -> Records:
        """Advances the run past the steps that succeeded."""
        progress = self._progress
        values = result.values[feed.cursor : result.end, :-1]
        records = Records(result.names, progress.step + np.arange(len(values)), values)
        if len(values):
            progress.position = progress.position.advance(len(values), feed.block.rows)
            feed.advance(len(values))
            self._logger.record(records)
        return records

    def _describe_failure(self, result: LoopResult, feed: BatchFeed) -> str:
        step = self._progress.step
        failed, check_messages = result.checks.list_non_finite(), result.checks.format_runtime_checks()
        gradients = [check for check in failed if check.startswith("the gradient")]
        causes = [check for check in failed if check not in gradients and check != "the loss"] or failed
        message = f"Step {step} is not finite in {format_names(causes or ['the loss'], str)}"
        can_repeat = not any(call.stateful for call in self._setup.update.black_boxes)
        if not check_messages and causes == gradients and self._setup.explain and can_repeat:
            explained = self._setup.explain(feed, 1, self._hosts, self._signals, step=step, key_index=step)
            costs = jax.device_get(explained).checks.list_non_finite()
            message += f", through {format_names(costs, str)}" if costs else ""
        return (
            f"{message}. The model is as it was before that step. Look for NaN in the data, probabilities or labels "
            f"outside [0, 1], a logarithm or root of zero, or too high a learning rate.{check_messages}"
        )

    # Validation

    def _check_validation(self, unfinished: bool) -> None:
        """Checks the required metrics before training. Those of `evaluate` are unknown until it is called."""
        if self._validator and (unfinished or self._list_required_metrics()):
            self._check_required_metrics(self._validator.names)
        elif not self._request.validates:
            for consumer, name in self._list_required_metrics():
                raise ArgumentError(
                    f"{consumer} needs {name!r}, but fit was given no validation data and no evaluate=."
                )

    def _list_required_metrics(self) -> list[tuple[str, str]]:
        """A pair (consumer, metric name) for each validation metric that is required."""
        request = self._request
        requirements = [
            requirement for callback in request.callbacks for requirement in callback._get_required_metrics().items()
        ]
        return [("best", request.best[0]), *requirements] if request.best else requirements

    def _check_required_metrics(self, names: Collection[str]) -> None:
        for consumer, name in self._list_required_metrics():
            if name not in names:
                raise ArgumentError(f"{consumer} needs {name!r}, but validation gives only {list(names)}.")

    def _validate_if_due(self) -> None:
        request, step = self._request, self._progress.step
        due = step == request.steps or (0 < step < request.steps and step % request.validate_every == 0)
        if not (request.validates and due) or self._progress.recorder.has_validated(step):
            return
        if request.evaluate is not None:
            with self._enter_user_code():
                records = run_user_evaluation(request.evaluate, self._setup, step)
            self._check_required_metrics(records.names)
        elif self._validator:
            with self._setup.schedule_free.use_evaluation_mode():
                records = self._validator.measure()
        with self._signals.uninterruptible():
            if request.best:  # first, since writing the log may fail
                value = records.last()[request.best[0]]
                with self._setup.schedule_free.use_evaluation_mode():
                    store_if_best(self._setup, self._progress, self._hosts, *request.best, value)
            self._logger.record(records)
        self._notify("on_validation", request.callbacks, records.last())

    # Callbacks

    def _notify(self, hook: str, callbacks: list[Callback], *args: Any) -> None:
        if listeners := [callback for callback in callbacks if overrides_hook(callback, hook)]:
            with self._enter_user_code():
                for callback in listeners:
                    getattr(callback, hook)(self._trainer, *args)
                    self._hosts.synchronize()

    @contextlib.contextmanager
    def _enter_user_code(self) -> Iterator[None]:
        """Gives user code ordinary arrays, which it may retain: training continues with copies, which it donates."""
        self._hosts.synchronize()
        self._transfer.to_user()
        self._enter_user_state()
        self._in_user_code = True
        yield
        self._in_user_code = False
        self._enter_training_state()
        self._retrace_if_closures_changed()
        self._hosts.synchronize()
        self._transfer.to_devices()


NOT_IN_CALLBACK_MESSAGE = "trainer.log works only in a callback of a running fit. In a program, use gd.metric."
_DIFFERENT_CALLBACKS_MESSAGE = (
    "With shard=True, every process needs the same callbacks, since reading a weight takes all of them. To print or "
    "write only once, test jax.process_index() inside the callback."
)
_DIFFERENT_DATA_MESSAGE = (
    "The processes were given different data. Give each the same, and it will take its own rows; or yield global "
    "arrays, made with jax.make_array_from_process_local_data."
)
