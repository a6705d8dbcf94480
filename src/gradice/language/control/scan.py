"""`gd.scan` and `gd.while_loop` inside a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.arrays import widen
from gradice.core.tracing import jaxprs
from gradice.core.tracing.markers import Marker, bind_marker


@dataclass(frozen=True, eq=False)
class Scan(Marker):
    """Its operands are the discount if `discounted`, the body's constants, the carry, and the scanned arrays."""

    function = "scan"
    body: Any
    length: int
    carried: int
    scanned: int
    discounted: bool
    halts: bool  # whether the first carry is a boolean, and no step changes anything once it is false
    parts: tuple[str, ...]  # the name of each array of the carry in messages


@dataclass(frozen=True, eq=False)
class Overrun(Marker):
    """Its operand says whether a loop had not finished when it ran out of steps."""

    function = "while_loop"
    message: str


def mark_overrun(is_unfinished: jax.Array, message: str) -> None:
    bind_marker(Overrun(message), [is_unfinished])


def scan_in_program(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    length: int,
    discount: Any,
    *,
    halts: bool = False,
    parts: Sequence[str] = (),
) -> Any:
    """`jax.lax.scan` for a `step` that may hold statements, and that keeps the types of its carry."""
    columns = jax.tree.leaves(xs)
    x = jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), xs)
    body, (carry, y) = jax.make_jaxpr(step, return_shape=True)(init, x)
    treedef = jax.tree.structure((carry, y))
    if not jaxprs.has_statements(body):  # a plain loop stays plain, so the program may differentiate or vmap it
        run = jaxprs.as_function(body)
        return jax.lax.scan(lambda *args: jax.tree.unflatten(treedef, run(*jax.tree.leaves(args))), init, xs, length)

    discounts = [] if discount is None else [widen(discount)]
    carried = jax.tree.leaves(init)
    stacked = [jax.ShapeDtypeStruct((length, *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(y)]
    marker = Scan(
        body.jaxpr,
        length,
        len(carried),
        len(columns),
        bool(discounts),
        halts,
        tuple(parts) or ("the state",) * len(carried),
    )
    results = [*jax.tree.leaves(carry), *stacked]
    return jax.tree.unflatten(treedef, bind_marker(marker, [*discounts, *body.consts, *carried, *columns], results))
