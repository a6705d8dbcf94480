"""Passes each estimator the costs downstream of its site, and adds the terms of value zero that it returns.

A baseline is such a term. For a sample with the score s and the baseline b, the surrogate is

    before:  box(s) · cost
    after:   box(s) · cost + (1 − box(s)) · b

For a recorded or external sample, the ratio of its probabilities replaces box(s).
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, safe_divide
from gradice.core.primitives.derivatives import hold, infinitesimal
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Site
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.advantages import build_downstream, normalize_advantages
from gradice.engine.surrogate.callbacks import call_estimator
from gradice.engine.surrogate.downstream import compute_downstream_costs, compute_site_mass, compute_supplied_baselines
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.estimators.base import Estimator
from gradice.estimators.baselines.base import get_baseline
from gradice.estimators.draws import Downstream


@dataclass
class Corrections:
    terms: list[jax.Array] = field(default_factory=list)
    fits: dict[str, jax.Array] = field(default_factory=dict)
    observations: list[tuple[Callable[[jax.Array], None], jax.Array, Slot | None]] = field(default_factory=list)


def compute_corrections(evaluation: Evaluation, costs: Mapping[int, Any], *, fit: bool) -> Corrections:
    """The corrections of the sites that have `costs`. With `fit`, what trains them too."""
    result = Corrections(_compute_terms(evaluation, costs))
    fits: dict[str, list[Any]] = defaultdict(list)  # sites in different branches may share a name
    for index, own in costs.items() if fit else ():
        site = evaluation.plan.program.sites[index]
        if (
            loss := call_estimator(evaluation, index, "fit", lambda estimator, *given: estimator.fit(*given), own)
        ) is not None:
            fits[site.name].append((loss, evaluation.get_site_reach(site), [] if site.when is None else [site.when]))
        if site.binding and (observer := site.binding.observer) is not None:
            mean = evaluation.mean(own.value, evaluation.get_site_reach(site), where=site.when)
            result.observations.append((observer, jax.lax.stop_gradient(mean), site.when))
    result.fits = {name: evaluation.compute_pooled_mean(parts)[0] for name, parts in fits.items()}
    return result


def compute_site_costs(evaluation: Evaluation) -> dict[int, Any]:
    """The `Downstream` of tensors of each site that needs one and reaches a cost, in the program's order."""
    sites = evaluation.plan.program.sites
    reached = {dep.site for cost in evaluation.credited_costs for dep in evaluation.reach(cost).deps}
    requesting = [index for index in sorted(reached) if sites[index].needs_costs]
    passes: dict[Any, list[int]] = defaultdict(list)  # most programs need one backward pass for all sites
    for index in requesting:
        passes[_find_unweighted_plates(evaluation, index), index in evaluation.log_ratios].append(index)
    values: dict[int, Any] = {}
    for (unweighted, reused), indices in passes.items():
        if reused or not evaluation.log_ratios:
            values |= compute_downstream_costs(evaluation, evaluation.credited_costs, indices, unweighted)
        else:
            values |= _compute_reweighted_costs(evaluation, indices, unweighted)
    supplied = compute_supplied_baselines(evaluation, [index for index in requesting if _takes_supplied(sites[index])])

    result: dict[int, Any] = {}
    for index in reversed(requesting):  # a gradient passes through the corrections of later sites, so those come first
        costs = build_downstream(evaluation, index, values[index], supplied.get(index))
        result[index] = costs if sites[index].offset is None else _add_cost_gradient(evaluation, index, costs, result)
    return dict(reversed(result.items()))


def _compute_reweighted_costs(
    evaluation: Evaluation, indices: list[int], unweighted: frozenset[Axis]
) -> dict[int, Tensor]:
    """The downstream costs of fresh samples, multiplied by the probability ratios of the external ones."""
    costs = {cost: evaluation.apply_ratios(x, evaluation.reach(cost)) for cost, x in evaluation.credited_costs.items()}
    result = compute_downstream_costs(evaluation, costs, indices, unweighted)
    return {
        index: map_pointwise(safe_divide, cost, _compute_upstream_ratio(evaluation, index))
        for index, cost in result.items()
    }


