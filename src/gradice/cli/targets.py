"""Imports the functions that an argument such as `file.py:name` or `module:name` refers to."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from gradice.core.errors import GradiceError


class TargetError(GradiceError):
    """`module:function` does not refer to a usable function."""


def load_function(target: str) -> Callable[..., Any]:
    """Returns the function that `target` names."""
    source, _, name = target.rpartition(":")
    if not callable(function := _load_namespace(source, target).get(name)):
        raise TargetError(f"{source!r} has no function {name!r}.")
    return function


def load_functions(target: str, namespaces: dict[str, dict[str, Any]]) -> list[Callable[..., Any]]:
    """Returns the function or list of functions that `target` names. `namespaces` caches each executed file."""
    source, _, name = target.rpartition(":")
    if source not in namespaces:
        namespaces[source] = _load_namespace(source, target)
    value: Any = namespaces[source].get(name)
    functions = list(value) if isinstance(value, list | tuple) else [value]
    if not (functions and all(map(callable, functions))):
        raise TargetError(f"{source!r} has no function {name!r}, and no list of functions of that name.")
    return functions


def _load_namespace(source: str, target: str) -> dict[str, Any]:
    """Returns the names in a Python file or module. Errors in the user's own code keep their tracebacks."""
    if source.endswith(".py") and os.path.isfile(source):
        sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
        return runpy.run_path(os.path.abspath(source))
    if not all(part.isidentifier() for part in source.split(".")):
        raise TargetError(f"{target!r} is neither MODULE:FUNCTION nor FILE.py:FUNCTION for a file that exists.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does, and an installed command does not
    try:
        return vars(importlib.import_module(source))
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise TargetError(f"There is no module or file {source!r}, installed or in the current directory.") from error
