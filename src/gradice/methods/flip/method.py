"""Plugs the estimators that set `needs_twin` into the engine."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import jax

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.bind.sites import describe_order_limit
from gradice.engine.ir import verifier
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program, Reduction, Site
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.run_once import reject_second_run
from gradice.engine.passes.schedule import schedule_loops
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.methods.flip.counterfactual import derive_counterfactual, find_opaque_steps
from gradice.methods.flip.gradient import CounterfactualRun, compute_flip_terms


class Counterfactuals(Method):
    """Replaces a site's score by runs of the rest of the program at neighbors of its sample."""

    replaces_scores = True

    def __init__(self, sites: Sequence[int]) -> None:
        super().__init__(sites)
        self._flipped: dict[int, CounterfactualRun] = {}  # by site, the run at a neighbor of its sample
        # The run for the gradients at the samples, of all the sites that sample floats.
        self._gradient_run: CounterfactualRun | None = None

    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        return site.estimator.needs_twin

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        for index in self.sites:
            _check_dataflow_is_complete(program, program.sites[index])
            reject_second_run(program, program.sites[index])
        return program

    def prepare(self, analysis: Analysis) -> Collection[Slot]:
        sites = [index for index in self.sites if _has_flips(analysis, index)]
        if not sites:
            return ()
        program = dataclasses.replace(analysis.program, varies=analysis.varies())
        for index in sites if self.replaces_scores else ():
            _check_traits(program.sites[index])
        opaque, shared = find_opaque_steps(program, sites), set[Slot]()

        def plan(name: str, sites: Sequence[int], flipped: bool) -> CounterfactualRun:
            counterfactual, arguments, requested = derive_counterfactual(
                program, sites, _find_reached_costs(analysis, sites), opaque, flipped=flipped
            )
            own = Analysis(counterfactual, analysis)
            verifier.verify_pass(name, dataclasses.replace(counterfactual, varies=own.varies()))
            shared.update(slot for slot, value in counterfactual.constants.items() if value is None)
            return CounterfactualRun(own, schedule_loops(own, requested), arguments, requested)

        self._flipped = {index: plan("derive_counterfactual", [index], True) for index in sites}
        if floats := [index for index in sites if is_float(program.avals[program.sites[index].value])]:
            self._gradient_run = plan("derive_gradient_run", floats, False)
        return sorted(shared)

    def amend_loss(self, evaluation: Evaluation, loss: jax.Array) -> jax.Array:
        if not self._flipped:
            return loss
        terms = self._compute_terms(evaluation, loss)
        site = evaluation.plan.program.sites[next(iter(self._flipped))]
        # The flips' costs are constants here, so even a derivative by the site and then by something else is wrong.
        return limit_order(sum(terms, loss), 1, describe_order_limit(site.name, site.estimator))

    def _compute_terms(self, evaluation: Evaluation, loss: jax.Array) -> list[jax.Array]:
        return compute_flip_terms(evaluation, self._flipped, self._gradient_run, loss.dtype)


def _check_dataflow_is_complete(program: Program, site: Site) -> None:
    """A second run finds only those effects of a sample that the steps show."""
    external = [other.name for other in program.sites if other.provenance.external]
    if external or program.episodes:
        cause = f"the costs that came with the draw of site {external[0]!r}" if external else "gd.end_episode"
        with annotate_error(site.origin):
            raise EstimatorError(
                f"Site {site.name!r} uses {type(site.estimator).__name__}, which cannot take account of {cause}. "
                "Use Score or PPO there."
            )


def _check_traits(site: Site) -> None:
    if site.coupled or site.estimator.mixable or site.estimator.order != 1 or site.score is None:
        raise EstimatorError(
            f"Site {site.name!r}: {type(site.estimator).__name__} sets needs_twin, so it must name a `plate`, keep "
            "order = 1 and mixable = False, and draw with `scores`. A subclass of gd.Flip does all that."
        )


def _find_reached_costs(analysis: Analysis, sites: Collection[int]) -> list[Reduction]:
    """The costs that the sites reach."""
    costs = analysis.program.costs
    return [cost for cost in costs if any(dep.site in sites for dep in analysis.get_reduction_reach(cost).deps)]


def _has_flips(analysis: Analysis, index: int) -> bool:
    size = analysis.program.avals[analysis.program.sites[index].value].size
    return bool(
        size * math.prod(axis.size for axis in analysis.get_site_axes(index)) and _find_reached_costs(analysis, [index])
    )
