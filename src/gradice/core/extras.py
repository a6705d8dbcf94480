"""Optional dependencies, imported on use."""

import importlib
from types import ModuleType

from gradice.core.errors import GradiceError


class MissingExtraError(GradiceError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which of gradice's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}. Install gradice with its [{extra}] extra, or run: pip install {package}"
        ) from error
