"""Lowers data plates, and the statements that mix them, to `Split`, `Join` and ordinary steps."""

from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, is_float, safe_divide, widen
from gradice.core.errors import PlateError, StateError
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.program import NamedValue, Reduction, SuppliedBaseline
from gradice.engine.ir.steps import Alias
from gradice.language.plates import Bound, OpenPlate, Reduce, StalePlateError, describe_unknown_plate
from gradice.variables.objects.variable import default_reduce


class Plates:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.named: dict[str, NamedValue] = {}
        self.unreduced: dict[Slot, Slot] = {}  # from a variable's mean over rows, back to what each row wrote
        self._blocks: list[tuple[Axis, OpenPlate, dict[str, Slot], Slot | None]] = []

    def open(self, marker: OpenPlate, inputs: list[Slot]) -> tuple[Slot, ...]:
        builder = self.builder
        name, given = builder.qualify(marker.name), dict(zip(marker.given, inputs, strict=False))
        if any(axis.name == name for axis in builder.within):
            raise PlateError(f"Plate {name!r} is opened inside itself. Give the inner plate another name.")
        axis = self._find_reopened(name, marker, given) or self._add_plate_axis(name, marker, given)
        self._blocks.append((axis, marker, given, builder.when))
        columns = inputs[len(given) :]
        if "mask" in given:
            columns = builder.call(_replace_masked, columns, given["mask"])
        builder.within.append(axis)
        row = builder.emit_like(Alias, [builder.split(column, axis) for column in columns], name)
        self.named.setdefault(name, NamedValue(name, "data", row, marker.row, builder.when))
        return row

    def _find_reopened(self, name: str, marker: OpenPlate, given: dict[str, Slot]) -> Axis | None:
        """The axis of an earlier block of this name, if it is sure to weigh its rows in the same way."""
        for axis, earlier, earlier_given, when in self._blocks:
            if axis.name != name:
                continue
            if axis.size != marker.size:
                raise PlateError(
                    f"Plate {name!r} has {axis.size} rows, and is reopened with {marker.size}. "
                    "Reopening continues the same rows, so give other rows another name."
                )
            if given and when is not None and when not in self.builder.enclosing:
                continue  # its weights hold only in its own branch
            if (earlier.total, earlier.given) == (marker.total, marker.given) and all(
                self.builder.are_equal(given[role], earlier_given[role]) for role in given
            ):
                return axis
        return None

    def _add_plate_axis(self, name: str, marker: OpenPlate, given: dict[str, Slot]) -> Axis:
        builder = self.builder
        if name not in self.named:
            builder.reserve_name(name, "data plate")
        scale = marker.total / (1 if given else marker.size)
        axis = builder.add_axis(name, "data", marker.size, scale=scale, has_explicit_weights="weights" in given)
        if given:
            weights, active = builder.call(lambda arrays: _compute_row_weights(marker.size, **arrays), given)
            # Where a branch is not taken, its result is the same for all these rows, and must weigh 1 in all.
            weights, active = (
                builder.select_or(weights, 1 / (marker.size * axis.scale)),
                None if active is None else builder.select_or(active, True),
            )
            builder.axes[axis] = Measure(*jax.tree.map(lambda slot: builder.split(slot, axis), (weights, active)))
        return axis

    def find(self, name: str) -> Axis:
        """The latest block called `name`, looking from the innermost scope outwards."""
        b = self.builder
        for depth in range(len(b.scopes), -1, -1):
            qualified = "/".join([*b.scopes[:depth], name])
            for axis, *_ in reversed(self._blocks):
                if axis.name == qualified:
                    return axis
        raise PlateError(describe_unknown_plate(name, list(self.named)))

    def gather_as(self, value: Slot, name: str, like: Any) -> Slot:
        axis = self.find(name)
        if like.shape[0] != axis.size:
            raise StalePlateError(
                f"gd.gather was traced for {like.shape[0]} rows of plate {axis.name!r}, which has {axis.size}. "
                "A jitted function that gathers cannot serve plates of two sizes in one program: remove its jit."
            )
        return self.gather(value, axis)

    def gather(self, value: Slot, axis: Axis) -> Slot:
        builder = self.builder
        rows, active = builder.join(value, axis), builder.axes[axis].mask
        return rows if active is None else builder.call(_zero_masked, rows, builder.join(active, axis))

    def average(self, value: Slot, name: str | None) -> Slot:
        axes = [self.find(name)] if name else [axis for axis in self.builder.within if axis.kind == "data"]
        if not axes:
            raise PlateError("gd.average(value, None) averages over the open data plates, and none is open.")
        return self._emit_mean(value, axes)

    def _emit_mean(self, value: Slot, axes: list[Axis]) -> Slot:
        """Σ w·value / Σ w, where w is the product of the weights of `axes`."""
        builder, dtype = self.builder, self.builder.avals[value].dtype
        if all(builder.axes[axis].weights is None for axis in axes):
            for axis in reversed(axes):
                value = builder.call(lambda rows: rows.mean(0), builder.join(value, axis))
            return value
        total = builder.call(lambda: widen(jnp.ones((), dtype)))
        for axis in reversed(axes):
            rows = self.gather(value, axis), builder.join(total, axis)
            value, total = builder.call(_sum_weighted, rows, self._emit_weights(axis))
        return builder.call(lambda x, total: safe_divide(x, total).astype(dtype), value, total)

    def _emit_weights(self, axis: Axis) -> Slot:
        builder, weights = self.builder, self.builder.axes[axis].weights
        return builder.call(lambda: jnp.ones(axis.size)) if weights is None else builder.join(weights, axis)

    def reduce(self, marker: Reduce, value: Slot) -> Slot:
        builder, axis = self.builder, self.builder.within[-1]
        like = builder.avals[value]
        if marker.reduce is default_reduce and is_float(like):
            mean = self._emit_mean(value, [axis])
            self.unreduced[mean] = self.unreduced.get(value, value)
            return mean
        if builder.axes[axis].mask is not None and marker.reduce is not default_reduce:
            raise StateError(
                f"{marker.variable} is written in the masked plate {axis.name!r}, and its own `reduce` cannot tell "
                "active rows from masked ones. Combine gd.gather(value, plate) yourself, and assign after the block."
            )
        reduced = builder.call(lambda rows: jnp.asarray(marker.reduce(rows), like.dtype), builder.join(value, axis))
        if builder.avals[reduced].shape != like.shape:
            raise StateError(f"The `reduce` of {marker.variable} must remove the leading axis, and nothing else.")
        return reduced

    def lower_bound(self, marker: Bound, log_weight: Slot) -> Reduction:
        builder, axis = self.builder, self.find(marker.plate)
        name = builder.reserve_name(builder.qualify(marker.name), "cost")
        value, without = builder.call(
            _compute_importance_bound, self.gather(log_weight, axis), self._emit_weights(axis)
        )
        within = tuple(other for other in builder.within if other is not axis)
        return Reduction(name, value, within, baseline=SuppliedBaseline(axis, builder.split(without, axis), log_weight))


