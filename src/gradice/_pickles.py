"""Keeps the pickles of earlier releases loading.

A pickle names each class and function by its module. `install` makes the old modules answer for the names in
`_pickled_names.py` again. It finds an object by its name alone, which no other class in the package has.
"""

import dataclasses
import dis
import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import jax

from gradice._pickled_names import RELEASE_0_1_0, RELEASE_CFE921B
from gradice.core.random.threefry import IMPLEMENTATION


def _index_names(*releases: dict[str, str]) -> dict[str, dict[str, str]]:
    """For each old module, the present name of each of its objects."""
    index: dict[str, dict[str, str]] = {}
    for module, entries in (item for release in releases for item in release.items()):
        pairs = (entry.split("=") for entry in entries.split())
        index.setdefault(f"gradice.{module}", {}).update((pair[0], pair[-1]) for pair in pairs)
    return index


NAMES = _index_names(RELEASE_0_1_0, RELEASE_CFE921B)
_OLD_KEY_MODULE = "jax._src.prng"
_PACKAGES = {module.rpartition(".")[0] for module in NAMES}


def install(public: Iterable[Any]) -> None:
    """Call it once the package is imported, with its `public` objects. It imports nothing."""
    sys.meta_path += [_RemovedModules(), _OldKeyModule()]  # the last finders are asked only when there is no such file
    for path, names in NAMES.items():
        if (module := sys.modules.get(path)) and not all(name in vars(module) for name in names):
            _forward_old_names(module)
    for cls in public:
        if dataclasses.is_dataclass(cls) and not hasattr(cls, "__setstate__") and _factories(cls):
            cls.__setstate__ = _set_state  # type: ignore[union-attr]


class _RemovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a module that the release had, and that no longer exists, as one that forwards its names."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname in NAMES or fullname in _PACKAGES:
            return importlib.machinery.ModuleSpec(fullname, self, is_package=fullname in _PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward_old_names(module)


class _OldKeyModule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands for the module in which JAX 0.10 defined its keys, so that a `RandomState` pickled with it loads."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname == _OLD_KEY_MODULE and not _is_import_statement(sys._getframe(1)):
            return importlib.machinery.ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            dict.fromkeys(("threefry_seed", "threefry_split", "threefry_random_bits", "threefry_fold_in"))
        )
        vars(module).update(PRNGKeyArray=type(jax.random.key(0)), PRNGImpl=_Threefry)


class _Threefry:
    """Unpickles the implementation of a Threefry key as the present one."""

    def __new__(cls, *fields: Any) -> Any:
        return IMPLEMENTATION


def _is_import_statement(frame: Any) -> bool:
    """Whether source code, and not `pickle`, asks for a module. A library that tests for old JAX must not find one."""
    while frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


def _forward_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def _find(old_module: str, name: str) -> Any:
    """The object that `old_module` had under `name`, wherever in the package it is now."""
    if name in NAMES.get(old_module, ()):
        for path in sorted(path for path in list(sys.modules) if path.partition(".")[0] == "gradice"):
            # The public `gradice` sorts first. A module that only imports the name is passed over.
            if getattr(found := vars(sys.modules[path]).get(NAMES[old_module][name]), "__module__", None) == path:
                return found
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


def _factories(cls: Any) -> dict[str, Any]:
    fields = dataclasses.fields(cls)
    return {field.name: field.default_factory for field in fields if field.default_factory is not dataclasses.MISSING}


def _set_state(self: Any, state: dict[str, Any]) -> None:
    """Gives a dataclass the fields that are newer than its pickle. Those with a plain default come from the class."""
    vars(self).update({name: factory() for name, factory in _factories(self).items()} | state)
