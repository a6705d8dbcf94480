"""Compiling a function together with the variables that it uses."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from gradice.core.errors import ArgumentError, StateError
from gradice.core.tracing.location import get_cache_key
from gradice.core.tracing.traces import is_top_level
from gradice.core.transfer import check_integer_range
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import Variable, check_writable, describe_variable, resolve_variable
from gradice.variables.staging.arguments import OutputSignature, get_leaf_masks, partition_tree
from gradice.variables.staging.guard import Guard
from gradice.variables.staging.recording import Recording, Signature, record_trace
from gradice.variables.staging.scopes import STORAGE, get_current_scope
from gradice.variables.staging.structure import GraphWalk

OnFirstCompile = Callable[[Hashable], None] | None

_MAX_SIGNATURES = 256
_MAX_VARIANTS = 16


class _InterfaceMismatch(Exception):
    """With these shapes the function uses other variables, or returns other static values."""


class _Compiled:
    """A `jax.jit` for one signature and one interface. JAX's own cache tells shapes, dtypes and settings apart."""

    def __init__(self, function: Callable[..., Any], signature: Signature, first: Recording, inline: bool) -> None:
        self.interface = interface = first.interface
        count = first.leaf_count
        donated = interface.writes if signature.donate else ()
        retained = sorted({*range(count), *interface.aliases} - {*donated})
        self.donated, self.retained = donated, retained
        pending, rejected = [first], set()

        def record_again(arrays: list[Any], values: list[Any]) -> Recording:
            types = tuple(jax.typeof(x) for x in (*arrays, *values) if x is not None)
            if types not in rejected:
                pairs = zip(interface.reached, interface.aliases, strict=True)
                positions = {resolve_variable(variable): slot for variable, slot in pairs if slot < count}
                recording = record_trace(function, signature, arrays, values[:count], positions)
                if recording.interface == interface:
                    return recording
                rejected.add(types)
            raise _InterfaceMismatch

        def pure(donated_values: list[Any], retained_values: list[Any], arrays: list[Any]) -> Any:
            by_slot = dict(zip((*donated, *retained), (*donated_values, *retained_values), strict=True))
            values = [by_slot.get(slot) for slot in range(count + len(interface.reached))]
            return (pending.pop() if pending else record_again(arrays, values))(arrays, values)

        pure.__name__ = pure.__qualname__ = getattr(function, "__name__", type(function).__name__)
        self.jitted = jax.jit(pure, inline=inline, donate_argnums=(0,) if donated else ())

    def __call__(self, arrays: list[Any], walk: GraphWalk) -> Any:
        """Calls it through the open scopes."""
        interface, scope = self.interface, get_current_scope()
        slots = interface.get_slots(walk.leaves)
        for module in interface.modules.values():
            scope.touch(module)
        for slot in interface.writes:
            check_writable(slots[slot])
        for slot in interface.unsubstituted:
            if scope.find_substitution(slots[slot]):
                raise StateError(
                    f"gd.use_variables cannot reach the stored value of {describe_variable(slots[slot])} from inside a "
                    "compiled function, since gd.use_values was entered outside it. Put both on the same side."
                )
        donated, retained = (_read_values([slots[slot] for slot in group]) for group in (self.donated, self.retained))
        output, written = self.jitted(_copy_aliased(donated, [*retained, *arrays]), retained, arrays)
        for slot, value in zip(interface.writes, written, strict=True):
            scope.write(slots[slot], value)
        return interface.output.unpack(output, walk.objects) if interface.output else output


def _read_values(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.value if isinstance(leaf, Variable) else leaf for leaf in leaves]


def _copy_aliased(donated: list[Any], others: list[Any]) -> list[Any]:
    """Copies each array to be donated that is also in use elsewhere, as after `StateVar(weight.value)`."""
    uses = Counter(map(id, (*donated, *others))) if donated else Counter()
    return [value.copy() if uses[id(value)] > 1 else value for value in donated]


class _FastPath(NamedTuple):
    """All that it takes to repeat a call with the same modules, outside any transform, without walking them."""

    guard: Guard
    jitted: Callable[..., Any]
    donated: list[Variable]
    retained: list[Variable]
    written: list[Variable]
    packing: OutputSignature | None
    references: list[weakref.ref[Any]]


