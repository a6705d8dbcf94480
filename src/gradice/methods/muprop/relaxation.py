"""Rules that extend JAX's primitives from integers and booleans to their means.

A *relaxed* integer or boolean is a float. A sample with a few classes, and what is computed from it alone, also has a
*table*: its value under each class, with that class's probability. A comparison or an index then takes the mean over
the table. No rule needs to be accurate for the gradient to be unbiased.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float, is_key
from gradice.core.primitives.derivatives import limit_p
from gradice.core.tracing import jaxprs
from gradice.engine.ir.steps import Op
from gradice.lifting.layout import COMPARISONS, ELEMENTWISE, RESHAPES

_ARITHMETIC = """add sub neg mul div max min abs clamp integer_pow square reduce_sum reduce_max reduce_min cumsum
dot_general slice concatenate pad split stack unstack tile"""

# The operands that hold data, where the others are indices.
_DATA_OPERANDS = dict.fromkeys([*_ARITHMETIC.split(), *RESHAPES], slice(None)) | {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_SCATTERS: dict[str, Callable[..., jax.Array]] = {"scatter": jax.lax.scatter, "scatter-add": jax.lax.scatter_add}

# By connective, its mean from those of its operands and of their product.
CONNECTIVES: dict[str, Callable[..., jax.Array]] = {
    "and": lambda a, b, both: both,
    "or": lambda a, b, both: a + b - both,
    "xor": lambda a, b, both: a + b - 2 * both,
}


def apply_connective(name: str, joint: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    return CONNECTIVES[name](a, b, joint(a, b))


# These take events to be independent.
_LOGICAL: dict[str, Callable[..., jax.Array]] = {
    **{name: functools.partial(apply_connective, name, jnp.multiply) for name in CONNECTIVES},
    "not": lambda a: 1 - a,
    "reduce_and": lambda a, axes: a.prod(axes),
    "reduce_or": lambda a, axes: 1 - (1 - a).prod(axes),
}
_IDENTITIES = ("floor", "ceil", "round", "copy", "convert_element_type", limit_p.name)
_MOVES = RESHAPES | {"slice"}
KEEPS_TABLE = ELEMENTWISE | _MOVES
COMBINES_TESTS = ("select_n", *CONNECTIVES)


class Table(NamedTuple):
    """A value under each class of one sample, and the probabilities of those. The classes are the last dimension."""

    values: Any
    probs: Any


def is_identity(op: Op) -> bool:
    """Whether the op changes a mean by no more than rounding."""
    return op.name in _IDENTITIES or op.traits.stops_gradient


def is_linear_in(op: Op, position: int, avals: Sequence[Any]) -> bool:
    """Whether the op is elementwise, and `apply_relaxed` gives its exact mean, given that of one operand."""
    before, after = avals[op.inputs[position]], avals[op.outputs[0]]
    if op.name == "select_n":
        return avals[op.inputs[0]].dtype == bool and (after.dtype == bool or is_float(after))
    return (op.name == "mul" and is_float(after)) or (op.name in ("not", "and", "or") and before.dtype == bool)


def find_relaxed_operands(op: Op, avals: Sequence[Any]) -> Sequence[int]:
    """The positions of the operands that `apply_relaxed` takes as floats. It is empty if the op has no rule."""
    positions, is_boolean = range(len(op.inputs)), [avals[slot].dtype == bool for slot in (*op.inputs, op.outputs[0])]
    if is_key(avals[op.outputs[0]]):
        return ()
    if is_identity(op):
        return positions if is_boolean[0] or not is_boolean[-1] else ()
    if op.name in _LOGICAL:
        return positions if is_boolean[0] else ()
    if op.name == "select_n" and is_boolean[0]:
        return positions
    return positions[_DATA_OPERANDS.get(op.name, slice(0))]


def apply_relaxed(op: Op, *operands: jax.Array) -> Sequence[jax.Array]:
    """The op's outputs as floats. The predicate of a `select_n` may be relaxed or not."""
    name, params = op.name, op.equation.params
    if is_identity(op):
        like: Any = op.equation.outvars[0].aval
        return [operands[0].astype(like.dtype if is_float(like) else float)]
    if name in _LOGICAL:
        return [_LOGICAL[name](*operands, *([params["axes"]] if "axes" in params else []))]
    if name == "select_n" and is_float(operands[0]):
        share, if_false, if_true = operands
        return [if_false + share.astype(if_true.dtype) * (if_true - if_false)]
    if name in _SCATTERS:  # the equation's own combiner has the original type
        return [_SCATTERS[name](*operands, params["dimension_numbers"], mode=params["mode"])]
    untyped = {key: None for key in ("preferred_element_type", "out_dtype") if key in params}
    is_retyped = not is_float(op.equation.outvars[0].aval)
    return jaxprs.apply_equation(op.equation.replace(params=params | untyped) if is_retyped else op.equation, *operands)


def round_relaxed(dtype: Any, x: jax.Array) -> jax.Array:
    """The integer or boolean that is nearest to `x`."""
    return x > 0.5 if jnp.issubdtype(dtype, jnp.bool_) else jnp.round(x).astype(dtype)


def find_table_operands(op: Op, avals: Sequence[Any]) -> Sequence[int]:
    """The positions of the operands whose tables give the mean of the output."""
    is_test = op.name in (*COMPARISONS, "eq", "ne", "convert_element_type") and avals[op.outputs[0]].dtype == bool
    is_indexed = op.name in ("gather", "dynamic_slice", "select_n") and not is_key(avals[op.outputs[0]])
    relaxed = find_relaxed_operands(op, avals)
    return [i for i in range(len(op.inputs)) if i not in relaxed] if is_test or is_indexed else ()


def map_table(op: Op, *operands: Any) -> Table:
    """The table of an op that is elementwise or only moves entries. Each operand is an array or a `Table`."""
    values = _apply_to_classes(lambda *xs: jaxprs.apply_equation(op.equation, *xs)[0], operands)
    probs = next(x.probs for x in operands if isinstance(x, Table))
    if op.name in _MOVES:
        return Table(values, jax.vmap(lambda x: jaxprs.apply_equation(op.equation, x)[0], -1, -1)(probs))
    return Table(values, jnp.broadcast_to(probs, values.shape))


def average_table(op: Op, *operands: Any) -> Sequence[jax.Array]:
    """The mean of the table of an elementwise op. None of its operands is relaxed."""
    values, probs = map_table(op, *operands)
    return [(probs * values).sum(-1).astype(values.dtype if is_float(values) else float)]


def average_over_index(op: Op, *operands: Any) -> Sequence[jax.Array]:
    """The mean of the output of an op whose index is a `Table`, and whose data is relaxed."""
    values = _apply_to_classes(lambda *xs: apply_relaxed(op, *xs)[0], operands)
    probs = next(x.probs for x in operands if isinstance(x, Table))
    if op.name == "gather":
        probs = jnp.expand_dims(probs[..., 0, :], op.equation.params["dimension_numbers"].offset_dims)
    return [(values * jnp.broadcast_to(probs.astype(values.dtype), values.shape)).sum(-1)]


def _apply_to_classes(function: Callable[..., jax.Array], operands: Sequence[Any]) -> jax.Array:
    in_axes = [-1 if isinstance(x, Table) else None for x in operands]
    return jax.vmap(function, in_axes, -1)(*(x.values if isinstance(x, Table) else x for x in operands))
