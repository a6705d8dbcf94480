"""Saving and loading modules, collections, states and plain pytrees."""

import contextlib
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_key
from gradice.core.errors import ArgumentError, CheckpointError
from gradice.core.text import format_names, format_type
from gradice.core.transfer import to_sharding
from gradice.variables.checkpoints.archive import FilePath, StoredArray, as_file, open_arrays, write_arrays
from gradice.variables.checkpoints.nesting import MAX_DEPTH
from gradice.variables.foreign.boxing import BoxedModel, is_boxed
from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.module import Module, iterate_named_variables
from gradice.variables.objects.random import RandomState
from gradice.variables.objects.variable import StateVar, TrainVar, Variable, assign_all, check_writable
from gradice.variables.staging.scopes import resolve_variable
from gradice.variables.trees.paths import format_dotted_path
from gradice.variables.trees.state import FlatState, State

# A file names only these types, so that loading imports nothing.
_TYPES: dict[str, type[Variable]] = {"TrainVar": TrainVar, "RandomState": RandomState, "StateVar": StateVar}


@dataclass(frozen=True)
class LoadReport:
    """What `gd.load(..., partial=True)` skipped. Each field is a tuple of dotted paths.

    Attributes:
        missing: In the object but not in the file. These keep their values.
        unexpected: In the file but not in the object.
        mismatched: In both, but with another shape or dtype, or tied in the object and unequal in the file. These
            keep their values.
    """

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: tuple[str, ...]


def save(path: FilePath, obj: Any) -> None:
    """Writes the values in `obj` to one safetensors file, under their dotted paths.

    The save is atomic: if it fails or the process is killed, an older file at `path` stays whole. The new file
    keeps the older one's permissions. One array at a time passes through the host's memory. If an array is sharded
    over several processes, all of them must call `save`, and process 0 writes the file.

    Args:
        path: The file's name. Missing directories are made.
        obj: A module, a `VarCollection`, a `State`, or any pytree of those, of arrays and of numbers. A tied variable
            is saved once. Strings, functions and a module's other attributes are not saved, except for
            Equinox and Flax layers.

    Raises:
        CheckpointError: If a value cannot be stored, or the file cannot be written.
    """
    file = as_file(path)
    arrays, types = {}, {}
    with _expose_foreign_layers(obj, write_back=False):
        slots = _collect_slots(obj)
    for slot in slots:
        arrays[slot.paths[0]] = slot.value
        if name := next((name for name, base in _TYPES.items() if issubclass(slot.variable_type, base)), None):
            types[slot.paths[0]] = name
    write_arrays(file, arrays, {"types": types, "foreign_layers": True})


def load(path: FilePath, obj: Any = None, *, partial: bool = False) -> Any:
    """Reads a checkpoint, all or nothing. Variables are assigned in place, and everything else is returned.

    The whole file is checked first. Then one array at a time goes from the file to its devices.

    | `obj` | What happens | The result |
    |---|---|---|
    | a module or a `VarCollection` | its variables are assigned | `obj` itself |
    | a `State`, or a pytree of arrays | it is only a template | a new one, with the file's values |
    | a pytree of both | its variables are assigned | a new one, with the same modules and the file's arrays |
    | `None` | | a `State` of all that the file contains, as NumPy arrays |

    Args:
        path: The file's name.
        obj: What to load into. Its paths, shapes and dtypes must be the file's. Arrays keep its sharding, and a
            `jax.ShapeDtypeStruct` may stand for one.
        partial: Whether to load what fits and skip the rest.

    Returns:
        The result above, or with `partial` a pair of that and a `LoadReport`.

    Raises:
        CheckpointError: If the file is missing or damaged, or does not fit `obj`. Nothing is changed then.
    """
    if obj is None and partial:
        raise ArgumentError("partial=True needs an object to load into: gd.load(path, model, partial=True).")
    with open_arrays(path) as (arrays, metadata):
        if obj is not None:
            with _expose_foreign_layers(obj, write_back=True):
                result, report = _load_into(obj, arrays, path, partial, "foreign_layers" in metadata)
            return (result, report) if partial else result
        if any(name.count(".") >= MAX_DEPTH for name in arrays):
            raise CheckpointError(f"{str(path)!r} has a path of more than {MAX_DEPTH} parts, the limit on nesting.")
        types = {name: _TYPES.get(kind, Variable) for name, kind in metadata.get("types", {}).items()}
        return State.from_flat_path({name: array.read() for name, array in arrays.items()}, types)


def _expose_foreign_layers(obj: Any, *, write_back: bool) -> contextlib.AbstractContextManager[None]:
    """A block in which the arrays of the Equinox and Flax layers inside the modules of `obj` are variables."""
    modules = [node for node in jax.tree.leaves(obj, is_leaf=_is_mutable) if isinstance(node, Module)]
    return BoxedModel(modules).expose_variables(write_back=write_back)


def load_variables(pairs: Sequence[tuple[Variable, StoredArray]], convert: Callable[[Variable, Any], Any]) -> None:
    """Assigns each variable `place(variable, array)`. Each old value can be freed before the next array is read."""
    for variable, _ in pairs:
        check_writable(resolve_variable(variable))
    for done, (variable, stored) in enumerate(pairs):
        try:
            assign_all([(variable, convert(variable, stored.read()))])
        except BaseException as error:  # the file has been checked, so this is Ctrl-C, or the disk or memory failing
            error.add_note(f"{done} of the {len(pairs)} variables had been loaded by then. Load the file again.")
            raise


