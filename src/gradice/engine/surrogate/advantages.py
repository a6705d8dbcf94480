"""Gives a baseline its inputs beyond one sample: the steps of a scan, a group of rows, or the whole batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import safe_divide
from gradice.core.errors import EstimatorError
from gradice.core.primitives.derivatives import hold
from gradice.core.text import format_names
from gradice.engine.ir.axes import Axis
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.callbacks import annotate_site_error, call_estimator
from gradice.engine.surrogate.downstream import average_others, compute_downstream_costs, compute_site_mass
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.estimators.baselines.base import Baseline, Trajectory, get_baseline
from gradice.estimators.draws import Downstream


def build_downstream(evaluation: Evaluation, index: int, value: Tensor, supplied: Tensor | None) -> Downstream:
    """A site's `Downstream` of tensors, given its costs and what those that supply a baseline would have been."""
    site = evaluation.plan.program.sites[index]
    baseline = get_baseline(site.estimator) or Baseline()
    with annotate_site_error(site):
        if baseline.sees_steps:
            value = _compute_returns(evaluation, index, value)
        others: Any = supplied if site.coupled or site.plate is None else average_others(value, site.plate)
        if baseline.over is not None:
            others = _average_other_rows(
                evaluation, index, value, supplied, _find_group_axis(evaluation, index, baseline)
            )
        costs: Any = Downstream(value, others)  # type: ignore[arg-type]
        if baseline.sees_group:
            # A cost that all rows share, as the best of them is, tells them apart only through its own baseline.
            own = value if supplied is None or baseline.over is None else map_pointwise(jnp.subtract, value, supplied)
            costs = dataclasses.replace(
                costs, advantage=_compute_group_advantage(evaluation, index, own, others, baseline)
            )
    return costs


def add_advantage(evaluation: Evaluation, index: int, costs: Downstream) -> Downstream:
    if costs.advantage is not None:
        return costs
    advantage: Any = call_estimator(
        evaluation, index, "advantage", lambda estimator, _, __, costs: estimator.advantage(costs), costs
    )
    return dataclasses.replace(costs, advantage=advantage.broadcast(evaluation.analysis.get_site_axes(index)))


def normalize_advantages(evaluation: Evaluation, index: int, costs: Downstream) -> Downstream:
    """`costs`, with advantages of mean 0 and deviation 1 if the site's estimator requests it."""
    site = evaluation.plan.program.sites[index]
    if not site.estimator.normalizes_advantages:
        return costs

    def mean(tensor: Tensor) -> jax.Array:
        return evaluation.mean(tensor, evaluation.get_site_reach(site), where=site.when)

    centered: Any = _zero_tied_groups(evaluation, index, add_advantage(evaluation, index, costs))
    for _ in range(2):  # twice, or equal advantages would leave a rounding error for the division to blow up
        centered = Tensor(centered.array - mean(centered), centered.axes)
    deviation = jnp.sqrt(mean(centered.map(jnp.square)))
    return dataclasses.replace(costs, advantage=centered.map(lambda x: x / (deviation + 1e-8)))


def _zero_tied_groups(evaluation: Evaluation, index: int, costs: Any) -> Tensor:
    """The advantages, with exact zeros in each group of equal costs, where a mean leaves only rounding errors."""
    site = evaluation.plan.program.sites[index]
    baseline = get_baseline(site.estimator) or Baseline()
    if site.plate is None and baseline.over is None:
        return costs.advantage
    group = _find_group_axis(evaluation, index, baseline)

    def zero_if_tied(advantage: jax.Array, value: jax.Array, members: jax.Array) -> jax.Array:
        first = value[jnp.argmax(members)]
        rounding = jnp.finfo(value.dtype).eps * jnp.abs(first)
        is_tied = (jnp.abs(value - first) < 2 * rounding) & (jnp.abs(advantage) < group.size * rounding)
        return jnp.where((is_tied | ~members).all(), 0, advantage)

    tensors = costs.advantage, costs.value, _find_members(evaluation, index, group) or Tensor(True)
    return lift(zero_if_tied, *(tensor.join(group) for tensor in tensors)).split(group)


def _call_baseline(evaluation: Evaluation, index: int, axis: Axis, callback: Any, *trees: Any) -> Tensor:
    """`question(baseline, *arrays)`, where all arrays have `axis` as their leading one, as the result does."""
    site = evaluation.plan.program.sites[index]
    settings = [evaluation.values[slot].map(hold) for slot in site.settings]

    def apply_one(settings: Any, *arrays: Any) -> jax.Array:
        baseline = get_baseline(site.build_estimator(settings))
        if jnp.shape(result := callback(baseline, *arrays)) != (axis.size,):
            raise EstimatorError(
                f"{type(baseline).__name__} returned shape {jnp.shape(result)}, where one number for each index of "
                f"{axis!r} is right."
            )
        return result

    return lift(apply_one, *jax.tree.map(lambda tensor: tensor.join(axis), (settings, *trees))).split(axis)


