"""Calls the hooks of the objects that own a trainer's black boxes, such as environments."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gradice.core.errors import ArgumentError
from gradice.core.tracing.hosts import HostCall
from gradice.train.metrics.logger import MetricLogger


class BlackBoxOwners:
    """The distinct owners of `calls`. Each may have the methods `drain()` and `resumed(step)`."""

    def __init__(self, calls: Sequence[HostCall]) -> None:
        self._calls = calls  # it grows if the step is traced again
        self._reporters: dict[str, Any] = {}

    def notify_resume(self, step: int) -> None:
        for owner in self._find_with_method("resumed"):
            if message := owner.resumed(step):
                warnings.warn(message, stacklevel=2)

    def log(self, logger: MetricLogger, step: int) -> dict[str, float]:
        """Logs what the owners measured during the step that has just ended, and returns it."""
        logged: dict[str, float] = {}
        for owner in self._find_with_method("drain"):
            scalars = owner.drain()
            for name in scalars or ():
                if self._reporters.setdefault(name, owner) is not owner:
                    raise ArgumentError(
                        f"{self._reporters[name]!r} and {owner!r} both report {name!r}. Give each a name= of its own."
                    )
            logged |= logger.log(scalars, step, f"{type(owner).__name__}.drain")
        return logged

    def _find_with_method(self, method: str) -> Iterator[Any]:
        owners = {id(call.owner): call.owner for call in self._calls}
        return (owner for owner in owners.values() if hasattr(owner, method))
