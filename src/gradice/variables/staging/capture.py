"""Finding the variables that a function reads and writes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.tracing.traces import ClosedJaxpr, add_late_input, make_jaxpr
from gradice.variables.objects.random import RandomState
from gradice.variables.objects.variable import Variable
from gradice.variables.staging.scopes import Cell, Scope, Transaction


@dataclass(frozen=True)
class Captured:
    """A function made pure.

    Attributes:
        jaxpr: It takes the function's inputs and then the values of `reads`. It returns the function's outputs and
            then the new values of `writes`.
        reads: The variables, of those that existed before, whose values it needs.
        writes: Those that it changes.
    """

    jaxpr: ClosedJaxpr
    reads: tuple[Variable, ...]
    writes: tuple[Variable, ...]


class _CaptureScope(Transaction):
    """Gives a variable, at its first read, a new input of the jaxpr being built."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Any, jax.Array] = {}

    def fetch(self, variable: Cell) -> jax.Array:
        self.inputs[variable] = add_late_input(self.trace, self.parent.read(self.parent.resolve(variable)))
        return self.inputs[variable]


def capture(function: Callable[..., Sequence[Any]], *inputs: Any) -> Captured:
    """Traces `function(*inputs)` once, and changes no variable. It takes arrays and returns a list of them."""
    reads: list[Variable] = []
    writes: list[Variable] = []

    def pure(*arrays: jax.Array) -> tuple[list[Any], list[jax.Array]]:
        with _CaptureScope() as scope:
            outputs = function(*arrays)
        reads.extend(scope.inputs)
        writes.extend(scope.written)
        return [*outputs, *scope.written.values()], list(scope.inputs.values())

    jaxpr = make_jaxpr(pure, *inputs)
    return Captured(jaxpr, tuple(reads), tuple(writes))


class _WriteWatcher(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.before: dict[Any, jax.Array] = {}

    def write(self, variable: Cell, value: Any) -> None:
        if variable not in self.before and not self.has_created(variable) and not isinstance(variable, RandomState):
            self.before[variable] = self.parent.read(variable)
        self.parent.write(variable, value)


@contextlib.contextmanager
def watch_writes() -> Iterator[dict[Variable, jax.Array]]:
    """Yields a dict that gets the earlier value of each variable written in the block.

    It leaves out random states, and variables made in the block.
    """
    with _WriteWatcher() as watch:
        yield watch.before
