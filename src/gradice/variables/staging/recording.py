"""One trace of a staged function, and what a later call must check before it reuses that trace.

The function runs on clones of its arguments' modules. What it does to the clones is recorded by position, and so is
valid for any modules of the same structure. Whatever else it reaches, through a closure or a global, is recorded by
identity.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from gradice.core.errors import StateError
from gradice.core.tracing.traces import evaluate
from gradice.variables.objects.variable import Variable, resolve_variable
from gradice.variables.staging.arguments import OutputSignature, TreeSignature, pack_output
from gradice.variables.staging.capture import Captured, capture
from gradice.variables.staging.guard import Guard
from gradice.variables.staging.scopes import Cell, Scope, Stateful
from gradice.variables.staging.structure import GraphWalk, Structure


class Signature(NamedTuple):
    """All of a call but its arrays and its variables' values."""

    tree_signature: TreeSignature
    structure: Structure
    context_key: Hashable
    donate: bool


@dataclass(frozen=True)
class Interface:
    """How a trace is called. Its *slots* are the leaves of the arguments' modules, and then `reached`.

    Attributes:
        reached: The variables found otherwise than through the arguments.
        aliases: For each of those, the first slot that contains the same variable.
        writes: The slots written.
        unsubstituted: The slots whose stored values `use_variables` asked for.
        output: How to rebuild an output that contains more than arrays.
        modules: The modules found otherwise than through the arguments, by id.
    """

    reached: tuple[Variable, ...]
    aliases: tuple[int, ...]
    writes: tuple[int, ...]
    unsubstituted: tuple[int, ...]
    output: OutputSignature | None
    modules: dict[int, Stateful]
    guard: Guard = field(compare=False)

    def get_slots(self, leaves: Sequence[Any]) -> list[Any]:
        return [*leaves, *map(resolve_variable, self.reached)]

    def is_compatible(self, leaves: Sequence[Any]) -> bool:
        """Whether the modules reached are as they were, and the same variables coincide with the arguments' leaves."""
        return self.guard.is_unchanged() and _find_aliases(self.get_slots(leaves), len(leaves)) == self.aliases


def _find_first_positions(slots: Sequence[Any]) -> dict[int, int]:
    """By id, since a slot may contain a tracer."""
    return {id(slots[position]): position for position in reversed(range(len(slots)))}


def _find_aliases(slots: Sequence[Any], start: int) -> tuple[int, ...]:
    first = _find_first_positions(slots)
    return tuple(first[id(slot)] for slot in slots[start:])


class _Boundary(Scope):
    """The outer scope of a staged function. It records each external variable and module that is accessed."""

    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[Any, Any] = {}  # by the variable that the caller knows
        self.reached: dict[Any, Any] = {}
        self.unsubstituted: dict[Any, None] = {}
        self.modules: dict[int, Stateful] = {}
        self.guard = Guard()

    def resolve[C: Cell](self, variable: C) -> C:
        if self.has_created(variable):
            return variable
        if variable not in self.reached:
            self.reached[variable] = self.replacements.setdefault(self.parent.resolve(variable), variable)
        return self.reached[variable]

    def find_substitution(self, variable: Cell) -> None:
        self.unsubstituted[variable] = None

    def touch(self, module: Stateful) -> None:
        if id(module) not in self.modules and not self.has_created(module):
            self.modules[id(module)] = module
            self.guard.add_module(module)

    def interface(self, clones: Sequence[Any], written: Sequence[Variable], output: OutputSignature) -> Interface:
        slots = [*clones, *self.reached.values()]
        first = _find_first_positions(slots)
        return Interface(
            reached=tuple(self.reached),
            aliases=_find_aliases(slots, len(clones)),
            writes=tuple(first[id(variable)] for variable in written),
            unsubstituted=tuple(first[id(variable)] for variable in self.unsubstituted if id(variable) in first),
            output=None if all(output.tree_signature.is_array) else output,
            modules=self.modules,
            guard=self.guard,
        )


@dataclass(frozen=True)
class Recording:
    """A traced function of the arguments' arrays and the values of the slots."""

    captured: Captured
    interface: Interface
    output: OutputSignature
    leaf_count: int

    def is_reusable(self) -> bool:
        """False if it closed over tracers, which it must not outlive."""
        values_in_use = [*self.captured.jaxpr.consts, *(variable._value for variable in self.interface.reached)]
        return not any(isinstance(value, jax.core.Tracer) for value in values_in_use)

    def __call__(self, arrays: Iterable[Any], values: Sequence[Any]) -> tuple[Any, list[jax.Array]]:
        """The output, as flat arrays if the interface must rebuild it, and the values written."""
        reached = dict(zip(self.interface.reached, values[self.leaf_count :], strict=True))
        inputs = [*arrays, *values[: self.leaf_count], *(reached[variable] for variable in self.captured.reads)]
        results = evaluate(self.captured.jaxpr, inputs)
        end = len(results) - len(self.interface.writes)
        return results[:end] if self.interface.output else self.output.unpack(results[:end]), results[end:]


def record_trace(
    function: Callable[..., Any],
    signature: Signature,
    arrays: Sequence[Any],
    values: Sequence[Any],
    positions: dict[Variable, int],
) -> Recording:
    """Traces `function` on the arguments that `signature` describes.

    Args:
        function: What to trace.
        signature: The static part of the arguments.
        arrays: Their arrays.
        values: The values of their modules' leaves.
        positions: The position among those leaves of each variable that a closure might reach too.
    """
    results = []

    def run(*inputs: jax.Array) -> list[Any]:
        starts = inputs[len(arrays) :]
        with _Boundary() as boundary:
            roots = signature.structure.build(starts, [])
            clones = GraphWalk(roots)
            boundary.replacements.update(
                (variable, clones.leaves[position]) for variable, position in positions.items()
            )
            args, kwargs = signature.tree_signature.fill(inputs[: len(arrays)], roots)
            with _forbid_attribute_changes(function, clones.guard, boundary.guard):
                outputs, packing = pack_output(function(*args, **kwargs), boundary, clones.objects)
        pairs = zip(clones.leaves, starts, strict=True)
        written = [clone for clone, start in pairs if isinstance(clone, Variable) and clone._value is not start]
        results.append((boundary.interface(clones.leaves, written, packing), packing))
        return [*outputs, *(clone._value for clone in written)]

    captured = capture(run, *arrays, *values)
    [(interface, packing)] = results
    slots = {variable: slot for slot, variable in enumerate(interface.reached, len(values))}
    interface = replace(interface, writes=(*interface.writes, *(slots[variable] for variable in captured.writes)))
    return Recording(captured, interface, packing, len(values))


@contextlib.contextmanager
def _forbid_attribute_changes(function: Callable[..., Any], *guards: Guard) -> Iterator[None]:
    """Undoes and rejects any change that the block leaves in the attributes of modules."""
    try:
        yield
    finally:
        changes = [change for guard in guards for change in guard.undo()]
    if changes:
        raise StateError(
            f"{getattr(function, '__name__', 'A compiled function')} changed {', '.join(changes)} in a module. "
            "Its Python code runs only once, so later calls would lose that change. "
            "Make the change outside it, or keep the value in a gd.StateVar."
        )
