"""The kinds of step. Each reads some slots and fills others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gradice.core.tracing.jaxprs import Equation
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import FactorGraph
from gradice.engine.ir.dependence import Dependency
from gradice.engine.ir.primitives import PrimitiveTraits, get_traits


@dataclass(frozen=True, eq=False)
class RematScope:
    """One call of `jax.checkpoint` that holds statements, with its options and the scans around it."""

    options: Mapping[str, Any]
    times: tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """Reads the slots `inputs`, and fills the slots `outputs`.

    Attributes:
        when: A boolean slot. Where it is false the step's result is unspecified, passes no derivative to the inputs,
            and must be masked by its readers. Only steps that compute, sample or mix rows have one.
        checkpoints: The calls of `jax.checkpoint` that it lies in, outermost first.
        origin: The user's equation behind it, for error messages.
        label: If gradice added it, what it is a part of. A brief listing folds steps by their labels.
    """

    has_predicate: ClassVar[bool] = False
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    when: Slot | None = field(default=None, kw_only=True)
    checkpoints: tuple[RematScope, ...] = field(default=(), kw_only=True)
    origin: Equation | None = field(default=None, kw_only=True, repr=False)
    label: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Abstract(Step):
    """A statement that waits for its binding, as in `statements.py`. It is never dropped as dead code."""

    has_predicate = True
    verb: ClassVar[str]


@dataclass(frozen=True, eq=False)
class Op(Step):
    """An ordinary JAX equation."""

    equation: Equation

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def traits(self) -> PrimitiveTraits:
        return get_traits(self.name)


@dataclass(frozen=True, eq=False)
class Split(Step):
    """Turns the input's leading dimension into `axis`."""

    axis: Axis


@dataclass(frozen=True, eq=False)
class AlignedSplit(Split):
    """A `Split` of an array whose entries are known to depend only on their own index of `axis`.

    Attributes:
        sites: Those whose rows have stayed apart, though they were joined.
        follows: If there are any, slots over `axis` whose dependencies the result has, in place of the array's.
    """

    sites: frozenset[int]
    follows: tuple[Slot, ...] = ()


@dataclass(frozen=True, eq=False)
class Join(Step):
    """Turns `axis` into the output's leading dimension, which mixes it."""

    axis: Axis


@dataclass(frozen=True, eq=False)
class Tabulate(Join):
    """A `Join` over an enumerated axis. It drops the dependencies on samples that vary over the axes `forgets`."""

    forgets: frozenset[Axis]


@dataclass(frozen=True, eq=False)
class Eliminate(Step):
    """−log of the sum of a product of factors. `runtime/elimination.py` says what the inputs are."""

    graph: FactorGraph

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes that it removes."""
        return self.graph.inner.union(self.graph.variables)


@dataclass(frozen=True, eq=False)
class Count(Step):
    """A unique integer for each index of `axes` and of the axes of the slots `follows`. Keys are derived from it."""

    axes: tuple[Axis, ...]
    follows: tuple[Slot, ...] = ()


@dataclass(frozen=True, eq=False)
class Alias(Step):
    """The identity. With a `name`, its outputs are the value of that node of the graph."""

    name: str | None


@dataclass(frozen=True, eq=False)
class SiteValue(Alias):
    """The identity on a site's sample. Values that read it depend on the site."""

    site: int


@dataclass(frozen=True, eq=False)
class DependsOn(Alias):
    """The identity on one slot. It adds the dependencies `deps`, and drops all others on the sites `forgets`."""

    deps: frozenset[Dependency]
    forgets: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Offset(Step):
    """Zeros over the axes of the slots that it `follows`. Added to a value, it gives a way to differentiate by it."""

    follows: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Exists(Step):
    """For each index of `axes`, whether the boolean inputs are all true at some index of their other axes.

    Its result serves as a mask, so it does not count as depending on any sample.
    """

    axes: frozenset[Axis]


@dataclass(frozen=True, eq=False)
class Carry(Step):
    """A scan's carry as a step sees it: the input at first, and then the last step's value of the later slot `next`.

    A `while_loop` has a boolean carry that is `running`. Once all such carries are false in every batch element, the
    remaining steps are skipped: the carries stay as they are, and the other results are zeros.
    """

    axis: Axis
    next: Slot
    running: bool = False
    name: str = "the carry"  # for messages


@dataclass(frozen=True, eq=False)
class Final(Step):
    """A scan's carry after the last step. The inputs are the `Carry`'s output and its `next`."""

    axis: Axis


@dataclass(frozen=True, eq=False)
class ScanLoop(Step):
    """The part of a scan that must run step by step. Only scheduling makes these."""

    axis: Axis
    carries: tuple[Carry, ...]
    body: tuple[Step, ...]
    finals: tuple[Final, ...]
    stacked: tuple[Slot, ...]


def get_sources(step: Step) -> tuple[Slot, ...]:
    """The slots that a step's result derives from."""
    if isinstance(step, Carry):
        return (*step.inputs, step.next)
    return (*step.inputs, *step.follows) if isinstance(step, Count | Offset | AlignedSplit) else step.inputs


def get_operands(step: Step) -> tuple[Slot, ...]:
    """The slots that must be filled before the step runs."""
    return step.inputs if step.when is None else (*step.inputs, step.when)


def get_read_slots(step: Step) -> tuple[Slot, ...]:
    """All the slots that the step names: its sources, and its predicate."""
    return get_sources(step) if step.when is None else (*get_sources(step), step.when)


def is_effectful(step: Step) -> bool:
    return any(isinstance(inner, Op) and inner.equation.effects for inner in flatten_loops([step]))


def flatten_loops(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, with each loop replaced by its body."""
    for step in steps:
        yield from flatten_loops(step.body) if isinstance(step, ScanLoop) else [step]
