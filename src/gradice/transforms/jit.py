"""Compilation."""

import functools
from collections.abc import Callable
from typing import Any, overload

from gradice.core.checks import check_callable
from gradice.variables.staging.compilation import stage_function
from gradice.variables.staging.recompilation import make_recompilation_counter


@overload
def jit[**P, R](function: Callable[P, R], *, donate: bool = False) -> Callable[P, R]: ...
@overload
def jit[**P, R](*, donate: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(function: Callable[..., Any] | None = None, *, donate: bool = False) -> Callable[..., Any]:
    """`jax.jit` for functions that read and write variables, whether those come as arguments, closures or globals.

    Arrays and Python floats in the arguments are traced. Modules and variables are passed by reference. Other leaves,
    ints among them, are static, so each new value compiles again. So does a change to the attributes or the mode of a
    module that the function uses.

    Args:
        function: A function, a method or a module. It may return any pytree. Leave it out to get a decorator.
        donate: Whether to reuse the memory of the variables that it writes. That is faster, but it deletes their old
            arrays, including those in any `State` taken earlier.

    Returns:
        A function with the same arguments and result.

    Example:
        ```python
        @gd.jit
        def step(x, y):
            optimizer.update(gd.grad(loss)(model, x, y))
        ```
    """
    if function is None:
        return functools.partial(jit, donate=donate)
    check_callable(function, "gd.jit")
    return stage_function(function, donate=donate, on_first_compile=make_recompilation_counter(function))
