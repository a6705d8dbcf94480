"""Finds, without computing anything, which axes each slot varies over and which samples it depends on.

>>> def program(logit, xs):
...     with gd.plate("data", xs) as x:
...         gd.cost("c", x * gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=4)))
>>> show(program, 0.0, jnp.ones(3), after="analyze")
before:
  ...
  %2: u32[] = count{data, samples}
  ...
  %6: f32[] = site_value 'z' %3
  %7: f32[] = mul %1 %6
  ...
after:
  ...
  %2: u32[] {data, samples} = count{data, samples}
  ...
  %6: f32[] {data, samples} = site_value 'z' %3
  %7: f32[] {data, samples} = mul %1 %6
  ...
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradice.core.errors import EstimatorError, GradiceError, PlateError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.dependence import Dependency
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import (
    Alias,
    AlignedSplit,
    Carry,
    Count,
    DependsOn,
    Eliminate,
    Exists,
    Final,
    Join,
    Offset,
    SiteValue,
    Split,
    Step,
    Tabulate,
    get_read_slots,
)

# How many steps back a scan's carry is followed exactly. A dependency that outlasts them is assumed to last forever.
EXACT_LAGS = 8


class SlotInfo(NamedTuple):
    axes: frozenset[Axis] = frozenset()
    deps: frozenset[Dependency] = frozenset()


@dataclass(frozen=True, eq=False)
class Reach:
    """What an expectation over a value needs: the axes to sum, and the samples whose scores count."""

    axes: frozenset[Axis]
    deps: tuple[Dependency, ...]


NOTHING = SlotInfo()


def merge_infos(infos: Iterable[SlotInfo]) -> SlotInfo:
    axes, deps = NOTHING
    for info in infos:
        axes, deps = _union_shared(axes, info.axes), _union_shared(deps, info.deps)
    return SlotInfo(axes, deps)


def _union_shared(a: frozenset, b: frozenset) -> frozenset:
    """a | b, sharing a set where it can: a chain of 200 sites has thousands of slots."""
    if a is b or b <= a:
        return a
    return b if a <= b else a | b


def merge_dependencies(deps: Iterable[Dependency]) -> list[Dependency]:
    """One `Dependency` for each site, in the program's order, so that no score counts twice.

    Under nested scans a site may keep one for each depth. Those cover different steps of the outer scan.
    """
    merged: dict[tuple[int, int], Dependency] = {}
    for dep in deps:
        other = merged.setdefault((dep.site, dep.running), dep)
        if other is not dep:
            lags = tuple(a | b for a, b in zip(dep.lags, other.lags, strict=True))
            merged[dep.site, dep.running] = dep._replace(mixed=dep.mixed | other.mixed, lags=lags)
    return [merged[key] for key in sorted(merged)]


def check_size(axes: Iterable[Axis], limit: int) -> None:
    plates = [axis for axis in sort_axes(axes) if axis.kind == "sample"]
    if (size := math.prod(axis.size for axis in plates)) > limit:
        shown = ", ".join(map(repr, plates[:6])) + (f" and {len(plates) - 6} more" if plates[6:] else "")
        raise PlateError(
            f"One value needs {size:,} combinations of the sample plates {shown}, and max_samples is {limit:,}. "
            "If it is a sum, make each term a cost of its own. Otherwise use Score at some of these sites, which "
            "share one plate, or raise max_samples."
        )


class Analysis:
    """The axes and dependencies of each slot, computed on first use for the steps that differ from `previous`."""

    def __init__(self, program: Program, previous: "Analysis | None" = None) -> None:
        self.program, self.max_samples = program, program.max_samples
        self._previous: Analysis | None = previous if previous is None or previous._computed else previous._previous
        self._computed: dict[Slot, SlotInfo] = {}
        self._is_started = False
        self._growth: Counter[Step] = Counter()
        self._checked: set[frozenset[Axis]] = set()
        self._reaches: dict[SlotInfo, Reach] = {}
        self._dep_axes: dict[Dependency, frozenset[Axis]] = {}

    @property
    def _infos(self) -> dict[Slot, SlotInfo]:
        if not self._is_started:
            self._is_started = True
            propagate_facts(self._reuse_previous(), self._computed, self._checked_transfer)
            for reduction in (*self.program.costs, *self.program.metrics):
                with annotate_error(reduction.origin):
                    self.get_reduction_reach(reduction)
        return self._computed

    def _reuse_previous(self) -> Sequence[Step]:
        """Copies the previous results that still hold, and returns the steps that are left to analyze."""
        previous, self._previous = self._previous, None
        if previous is None:
            return self.program.steps
        known, is_stale = set(previous.program.steps), dict[Slot, bool]()
        moved = {
            index
            for index, (old, new) in enumerate(zip(previous.program.sites, self.program.sites, strict=True))
            if old.follows != new.follows
        }

        def transfer(step: Step) -> list[bool]:
            follows = self.program.sites[step.site].follows if isinstance(step, SiteValue) else ()
            is_new = step not in known or (isinstance(step, SiteValue) and step.site in moved)
            return [is_new or any(map(is_stale.get, (*get_read_slots(step), *follows)))] * len(step.outputs)

        propagate_facts(self.program.steps, is_stale, transfer)
        self._computed.update((slot, info) for slot, info in previous._computed.items() if not is_stale.get(slot))
        return [step for step in self.program.steps if any(map(is_stale.get, step.outputs))]

    def __getitem__(self, slot: Slot) -> SlotInfo:
        return self._infos.get(slot, NOTHING)

    def of(self, slots: Iterable[Slot], axes: Iterable[Axis] = ()) -> SlotInfo:
        return merge_infos([*map(self.__getitem__, slots), SlotInfo(frozenset(axes))])

    def varies(self) -> dict[Slot, frozenset[Axis]]:
        """The axes of each slot."""
        return {slot: info.axes for slot, info in self._infos.items()}

    def get_step_axes(self, step: Step) -> frozenset[Axis]:
        """The axes that a step runs over. Under a predicate, an input with one of its plates is broadcast over all."""
        axes = self.of(step.inputs).axes
        if step.when is None:
            return axes
        active = self[step.when].axes
        times = {axis for axis in active if axis.kind == "time"}
        return axes.union(times) if axes.isdisjoint(active - times) or isinstance(step, Join) else axes | active

    def get_site_axes(self, index: int) -> frozenset[Axis]:
        """The axes over which a site has distinct samples, or for an enumerated one, distinct probabilities."""
        site = self.program.sites[index]
        return self[site.count].axes.union(filter(None, [site.plate]))

    def get_dependency_axes(self, dep: Dependency) -> frozenset[Axis]:
        if dep not in self._dep_axes:
            finished = self.program.sites[dep.site].times[dep.running :]
            self._dep_axes[dep] = self.get_site_axes(dep.site).difference(dep.mixed, finished)
        return self._dep_axes[dep]

    def get_reduction_reach(self, reduction: Reduction) -> Reach:
        return self.reach(reduction.slots, reduction.within, reduction.implicit_deps)

    def reach(self, slots: Iterable[Slot], within: Iterable[Axis] = (), deps: Iterable[Dependency] = ()) -> Reach:
        """Closes the slots' axes and samples under "a sample has its site's axes" and "an axis has its weights"."""
        start = info = merge_infos([self.of(slots, within), SlotInfo(deps=frozenset(deps))])
        if start not in self._reaches:
            while True:
                deps = merge_dependencies(info.deps)
                axes = info.axes.union(*map(self.get_dependency_axes, deps))
                measures = (self.program.axes[axis] for axis in axes)
                weights = (self[slot] for m in measures for slot in (m.weights, m.starts) if slot is not None)
                grown = merge_infos([SlotInfo(axes, info.deps), *weights])
                if len(grown.deps) == len(info.deps) and len(grown.axes) == len(axes):
                    break
                info = grown
            _check_agreement(axes)
            self._reaches[start] = Reach(axes, tuple(deps))
        return self._reaches[start]

    def _checked_transfer(self, step: Step) -> Sequence[SlotInfo]:
        try:
            return self._transfer(step)
        except GradiceError:  # cheaper than a block around each of many thousand steps
            with annotate_error(step.origin):
                raise

    def _transfer(self, step: Step) -> Sequence[SlotInfo]:
        info = self.of(step.inputs)
        if step.when is not None:
            info = info._replace(axes=self.get_step_axes(step))
        match step:
            case Split(axis=axis):
                if axis in info.axes:
                    raise PlateError(
                        f"Plate {axis.name!r} is reopened over data that already varies by its rows. "
                        "Use that value as it is, or open the plate over gd.gather of it."
                    )
                info = info._replace(axes=info.axes | {axis})
                if isinstance(step, AlignedSplit):
                    deps = self.of(step.follows).deps if step.follows else info.deps
                    apart = (dep._replace(mixed=dep.mixed - {axis}) if dep.site in step.sites else dep for dep in deps)
                    info = info._replace(deps=frozenset(apart))
            case Tabulate():
                info = SlotInfo(info.axes - {step.axis}, self._drop_deps(info.deps, step.forgets))
            case Eliminate(graph=graph):
                info = SlotInfo(info.axes.difference(graph.variables), self._drop_deps(info.deps, graph.variables))
                for axis in sorted(graph.inner, key=lambda axis: -axis.order):
                    info = SlotInfo(self._remove_axis(info.axes, axis), self._mix_deps(info.deps, axis))
            case Join(axis=axis) if axis.kind == "data":
                if step.when is not None and axis in self[step.when].axes:
                    raise PlateError(
                        f"Plate {axis.name!r} is mixed inside a branch or loop that only some of its rows enter. "
                        "Call gd.gather, gd.average or the batch normalisation before the branch, or after it."
                    )
                info = SlotInfo(self._remove_axis(info.axes, axis), self._mix_deps(info.deps, axis))
            case Join(axis=axis) | Final(axis=axis):
                last = info if isinstance(step, Join) else self._get_final_info(step)
                info = SlotInfo(
                    self._remove_axis(info.axes, axis), _finish_scan(last.deps, axis, isinstance(step, Join))
                )
            case AbstractSite():
                info = SlotInfo(self.of(get_read_slots(step), step.within).axes)
            case Count():
                info = SlotInfo(self._find_sample_axes(self.of(step.follows, step.axes)))
            case Exists():
                info = SlotInfo(info.axes & step.axes)
            case Offset():
                info = SlotInfo(self.of(step.follows).axes)
            case SiteValue():
                site = self.program.sites[step.site]
                own = Dependency(step.site, frozenset(), (1,) * len(site.times), len(site.times))
                info = SlotInfo(info.axes, self.of([*step.inputs, *site.follows]).deps | {own})
            case Carry():
                info = self._transfer_carry(step, info)
            case DependsOn():
                retained = frozenset(dep for dep in info.deps if dep.site not in step.forgets)
                info = SlotInfo(info.axes, retained | step.deps)
            case Alias():
                return [self[slot] for slot in step.inputs]
        if info.axes not in self._checked:
            self._checked.add(info.axes)
            _check_agreement(info.axes)
            check_size(info.axes, self.max_samples)
        return [info] * len(step.outputs)

    def _find_sample_axes(self, info: SlotInfo) -> frozenset[Axis]:
        """A sample below a coupled site is made for each of that site's rows, unless they were mixed on the way."""
        mixed = {(dep.site, axis) for dep in info.deps for axis in dep.mixed}
        owners = {axis.owner for axis in info.axes if axis.owner is not None}
        rows = {(owner, axis) for owner in owners for axis in self.get_site_axes(owner) if axis.kind == "data"}
        return info.axes.union(axis for _, axis in rows - mixed)

    def _remove_axis(self, axes: frozenset[Axis], removed: Axis) -> frozenset[Axis]:
        _check_agreement(axes | {removed})
        for axis in axes - {removed}:
            if (weights := self.program.axes[axis].weights) is not None and removed in self[weights].axes:
                if axis.owner is not None:
                    raise self._make_mixing_error(axis.owner, removed)
                raise PlateError(
                    f"The weights or mask of plate {axis.name!r} vary over {removed.name!r}, so a value cannot leave "
                    f"{removed.name!r} while it has rows of {axis.name!r}. Take gd.average over {axis.name!r} first."
                )
        return axes - {removed}

    def _drop_deps(self, deps: frozenset[Dependency], axes: Iterable[Axis]) -> frozenset[Dependency]:
        return frozenset(dep for dep in deps if self.get_site_axes(dep.site).isdisjoint(axes))

    def _mix_deps(self, deps: frozenset[Dependency], axis: Axis) -> frozenset[Dependency]:
        def mix(dep: Dependency) -> Dependency:
            site_axes = self.get_site_axes(dep.site)
            _check_agreement(site_axes | {axis})
            if axis not in site_axes:
                return dep
            if not self.program.sites[dep.site].mixable:
                raise self._make_mixing_error(dep.site, axis)
            return dep._replace(mixed=dep.mixed | {axis})

        return frozenset(map(mix, deps))

    def _make_mixing_error(self, index: int, axis: Axis) -> EstimatorError:
        site = self.program.sites[index]
        return EstimatorError(
            f"Plate {axis.name!r} is mixed below site {site.name!r}, but {type(site.estimator).__name__} treats each "
            "row on its own and would be biased. Use Score there, or mix before the site."
        )

    def _transfer_carry(self, step: Carry, init: SlotInfo) -> SlotInfo:
        last, known, depth = self[step.next], self[step.outputs[0]], step.axis.depth
        shifted = [
            _replace_lags(dep, depth, dep.lags[depth - 1] << 1) if dep.running == depth else dep for dep in last.deps
        ]
        deps = frozenset(merge_dependencies([*init.deps, *known.deps, *shifted]))
        if deps != known.deps:
            self._growth[step] += 1
            if self._growth[step] > EXACT_LAGS:
                deps = frozenset(dep if dep in known.deps else _extend_lags(dep, depth) for dep in deps)
        return SlotInfo(self._remove_axis(init.axes | last.axes, step.axis) | {step.axis}, deps)

    def _get_final_info(self, step: Final) -> SlotInfo:
        carry, last = map(self.__getitem__, step.inputs)
        return last if step.axis.size else carry


