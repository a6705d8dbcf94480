"""Detects a change to the arrays and numbers that a traced function closes over, which JAX compiles as constants."""

import contextlib
import functools
import inspect
import itertools
import operator
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradice.variables.foreign.libraries import is_foreign_model, is_instance_of
from gradice.variables.objects.children import get_children
from gradice.variables.objects.closures import is_library_function, iterate_code, list_global_names
from gradice.variables.staging.scopes import Stateful

_MAX_CONTAINER_LENGTH = 256  # a longer list or dict is compared only by identity
_MAX_DEPTH = 32
_SMALL_ARRAY_BYTES = 4096
_CALLBACK_NAMES = frozenset({"pure_callback", "io_callback", "callback"})
_SCALAR_TYPES = (bool, int, float, complex, str, np.generic)

_host_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register_host_function(function: Any) -> None:
    """Excludes from snapshots all that `function` refers to. It runs on every call, and may modify any of that."""
    with contextlib.suppress(TypeError):  # a builtin may have no weak references, and has no closure either
        _host_functions[id(function)] = function


class ClosureSnapshot:
    """The current values of what `function` refers to, directly or through the user's functions and objects.

    The contents of gradice's modules and variables are omitted, since compiled code reads them on every call.
    """

    def __init__(self, function: Any = None) -> None:
        walk = _ClosureWalk(function)
        hosts = _ClosureWalk(*(host for host in list(_host_functions.values()) if _get_code(host) in walk.code))
        self._bindings = [binding for key, binding in walk.bindings.items() if key not in hosts.bindings]
        arrays = [array for key, array in walk.arrays.items() if key not in hosts.arrays]
        self._small_arrays = [(x, x.tobytes()) for x in arrays if x.nbytes <= _SMALL_ARRAY_BYTES]
        self._large_arrays = [(x, _compute_checksum(x)) for x in arrays if x.nbytes > _SMALL_ARRAY_BYTES]

    def has_changed(self, *, include_large_arrays: bool = False) -> bool:
        """Whether a name has been bound to another value, or a NumPy array has been modified in place."""
        try:
            for get_value, old in self._bindings:
                if (new := get_value()) is not old and not _is_equal_scalar(new, old):
                    return True
        except (LookupError, ValueError):  # the item or the variable has been deleted
            return True
        for array, content in self._small_arrays:
            if array.tobytes() != content:
                return True
        return include_large_arrays and any(_compute_checksum(x) != checksum for x, checksum in self._large_arrays)


class _ClosureWalk:
    """All that some functions refer to.

    Attributes:
        bindings: A getter and its current value for each variable, attribute and item, by its container's id and key.
        arrays: The NumPy arrays, by id.
        code: The code of the user's functions, including nested ones.
    """

    def __init__(self, *functions: Any) -> None:
        self.bindings: dict[tuple[int, Any], tuple[Callable[[], Any], Any]] = {}
        self.arrays: dict[int, np.ndarray] = {}
        self.code: set[types.CodeType] = set()
        self._visited: dict[tuple[int, frozenset[str]], Any] = {}
        for function in functions:
            self._visit(function, frozenset(), 0)

    def _watch(
        self, key: tuple[int, Any], get_value: Callable[[], Any], attribute_names: frozenset[str], depth: int
    ) -> None:
        try:
            value = get_value()
        except ValueError:  # a free variable that has not been assigned yet
            return
        # Code that uses `jax.pure_callback` or the like may refer to the callback's own state, such as a counter.
        may_be_host_state = not (_CALLBACK_NAMES.isdisjoint(attribute_names) or isinstance(value, jax.Array))
        if not (may_be_host_state or isinstance(value, jax.core.Tracer | types.ModuleType)):
            self.bindings[key] = get_value, value
            self._visit(value, attribute_names, depth + 1)

    def _watch_items(self, container: Any, keys: Any, attribute_names: frozenset[str], depth: int) -> None:
        for key in list(keys):
            self._watch(
                (id(container), key), functools.partial(operator.getitem, container, key), attribute_names, depth
            )

    def _visit(self, node: Any, attribute_names: frozenset[str], depth: int) -> None:
        """`attribute_names` are those that occur in the code that refers to `node`. Other attributes are unused."""
        key = id(node), frozenset() if isinstance(node, types.FunctionType | np.ndarray) else attribute_names
        if depth > _MAX_DEPTH or key in self._visited or isinstance(node, (*_SCALAR_TYPES, Stateful, jax.Array)):
            return
        self._visited[key] = node
        if isinstance(node, np.ndarray):
            if not (isinstance(node, np.memmap) or node.dtype.hasobject):
                self.arrays[id(node)] = node
        elif isinstance(node, types.FunctionType):
            self._visit_function(node, depth)
        elif isinstance(node, types.MethodType):
            if isinstance(node.__func__, types.FunctionType):
                self._visit(node.__func__, attribute_names, depth + 1)
                if not is_library_function(node.__func__):
                    self._visit(node.__self__, _collect_names(node.__func__), depth + 1)
        elif isinstance(node, list | tuple | dict):
            if len(node) <= _MAX_CONTAINER_LENGTH:
                self._watch_items(node, node if isinstance(node, dict) else range(len(node)), attribute_names, depth)
        elif is_instance_of(node, "flax.nnx", "Variable"):
            self._watch((id(node), None), node.get_raw_value, attribute_names, depth)
        elif isinstance(node, functools.partial) or is_foreign_model(node):
            children = get_children(node)
            if isinstance(node, functools.partial) and isinstance(node.func, types.FunctionType):
                attribute_names = _collect_names(node.func)
            for child in children.values if children else ():
                self._visit(child, attribute_names, depth + 1)
        elif not isinstance(node, types.ModuleType | type):
            self._visit_object(node, attribute_names, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if is_library_function(function):
            wrapped = getattr(function, "__wrapped__", None) or getattr(function, "_program", None)
            self._visit(wrapped, frozenset(), depth + 1)
            return
        names = _collect_names(function)
        self.code.update(iterate_code(function.__code__))
        for cell in function.__closure__ or ():
            self._watch((id(cell), None), functools.partial(getattr, cell, "cell_contents"), names, depth)
        self._watch_items(function.__globals__, list_global_names(function), names, depth)
        self._visit((function.__defaults__, function.__kwdefaults__), names, depth)

    def _visit_object(self, node: Any, attribute_names: frozenset[str], depth: int) -> None:
        attributes = getattr(node, "__dict__", None)
        if not isinstance(attributes, dict) or type(node).__module__.startswith("gradice."):
            return
        self._visit(attributes.get("__wrapped__"), attribute_names, depth + 1)
        for name in {"__call__", *attribute_names}:
            if isinstance(method := getattr(type(node), name, None), types.FunctionType):
                self._visit(types.MethodType(method, node), attribute_names, depth + 1)
        self._watch_items(attributes, attributes.keys() & attribute_names, attribute_names, depth)


def _get_code(function: Any) -> types.CodeType | None:
    """The code that runs first when `function` is called, not counting that of a decorator."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _collect_names(function: types.FunctionType) -> frozenset[str]:
    return frozenset(itertools.chain.from_iterable(code.co_names for code in iterate_code(function.__code__)))


def _is_equal_scalar(new: Any, old: Any) -> bool:
    return type(new) is type(old) and isinstance(new, _SCALAR_TYPES) and bool(new == old)


def _compute_checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
