"""What single equations do to a weight W + AᵀB that is held as its three parts.

Each rule takes an equation and its operands, and gives the outputs, or `None` if the sum must be built first. W is the
same for all members of a population, so whatever a rule does to it alone is done once.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradice.core.primitives.derivatives import limit_p
from gradice.core.tracing import jaxprs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The array `(base + (left * right).sum(0)).reshape(shape)`.

    Each factor has a leading axis for the rank, and then the axes of `base`. Each of those *belongs* to one factor, and
    has size 1 in the other.

    Attributes:
        shape: That of `base`, unless a reshape has mixed the axes of the two factors. A later one may undo that.
        name: What a note calls the weight.
    """

    base: Any
    left: Any
    right: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    name: str = field(metadata={"static": True})

    @property
    def factors(self) -> tuple[Any, Any]:
        return self.left, self.right

    @property
    def is_mixed(self) -> bool:
        return self.shape != self.base.shape

    def map_factors(self, base: jax.Array, change: Callable[[jax.Array], jax.Array]) -> "LowRank":
        """The weight with a new base, and with `change` applied to each of the r terms of both factors."""
        return LowRank(base, jax.vmap(change)(self.left), jax.vmap(change)(self.right), base.shape, self.name)

    def materialize(self) -> jax.Array:
        step = (self.left * self.right).sum(0)
        return (self.base.astype(step.dtype) + step).astype(self.base.dtype).reshape(self.shape)


Rule = Callable[..., Sequence[Any] | None]


