"""Takes JAX's own loops apart, so that they can be built again around other bodies."""

from typing import Any, NamedTuple

from gradice.core.tracing import jaxprs


class ScanParts(NamedTuple):
    """A `scan` equation, whose operands are `constants` arrays, then `carried` ones, and then the scanned ones."""

    body: Any
    constants: int
    carried: int
    length: int
    reverse: bool


def decompose_scan(equation: jaxprs.Equation) -> ScanParts:
    """Finds the operands' roles from their types, as the parameters that give them change between releases of JAX."""
    (body,) = jaxprs.get_bodies(equation)

    def count_stacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim != b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = len(body.outvars) - count_stacked(equation.outvars, body.outvars)
    constants = len(body.invars) - carried - count_stacked(equation.invars, body.invars)
    return ScanParts(body, constants, carried, equation.params["length"], equation.params["reverse"])
