"""The gradient of the sites that have counterfactual runs, as `gd.Flip`'s do. The manual's page on Flip derives it.

Such a site has a score, so that `aux.costs` and the static passes can treat it as they treat `Score`. In the loss, its
neighbors replace the score. With D an unbiased estimate of the change in cost that each flip would make,

    before:  box(score) · cost
    after:   cost + Σ rates · D · directions

Each batch element, which is one row and sample of the site, gets a flip of its own in the same counterfactual run. That
is right because the analysis rejects mixing the site's rows, so no cost depends on the flips of two batch elements.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, safe_divide, widen
from gradice.distributions.categorical import sample_indices
from gradice.engine.build.keys import derive_key, hash_name
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.program import Reduction
from gradice.engine.ir.steps import Step
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.masking import apply_mask
from gradice.engine.runtime.tensors import Tensor, add_tensors, lift
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.runtime_checks import apply_runtime_checks
from gradice.methods.flip.counterfactual import SiteArguments


@dataclass(frozen=True)
class CounterfactualRun:
    """A scheduled counterfactual program: its `steps` have loops, and fill the slots `outputs`."""

    analysis: Analysis
    steps: Sequence[Step]
    arguments: Mapping[int, SiteArguments]
    outputs: Sequence[Slot]


def compute_flip_terms(
    evaluation: Evaluation, flipped: Mapping[int, CounterfactualRun], gradient_run: CounterfactualRun | None, dtype: Any
) -> list[jax.Array]:
    """For each site in `flipped`, a term of value zero whose first derivative is the site's gradient."""
    plan = evaluation.plan
    stopped = Evaluation(plan, {slot: x.map(jax.lax.stop_gradient) for slot, x in evaluation.values.items()})
    gradients: Mapping[int, Tensor] = {}
    if gradient_run is not None:
        draws = {index: stopped.values[plan.program.sites[index].value] for index in gradient_run.arguments}
        # The loss's own backward pass starts from this factor, which is 1 unless a check fails. Starting from it
        # here too lets XLA see that the two passes are one.
        start = apply_runtime_checks(stopped, jnp.ones((), dtype))[0]
        gradients = _run_counterfactual(stopped, gradient_run, draws, {}, start=start)[1]
    return [
        _SiteFlips(evaluation, stopped, i, counterfactual).compute_term(gradients.get(i)).astype(dtype)
        for i, counterfactual in flipped.items()
    ]


def find_trajectory_axes(analysis: Analysis, index: int) -> tuple[Axis, ...]:
    """The scans around a site in which a sample reaches the costs of other steps. All their steps share one flip."""
    reaches = [analysis.get_reduction_reach(cost) for cost in analysis.program.costs]
    deps = [dep for reach in reaches for dep in reach.deps if dep.site == index]
    times = enumerate(analysis.program.sites[index].times)
    return tuple(axis for depth, axis in times if any(dep.running <= depth or dep.lags[depth] != 1 for dep in deps))


def _sum_costs(evaluation: Evaluation, costs: Collection[Reduction], keep: Collection[Axis]) -> Tensor:
    """What each index of `keep` adds to the weighted sum of `costs`."""
    weights = evaluation.weights
    return add_tensors(evaluation.expect(evaluation.costs[c], evaluation.reach(c), weights, None, keep) for c in costs)