def _compute_upstream_ratio(evaluation: Evaluation, index: int) -> Tensor:
    """The ratio of the samples above a site. Its correction is weighed by that, so its costs must not be."""
    return evaluation.apply_ratios(Tensor(1.0), evaluation.get_site_reach(evaluation.plan.program.sites[index]))


def _takes_supplied(site: Site) -> bool:
    """Whether its baseline comes from other rows, and not from other samples."""
    baseline = get_baseline(site.estimator)
    return site.plate is None or (baseline is not None and baseline.over is not None)


def _find_unweighted_plates(evaluation: Evaluation, index: int) -> frozenset[Axis]:
    """The plates on which a site needs its costs even at samples of weight zero.

    Those are its own, and those of earlier sites that take gradients at such samples, as REBAR does at its relaxed
    ones.
    """
    analysis, sites = evaluation.analysis, evaluation.plan.program.sites
    axes = analysis.get_site_axes(index)
    return frozenset(
        axis
        for axis in axes
        if axis.owner is not None and (weights := analysis.program.axes[axis].weights) is not None
        if axis.owner == index or (sites[axis.owner].offset is not None and analysis[weights].axes <= axes)
    )


def _compute_terms(evaluation: Evaluation, costs: Mapping[int, Downstream]) -> list[jax.Array]:
    terms = []
    for index, own in costs.items():
        site = evaluation.plan.program.sites[index]
        own = jax.tree.map(lambda tensor: tensor.map(hold), normalize_advantages(evaluation, index, own))
        if index in evaluation.log_ratios:
            term = call_estimator(evaluation, index, "reweighed", _call_reweighed, own, evaluation.log_ratios[index])
        else:
            term = call_estimator(
                evaluation, index, "correction", lambda estimator, *given: estimator.correction(*given), own
            )
            term = term and term.map(infinitesimal)
        if term is not None:
            weights = dict(evaluation.weights)
            if site.coupled and site.plate in weights:
                weights[site.plate] = evaluation.stopped_weights[site.plate]
            terms.append(evaluation.expect(term, evaluation.get_site_reach(site), weights, evaluation.credit).array)
    return terms


def _call_reweighed(estimator: Estimator, _: Any, draws: Any, costs: Downstream) -> jax.Array | None:
    return estimator.reweighed(jnp.exp(draws.scores), costs)


def _add_cost_gradient(evaluation: Evaluation, index: int, costs: Any, later: Mapping[int, Downstream]) -> Downstream:
    """Runs the program again to differentiate the downstream costs by the site's values, with all else constant.

    The `later` sites' costs are known already, so a chain of n such sites takes n runs.
    """
    plan, site = evaluation.plan, evaluation.plan.program.sites[index]
    slot: Any = site.offset
    offset = evaluation.values[site.value].broadcast(plan.analysis[slot].axes).map(infinitesimal)
    seed, unweighted = evaluation.values[plan.program.seed].array, _find_unweighted_plates(evaluation, index)

    def surrogate(array: jax.Array) -> Any:
        rerun = Evaluation(plan, plan.execute(seed, {slot: Tensor(array, offset.axes)}, frozen=True), unweighted)
        return sum(
            [*rerun.compute_surrogates().values(), *rerun.compute_bootstrap_terms(), *_compute_terms(rerun, later)]
        )

    weights = {axis: w for axis, w in evaluation.stopped_weights.items() if axis not in unweighted}
    gradient = Tensor(jax.grad(surrogate)(offset.array), offset.axes)
    mass = map_pointwise(
        jnp.multiply, compute_site_mass(evaluation, index, weights), _compute_upstream_ratio(evaluation, index)
    )
    gradient = lift(lambda x, mass: safe_divide(x, expand_to_ndim(jnp.asarray(mass), x.ndim)), gradient, mass)
    value = lift(
        lambda value, gradient, offset: value + jnp.vdot(hold(gradient), offset), costs.value, gradient, offset
    )
    return dataclasses.replace(costs, value=value, slope=gradient)
