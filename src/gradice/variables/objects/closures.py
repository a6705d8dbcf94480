"""The objects that a Python function refers to through its closure, its defaults and its global variables."""

import dis
import functools
import os
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType

_LIBRARY_DIRECTORIES = tuple(
    directory + os.sep
    for directory in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
    )
)


def is_library_function(function: FunctionType) -> bool:
    """Whether `function` is part of gradice, the standard library or an installed package."""
    return function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def list_global_names(function: FunctionType) -> list[str]:
    """The global variables that `function` reads. A library's are omitted, since they contain no user data."""
    names = () if is_library_function(function) else _find_global_loads(function.__code__)
    return [name for name in names if name in function.__globals__]


@functools.lru_cache(maxsize=1024)
def _find_global_loads(code: CodeType) -> tuple[str, ...]:
    instructions = (instruction for inner in iterate_code(code) for instruction in dis.get_instructions(inner))
    return tuple(dict.fromkeys(x.argval for x in instructions if x.opname == "LOAD_GLOBAL"))


def get_referenced_objects(function: FunctionType) -> dict[str, object]:
    """The current values of the function's free variables, default arguments and global variables, by name."""
    objects = {name: function.__globals__[name] for name in list_global_names(function)}
    code, defaults = function.__code__, function.__defaults__ or ()
    objects.update(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
    objects.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            objects[name] = cell.cell_contents
        except ValueError:  # the variable has not been assigned yet
            continue
    return objects
