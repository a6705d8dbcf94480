"""A lowered program: one flat list of steps, and what its sites and costs make of their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from gradice.core.pytrees import Treedef, make_placeholder
from gradice.core.text import escape_unprintable
from gradice.core.tracing.jaxprs import Equation
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.blocks import MarginalBlock, ParticleBlock
from gradice.engine.ir.dependence import Dependency
from gradice.engine.ir.printer import Printer
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Step
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Draws


@dataclass(frozen=True)
class Provenance:
    """Where a site's sample came from, if this run did not draw it.

    Attributes:
        external: Whether it was supplied through `gd.Drawn`.
        is_lifted: Whether ordinary JAX code made it, from a key of its own.
        reference: Its log-probability under the distribution that generated it.
        implicit_deps: Dependencies on earlier external samples that the dataflow graph omits.
    """

    external: bool = False
    is_lifted: bool = False
    reference: Slot | None = None
    implicit_deps: frozenset[Dependency] = frozenset()


@dataclass(frozen=True, eq=False)
class Site:
    """A bound site. The steps of its binding are in the program, and this names their results."""

    name: str
    origin: Equation | None
    distribution: Treedef
    parameters: tuple[Slot, ...]
    binding: Estimated | None  # None if it has no estimator, as in `gd.run`
    follows: tuple[Slot, ...]  # the parameters, the settings that the sample reads, and `when`
    count: Slot  # varies over the site's axes, apart from a plate of its own
    plate: Axis | None
    times: tuple[Axis, ...]
    when: Slot | None  # whether the branch that it lies in is taken
    draws: Draws  # of slots, as the estimator returned it but for its scores and runtime checks
    value: Slot
    score: Slot | None = None
    offset: Slot | None = None  # of the value, if the estimator needs gradients
    log_prob: Slot | None = None  # what `gd.sample_and_log_prob` returned
    provenance: Provenance = Provenance()
    inner: bool = False  # whether it stands for all the samples of an inner expectation

    @property
    def estimator(self) -> Estimator:
        """With placeholder arrays, for its type and traits. The site must have one."""
        assert self.binding is not None
        return self.binding.estimator

    @property
    def settings(self) -> tuple[Slot, ...]:
        """The estimator's arrays."""
        return self.binding.settings if self.binding else ()

    @property
    def coupled(self) -> bool:
        return self.binding is not None and self.estimator.plate is None

    @property
    def mixable(self) -> bool:
        return self.binding is None or self.estimator.mixable

    @property
    def needs_costs(self) -> bool:
        return self.binding is not None and self.estimator.needs_costs

    @property
    def pathwise(self) -> bool:
        """Whether it relies on the derivative of the cost with respect to the sample."""
        return self.offset is not None or (self.score is None and self.draws.weights is None)

    def build_estimator(self, settings: Sequence[Any]) -> Estimator:
        assert self.binding is not None
        return self.binding.treedef.fill(settings)


@dataclass(frozen=True)
class SuppliedBaseline:
    """What a cost would have been without each row of `axis`, computed from the rows' values of `source`."""

    axis: Axis
    value: Slot
    source: Slot
    independent: bool = False  # whether the cost is right only if those values are independent
    implicit_deps: frozenset[Dependency] = frozenset()  # as a `Reduction`'s, for `source`


@dataclass(frozen=True, eq=False)
class Reduction:
    """A cost or a metric: a value that is reduced over its axes."""

    name: str
    value: Slot
    within: tuple[Axis, ...]
    weight: Slot | None = None
    baseline: SuppliedBaseline | None = None
    when: Slot | None = None  # whether the branch that it lies in is taken
    implicit_deps: frozenset[Dependency] = frozenset()  # dependencies that the dataflow graph omits
    origin: Equation | None = None

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in (self.value, self.weight, self.when) if slot is not None)


@dataclass(frozen=True)
class Episodes:
    """A call of `gd.end_episode`, in the scan `axis`.

    Attributes:
        ends: Whether a step is the last of its episode.
        remaining: The bootstrap estimate of the cost-to-go there, and zero at other steps.
        guess: That estimate, discounted by one step, as a cost that counts in derivatives alone.
    """

    axis: Axis
    ends: Slot
    remaining: Slot
    guess: Reduction


@dataclass(frozen=True)
class NamedValue:
    """A value that `gd.trace` shows: the rows of a data plate, a cost, or a deterministic value."""

    name: str
    kind: Literal["data", "cost", "deterministic"]
    slots: tuple[Slot, ...]
    treedef: Treedef
    when: Slot | None = None
    follows: tuple[Slot, ...] = ()  # what else it depends on, such as a cost's weight


