"""Vectorisation."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from gradice.core.checks import check_callable
from gradice.transforms.mapping import MappedCall


def vmap(
    function: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable = "gradice_vmap",
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """`jax.vmap` for functions that read and write variables.

    Only arrays are mapped. Every row sees the same modules and variables, whatever `in_axes` says of them. Each row has
    its own stream from a `RandomState` and from `gd.key()`. The rows' writes to a variable are combined by its
    `reduce`. Inside a program, use `gd.plate` for code that samples.

    Args:
        function: A function of one row.
        in_axes: The axis to map, or `None` to share: one for all positional arguments, or a tuple with one for each,
            or a deeper pytree prefix. Keyword arguments are mapped along axis 0.
        out_axes: Where the mapped axis goes in the outputs.
        axis_name: The name that collectives such as `jax.lax.pmean` take.
        axis_size: The number of rows, needed only if no argument is mapped.

    Returns:
        A function whose mapped arguments and outputs have one more axis.
    """
    check_callable(function, "gd.vmap")

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = MappedCall(function, args, kwargs, in_axes, axis_name)
        axes = tuple(call.axes) or None
        output, written = jax.vmap(call, axes, (out_axes, 0), axis_name=axis_name, axis_size=axis_size)(*call.arrays)
        call.commit(written)
        return output

    return mapped