def apply_rule(equation: jaxprs.Equation, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The outputs of an equation that has a `LowRank` among its operands, or `None` if no rule applies."""
    rule = _RULES.get(equation.primitive.name)
    mixed = any(isinstance(x, LowRank) and x.is_mixed for x in operands)
    if rule is None or (mixed and rule not in (_reshape, _cast)):
        return None
    return rule(equation, *operands)


def materialize_if_vector(weight: LowRank) -> Any:
    """A part of a weight. If it is a single row or column, it is no larger than its factors, and so is built."""
    return weight.materialize() if any(factor.size <= len(factor) for factor in weight.factors) else weight


def _apply_to_base(equation: jaxprs.Equation, weight: LowRank, *rest: Any) -> jax.Array:
    return jaxprs.apply_equation(equation, weight.base, *rest)[0]


def _cast(equation: jaxprs.Equation, weight: LowRank) -> Sequence[Any] | None:
    """A cast or an identity. The factors keep their precision, and carry no derivative to stop."""
    if not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):  # type: ignore[attr-defined]
        return None
    return [dataclasses.replace(weight, base=_apply_to_base(equation, weight))]


def _transpose(equation: jaxprs.Equation, weight: LowRank) -> Sequence[Any]:
    return [weight.map_factors(_apply_to_base(equation, weight), lambda x: x.transpose(equation.params["permutation"]))]


def _reshape(equation: jaxprs.Equation, weight: LowRank) -> Sequence[Any] | None:
    """Any equation that keeps the entries and their order, such as `squeeze`."""
    shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    reorders = equation.primitive.name == "reshape" and equation.params["dimensions"] is not None
    if reorders or math.prod(shape) != weight.base.size:
        return None
    if (in_left := _assign_axes(weight, shape)) is None:
        return [dataclasses.replace(weight, shape=shape)]
    left = weight.left.reshape(-1, *(n if own else 1 for n, own in zip(shape, in_left, strict=True)))
    right = weight.right.reshape(-1, *(1 if own else n for n, own in zip(shape, in_left, strict=True)))
    return [LowRank(weight.base.reshape(shape), left, right, shape, weight.name)]


def _assign_axes(weight: LowRank, shape: tuple[int, ...]) -> list[bool] | None:
    """For each axis of a new shape, whether it belongs to the left factor. `None` if some axis would span both."""
    axes = [(n, own > 1) for n, own in zip(weight.base.shape, weight.left.shape[1:], strict=True) if n > 1]
    runs = ((own, math.prod(n for n, _ in run)) for own, run in itertools.groupby(axes, lambda axis: axis[1]))
    result, own, remaining = [], True, 1
    for size in shape:
        if size > 1 and remaining == 1:
            own, remaining = next(runs)
        if remaining % size:
            return None
        remaining //= size
        result.append(own)
    return result


def _slice_weight(
    weight: LowRank, starts: Sequence[int], ends: Sequence[int], strides: Sequence[int] | None = None
) -> LowRank:
    index = list(map(slice, starts, ends, strides or [1] * len(starts)))

    def part(factor: jax.Array) -> jax.Array:
        return factor[tuple(own if n > 1 else slice(None) for own, n in zip(index, factor.shape, strict=True))]

    return weight.map_factors(lax.slice(weight.base, starts, ends, strides), part)


def _slice(equation: jaxprs.Equation, weight: LowRank) -> Sequence[Any]:
    bounds = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return [materialize_if_vector(_slice_weight(weight, *bounds))]


def _split(equation: jaxprs.Equation, weight: LowRank) -> Sequence[Any]:
    """`split`, and `unstack`, which also drops the axis."""
    axis, shape, parts = equation.params["axis"], weight.shape, []
    sizes = equation.params.get("sizes", [1] * shape[axis])
    for start, end in itertools.pairwise([0, *itertools.accumulate(map(int, sizes))]):
        starts = [start if i == axis else 0 for i in range(len(shape))]
        part = _slice_weight(weight, starts, [*shape[:axis], end, *shape[axis + 1 :]])
        if "sizes" not in equation.params:
            part = part.map_factors(part.base.squeeze(axis), lambda x: x.squeeze(axis))
        parts.append(materialize_if_vector(part))
    return parts


def _dynamic_slice(equation: jaxprs.Equation, weight: LowRank, *starts: jax.Array) -> Sequence[Any]:
    def part(factor: jax.Array) -> jax.Array:
        own = [start if n > 1 else np.zeros((), start.dtype) for start, n in zip(starts, factor.shape, strict=True)]
        sizes = list(map(min, equation.params["slice_sizes"], factor.shape))
        return lax.dynamic_slice(factor, own, sizes, allow_negative_indices=False)

    return [materialize_if_vector(weight.map_factors(_apply_to_base(equation, weight, *starts), part))]


def _gather(equation: jaxprs.Equation, weight: LowRank, indices: jax.Array) -> Sequence[Any] | None:
    """A look-up of rows or of layers, which indexes the axes of one factor and takes all of the other."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    cut = {*numbers.start_index_map, *(i for i, n in enumerate(weight.shape) if sizes[i] != n)}
    whole, indexed = sorted(weight.factors, key=lambda factor: any(factor.shape[1 + i] > 1 for i in cut))
    if numbers.operand_batching_dims or any(whole.shape[1 + i] > 1 for i in cut):
        return None
    base, own_sizes = _apply_to_base(equation, weight, indices), tuple(map(min, sizes, indexed.shape[1:]))
    # An index that is out of bounds gives the base its fill value, so the step must add nothing to that.
    rows = jax.vmap(lambda x: lax.gather(x, indices, numbers, own_sizes, mode=equation.params["mode"], fill_value=0))
    retained = iter(n for i, n in enumerate(whole.shape[1:]) if i not in numbers.collapsed_slice_dims)
    whole = whole.reshape(len(whole), *(next(retained) if i in numbers.offset_dims else 1 for i in range(base.ndim)))
    result = LowRank(base, rows(indexed), whole, base.shape, weight.name)
    return [result.materialize() if math.prod(own_sizes) == 1 else materialize_if_vector(result)]


def _dot_general(equation: jaxprs.Equation, lhs: Any, rhs: Any) -> Sequence[Any] | None:
    """x(W + AᵀB) = xW + (xAᵀ)B, for any contraction and with the weight on either side."""
    on_right = isinstance(rhs, LowRank)
    weight, x = (rhs, lhs) if on_right else (lhs, rhs)
    if isinstance(x, LowRank) or jnp.iscomplexobj(x):
        return None
    (shared,) = jaxprs.apply_equation(equation, *((x, weight.base) if on_right else (weight.base, x)))

    *inputs, output = _make_subscripts(equation.params["dimension_numbers"], len(lhs.shape), len(rhs.shape))
    of_x, of_weight = inputs if on_right else reversed(inputs)
    summed = [i for i, label in enumerate(of_weight) if label not in output]
    first, second = sorted(weight.factors, key=lambda factor: -math.prod(factor.shape[1 + i] for i in summed))
    rank = len(of_x) + len(of_weight)  # a label that no axis has
    of_second = [rank, *(label for label, n in zip(of_weight, second.shape[1:], strict=True) if n > 1)]
    of_first = [rank, *(label for label in of_weight if label not in of_second)]
    of_inner = [label for label in dict.fromkeys([*of_x, *of_first]) if label in output or label in of_second]

    def squeezed(factor: jax.Array, labels: list[int]) -> jax.Array:
        return factor.squeeze([1 + i for i, label in enumerate(of_weight) if label not in labels])

    precision = equation.params["precision"]
    inner = jnp.einsum(x.astype(first.dtype), of_x, squeezed(first, of_first), of_first, of_inner, precision=precision)
    step = jnp.einsum(inner, of_inner, squeezed(second, of_second), of_second, output, precision=precision)
    wide = jnp.promote_types(shared.dtype, step.dtype)
    return [(shared.astype(wide) + step.astype(wide)).astype(shared.dtype)]


def _make_subscripts(dimension_numbers: Any, lhs_ndim: int, rhs_ndim: int) -> tuple[list[int], list[int], list[int]]:
    """A `dot_general` as an `einsum`: the labels of the axes of its two operands and of its result."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    paired = dict(zip([*rhs_summed, *rhs_batch], [*lhs_summed, *lhs_batch], strict=True))
    lhs, rhs = list(range(lhs_ndim)), [paired.get(i, lhs_ndim + i) for i in range(rhs_ndim)]
    return lhs, rhs, [*lhs_batch, *(label for label in (*lhs, *rhs) if label not in paired.values())]


# Each key is a list of names. Some exist in only some versions of JAX.
_GROUPS: dict[str, Rule] = {
    f"convert_element_type copy name stop_gradient {limit_p.name}": _cast,
    "reshape squeeze broadcast_in_dim": _reshape,
    "split unstack": _split,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "dot_general": _dot_general,
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
