"""Follows one dimension of an array through ops, for as long as its indices do not meet.

A value is *aligned* along a dimension if its entries at index i depend only on index i of the source. The rules take
that dimension for each input, or `None` for an input that does not depend on the source.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradice.core.tracing import jaxprs
from gradice.core.tracing.loops import decompose_scan
from gradice.lifting.layout import ELEMENTWISE

MIXED = -1
type Dimensions = Sequence[int | None]


def merge_dimensions(dimensions: Dimensions) -> int | None:
    distinct = set(dimensions) - {None}
    return MIXED if len(distinct) > 1 else next(iter(distinct), None)


def map_dimensions(equation: Any, inputs: Dimensions) -> Dimensions:
    """The dimension of each output, or `MIXED`."""
    count, name = len(equation.outvars), equation.primitive.name
    if all(dimension is None for dimension in inputs):
        return [None] * count
    if name in ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"):
        return _map_jaxpr(jaxprs.get_bodies(equation)[0], inputs)
    if name == "scan":
        return _map_scan(equation, inputs)
    rule = _keep if name in ELEMENTWISE else _RULES.get(name)
    if rule is None or MIXED in inputs:
        return [MIXED] * count
    return [merge_dimensions([rule(equation, i, d) for i, d in enumerate(inputs) if d is not None])] * count


def _map_jaxpr(jaxpr: Any, inputs: Dimensions) -> Dimensions:
    dimensions = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> int | None:
        return None if isinstance(atom, jaxprs.Literal) else dimensions.get(atom)

    for equation in jaxpr.eqns:
        dimensions.update(
            zip(equation.outvars, map_dimensions(equation, list(map(read, equation.invars))), strict=True)
        )
    return list(map(read, jaxpr.outvars))


def _map_scan(equation: Any, inputs: Dimensions) -> Dimensions:
    body, start, carried, _, _ = decompose_scan(equation)
    carry, scanned = inputs[start : start + carried], [remove_leading(d) for d in inputs[start + carried :]]
    while True:
        outputs = _map_jaxpr(body, [*inputs[:start], *carry, *scanned])
        if carry == (carry := [merge_dimensions(pair) for pair in zip(carry, outputs, strict=False)]):
            return [*carry, *map(add_leading, outputs[carried:])]


def remove_leading(dimension: int | None) -> int | None:
    return dimension if dimension in (None, MIXED) else dimension - 1  # type: ignore[operator]


def add_leading(dimension: int | None) -> int | None:
    return dimension if dimension in (None, MIXED) else dimension + 1  # type: ignore[operator]


def _get_shapes(equation: Any, position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return equation.invars[position].aval.shape, equation.outvars[0].aval.shape


def _keep(equation: Any, position: int, dimension: int) -> int:
    before, after = _get_shapes(equation, position)
    return dimension if before[dimension] == after[dimension] else MIXED


def _keep_leading(equation: Any, position: int, dimension: int) -> int:
    """For an op on keys, which may add or remove trailing dimensions."""
    return _keep(equation, position, dimension) if dimension < equation.outvars[0].aval.ndim else MIXED


def _keep_unless(parameter: str) -> Callable[[Any, int, int], int]:
    def rule(equation: Any, position: int, dimension: int) -> int:
        axes = equation.params[parameter]
        rank = equation.invars[position].aval.ndim
        return (
            MIXED
            if dimension in [axis % rank for axis in (axes if isinstance(axes, tuple) else [axes])]
            else _keep(equation, position, dimension)
        )

    return rule


def _remove(parameter: str) -> Callable[[Any, int, int], int]:
    def rule(equation: Any, position: int, dimension: int) -> int:
        axes = axes if isinstance(axes := equation.params[parameter], tuple) else (axes,)
        return MIXED if dimension in axes else dimension - sum(axis < dimension for axis in axes)

    return rule


def _reshape(equation: Any, position: int, dimension: int) -> int:
    before, after = _get_shapes(equation, position)
    start = math.prod(before[:dimension]), before[dimension]
    matches = (i for i, size in enumerate(after) if (math.prod(after[:i]), size) == start)
    return next(matches, MIXED) if equation.params["dimensions"] is None else MIXED


def _dot(equation: Any, position: int, dimension: int) -> int:
    contracted, batch = equation.params["dimension_numbers"]
    free = [[d for d in range(equation.invars[i].aval.ndim) if d not in (*contracted[i], *batch[i])] for i in (0, 1)]
    if dimension in batch[position]:
        return batch[position].index(dimension)
    return (
        len(batch[0]) + position * len(free[0]) + free[position].index(dimension)
        if dimension in free[position]
        else MIXED
    )


def _gather(equation: Any, position: int, dimension: int) -> int:
    numbers, (before, after) = equation.params["dimension_numbers"], _get_shapes(equation, position)
    batch = [d for d in range(len(after)) if d not in numbers.offset_dims]
    if position == 1:
        return batch[dimension] if dimension < len(batch) else MIXED
    if dimension in numbers.operand_batching_dims:
        return batch[numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(dimension)]]
    kept = [d for d in range(len(before)) if d not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)]
    is_whole = dimension in kept and equation.params["slice_sizes"][dimension] == before[dimension]
    return numbers.offset_dims[kept.index(dimension)] if is_whole else MIXED


def _scatter(equation: Any, position: int, dimension: int) -> int:
    numbers, (before, after) = equation.params["dimension_numbers"], _get_shapes(equation, position)
    if position == 0:
        return dimension
    if position == 2 and dimension in numbers.update_window_dims:
        windows = [
            d for d in range(len(after)) if d not in (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        ]
        target = windows[numbers.update_window_dims.index(dimension)]
        return target if before[dimension] == after[target] else MIXED
    index = dimension - (position == 2) * sum(d < dimension for d in numbers.update_window_dims)
    batching = numbers.scatter_indices_batching_dims
    return numbers.operand_batching_dims[batching.index(index)] if index in batching else MIXED


def _convolve(equation: Any, position: int, dimension: int) -> int:
    numbers = equation.params["dimension_numbers"]
    is_batch = position == 0 and dimension == numbers.lhs_spec[0] and equation.params["batch_group_count"] == 1
    return numbers.out_spec[0] if is_batch else MIXED


_RULES: dict[str, Callable[[Any, int, int], int]] = {
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "optimization_barrier"), _keep),
    **dict.fromkeys(
        ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"),
        _remove("axes"),
    ),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"), _keep_unless("axis")),
    **dict.fromkeys(("concatenate", "sort"), _keep_unless("dimension")),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), _scatter),
    **dict.fromkeys(("random_split", "random_fold_in", "random_seed", "random_wrap", "random_unwrap"), _keep_leading),
    "rev": _keep_unless("dimensions"),
    "squeeze": _remove("dimensions"),
    "unstack": _remove("axis"),
    "stack": lambda equation, _, dimension: dimension + (equation.params["axis"] <= dimension),
    "pad": lambda equation, _, dimension: MIXED if any(equation.params["padding_config"][dimension]) else dimension,
    "broadcast_in_dim": lambda equation, _, dimension: equation.params["broadcast_dimensions"][dimension],
    "transpose": lambda equation, _, dimension: equation.params["permutation"].index(dimension),
    "reshape": _reshape,
    "dot_general": _dot,
    "gather": _gather,
    "conv_general_dilated": _convolve,
}
