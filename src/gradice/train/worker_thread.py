"""Runs compiled calls on a daemon thread, so that the main thread can handle a signal while a black box blocks.

Python runs signal handlers only on the main thread, and XLA does not return to Python until a call has finished.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.1


class WorkerThread:
    """One thread that runs functions in turn. An executor would join its threads at exit, even a blocked one."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve_requests, name="gradice-step", daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def call_function[T](self, function: Callable[[], T], poll: Callable[[], None]) -> T:
        """Returns `function()`, and calls `poll` while it waits. If that raises, the worker must not be used again."""
        self._requests.put((contextvars.copy_context(), function))
        while True:
            try:
                result, error = self._results.get(timeout=_POLL_SECONDS)
                break
            except queue.Empty:
                pass
            poll()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Ends the thread once its current function has returned."""
        self._requests.put(None)

    def _serve_requests(self) -> None:
        for context, function in iter(self._requests.get, None):
            try:
                self._results.put((context.run(function), None))
            except BaseException as error:  # the caller raises it
                self._results.put((None, error))