class _Cache:
    """What has been compiled for one function."""

    def __init__(self, function: Callable[..., Any], inline: bool, donate: bool, on_first: OnFirstCompile) -> None:
        self.function, self.inline, self.donate, self.on_first = function, inline, donate, on_first
        self.fast_paths: dict[Any, _FastPath] = {}
        self.variants: Callable[[Signature], list[_Compiled]] = functools.lru_cache(_MAX_SIGNATURES)(lambda _: [])

    def call(self, arguments: Any, fast_path_key: Any) -> Any:
        """Finds or makes the compiled function for these arguments, and calls it. Outside transforms there is a key."""
        arrays, roots, tree_signature = partition_tree(arguments)
        walk = GraphWalk(roots)
        signature = Signature(
            tree_signature, walk.structure, get_cache_key(), self.donate and fast_path_key is not None
        )
        variants = self.variants(signature)
        for compiled in list(variants):
            if compiled.interface.is_compatible(walk.leaves):
                try:
                    output = compiled(arrays, walk)
                    break
                except _InterfaceMismatch:
                    continue
        else:
            positions = {leaf: position for position, leaf in enumerate(walk.leaves) if isinstance(leaf, Variable)}
            recording = record_trace(self.function, signature, arrays, _read_values(walk.leaves), positions)
            compiled = _Compiled(self.function, signature, recording, self.inline)
            if on_first := self.on_first:
                self.on_first = None
                on_first((signature, *map(np.shape, (*arrays, *walk.values()))))
            output = compiled(arrays, walk)
            if not recording.is_reusable():
                return output
            variants[:] = [compiled, *variants[: _MAX_VARIANTS - 1]]
        if fast_path_key is not None:
            self._add_fast_path(fast_path_key, compiled, roots, walk)
        return output

    def _add_fast_path(self, key: Any, compiled: _Compiled, roots: Sequence[Any], walk: GraphWalk) -> None:
        interface, fast_paths = compiled.interface, self.fast_paths
        # A fast path is evicted when one of its roots is collected, so it must not reference them.
        if any(isinstance(root, Variable) for root in roots) or (
            interface.output and any(interface.output.tree_signature.is_root)
        ):
            return
        if len(fast_paths) >= _MAX_SIGNATURES:
            fast_paths.clear()
        slots = interface.get_slots(walk.leaves)
        donated, retained, written = (
            [slots[i] for i in group] for group in (compiled.donated, compiled.retained, interface.writes)
        )
        references = [weakref.ref(root, lambda _: fast_paths.pop(key, None)) for root in roots]
        guard = walk.guard + interface.guard
        fast_paths[key] = _FastPath(guard, compiled.jitted, donated, retained, written, interface.output, references)


def stage_function[**P, R](
    function: Callable[P, R], *, inline: bool = False, donate: bool = False, on_first_compile: OnFirstCompile = None
) -> Callable[P, R]:
    """Compiles `function` with every variable that it reads or writes. This is `gd.jit`.

    Args:
        function: Arrays and Python floats in its arguments are traced, modules and variables are passed by reference,
            and other leaves are static. It may return any pytree.
        inline: Whether to put its equations directly into an enclosing trace.
        donate: Whether to reuse the memory of the variables that it writes.
        on_first_compile: Is given the structure and shapes of the first arguments that it is compiled for.
    """
    cache = _Cache(function, inline, donate, on_first_compile)
    fast_paths, flatten = cache.fast_paths, jax.tree_util.tree_flatten

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        leaves: Sequence[Any] = args
        masks = get_leaf_masks(tuple(map(type, args)))
        if kwargs or masks.has_statics:
            leaves, treedef = flatten((args, kwargs), is_stateful)
            masks = get_leaf_masks(tuple(map(type, leaves)))
            key = treedef, masks, *compress(leaves, masks.statics), *map(id, compress(leaves, masks.roots))
        else:  # modules and arrays are leaves already
            key = masks, *map(id, compress(args, masks.roots))
        for index in masks.numpy_indices:
            check_integer_range(leaves[index], "An argument")
        try:
            fast_path = fast_paths.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"An argument of {call.__name__} contains a leaf that is neither an array nor hashable ({error}). "
                "Make it a pytree, a frozen dataclass or a tuple, or close over it."
            ) from None
        if get_current_scope() is not STORAGE or not is_top_level():
            return cache.call((args, kwargs), None)
        if fast_path is None or not fast_path.guard.is_unchanged():
            return cache.call((args, kwargs), key)
        _, jitted, donated, retained, written, packing, _ = fast_path
        try:
            output, values = jitted(
                [v._value for v in donated], [v._value for v in retained], [*compress(leaves, masks.arrays)]
            )
        except _InterfaceMismatch:
            pass
        else:
            for variable, value in zip(written, values):  # noqa: B905 (a keyword makes zip slower)
                variable._value = value
            return packing.unpack(output) if packing else output
        return cache.call((args, kwargs), key)

    return call