def _compute_row_weights(size: int, total: Any = 1.0, weights: Any = None, mask: Any = None) -> tuple[jax.Array, Any]:
    active = None if mask is None else mask.astype(bool)
    if weights is None:
        weights = jnp.full(size, total / widen(size if active is None else jnp.maximum(active.sum(), 1)))
    weights = widen(weights)
    return (weights if active is None else jnp.where(active, weights, 0)), active


def _replace_masked(columns: list[jax.Array], mask: jax.Array) -> list[jax.Array]:
    """Puts an active row in place of each masked one, or zeros if there is none, so that no NaN is computed."""
    active = mask.astype(bool)
    index = jnp.where(active, jnp.arange(len(active)), jnp.argmax(active))
    return [jnp.where(active.any(), x[index], 0) if is_float(x) else x[index] for x in columns]


def _zero_masked(rows: jax.Array, active: jax.Array) -> jax.Array:
    return jnp.where(expand_to_ndim(active, rows.ndim), rows, jnp.zeros_like(rows))


def _sum_weighted(arrays: tuple[jax.Array, ...], weights: jax.Array) -> list[jax.Array]:
    return [(expand_to_ndim(weights, rows.ndim) * rows).sum(0) for rows in arrays]


def _compute_importance_bound(log_weights: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """L, and for each particle the L in which its log-weight is replaced by the mean of the others'."""
    active = weights != 0
    weights = jnp.where(active.any(), weights, 1)  # with no particle, L is log mean exp(0)
    log_weights = jnp.where(active.any(), log_weights, 0)

    def bound(logs: jax.Array) -> jax.Array:
        return jnp.log(weights.sum()) - jax.nn.logsumexp(
            logs, axis=-1, b=jnp.broadcast_to(weights, logs.shape).astype(logs.dtype)
        )

    own = jnp.eye(len(weights), dtype=bool)
    others = active[None] & ~own
    means = jnp.where(others, log_weights[None], 0).sum(1) / jnp.maximum(others.sum(1), 1)
    without = bound(jnp.where(own, means[:, None], log_weights[None]))
    return bound(log_weights), jnp.where(jnp.isfinite(without), without, 0)
