"""Python functions that compiled code calls, and how to find them in a jaxpr."""

from collections.abc import Iterator
from typing import Any

from gradice.core.tracing.jaxprs import Equation, get_bodies


class HostCall:
    """The callable that a black box hands to `jax.pure_callback` or `io_callback`.

    Attributes:
        name: What messages call it.
        stateful: Whether each call changes something, so that it must be made exactly once.
        owner: The object that it acts on, such as an environment, or `None`.
    """

    name: str
    stateful: bool = False
    owner: Any = None


def find_host_calls(equation: Equation) -> Iterator[HostCall]:
    """The black boxes that an equation calls, at any depth."""
    function = getattr(equation.params.get("callback"), "callback_func", None)
    if isinstance(function, HostCall):
        yield function
    for body in get_bodies(equation):
        for inner in body.eqns:
            yield from find_host_calls(inner)
