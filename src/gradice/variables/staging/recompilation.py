"""Detects a compiled function that is recreated for each call, as `gd.run(f)(x)` is in a loop.

Each function made in that way has its own cache, so each one compiles. They cannot share a cache: a trace contains the
values that `f` closed over, and making the function again is how a user asks for their present values.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import jax

from gradice.core.callers import find_frame_outside, get_module_name, warn_user

_REPEATS_TO_WARN = 5

# For the code that makes compiled functions, how often it has compiled each one. Only hashes are stored.
_counts: weakref.WeakKeyDictionary[CodeType, Counter[int]] = weakref.WeakKeyDictionary()


def make_recompilation_counter(
    function: Callable[..., Any], options: Hashable = None
) -> Callable[[Hashable], None] | None:
    """What a compiled form of `function`, which is being made now, calls when it first compiles.

    The result takes the types of the arguments. It warns, once, when one line of the user's code has compiled the same
    function several times with the same `options` and types. It is `None` if gradice itself is making the function.
    """
    frame, _ = find_frame_outside("gradice.programs", "gradice.transforms")
    if get_module_name(frame).startswith("gradice."):
        return None
    counts = _counts.setdefault(frame.f_code, Counter())
    call_site = frame.f_code.co_filename, frame.f_lasti, getattr(function, "__code__", type(function)), options
    name = getattr(function, "__name__", type(function).__name__)

    def count(types: Hashable) -> None:
        if isinstance(jax.device_put(0), jax.core.Tracer):  # it is part of a larger function, which compiles once
            return
        counts[key := hash((call_site, types))] += 1
        if counts[key] == _REPEATS_TO_WARN:
            warn_user(
                f"{name!r} is compiled again each time that this line runs, {_REPEATS_TO_WARN} times so far, because "
                "the function that wraps it is made anew. Make that once, outside the loop, as in "
                "`predict = gd.run(program)`, `loss = gd.expectation(program)` or `step = gd.jit(step)`, and pass "
                "whatever changes as an argument."
            )

    return count
