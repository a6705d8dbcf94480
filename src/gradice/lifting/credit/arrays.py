"""The surrogate of a function that returns arrays. Each entry, and each of its derivatives, is unbiased.

A site's own baseline serves the sum of the costs below it, so here each entry has one of its own. With b the mean of
that entry in the other samples, and s the scores that reach it, the entry is

    box(s) · cost + (1 − box(s)) · b
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import safe_divide
from gradice.core.errors import EstimatorError
from gradice.core.primitives.derivatives import hold
from gradice.engine.ir.program import Reduction, Returned, ReturnedArray, Site
from gradice.engine.passes.analysis import Reach
from gradice.engine.runtime.tensors import Tensor, add_tensors, lift, map_pointwise
from gradice.engine.surrogate.downstream import average_others
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.loss import Aux, compute_metrics
from gradice.engine.surrogate.runtime_checks import apply_runtime_checks
from gradice.estimators.score_function.score import Score


def estimate_arrays(evaluation: Evaluation, returned: Returned) -> tuple[Any, Aux]:
    """The expectation of each returned array, in the structure that the function returned."""
    for site in evaluation.plan.program.sites:
        if site.binding is not None and not _is_supported(site):
            raise EstimatorError(
                f"Site {site.name!r} uses {site.estimator!r}, which needs one scalar cost, but the function returns "
                "arrays. Use Score with its default baseline, Pathwise or Enumerate there, or return a scalar."
            )
    validity, checks = apply_runtime_checks(evaluation, jnp.ones(()))
    arrays = {array.name: validity * _estimate_array(evaluation, array) for array in returned.arrays}
    metrics, metric_weights = compute_metrics(evaluation)
    aux = Aux(arrays, metrics, {}, faults=checks, metric_weights=metric_weights)
    return jax.tree.unflatten(returned.structure, arrays.values()), aux


def _is_supported(site: Site) -> bool:
    estimator = site.estimator
    is_plain_score = (
        isinstance(estimator, Score)
        and type(estimator).correction is Score.correction
        and (estimator.baseline is None or isinstance(estimator.baseline, str))
    )
    return is_plain_score or not (estimator.needs_costs or estimator.needs_twin or estimator.reparameterises_score)


def _estimate_array(evaluation: Evaluation, array: ReturnedArray) -> jax.Array:
    keep = [*array.axes, *filter(None, [array.entries])]
    costs = (cost for cost in evaluation.costs if cost.name == array.name)
    tensor = add_tensors(_estimate_cost(evaluation, cost, keep) for cost in costs)
    if array.entries is not None:
        tensor = lift(lambda x: x.reshape(array.rest), tensor.join(array.entries))
    for axis, dimension in reversed(list(zip(array.axes, array.dimensions, strict=True))):
        tensor = lift(functools.partial(jnp.moveaxis, source=0, destination=dimension), tensor.join(axis))
    return jnp.asarray(tensor.array)


def _estimate_cost(evaluation: Evaluation, cost: Reduction, keep: list[Any]) -> Tensor:
    sites, reach, value = evaluation.plan.program.sites, evaluation.reach(cost), evaluation.costs[cost]
    surrogate = evaluation.expect(value, reach, evaluation.weights, evaluation.credit, keep)
    scored = [dep for dep in reach.deps if sites[dep.site].needs_costs and sites[dep.site].estimator.baseline]  # type: ignore[attr-defined]
    plates = (plate for dep in scored if (plate := sites[dep.site].plate) is not None)
    if (plate := next(plates, None)) is None:
        return surrogate
    axes, weights = [plate, *(axis for axis in reach.axes if axis.kind != "sample")], evaluation.stopped_weights
    own = Reach(reach.axes, tuple(dep for dep in scored if sites[dep.site].plate is plate))
    baseline = average_others(evaluation.expect(value.map(hold), reach, weights, None, axes).broadcast(axes), plate)
    boxes = map_pointwise(
        safe_divide,
        *(evaluation.expect(Tensor(1.0), own, weights, credit, axes) for credit in (evaluation.credit, None)),
    )
    correction = map_pointwise(lambda box, b: (1 - box) * b, boxes, baseline)
    return add_tensors([surrogate, correction.reduce(set(axes) - set(keep))])
