"""Sums a product of factors over a block's enumerated axes, in log space.

Each row of a plate has variables of its own, though they share one axis. So the sum goes from the innermost scope
outwards: sum over the variables of that scope, multiply over one of its plates, and go on with what is left. This is
tensor variable elimination (Obermeyer et al. 2019), with `chains.py` for the scans whose steps are linked.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import PlateError
from gradice.engine.ir.axes import Axis, sort_axes
from gradice.engine.ir.blocks import Chain, FactorGraph
from gradice.engine.passes.analysis import check_size
from gradice.engine.runtime.chains import collect_axes, sum_chain, unflatten_outcomes
from gradice.engine.runtime.scaled import Scaled, Summation, multiply_factors, sum_terms, to_log
from gradice.engine.runtime.tensors import Tensor, map_pointwise

Scope = frozenset[Axis]


class Elimination:
    """One sum over a factor graph.

    Args:
        inputs: For each factor its logarithm and, if it has one, its unit. Then the weights of the weighted plates.
        key: For a `summation` that samples.
    """

    def __init__(
        self,
        graph: FactorGraph,
        inputs: Sequence[Tensor],
        max_samples: int,
        summation: Summation = sum_terms,
        key: jax.Array | None = None,
    ) -> None:
        self._graph, self._max_samples, self._summation = graph, max_samples, summation
        self._keys = (None if key is None else jax.random.fold_in(key, i) for i in itertools.count())
        self._chains = list(graph.chains)
        self._pending: dict[Scope, list[Scaled]] = defaultdict(list)
        self.dtype = inputs[0].array.dtype
        remaining = iter(inputs)
        for scope, has_unit in graph.factors:
            self.add(Scaled(next(remaining), next(remaining) if has_unit else None), scope)
        self._weights = dict(zip(graph.weighted, remaining, strict=True))

    def add(self, factor: Scaled, scope: Scope) -> None:
        self._pending[scope | self._find_scope(factor)].append(factor)

    def get_exponent(self, axis: Axis) -> Tensor:
        """The power to which each index of an inner plate or scan is raised."""
        return self._weights.get(axis, Tensor(jnp.ones((), self.dtype))).map(lambda weights: weights * axis.scale)

    def compute_cost(self) -> Tensor:
        """−log of the sum. It consumes the factors, so it can be called only once."""
        # As binary numbers, scopes come before their subsets, and a scan comes before the scans that it follows.
        while scope := max(self._pending, key=lambda scope: sum(1 << axis.order for axis in scope)):
            chain = next((chain for chain in self._chains if self._graph.variables[chain.previous] == scope), None)
            linked = set() if chain is None else {chain.previous, *chain.states}
            factors = self._sum_out(self._pending.pop(scope), scope, but=linked)
            if chain is not None:
                for result in self._sum_chain(
                    chain, [f for f in factors if not linked.isdisjoint(collect_axes([f]))], scope
                ):
                    self._exit_scope(result, scope, chain.time)
            for factor in factors:
                if linked.isdisjoint(collect_axes([factor])):
                    self._multiply_out(factor, scope)
        total = multiply_factors(self._sum_out(self._pending.pop(scope), scope), map_pointwise)
        return map_pointwise(lambda *parts: -to_log(Scaled(*parts)), *jax.tree.leaves(total))

    def _find_scope(self, factor: Scaled) -> Scope:
        """The inner plates and scans that a factor, or one of its variables, varies over."""
        axes = collect_axes([factor])
        return self._graph.inner.intersection(axes).union(*(self._graph.variables.get(axis, ()) for axis in axes))

    def _sum_out(self, factors: list[Scaled], scope: Scope, but: Collection[Axis] = ()) -> list[Scaled]:
        """Sums over the scope's own variables, each time taking the one whose factors have the smallest product."""
        factor_axes = [(factor, collect_axes([factor])) for factor in factors]
        left = {axis for axis in collect_axes(factors) if self._graph.variables.get(axis) == scope}.difference(but)

        def joined(variable: Axis) -> set[Axis]:
            return {axis for _, axes in factor_axes if variable in axes for axis in axes}

        while left:
            variable = min(left, key=lambda variable: (_count_elements(joined(variable)), variable.order))
            left.remove(variable)
            check_size(axes := joined(variable), self._max_samples)
            result = self._sum_over(
                variable, multiply_factors([factor for factor, own in factor_axes if variable in own], map_pointwise)
            )
            factor_axes = [*(pair for pair in factor_axes if variable not in pair[1]), (result, axes - {variable})]
        return [factor for factor, _ in factor_axes]

    def _sum_over(self, variable: Axis, terms: Scaled) -> Scaled:
        axes = collect_axes([terms])
        arrays = jax.tree.map(lambda tensor: tensor.broadcast(axes).join(variable).array, terms)
        return jax.tree.map(
            lambda x: Tensor(x, sort_axes(axes - {variable})), self._summation(arrays, next(self._keys))
        )

    def _sum_chain(self, chain: Chain, factors: list[Scaled], scope: Scope) -> list[Scaled]:
        """Sums over the chain's paths. It takes in the factors on its last state, if all of them are ready."""
        self._chains.remove(chain)
        last, outer = chain.last, scope - {chain.time}
        elsewhere = collect_axes([factor for where, own in self._pending.items() if where != outer for factor in own])
        elsewhere.update(axis for other in self._chains for axis in (*other.states, *other.starts))
        elsewhere.update(axis for weights in self._weights.values() for axis in weights.axes)
        if last in elsewhere:  # it stays a variable, which is tied to the last step's
            equal = unflatten_outcomes(Tensor(jnp.eye(last.size, dtype=self.dtype)).split(last), chain.states)
            ending = [Scaled(equal.map(jnp.zeros_like), equal)]
        else:
            ending = [factor for factor in self._pending[outer] if last in collect_axes([factor])]
            self._pending[outer] = [factor for factor in self._pending[outer] if last not in collect_axes([factor])]
            ending = jax.tree.map(lambda tensor: unflatten_outcomes(tensor.join(last), chain.states), ending)
        check_size(collect_axes([*factors, *ending]), self._max_samples)
        return sum_chain(chain, factors, ending, self._summation, next(self._keys))

    def _multiply_out(self, factor: Scaled, scope: Scope) -> None:
        """Multiplies over the innermost plate or scan that none of the factor's variables is drawn in."""
        free = scope.difference(*(self._graph.variables.get(axis, ()) for axis in collect_axes([factor])))
        axis = max(free or scope, key=lambda axis: axis.order)
        exponent = self.get_exponent(axis)
        log = map_pointwise(_log_power, factor.log.broadcast([axis]), exponent).reduce([axis])
        unit = factor.unit and map_pointwise(_unit_power, factor.unit.broadcast([axis]), exponent).reduce(
            [axis], jnp.prod
        )
        self._exit_scope(Scaled(log, unit), scope, axis)

    def _exit_scope(self, factor: Scaled, scope: Scope, axis: Axis) -> None:
        if not self._find_scope(factor) <= scope - {axis}:
            names = " and ".join(repr(axis.name) for axis in sort_axes(scope | self._find_scope(factor)))
            raise PlateError(
                f"gd.marginalize({self._graph.name!r}) cannot be summed one row or step at a time, because its sites "
                f"and weights tie {names} together. Open one of them outside the block, or nest one in the other."
            )
        self._pending[scope - {axis}].append(factor)


def _count_elements(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _log_power(log: jax.Array, exponent: Any) -> jax.Array:
    return exponent * jnp.where((exponent == 0) & ~jnp.isfinite(log), 0, log)


def _unit_power(unit: jax.Array, exponent: Any) -> jax.Array:
    """Only the first power of a zero has a finite, nonzero derivative."""
    return jnp.where(exponent == 0, 1, jnp.where(exponent == 1, unit, jax.lax.stop_gradient(unit)))