def _load_into(
    obj: Any, arrays: Mapping[str, StoredArray], path: FilePath, partial: bool, has_foreign_layers: bool
) -> tuple[Any, LoadReport]:
    slots = _collect_slots(obj)
    matched, missing, mismatched = [], [], {}
    for slot in slots:
        stored = [arrays[name] for name in slot.paths if name in arrays]
        if not stored:
            if has_foreign_layers or not is_boxed(slot.content):  # earlier releases did not save those
                missing.append(slot.paths[0])
        elif reason := _describe_mismatch(slot, stored):
            mismatched[slot.paths[0]] = reason
        else:
            matched.append((slot, stored[0]))
    known = {name for slot in slots for name in slot.paths}
    report = LoadReport(tuple(missing), tuple(name for name in arrays if name not in known), tuple(mismatched))
    if not partial and (report.missing or report.unexpected or report.mismatched):
        raise CheckpointError(_format_mismatch_message(path, report, mismatched))

    plain_leaves = {
        slot.paths[0]: _convert_like(slot.value, array.read()) for slot, array in matched if slot.variable is None
    }
    result = jax.tree.map_with_path(
        lambda keys, x: plain_leaves.get(format_dotted_path(keys), x), obj, is_leaf=_is_mutable
    )
    pairs = [(slot.variable, array) for slot, array in matched if slot.variable is not None]
    load_variables(pairs, lambda variable, array: _convert_like(variable.value, array))
    return result, report


@dataclass(frozen=True)
class _Slot:
    """One array of an object: a variable's, under all its paths, or a plain leaf."""

    paths: list[str]
    content: Any
    variable_type: type[Variable]

    @property
    def variable(self) -> Variable | None:
        return self.content if isinstance(self.content, Variable) else None

    @property
    def value(self) -> Any:
        return self.content if self.variable is None else self.variable.value


def _is_mutable(node: Any) -> bool:
    return isinstance(node, Module | VarCollection | Variable)


def _iterate_named_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, type[Variable], Any]]:
    """The path, type and content of each variable and each leaf that is data."""
    nodes = jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: _is_mutable(node) or isinstance(node, State | FlatState)
    )
    for keys, node in nodes:
        path = prefix + format_dotted_path(keys)
        below = path + "." if keys else prefix
        if isinstance(node, Variable):
            yield path, type(node), node
        elif _is_mutable(node):
            pairs = node.items() if isinstance(node, VarCollection) else iterate_named_variables(node)
            yield from ((below + name, type(variable), variable) for name, variable in pairs)
        elif isinstance(node, State | FlatState):
            for name, variable_type, leaf in node._entries():
                yield from ((inner, variable_type, x) for inner, _, x in _iterate_named_leaves({name: leaf}, below))
        elif isinstance(node, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | numbers.Number):
            yield path, Variable, node
        elif not keys or not (isinstance(node, str) or callable(node)):
            raise ArgumentError(
                f"A checkpoint cannot store the {type(node).__name__}{f' at {path!r}' if keys else ''}. "
                "Give a module, a VarCollection, a State, or a pytree of those and of arrays."
            )


def _collect_slots(obj: Any) -> list[_Slot]:
    if obj is None:
        raise ArgumentError("There is nothing to save: the object is None.")
    entries = list(_iterate_named_leaves(obj))
    if repeated := [path for path, count in Counter(path for path, _, _ in entries).items() if count > 1]:
        raise CheckpointError(f"Two values have the path {format_names(repeated)}. Rename one.")
    variables = VarCollection((path, content) for path, _, content in entries if isinstance(content, Variable))
    return [
        *(_Slot(paths, variable, type(variable)) for variable, paths in variables._group_by_storage().items()),
        *(_Slot([path], content, kind) for path, kind, content in entries if path not in variables),
    ]


def _describe_mismatch(slot: _Slot, stored: list[StoredArray]) -> str | None:
    """Why the arrays `stored` under a slot's paths cannot fill it."""
    for array in stored:
        if hasattr(slot.value, "dtype"):
            fits = (array.shape, array.dtype) == (slot.value.shape, slot.value.dtype)
        else:  # a Python number, which has no width
            fits = array.shape == () and not is_key(array) and type(array.read().item()) is type(slot.value)
        if not fits:
            return f"is {format_type(array)} in the file and {format_type(slot.value)} here"
    if not all((array.read() == stored[0].read()).all() for array in stored[1:]):
        return f"is tied to {format_names(slot.paths[1:])} here, and they differ in the file"
    return None


def _format_mismatch_message(path: FilePath, report: LoadReport, reasons: Mapping[str, str]) -> str:
    lines = [f"{str(path)!r} does not fit this object, so nothing was loaded."]
    if report.missing:
        lines.append(f"The file lacks {format_names(report.missing)}.")
    if report.unexpected:
        lines.append(f"The object lacks {format_names(report.unexpected)}.")
    if reasons:
        lines.append(f"{format_names(reasons, lambda name: f'{name!r} {reasons[name]}')}.")
    return "\n".join([*lines, "Pass partial=True to load what fits."])


def _is_too_wide_for_jax(array: Any) -> bool:
    return isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def _convert_like(template: Any, array: Any) -> Any:
    """`array` as the same kind of thing as `template`, on the same devices."""
    if isinstance(template, np.generic):
        return array[()]
    if isinstance(template, numbers.Number):
        return array.item()
    if isinstance(template, np.ndarray) or _is_too_wide_for_jax(array):
        return array
    is_committed = template.committed if isinstance(template, jax.Array) else template.sharding is not None
    if not is_committed:
        return jnp.asarray(array).block_until_ready()
    return jax.device_put(array, template.sharding) if is_key(array) else to_sharding(array, template.sharding)