def _replace_lags(dep: Dependency, depth: int, lags: int) -> Dependency:
    return dep._replace(lags=(*dep.lags[: depth - 1], lags, *dep.lags[depth:]))


def _extend_lags(dep: Dependency, depth: int) -> Dependency:
    """`dep`, extended to all the lags beyond its oldest one."""
    if dep.running != depth or (lags := dep.lags[depth - 1]) < 0:
        return dep
    return _replace_lags(dep, depth, lags | -(1 << (lags.bit_length() - 1)))


def _finish_scan(deps: frozenset[Dependency], axis: Axis, stacked: bool) -> frozenset[Dependency]:
    """The samples that reach a scan's last value, or its values at all steps."""

    def finish(dep: Dependency) -> Dependency:
        lags = dep.lags[axis.depth - 1]
        return _replace_lags(dep, axis.depth, lags | -lags if stacked else lags)._replace(running=axis.depth - 1)

    return frozenset(finish(dep) if dep.running == axis.depth else dep for dep in deps)


def _check_agreement(axes: frozenset[Axis]) -> None:
    names = [axis.name for axis in axes if axis.kind == "data"]
    if len(set(names)) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        raise PlateError(
            f"Two blocks of plate {name!r} disagree on `total`, `weights` or `mask`, so they cannot share values. "
            "Pass the same ones to both, and weigh single costs with gd.cost(..., weight=...)."
        )
