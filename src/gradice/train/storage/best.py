"""The best model so far, and how validation results are compared."""

from dataclasses import dataclass, field
from typing import Any

from gradice.core.errors import ArgumentError
from gradice.train.metrics.records import VALIDATION_PREFIX


@dataclass(frozen=True)
class Best:
    """The best validation so far.

    Attributes:
        metric: The name of what was compared, such as `"validation/loss"`.
        mode: `"min"` or `"max"`.
        step: The number of updates that the model had had.
        value: The metric's value.
    """

    metric: str
    mode: str
    step: int
    value: float
    _arrays: dict[str, Any] = field(repr=False, compare=False)


def get_validation_name(name: str, what: str) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f'{what} must be the name of a cost or a metric, or "loss", not {name!r}.')
    return VALIDATION_PREFIX + name.removeprefix(VALIDATION_PREFIX)


def get_mode_sign(mode: str, what: str) -> int:
    """The factor that makes lower better."""
    if mode not in ("min", "max"):
        raise ArgumentError(f'{what} must be "min" or "max", not {mode!r}.')
    return 1 if mode == "min" else -1