def _compute_returns(evaluation: Evaluation, index: int, to_go: Tensor) -> Tensor:
    program, values = evaluation.plan.program, evaluation.values
    site = program.sites[index]
    if not site.times:
        raise EstimatorError(
            f"{type(get_baseline(site.estimator)).__name__} needs the steps of a gd.scan, and the site is in none. "
            "Use gd.Learned(value)."
        )
    axis = site.times[-1]
    episodes = [(values[e.ends], evaluation.read_result(e.remaining)) for e in program.episodes if e.axis is axis]
    ends, remaining = episodes[0] if episodes else (Tensor(False), Tensor(0.0))
    discount = Tensor(1.0) if (rate := program.axes[axis].discount) is None else values[rate].map(hold)

    def callback(baseline: Baseline, to_go: Any, ends: Any, remaining: Any, discount: Any, drawn: Any) -> jax.Array:
        costs = to_go - discount * jnp.where(ends, remaining, jnp.pad(to_go[1:], (0, 1)))
        return baseline.returns(Trajectory(costs, ends, remaining, discount, drawn))

    drawn = Tensor(True) if site.when is None else values[site.when]
    return _call_baseline(evaluation, index, axis, callback, to_go, ends, remaining, discount, drawn)


def _find_group_axis(evaluation: Evaluation, index: int, baseline: Baseline) -> Axis:
    site, kind = evaluation.plan.program.sites[index], type(baseline).__name__
    if baseline.over is None:
        if site.plate is None:
            raise EstimatorError(f"{kind} needs a group of samples. Use k=2 or more, or name a data plate with over=.")
        return site.plate
    plates = sorted((a for a in evaluation.analysis.get_site_axes(index) if a.kind == "data"), key=lambda a: -a.order)
    for axis in plates:
        if f"/{axis.name}".endswith(f"/{baseline.over}"):
            if axis.size < 2:
                raise EstimatorError(f"{kind} needs at least two rows in plate {axis.name!r}, which has one.")
            return axis
    around = (
        f"The plates around it are {format_names([axis.name for axis in plates])}." if plates else "It is in no plate."
    )
    raise EstimatorError(f"{kind} has over={baseline.over!r}, but the site is in no data plate of that name. {around}")


def _find_members(evaluation: Evaluation, index: int, group: Axis) -> Tensor | None:
    """Which batch elements count in their group: those that have weight, and drew at some step. `None` means all."""
    site, tests = evaluation.plan.program.sites[index], []
    if group in evaluation.weights:
        tests.append(compute_site_mass(evaluation, index, evaluation.undiscounted_weights).map(lambda mass: mass != 0))
    # Whether another row draws must be independent of this row's sample, or the baseline is biased.
    if site.when is not None and not any(group in dep.mixed for dep in evaluation.analysis[site.when].deps):
        tests.append(evaluation.values[site.when].reduce(site.times, jnp.any))
    return map_pointwise(lambda *tests: functools.reduce(jnp.logical_and, tests), *tests) if tests else None


def _average_other_rows(
    evaluation: Evaluation, index: int, value: Tensor, supplied: Tensor | None, plate: Axis
) -> Tensor:
    """The mean cost of the other rows, without the costs that mix the plate and so depend on this row's sample."""
    costs = evaluation.credited_costs
    apart = {
        cost: tensor
        for cost, tensor in costs.items()
        if not any(dep.site == index and plate in dep.mixed for dep in evaluation.reach(cost).deps)
    }
    if len(apart) < len(costs):
        value = compute_downstream_costs(evaluation, apart, [index]).get(index, value.map(jnp.zeros_like))
    if (members := _find_members(evaluation, index, plate)) is None:
        others = average_others(value, plate)
    else:
        total = average_others(map_pointwise(lambda member, x: jnp.where(member, x, 0), members, value), plate)
        others = map_pointwise(
            safe_divide, total, average_others(members.map(lambda x: x.astype(value.array.dtype)), plate)
        )
    return others if supplied is None else map_pointwise(jnp.add, others, supplied)


def _compute_group_advantage(evaluation: Evaluation, index: int, value: Any, others: Any, baseline: Baseline) -> Tensor:
    group = _find_group_axis(evaluation, index, baseline)
    members: Any = _find_members(evaluation, index, group)
    costs = Downstream(value, others, members=members)
    return _call_baseline(evaluation, index, group, lambda baseline, costs: baseline.advantage(costs), costs)