def _run_counterfactual(
    stopped: Evaluation,
    counterfactual: CounterfactualRun,
    values: Mapping[int, Tensor],
    wheres: Mapping[Slot, Tensor],
    batch_axes: Collection[Axis] = (),
    *,
    start: jax.Array | float | None,
) -> tuple[jax.Array, dict[int, Tensor]]:
    """Runs with `values` at the sites. Returns the costs for each index of `batch_axes`, and their gradients.

    The backward pass for the gradients begins with the cotangent `start`. If that is `None`, there is none.
    """
    values = {index: value.broadcast(stopped.analysis.get_site_axes(index)) for index, value in values.items()}
    program = counterfactual.analysis.program
    constants = {slot: Tensor(x) for slot, x in program.constants.items() if x is not None}

    def costs(arrays: Mapping[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
        offsets = {counterfactual.arguments[index].value: Tensor(x, values[index].axes) for index, x in arrays.items()}
        filled = constants | stopped.values
        interpreter = stopped.plan.make_interpreter(
            counterfactual.analysis, offsets={**offsets, **wheres}, any_order=True
        )
        interpreter.run(counterfactual.steps, filled, counterfactual.outputs)
        each = _sum_costs(Evaluation(stopped.plan, filled), program.costs, batch_axes).broadcast(batch_axes).array
        return each.sum(), each

    arrays = {index: value.array for index, value in values.items()}
    if start is None:
        return costs(arrays)[1], {}
    whole, backward, each = jax.vjp(costs, arrays, has_aux=True)
    (gradients,) = backward(jnp.asarray(start, whole.dtype))
    # Any finite gradient keeps the estimate unbiased, so long as both ends of a flip follow the same rule.
    return each, {i: Tensor(jnp.where(jnp.isfinite(x), x, 0), values[i].axes) for i, x in gradients.items()}


class _SiteFlips:
    """The flips of one site. Arrays here have the `batch_axes` first, and then all the flips of a trajectory."""

    def __init__(
        self, evaluation: Evaluation, stopped: Evaluation, index: int, counterfactual: CounterfactualRun
    ) -> None:
        self.evaluation, self.stopped, self.index = evaluation, stopped, index
        self.site, self.run = stopped.plan.program.sites[index], counterfactual
        self.axes, self.times = stopped.analysis.get_site_axes(index), find_trajectory_axes(stopped.analysis, index)
        self.batch_axes = sort_axes(self.axes.difference(self.times))

    def compute_term(self, cost_gradient: Tensor | None) -> jax.Array:
        """Σ rates · D · directions, given the gradient at the samples."""
        site, stopped, traits = self.site, self.stopped, []

        def rates_of(neighbors: Any) -> jax.Array:
            traits.append(neighbors.sloped)
            return jnp.where(neighbors.rates > 0, neighbors.rates, 0)  # a discarded sample may have NaN

        active = self._call_neighbors(stopped, rates_of)
        for mask in (site.when, stopped.plan.program.masks.get(site.score)):  # type: ignore[arg-type]
            active = active if mask is None else apply_mask(stopped.values[mask], active)
        rates, has_gradient = self._flatten(active), cost_gradient is not None and traits[0]
        near = self._project_gradient(cost_gradient) if has_gradient else jnp.zeros_like(rates)
        cost = _sum_costs(stopped, self.run.analysis.program.costs, self.batch_axes).broadcast(self.batch_axes).array
        proposal = _compute_proposal(rates, near)

        def residual(number: jax.Array) -> jax.Array:
            """What the trapezoid rule misses at one flip of each batch element, weighted to stand for all flips."""
            picked = _sample_one_hot(functools.partial(self._derive_key, number), proposal)
            marks = self._unflatten(picked)
            values = {self.index: self._call_neighbors(stopped, lambda neighbors, marks: neighbors.at(marks), marks)}
            where: Any = {self.run.arguments[self.index].where: marks.map(lambda x: x.any(-1))}
            far_cost, far_gradients = _run_counterfactual(
                stopped, self.run, values, where, self.batch_axes, start=1.0 if has_gradient else None
            )
            far = self._project_gradient(far_gradients[self.index]) if has_gradient else near
            missed = expand_to_ndim(far_cost - cost, rates.ndim).astype(rates.dtype) - (near + far) / 2
            return jnp.where(picked, rates / proposal * missed, 0)

        gradient = rates * near + self._average_flips(residual)
        return jnp.sum(
            gradient * self._flatten(self._call_neighbors(self.evaluation, lambda neighbors: neighbors.directions))
        )

    def _average_flips(self, residual: Callable[[jax.Array], jax.Array]) -> jax.Array:
        numbers = jnp.arange(self.site.estimator.flips, dtype=jnp.uint32)
        if len(numbers) == 1:
            return residual(numbers[0])
        # Under vmap a branch runs even if no batch element takes it.
        each = jax.lax.map(residual, numbers) if self.stopped.plan.program.branches else jax.vmap(residual)(numbers)
        return each.mean(0)

    def _derive_key(self, number: jax.Array, purpose: str) -> jax.Array:
        seed = self.stopped.values[self.stopped.plan.program.seed].array
        return derive_key(seed, jnp.asarray(hash_name(f"\0{purpose} {self.site.name}")), number)

    def _call_neighbors(self, evaluation: Evaluation, callback: Callable[..., jax.Array], *tensors: Any) -> Tensor:
        """`question(neighbours, *arrays)` for each sample."""
        site = self.site

        def apply_one(parameters: Any, settings: Any, value: jax.Array, *arrays: jax.Array) -> jax.Array:
            distribution, estimator = site.distribution.fill(parameters), site.build_estimator(settings)
            return callback(estimator.neighbours(distribution, value), *arrays)

        slots = site.parameters, site.settings, site.value
        return lift(apply_one, *jax.tree.map(evaluation.values.__getitem__, slots), *tensors)

    def _project_gradient(self, gradient: Tensor | None) -> jax.Array:
        return self._flatten(
            self._call_neighbors(self.stopped, lambda neighbors, gradient: neighbors.along(gradient), gradient)
        )

    def _flatten(self, tensor: Tensor) -> jax.Array:
        tensor = tensor.broadcast(self.axes)
        for axis in reversed(self.times):
            tensor = tensor.join(axis)
        return widen(tensor.array).reshape(*(axis.size for axis in self.batch_axes), -1)

    def _unflatten(self, array: jax.Array) -> Tensor:
        tensor = Tensor(array.reshape(*(axis.size for axis in (*self.batch_axes, *self.times)), -1), self.batch_axes)
        return functools.reduce(Tensor.split, self.times, tensor)


def _compute_proposal(rates: jax.Array, changes: jax.Array) -> jax.Array:
    """The probability of evaluating each flip, given the change in cost that the gradient predicts for it.

    The trapezoid rule's error grows with the gradient, so half the probability follows rate · |change|. The other half
    follows the rate alone, so that a flip with no gradient keeps at least half of its share of the rates.
    """

    def shares(mass: jax.Array) -> jax.Array:
        return safe_divide(mass, mass.sum(-1, keepdims=True))

    return shares(shares(rates) + shares(rates * jnp.abs(changes)))


def _sample_one_hot(key: Callable[[str], jax.Array], proposal: jax.Array) -> jax.Array:
    """Samples one index of the last axis as a one-hot mask, which is all false if all probabilities are zero.

    It draws a row of a square and then a column, since one uniform is too coarse for the flips of a long trajectory.
    """
    *batch_axes, size = proposal.shape
    side = math.isqrt(size - 1) + 1
    square = jnp.pad(proposal, [(0, 0)] * len(batch_axes) + [(0, side * side - size)]).reshape(*batch_axes, side, side)
    row = sample_indices(key("row"), square.sum(-1))
    column = sample_indices(key("column"), jnp.take_along_axis(square, row[..., None, None], -2)[..., 0, :])
    return jax.nn.one_hot(row * side + column, size, dtype=bool) & (proposal > 0)