class ReturnedArray(NamedTuple):
    """An array that a function returned as its cost. It is the sum of the costs called `name`.

    Attributes:
        axes: The axes that some of its `dimensions` have become, one after another.
        entries: The axis over all its other entries, whose shape is `rest`. A scalar has none.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[Axis, ...] = ()
    dimensions: tuple[int, ...] = ()
    entries: Axis | None = None
    rest: tuple[int, ...] = ()


class Returned(NamedTuple):
    """The pytree of arrays that a function without a cost statement returned."""

    structure: Any
    arrays: tuple[ReturnedArray, ...]

    @property
    def is_scalar(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure) and not self.arrays[0].shape


@dataclass(frozen=True)
class Inspection:
    """What only `gd.trace` and error messages read.

    Attributes:
        names: The kind of each name, in the program's order. A name's second use, in another branch, is "name#2".
        named: The values that the graph shows beside the sites.
        parameter_offsets: For each site, the `Offset` of each parameter that is a float.
        notes: What the rewrites have to tell the reader of a listing.
    """

    names: Mapping[str, str]
    named: tuple[NamedValue, ...] = ()
    parameter_offsets: tuple[tuple[Slot | None, ...], ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class RuntimeCheck:
    """A condition that depends on values. It fails if the boolean `flag` is true in any batch element.

    Attributes:
        site: The site whose samples it invalidates. It then counts only if such a sample reaches a cost.
        explains_nan: Whether it only explains a loss that is NaN already. Any other failure makes the loss NaN.
        fresh: Whether it checks the sampling itself, so that a replay reuses the recorded flag.
    """

    message: str
    flag: Slot
    site: int | None = None
    explains_nan: bool = False
    fresh: bool = False


@dataclass(frozen=True)
class Program:
    """The immutable IR. `str(program)` prints it, and `format(program, "brief")` folds gradice's own steps."""

    steps: tuple[Step, ...]
    avals: Sequence[Any]
    constants: Mapping[Slot, Any]
    seed: Slot  # the program's key, as two words
    inputs: tuple[Slot, ...]  # the constants that hold `Traced.inputs`
    axes: Mapping[Axis, Measure]  # sorted by `Axis.order`
    costs: tuple[Reduction, ...]
    metrics: tuple[Reduction, ...]
    outputs: tuple[Slot, ...]
    writes: tuple[Slot, ...]
    checks: tuple[RuntimeCheck, ...]
    masks: Mapping[Slot, Slot]  # by result, a boolean that is false where it counts as zero
    branches: frozenset[Slot]  # the predicates of control flow, whose steps are skipped if all false
    blocks: tuple[MarginalBlock, ...]
    episodes: tuple[Episodes, ...]
    inspection: Inspection
    max_samples: int
    sites: tuple[Site, ...] = ()  # once they are bound
    returned: Returned | None = None
    filters: tuple[ParticleBlock, ...] = ()
    retained: tuple[Slot, ...] = ()  # further results, which a method reads
    order_limits: Mapping[Slot, str] = field(default_factory=dict)  # by input, the error for a second derivative
    varies: Mapping[Slot, frozenset[Axis]] | None = field(default=None, repr=False)  # each slot's axes, once analyzed

    def get_distribution(self, site: Site | AbstractSite) -> Any:
        """The site's distribution, for its type and shape. Its parameters are placeholders."""
        return make_placeholder(site.distribution, [self.avals[slot] for slot in site.parameters])

    def is_random(self, site: Site) -> bool:
        """Whether the site reads its key, which is made from its count."""
        reads_key = any(site.count in step.inputs for step in self.steps)
        return site.provenance.is_lifted or (reads_key and not site.provenance.external)

    def list_results(self) -> list[Slot]:
        """The slots that are read once the steps have run."""
        return jax.tree.leaves(
            [
                self.outputs,
                self.writes,
                self.retained,
                [(block.when, block.shown) for block in self.filters],
                list(self.axes.values()),
                [(s.value, s.score, s.count, s.draws, s.parameters, s.settings, s.when) for s in self.sites],
                [(s.follows, s.provenance.reference) for s in self.sites],
                [(e.ends, e.remaining, e.guess.value) for e in self.episodes],
                [
                    (reduction.slots, reduction.baseline and reduction.baseline.value)
                    for reduction in (*self.costs, *self.metrics)
                ],
                [(node.slots, node.when) for node in self.inspection.named],
                [check.flag for check in self.checks],
                list(self.masks.values()),
                [(block.when, [(latent.value, latent.when) for latent in block.latents]) for block in self.blocks],
            ]
        )

    def __str__(self) -> str:
        return format(self)

    def __format__(self, style: str) -> str:
        printer = Printer(self.avals, self.constants, self.seed, self.varies, style == "brief")

        def line(subject: str, **slots: Slot | None) -> str:
            def part(role: str, slot: Slot) -> str:
                where = f" where {printer.get_name(self.masks[slot])}" if slot in self.masks else ""
                return f"{role} {printer.get_name(slot)}{where}"

            return f"{subject}: " + ", ".join(part(role, slot) for role, slot in slots.items() if slot is not None)

        sites = [(s.value, s.score, s.provenance.reference) for s in self.sites]
        results = [t.slots for t in (*self.costs, *self.metrics)], self.outputs, self.writes, [*self.masks.values()]
        weights = [(measure.weights, measure.mask) for measure in self.axes.values()]
        lines = list(
            printer.format_steps(self.steps, jax.tree.leaves([sites, results, weights, [f.flag for f in self.checks]]))
        )
        lines += [line(f"plate {a!r}", weights=m.weights) for a, m in self.axes.items() if m.weights is not None]
        for site, (value, score, reference) in zip(self.sites, sites, strict=True):
            estimator = f" by {type(site.estimator).__name__}" if site.binding else ""
            lines.append(line(f"site {site.name!r}{estimator}", value=value, score=score, against=reference))
        for kind, reductions in ("cost", self.costs), ("metric", self.metrics):
            for t in reductions:
                hidden = sorted({repr(self.sites[dep.site].name) for dep in t.implicit_deps})
                implicit_deps = f", depends on {' and '.join(hidden)}" if hidden else ""
                lines.append(line(f"{kind} {t.name!r}", value=t.value, weight=t.weight) + implicit_deps)
        lines += [line(f'check "{escape_unprintable(check.message)}"', flag=check.flag) for check in self.checks]
        lines += [f"note: {escape_unprintable(note)}" for note in self.inspection.notes]
        lines += [line("output", value=slot) for slot in self.outputs]
        return "\n".join(lines + [line("write", value=slot) for slot in self.writes])
