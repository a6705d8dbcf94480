"""Adds the dependencies of costs on samples that the dataflow graph omits.

A reward that was logged with a sample is plain data. The length of an episode decides which later costs count. And
`gd.GAE` is defined on the costs of all steps. In these three cases, every cost of a sample's row depends on it, from
its own step on. No step changes: the cost lists the samples in `Reduction.implicit_deps`.

    >>> def program(logit, action, reward):
    ...     gd.sample("z", gd.Bernoulli(logits=logit), drawn=gd.Drawn(action))
    ...     gd.cost("c", -reward)
    >>> show(program, 0.0, 1.0, 2.0, after="add_implicit_dependencies")
    before:
      ...
      cost 'c': value %8
      ...
    after:
      ...
      cost 'c': value %8, depends on 'z'
      ...
"""

import dataclasses
from collections.abc import Iterable, Iterator

from gradice.core.errors import EstimatorError, PlateError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.ir.axes import Axis
from gradice.engine.ir.dataflow import find_required_steps
from gradice.engine.ir.dependence import Dependency
from gradice.engine.ir.program import Program, Reduction, Site
from gradice.engine.ir.steps import Join, Split
from gradice.engine.passes.analysis import Analysis
from gradice.estimators.baselines.base import get_baseline


def add_implicit_dependencies(program: Program, analysis: Analysis) -> Program:
    hidden = {
        index: depth
        for index, site in enumerate(program.sites)
        if (depth := _find_implicit_depth(program, site)) is not None
    }
    independent = [cost for cost in program.costs if cost.baseline and cost.baseline.independent]
    if not hidden and not independent:
        return program
    for cost in independent:
        _check_independent(analysis, cost)
    summed = {index: block for block in program.blocks for index in block.costs}

    def credit(cost: Reduction, index: int | None = None) -> Reduction:
        rows = analysis.get_reduction_reach(cost).axes
        if index in summed:  # the block's one cost mixes the plates inside it
            rows = rows.intersection(summed[index].within)
        within = summed[index].within if index in summed else cost.within
        implicit_deps = frozenset(_iter_implicit_deps(analysis, hidden, cost, within, rows))
        if (baseline := cost.baseline) is not None:
            own = frozenset(_iter_implicit_deps(analysis, hidden, cost, within, rows | {baseline.axis}))
            baseline = dataclasses.replace(baseline, implicit_deps=own)
        return dataclasses.replace(cost, implicit_deps=implicit_deps, baseline=baseline)

    return dataclasses.replace(
        program,
        sites=tuple(_add_earlier_external_deps(analysis, index) for index in range(len(program.sites))),
        costs=tuple(credit(cost, index) for index, cost in enumerate(program.costs)),
        episodes=tuple(dataclasses.replace(e, guess=credit(e.guess)) for e in program.episodes),
    )


def _find_implicit_depth(program: Program, site: Site) -> int | None:
    """How many of the site's scans a cost must share to depend on it implicitly, or `None` if no cost does."""
    if site.score is None:
        return None
    if site.provenance.external:
        return 0
    depths = [axis.depth for axis in site.times if program.axes[axis].starts is not None]
    baseline = get_baseline(site.estimator)
    return min([*depths, *([len(site.times)] if site.times and baseline and baseline.sees_steps else [])], default=None)


def _iter_implicit_deps(
    analysis: Analysis, hidden: dict[int, int], cost: Reduction, within: Iterable[Axis], rows: frozenset[Axis]
) -> Iterator[Dependency]:
    """The implicit dependencies of `cost`, which lies `within` some axes and varies over `rows`."""
    program, around = analysis.program, set(within)
    for index, depth in hidden.items():
        site = program.sites[index]
        plates = {axis for axis in analysis.get_site_axes(index) if axis.kind == "data"}
        # A plate that is reopened with other weights counts as the same one here, and the analysis then rejects it.
        left = frozenset(axis for axis in plates if not any(axis.name == other.name for other in rows))
        if len(around.intersection(site.times)) < depth or not all(_reads_plate(program, cost, axis) for axis in left):
            continue
        for ancestor in analysis.reach([site.value]).deps:  # the site is among them
            earlier = program.sites[ancestor.site]
            mixed = ancestor.mixed | left.intersection(analysis.get_site_axes(ancestor.site))
            if mixed and not earlier.mixable:
                raise EstimatorError(
                    f"Cost {cost.name!r} mixes the rows of site {site.name!r}, which depends on site {earlier.name!r}. "
                    f"{type(earlier.estimator).__name__} treats each row on its own, so use Score there."
                )
            shared = len(around.intersection(earlier.times))
            if earlier.coupled and shared < len(earlier.times):
                raise EstimatorError(
                    f"Cost {cost.name!r} lies outside the scan of site {site.name!r}, which depends on the enumerated "
                    f"site {earlier.name!r}, so it would need all outcomes of all steps. Use Score at {earlier.name!r}."
                )
            yield from _iter_deps_up_to_now(ancestor.site, mixed, len(earlier.times), shared, min(depth, shared))


def _add_earlier_external_deps(analysis: Analysis, index: int) -> Site:
    """The site `index`, with dependencies on its row's earlier external samples, which caused its observations."""
    sites, implicit_deps = analysis.program.sites, set[Dependency]()
    for other, site in enumerate(sites if sites[index].provenance.external else ()):
        shared = len(set(site.times).intersection(sites[index].times))
        if site.provenance.external and analysis.get_site_axes(other).difference(site.times) <= analysis.get_site_axes(
            index
        ):
            deps = list(_iter_deps_up_to_now(other, frozenset(), len(site.times), shared, 0))
            if other >= index:  # its sample of the same step does not come before
                *deps, last = deps
                deps += [last._replace(lags=(*last.lags[: shared - 1], -2, *last.lags[shared:]))] if shared else []
            implicit_deps.update(deps)
    provenance = dataclasses.replace(sites[index].provenance, implicit_deps=frozenset(implicit_deps))
    return dataclasses.replace(sites[index], provenance=provenance)


def _iter_deps_up_to_now(
    site: int, mixed: frozenset[Axis], scans: int, shared: int, first: int
) -> Iterator[Dependency]:
    """All samples so far, for a cost in `shared` of the site's `scans`, from the scan of depth `first` inwards."""
    if not shared:
        yield Dependency(site, mixed, (-1,) * scans, 0)
    for depth in range(max(first, 1), shared + 1):
        lags = (1,) * (depth - 1) + (-1 if depth == shared else -2,) + (-1,) * (scans - depth)
        yield Dependency(site, mixed, lags, depth)


def _reads_plate(program: Program, cost: Reduction, plate: Axis) -> bool:
    """Whether a cost outside `plate` takes anything from its rows. A penalty on the weights does not."""
    columns = {step.inputs[0] for step in program.steps if isinstance(step, Split) and step.axis is plate}
    return plate in cost.within or any(
        (isinstance(step, Join) and step.axis is plate) or not columns.isdisjoint(step.inputs)
        for step in find_required_steps(program.steps, cost.slots, effects=False)
    )


def _check_independent(analysis: Analysis, cost: Reduction) -> None:
    assert cost.baseline is not None
    axis, program = cost.baseline.axis, analysis.program
    for dep in analysis.reach([cost.baseline.source]).deps:
        if axis in dep.mixed:
            with annotate_error(cost.origin):
                raise PlateError(
                    f"Cost {cost.name!r} needs the rows of plate {axis.name!r} to be independent, but each one's value "
                    f"depends on the other rows' samples at site {program.sites[dep.site].name!r}. Do not mix the "
                    "plate before it."
                )
