"""The costs that each sample reaches, found by backpropagation.

That sum is the derivative of the surrogate by the sample's score. So one backward pass does the bookkeeping over mixed
rows, steps and enumerated outcomes, for all sites at once.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import safe_divide
from gradice.core.primitives.derivatives import box, hold
from gradice.engine.ir.axes import Axis
from gradice.engine.ir.program import Reduction
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.credit import Credit, Discount
from gradice.engine.surrogate.evaluation import Evaluation, Weights


def compute_downstream_costs(
    evaluation: Evaluation, costs: Mapping[Reduction, Tensor], indices: Sequence[int], unweighted: Collection[Axis] = ()
) -> dict[int, Tensor]:
    """For each sample of the sites `indices`, the sum of the `costs` that it reaches, per unit of its own weight.

    Each index of the `unweighted` plates weighs 1, so that samples of weight zero get their costs too.
    """
    if not indices or not costs:
        return {}
    analysis, values = evaluation.analysis, evaluation.values
    weights = {axis: w for axis, w in evaluation.undiscounted_weights.items() if axis not in unweighted}
    discounts = {
        axis: Discount(values[measure.discount].map(hold), evaluation.stopped_weights[axis])
        for axis, measure in analysis.program.axes.items()
        if measure.discount is not None
    }
    stopped = {cost: value.map(hold) for cost, value in costs.items()}
    zero = Tensor(jnp.zeros((), jnp.result_type(*(value.array for value in stopped.values()))))
    zeros = {index: zero.broadcast(analysis.get_site_axes(index)) for index in indices}

    def surrogate(scores: dict[int, jax.Array]) -> Any:
        tensors = {index: Tensor(score, zeros[index].axes) for index, score in scores.items()}
        credit = Credit(analysis, tensors, evaluation.starts, box, discounts)
        return sum(evaluation.expect(x, evaluation.reach(cost), weights, credit).array for cost, x in stopped.items())

    sums = jax.grad(surrogate)({index: tensor.array for index, tensor in zeros.items()})
    return {
        i: map_pointwise(safe_divide, Tensor(sums[i], zeros[i].axes), compute_site_mass(evaluation, i, weights))
        for i in indices
    }


def compute_site_mass(evaluation: Evaluation, index: int, weights: Weights) -> Tensor:
    """The weight with which each sample of a site enters the objective."""
    axes = evaluation.analysis.get_site_axes(index)
    return evaluation.compute_mass(
        evaluation.analysis.reach(evaluation.plan.program.sites[index].follows, axes), weights, axes
    )


def average_others(value: Tensor, plate: Axis) -> Tensor:
    """For each sample of `plate`, the mean of the other samples' values."""
    return lift(_average_others, value.join(plate)).split(plate)


@jax.jit
def _average_others(costs: jax.Array) -> jax.Array:
    # Subtracting a sample's own cost from the sum would leave its rounding error in its baseline.
    if len(costs) <= 16:
        return jnp.where(jnp.eye(len(costs), dtype=bool), 0, costs[None]).sum(1) / (len(costs) - 1)
    before, after = jnp.cumsum(costs[:-1]), jnp.cumsum(costs[:0:-1])[::-1]
    return (jnp.pad(before, (1, 0)) + jnp.pad(after, (0, 1))) / (len(costs) - 1)


def compute_supplied_baselines(evaluation: Evaluation, indices: Sequence[int]) -> dict[int, Tensor]:
    """For each sample, what the costs that supply a baseline, as `gd.iwae` does, would have been without its row."""
    result: dict[int, Tensor] = {}
    for cost in evaluation.costs:
        if (baseline := cost.baseline) is None:
            continue
        axis, analysis = baseline.axis, evaluation.analysis
        deps = analysis.reach([baseline.source], deps=baseline.implicit_deps).deps
        mixed = {dep.site for dep in deps if axis in dep.mixed}
        apart = {dep.site for dep in deps if axis in analysis.get_site_axes(dep.site)} - mixed
        # A proxy cost that each row incurs in full. It reaches only that row's samples.
        share = map_pointwise(jnp.multiply, evaluation.stopped_weights.get(axis, Tensor(1.0)), Tensor(axis.scale))
        proxy_cost = dataclasses.replace(
            cost, value=baseline.source, within=(*cost.within, axis), implicit_deps=baseline.implicit_deps
        )
        value = map_pointwise(safe_divide, evaluation.read_result(baseline.value), share)
        for index, tensor in compute_downstream_costs(
            evaluation, {proxy_cost: value}, [i for i in indices if i in apart]
        ).items():
            result[index] = map_pointwise(jnp.add, result[index], tensor) if index in result else tensor
    return result
