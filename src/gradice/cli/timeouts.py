"""Interrupts a block on the main thread after a timeout."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_REPEAT_SECONDS = 1.0


class TimeoutInterrupt(BaseException):
    """The timeout has expired. Like `KeyboardInterrupt`, it passes through `except Exception`."""


@contextlib.contextmanager
def enforce_timeout(seconds: float) -> Iterator[None]:
    """Raises `TimeoutInterrupt` in the block after `seconds`. With 0, or without POSIX signals, it does nothing."""
    if not (seconds and hasattr(signal, "pthread_kill") and threading.current_thread() is threading.main_thread()):
        yield
        return
    has_ended, has_expired, thread_id = threading.Event(), threading.Event(), threading.get_ident()

    def send_signals() -> None:
        delay = seconds
        while not has_ended.wait(delay):  # it repeats, since a bare `except` may swallow the interrupt
            has_expired.set()
            signal.pthread_kill(thread_id, signal.SIGURG)
            delay = _REPEAT_SECONDS

    def handle_signal(*_: object) -> None:
        if has_expired.is_set() and not has_ended.is_set():
            raise TimeoutInterrupt

    # Not SIGALRM, which reward functions use for timeouts of their own. By default SIGURG is ignored.
    previous_handler = signal.signal(signal.SIGURG, handle_signal)
    try:
        threading.Thread(target=send_signals, name="gradice-timeout", daemon=True).start()
        yield
    finally:
        has_ended.set()
        signal.signal(signal.SIGURG, previous_handler or signal.SIG_DFL)
    if has_expired.is_set():
        raise TimeoutInterrupt
