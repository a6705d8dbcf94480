"""Loops that are compiled without unrolling."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from gradice.core.checks import as_setting, check_callable
from gradice.core.errors import ArgumentError
from gradice.core.tracing.location import in_program
from gradice.language.control.scan import scan_in_program
from gradice.transforms.loops import StatefulLoop


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    discount: ArrayLike = 1.0,
) -> tuple[Any, Any]:
    """`jax.lax.scan` for bodies that read and write variables, and that sample and add costs inside a program.

    Each step sees the writes of the step before. In a program, a site in the body is drawn anew at each step, and a
    cost is summed over the steps.

    Args:
        body: `body(carry, x) -> (carry, y)`. The new carry has the structure, shapes and dtypes of the old one.
        init: The first carry, a pytree of arrays. A module in it is passed by reference, and `body` must return it.
        xs: A pytree of arrays of shape `(length, ...)`, or `None`. A module in it is a stack of layers to read.
        length: The number of steps, needed only if there are no `xs`.
        discount: Weighs the costs of step t by `discount` to the power t. It has a meaning only inside a program.

    Returns:
        The last carry, and the `y`s stacked to shape `(length, ...)`.
    """
    check_callable(body, "gd.scan")
    factor = _as_discount(discount)
    loop = StatefulLoop("gd.scan", body, init, xs)
    length = loop.infer_length(length)
    if in_program():
        return loop.run(lambda step, init, xs: scan_in_program(step, init, xs, length, factor, parts=loop.labels))
    return loop.run(functools.partial(jax.lax.scan, length=length))


def _as_discount(discount: Any) -> jax.Array | None:
    if isinstance(discount, numbers.Real) and discount == 1:
        return None
    discount = as_setting(discount, "gd.scan's discount", "from 0 to 1", lambda x: (x >= 0) & (x <= 1))
    if not in_program():
        raise ArgumentError(
            "discount weighs the costs of a program, and this gd.scan is outside one. "
            "Leave it out, or call the function through gd.expectation."
        )
    return discount
