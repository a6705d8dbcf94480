"""Propagates the exception that a black box raised in compiled code to the caller.

JAX keeps only the text of such an exception, and raises an error of its own with that text in it. On several devices
it is worse: the others wait for the one that failed, until XLA aborts the process.
"""

import contextlib
from collections.abc import Iterator

import jax

# One list for each open `reraise_original_errors` block. They are global, as callbacks run on other threads.
_collectors: dict[object, list[BaseException]] = {}
# jax.jit keys its cache on this, so code that was traced for one `DeferredErrors` never runs for another caller.
_deferring = jax.make_user_context(None)


class DeferredErrors:
    """Lets compiled code run to its end although a black box fails. The caller must then discard its results."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Raises the first exception at the end of the block, which must wait for its compiled calls to finish."""
        self.errors.clear()
        with _deferring(self):
            yield
        if self.errors:
            raise self.errors[0]


def get_deferred_errors() -> DeferredErrors | None:
    """Where a black box that is being traced stores its exceptions, or `None` if it raises them."""
    return _deferring.value


@contextlib.contextmanager
def record_errors(deferred: DeferredErrors | None) -> Iterator[None]:
    """Wraps the Python side of a call. What it raises goes to `deferred`, or else on to `reraise_original_errors`."""
    try:
        yield
    except BaseException as error:
        for errors in [deferred.errors] if deferred else list(_collectors.values()):
            errors.append(error)
        if not deferred:
            raise


@contextlib.contextmanager
def reraise_original_errors() -> Iterator[None]:
    """Raises a black box's own exception in place of JAX's. The block must wait for its compiled calls to finish."""
    token = object()
    errors = _collectors[token] = []
    try:
        yield
    except Exception as reported:
        for error in errors:  # some may belong to other threads' calls
            if type(error).__name__ in str(reported) and str(error) in str(reported):
                raise error from error.__cause__
        raise
    finally:
        del _collectors[token]
