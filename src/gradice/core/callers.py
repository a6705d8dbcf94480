"""Finding the user's code on the stack, so that a warning points at their line."""

import inspect
import warnings
from types import FrameType


def get_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def find_frame_outside(*packages: str) -> tuple[FrameType, int]:
    """The innermost frame above the caller that is in none of `packages`, and the caller's `stacklevel` for it."""
    prefixes = tuple(f"{package}." for package in packages)
    frame, level = inspect.currentframe(), 0
    assert frame is not None
    while frame.f_back and (level <= 1 or get_module_name(frame).startswith(prefixes)):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the innermost line on the stack that is neither gradice's nor JAX's."""
    warnings.warn(message, category, stacklevel=find_frame_outside("gradice", "jax")[1])
