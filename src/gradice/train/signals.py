"""Defers Ctrl-C and SIGTERM until the run has saved itself."""

import atexit
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from gradice.train.worker_thread import WorkerThread

GRACE_SECONDS = 2.0  # the time that a step with a black box has to finish, after a signal


_abandoned_workers: dict[WorkerThread, int] = {}  # with the signal that interrupted each


@atexit.register
def _exit_despite_abandoned_steps() -> None:
    """From 3.15, Python does not exit while JAX is in a callback. The signal then ends the process."""
    for worker, number in _abandoned_workers.items():
        if worker.is_alive() and sys.version_info >= (3, 15):
            sys.stdout.flush()
            sys.stderr.flush()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class StepInterrupted(BaseException):
    """A signal has arrived, and the running step has been abandoned. It never leaves `DeferredSignals`."""


class DeferredSignals:
    """A context in which a signal is only recorded. It is delivered on leaving, to whatever handled it before.

    A second signal raises `KeyboardInterrupt` at once, for a run that is stuck in a loader or a callback.
    """

    def __init__(self) -> None:
        self.number = 0
        self._uninterruptible = False
        self._previous: dict[int, Any] = {}
        self._deadline = float("inf")
        self._worker: WorkerThread | None = None
        self._can_use_worker = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> bool:
        if self._worker:
            self._worker.close()
            if error_type is StepInterrupted:
                _abandoned_workers[self._worker] = self.number
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.number and error_type in (None, StepInterrupted):
            signal.raise_signal(self.number)
        return error_type is StepInterrupted

    def call_interruptibly[T](self, function: Callable[[], T]) -> T:
        """Returns `function()`, or raises `StepInterrupted` if it is still running `GRACE_SECONDS` after a signal."""
        if self._previous and self._worker is None:
            self._worker = WorkerThread()
            # A context such as `jax.enable_x64()` is local to this thread, and the step must not run without it.
            worker_config = self._worker.call_function(lambda: jax.config.values, lambda: None)
            self._can_use_worker = worker_config == jax.config.values
        if self._worker and self._can_use_worker:
            return self._worker.call_function(function, self._check_deadline)
        return function()

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise StepInterrupted

    @contextlib.contextmanager
    def uninterruptible(self, on: bool = True) -> Iterator[None]:
        """Makes even a second signal wait, while the weights and the step count disagree."""
        before, self._uninterruptible = self._uninterruptible, on
        try:
            yield
        finally:
            self._uninterruptible = before

    def _record_signal(self, number: int, _: object) -> None:
        if self.number and not self._uninterruptible:
            raise KeyboardInterrupt
        self.number, self._deadline = number, min(self._deadline, time.monotonic() + GRACE_SECONDS)
