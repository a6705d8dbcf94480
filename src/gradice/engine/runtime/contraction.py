"""Sums a product of factors over axes, one axis at a time, reusing every partial sum (variable elimination)."""

import functools
import math
import operator
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from gradice.engine.ir.axes import Axis
from gradice.engine.passes.analysis import check_size
from gradice.engine.runtime.tensors import Tensor, map_pointwise


class Contraction:
    """Costs along a chain share their ancestors' factors, and so their partial sums: the chain takes linear work.

    On boolean factors, product and sum are "and" and "or".
    """

    def __init__(self, max_samples: int) -> None:
        self._max_samples = max_samples
        self._sums: dict[tuple[Axis | None, tuple[Tensor, ...]], Tensor] = {}

    def __call__(self, factors: Sequence[Tensor], keep: Collection[Axis] = (), last: Collection[Axis] = ()) -> Tensor:
        """Σ Π factors, over all their axes but `keep`. Those of `last` go last, as other calls lack them."""
        holders: dict[Axis, list[Tensor]] = {}
        for factor in factors:
            for axis in factor.axes:
                holders.setdefault(axis, []).append(factor)

        def priority(axis: Axis) -> tuple[bool, int, int]:
            return axis in last, len({other for factor in holders[axis] for other in factor.axes}), axis.order

        remaining = dict.fromkeys(factors)
        for axis in sorted((axis for axis in holders if axis not in keep), key=priority):
            bucket = tuple(factor for factor in holders[axis] if factor in remaining)
            result = self._sum(bucket, axis)
            for factor in bucket:
                del remaining[factor]
            remaining[result] = None
            for other in result.axes:
                holders[other].append(result)
        return self._sum(tuple(remaining), None)

    def _sum(self, factors: tuple[Tensor, ...], axis: Axis | None) -> Tensor:
        if (axis, factors) not in self._sums:
            check_size({axis for factor in factors for axis in factor.axes}, self._max_samples)
            ordered = sorted(factors, key=lambda factor: math.prod(axis.size for axis in factor.axes))
            product = functools.reduce(functools.partial(map_pointwise, operator.mul), ordered)
            combine = jnp.any if jnp.result_type(product.array) == jnp.bool_ else jnp.sum
            self._sums[axis, factors] = product.reduce([] if axis is None else [axis], combine)
        return self._sums[axis, factors]
