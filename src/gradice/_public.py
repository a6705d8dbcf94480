"""Makes each public function report the module that users import it from."""

import inspect
from types import ModuleType
from typing import Any


def publish(*modules: ModuleType) -> list[Any]:
    """Sets the `__module__` of the functions in each module's `__all__`, and returns everything in those lists.

    A function that several of the modules export belongs to the first. A class keeps the module that defines it, since
    `inspect.getsource` finds its file through that.
    """
    exported = [(getattr(module, name), module.__name__) for module in modules for name in module.__all__]
    for value, module_name in reversed(exported):
        if inspect.isfunction(value):
            value.__module__ = module_name
    return [value for value, _ in exported]
