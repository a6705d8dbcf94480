"""Runs training on a worker thread, so that the main thread is free to run the reward.

Compiled code calls a black box on a thread of its own choice. A reward needs the main thread, since only there can it
call `signal.signal`, and only there can Ctrl-C interrupt it.
"""

import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

_POLL_SECONDS = 0.2  # on Windows, a wait without a timeout ignores Ctrl-C
_REPEAT_SIGNAL_SECONDS = 1.0


class Interrupted(Exception):
    """Ctrl-C or SIGTERM has arrived, and the worker must stop."""


class MainThreadExecutor:
    """Executes functions on the thread that called `run_worker`, on behalf of other threads."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._active_request: Future[Any] | None = None
        self._is_serving = False
        self._signal_number = 0

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Returns `function()`. While a worker is running, it is executed on the main thread.

        Raises:
            Interrupted: If a signal arrives before the function has returned.
        """
        if not self._is_serving:
            return function()
        self.check_interrupted()
        future: Future[Result] = Future()
        self._requests.put((function, future))
        return future.result()

    def check_interrupted(self) -> None:
        if self._signal_number:
            raise Interrupted

    def run_worker(self, work: Callable[[], object], stop_work: Callable[[], None]) -> None:
        """Runs `work` on a worker thread, and serves `call` until it ends.

        On Ctrl-C or SIGTERM it calls `stop_work` and interrupts the active call. Once `work` has ended, and so has
        saved its state, the signal is delivered to its previous handler.
        """
        errors: list[BaseException] = []
        serving_ended = threading.Event()

        def run_work() -> None:
            try:
                work()
            except BaseException as error:
                errors.append(error)
            self._requests.put(None)
            # A reward may swallow the KeyboardInterrupt in a bare `except`, and then block again.
            while not serving_ended.wait(_REPEAT_SIGNAL_SECONDS):
                if self._active_request and hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(serving_thread_id, self._signal_number)

        def handle_signal(number: int, _: object) -> None:
            self._signal_number = self._signal_number or number
            stop_work()
            if request := self._active_request:
                _fail_request(request, Interrupted())  # the worker can save, however long the reward takes to unwind
                raise KeyboardInterrupt

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {
            n: signal.getsignal(n) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)
        }

        def install_handlers() -> None:
            for number in previous_handlers:
                signal.signal(number, handle_signal)

        serving_thread_id, worker = threading.get_ident(), threading.Thread(target=run_work, name="gradice-tune")
        self._is_serving, self._signal_number = True, 0
        install_handlers()
        try:
            worker.start()
            while request := self._wait_for_request():
                self._serve_request(*request)
                install_handlers()  # the reward may have replaced them
        finally:
            serving_ended.set()
            worker.join()
            self._is_serving = False
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        signal_number, self._signal_number = self._signal_number, 0
        if signal_number:
            try:
                signal.raise_signal(signal_number)
                raise KeyboardInterrupt  # the previous handler returned, and the work is still unfinished
            except KeyboardInterrupt as interrupt:
                for note in getattr(errors[0], "__notes__", ()) if errors else ():
                    interrupt.add_note(note)  # such as that the run could not be saved
                raise
        if errors:
            raise errors[0]

    def _wait_for_request(self) -> tuple[Callable[[], Any], Future[Any]] | None:
        while True:
            with suppress(queue.Empty):
                return self._requests.get(timeout=_POLL_SECONDS)

    def _serve_request(self, function: Callable[[], Any], future: Future[Any]) -> None:
        try:
            try:
                self._active_request = future
                self.check_interrupted()
                result = function()
            finally:
                self._active_request = None
        except BaseException as error:
            self._active_request = None  # the signal handler may have raised within `finally`
            if isinstance(error, KeyboardInterrupt):
                self._signal_number = self._signal_number or signal.SIGINT
            _fail_request(future, Interrupted() if self._signal_number else error)
        else:
            with suppress(InvalidStateError):
                future.set_result(result)


def _fail_request(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):  # a signal has failed it already
        future.set_exception(error)
