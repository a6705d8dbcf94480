"""Propagates dependency paths through a program. `rules.py` handles the ops, and this file the other steps."""

import functools
from collections.abc import Sequence

from gradice.core.arrays import is_float
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program, Reduction, Site
from gradice.engine.ir.steps import Alias, Carry, Join, Op, SiteValue, Split, Step, get_sources
from gradice.engine.passes.analysis import Analysis
from gradice.methods.guards import path_sets
from gradice.methods.guards.context import PathContext
from gradice.methods.guards.path_sets import NO_PATHS, Path, PathKind, PathSet, drop_certain
from gradice.methods.guards.rules import apply_rule


def is_continuous(program: Program, site: Site) -> bool:
    """Whether the site samples from a continuous distribution."""
    return is_float(program.avals[site.value]) and program.get_distribution(site).reparameterised


def needs_continuity(program: Program, site: Site) -> bool:
    """Whether the site's estimator is unbiased if the cost is continuous in the sample, and not otherwise."""
    return site.pathwise and site.estimator.unbiased and (site.estimator.needs_slope or is_continuous(program, site))


class PathAnalysis(PathContext):
    """The dependency paths of every slot of a program, including those inside JAX's loops and branches."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis.program)
        self.analysis = analysis
        self._is_continuous = functools.cache(functools.partial(is_continuous, self.program))
        propagate_facts(self.program.steps, self.paths, self._transfer)

    def find_cost_paths(self, cost: Reduction) -> PathSet:
        """The paths into a cost: through its value, its weights, and the scores of the samples that it depends on."""
        program, reach = self.program, self.analysis.get_reduction_reach(cost)
        paths = self.of([cost.value])
        if cost.weight is not None and not self.is_nonzero_constant(cost.weight):
            paths = drop_certain(paths)
        paths |= drop_certain(self.of(slot for slot in cost.slots if slot != cost.value))
        paths |= drop_certain(self.of(program.axes[axis].weights for axis in reach.axes))
        for site in (program.sites[dep.site] for dep in reach.deps):
            score = self.of([site.score])
            paths |= path_sets.to_score_paths(score) if site.inner else path_sets.select_paths(score, PathKind.REJECTED)
        return paths

    def _transfer(self, step: Step) -> Sequence[PathSet]:
        match step:
            case Op():
                return apply_rule(self, step)
            case SiteValue():
                return [self._find_sample_paths(step)]
            case Carry():  # its set only grows, so that the iteration terminates
                return [drop_certain(self.of([*get_sources(step), *step.outputs]))]
            case Alias() | Split() | Join():
                return [self.of([slot]) for slot in step.inputs]
        return [drop_certain(self.of(get_sources(step))) if step.inputs else NO_PATHS] * len(step.outputs)

    def _find_sample_paths(self, step: SiteValue) -> PathSet:
        site, inputs = self.program.sites[step.site], self.of(step.inputs)
        rejected = path_sets.select_paths(inputs | self.of(site.parameters), PathKind.REJECTED)
        if site.inner:  # `find_cost_paths` reads its score, which comes later
            return rejected
        is_source = site.pathwise and is_float(self.program.avals[site.value])
        own = {Path(PathKind.DIFFERENTIABLE, step.site)} if is_source else set()
        if site.pathwise and (not site.estimator.unbiased or self._is_continuous(site)):
            return drop_certain(inputs) | own
        return path_sets.to_score_paths(self.of(site.parameters)) | rejected | own
