"""Reads the computed values as weights, scores and costs, and takes expectations over them.

With box(s) = exp(s − stop(s)), and s the scores of the samples that reach a cost,

    before:  the cost, an array over its axes
    after:   Σ weights · box(s) · cost, a scalar whose derivatives of every order are unbiased
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, safe_divide, widen
from gradice.core.primitives.derivatives import box, hold, infinitesimal
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Reduction, Site
from gradice.engine.passes.analysis import Reach
from gradice.engine.plan import Plan
from gradice.engine.runtime.contraction import Contraction
from gradice.engine.runtime.interpreter import Values
from gradice.engine.runtime.tensors import Tensor, map_pointwise
from gradice.engine.surrogate.credit import Credit

Weights = Mapping[Axis, Tensor]


class Evaluation:
    """One execution of a plan. Each index of the `unweighted` plates is to weigh 1."""

    def __init__(self, plan: Plan, values: Values, unweighted: Collection[Axis] = ()) -> None:
        self.plan, self.values, self.analysis = plan, values, plan.analysis
        self.contract = Contraction(plan.analysis.max_samples)
        self.weights: Weights = {
            axis: self.read_result(measure.weights)
            for axis, measure in plan.program.axes.items()
            if measure.weights is not None and axis not in unweighted
        }

    def read_result(self, slot: Slot, masked_as: Slot | None = None) -> Tensor:
        """A scalar result as wide floats, with zeros where it is masked, or where the result `masked_as` is."""
        value, mask = (
            self.values[slot].map(widen),
            self.plan.program.masks.get(slot if masked_as is None else masked_as),
        )
        return (
            value
            if mask is None
            else map_pointwise(lambda active, x: jnp.where(active, x, 0), self.values[mask], value)
        )

    @functools.cached_property
    def stopped_weights(self) -> Weights:
        return {axis: weights.map(hold) for axis, weights in self.weights.items()}

    @functools.cached_property
    def undiscounted_weights(self) -> Weights:
        """The `stopped_weights` of all axes but time, whose weights are discounts."""
        return {axis: weights for axis, weights in self.stopped_weights.items() if axis.kind != "time"}

    @functools.cached_property
    def scores(self) -> dict[int, Tensor]:
        """By site, over all its axes."""
        return {
            index: self.read_result(site.score).broadcast(self.analysis.get_site_axes(index))
            for index, site in enumerate(self.plan.program.sites)
            if site.score is not None
        }

    @functools.cached_property
    def log_ratios(self) -> dict[int, Tensor]:
        """By site, the log of the current over the reference probability, if its samples have a reference."""
        return {
            index: map_pointwise(jnp.subtract, self.scores[index], self.read_result(reference, site.score).map(hold))
            for index, site in enumerate(self.plan.program.sites)
            if (reference := site.provenance.reference) is not None
        }

    @functools.cached_property
    def starts(self) -> dict[Axis, Tensor]:
        """By scan, the steps at which a new episode begins."""
        return {axis: self.values[m.starts] for axis, m in self.plan.program.axes.items() if m.starts is not None}

    @functools.cached_property
    def credit(self) -> Credit:
        return self.make_credit_without(())

    @functools.cached_property
    def loss_credit(self) -> Credit:
        """Without the scores that a method replaces."""
        replaced = {index for method in self.plan.methods if method.replaces_scores for index in method.sites}
        return self.make_credit_without(replaced) if replaced else self.credit

    @functools.cached_property
    def full_credit(self) -> Credit:
        """Also from the sites whose derivatives the loss gets by their corrections alone, as it does `PPO`'s."""
        sites = self.plan.program.sites
        if all(sites[index].estimator.weighs_costs for index in self.scores):
            return self.credit
        logs = {index: score.map(infinitesimal) for index, score in self.scores.items()}
        logs |= {index: log for index, log in self.log_ratios.items() if sites[index].estimator.weighs_costs}
        return Credit(self.analysis, logs, self.starts, jnp.exp)

    @functools.cached_property
    def _stopped_ratios(self) -> Credit:
        sites = self.plan.program.sites
        logs = {index: log.map(hold) for index, log in self.log_ratios.items() if sites[index].estimator.weighs_costs}
        return Credit(self.analysis, logs, self.starts, jnp.exp)

    def apply_ratios(self, value: Tensor, reach: Reach) -> Tensor:
        """`value`, times the ratios of those samples of `reach` that were made with other probabilities."""
        ratios = self._stopped_ratios.factors(reach.deps, reach.axes)
        return functools.reduce(functools.partial(map_pointwise, jnp.multiply), ratios, value)

    def make_credit_without(self, indices: Collection[int]) -> Credit:
        """The factors of costs, from the scores of all sites but those."""
        sites = self.plan.program.sites
        scores = {i: x for i, x in self.scores.items() if sites[i].estimator.weighs_costs and i not in indices}
        if not self.log_ratios:
            return Credit(self.analysis, scores, self.starts, box)
        logs = {index: self.log_ratios.get(index) or score.map(infinitesimal) for index, score in scores.items()}
        return Credit(self.analysis, logs, self.starts, jnp.exp)

    @functools.cached_property
    def costs(self) -> dict[Reduction, Tensor]:
        return {cost: self._read_cost(cost) for cost in self.plan.program.costs}

    @functools.cached_property
    def credited_costs(self) -> dict[Reduction, Tensor]:
        """The costs, and the bootstrap estimates of the cost-to-go of truncated episodes."""
        return self.costs | {e.guess: self.read_result(e.guess.value) for e in self.plan.program.episodes}

    def reach(self, reduction: Reduction) -> Reach:
        return self.analysis.get_reduction_reach(reduction)

    def get_site_reach(self, site: Site) -> Reach:
        """What a site's correction is weighed by: its axes, and the upstream samples.

        Its own sample is not among them. With the box of its own score, second derivatives would be wrong.
        """
        slots = [site.count, *site.follows, *site.settings]
        return self.analysis.reach(slots, filter(None, [site.plate]), site.provenance.implicit_deps)

    def expect(
        self, value: Tensor, reach: Reach, weights: Weights, credit: Credit | None, keep: Collection[Axis] = ()
    ) -> Tensor:
        """Σ weights · box(scores) · value, over the axes of `reach` but `keep`. Each axis's weight enters once."""
        axes = sorted(reach.axes, key=lambda axis: axis.order)
        factors = [weights[axis] for axis in axes if axis in weights]
        factors += credit.factors(reach.deps, reach.axes) if credit else []
        present = {axis for factor in (*factors, value) for axis in factor.axes}.union(keep)
        scale = math.prod(axis.scale * (1 if axis in present else axis.size) for axis in axes)
        result = self.contract([*factors, value], keep, last=value.axes)
        return result if scale == 1 else result.map(lambda x: x * scale)

    def compute_surrogates(self, credit: Credit | None = None) -> dict[str, jax.Array]:
        """Each cost's surrogate: its estimate, with the derivatives of its expectation."""
        result: dict[str, jax.Array] = {}
        for cost, value in self.costs.items():
            surrogate = self.expect(value, self.reach(cost), self.weights, credit or self.credit).array
            result[cost.name] = result[cost.name] + surrogate if cost.name in result else surrogate
        return result

    def compute_bootstrap_terms(self) -> list[jax.Array]:
        """The surrogates of the bootstrap estimates of truncated episodes. They count in derivatives alone."""
        bootstraps = (episodes.guess for episodes in self.plan.program.episodes)
        terms = (
            self.expect(self.credited_costs[x], self.reach(x), self.stopped_weights, self.credit) for x in bootstraps
        )
        return [infinitesimal(term.array) for term in terms]

    def sum_scores(self) -> jax.Array:
        """The log-probability of all scored samples. Masked rows and impossible outcomes add zero."""
        return sum((score.array.sum() for score in self.scores.values()), jnp.zeros(()))

    def compute_mass(self, reach: Reach, weights: Weights, keep: Collection[Axis]) -> Tensor:
        """The weight with which each index of `keep` enters an expectation."""
        return self.expect(Tensor(1.0), reach, weights, None, keep)

    def mean(
        self, value: Tensor, reach: Reach, empty: jax.Array | float = 0.0, *, where: Slot | None = None
    ) -> jax.Array:
        """The weighted mean of a value of any shape over its batch elements, or `empty` if all are masked."""
        return self.compute_pooled_mean([(value, reach, [] if where is None else [where])], empty)[0]

    def compute_pooled_mean(
        self, parts: Iterable[tuple[Tensor, Reach, Sequence[Slot]]], empty: jax.Array | float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """One mean over several values, and their total weight. Each has its reach, and the slots of its weights."""
        pairs = []
        for value, reach, slots in parts:
            factor = functools.reduce(_multiply_masked, (self.values[slot].map(widen) for slot in slots), Tensor(1.0))
            masses = self.expect(factor, reach, self.undiscounted_weights, None, value.axes).broadcast(value.axes)
            pairs.append((jnp.asarray(masses.array), widen(value.array)))
        total, mean = jnp.asarray(sum(mass.sum() for mass, _ in pairs)), jnp.asarray(0.0)
        for mass, array in pairs:
            shares = expand_to_ndim(safe_divide(mass, total), array.ndim)
            mean += (shares * jnp.where(shares == 0, 0, array)).sum(tuple(range(mass.ndim)))
        return jnp.where(total == 0, empty, mean), total

    def _read_cost(self, cost: Reduction) -> Tensor:
        value = self.read_result(cost.value)
        return (
            value
            if cost.weight is None
            else map_pointwise(jnp.multiply, value, self.read_result(cost.weight, cost.value))
        )


def _multiply_masked(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`, but zero where either is zero, even if the other is NaN."""
    return map_pointwise(lambda a, b: jnp.where((a == 0) | (b == 0), 0, a * b), a, b)
