"""Lowers `gd.best_of`. With n costs sorted upwards, the estimate of the least of k is

    U = Σᵢ c₍ᵢ₎ · C(n − i, k − 1) / C(n, k),    for i from 1

since that is the share of the choices of k rows whose least is the ith.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.errors import PlateError
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Reduction, SuppliedBaseline
from gradice.engine.lower.plates import Plates
from gradice.language.best_of import BestOf


def lower_best_of(plates: Plates, marker: BestOf, cost: Slot) -> Reduction:
    builder, axis = plates.builder, plates.find(marker.plate)
    name = builder.reserve_name(builder.qualify(marker.name), "cost")
    if marker.k > axis.size:
        raise PlateError(
            f"gd.best_of({name!r}) needs the best of {marker.k} rows, but plate {axis.name!r} has only {axis.size}."
        )
    if builder.axes[axis].weights is not None:
        raise PlateError(
            f"gd.best_of({name!r}) needs rows that all count alike, but plate {axis.name!r} has weights or a mask. "
            "Put those on an outer plate."
        )
    rows, within = builder.join(cost, axis), tuple(other for other in builder.within if other is not axis)
    value = builder.call(functools.partial(_estimate_minimum, marker.k), rows)
    without = builder.split(builder.call(functools.partial(_estimate_leave_one_out, marker.k), rows), axis)
    return Reduction(name, value, within, baseline=SuppliedBaseline(axis, without, cost, independent=True))


def _compute_rank_weights(n: int, k: int) -> np.ndarray:
    """C(n − i, k − 1) / C(n, k) for the ranks i that can be the least, from a sum of the logs of their ratios."""
    i = np.arange(1, n - k + 1)
    return k / n * np.exp(np.cumsum(np.pad(np.log((n - i - k + 1) / (n - i)), (1, 0))))


def _estimate_minimum(k: int, costs: jax.Array) -> jax.Array:
    shares = _compute_rank_weights(len(costs), k).astype(costs.dtype)
    least = (shares * jnp.sort(costs)[: len(shares)]).sum()
    return jnp.where(jnp.isnan(costs).any(), jnp.nan, least)  # sorting puts a NaN last, where it would not count


def _estimate_leave_one_out(k: int, costs: jax.Array) -> jax.Array:
    """For each row, U of the other rows. Without it, the rows below keep their ranks and those above move down."""
    n, costs = len(costs), jax.lax.stop_gradient(costs)
    if n == k:
        return jnp.zeros_like(costs)
    shares, order = _compute_rank_weights(n - 1, k).astype(costs.dtype), jnp.argsort(costs)
    below, above = (jnp.pad(shares * costs[order][i : i + n - k], (0, k - 1)) for i in (0, 1))
    without = jnp.pad(jnp.cumsum(below), (1, 0)) + jnp.pad(jax.lax.cumsum(above, reverse=True), (0, 1))
    return jnp.where(jnp.isfinite(without), without, 0)[jnp.argsort(order)]
