"""Black boxes that keep state between calls.

JAX cannot see the state of a Python object, so a *token* represents it: an integer for each row, which every call takes
and returns. Its value is unused. It is the dependency path to a result from the arguments of earlier calls, and
it keeps JAX from moving a call out of a loop. In a program, `engine/lower/stateful.py` passes it from call to call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from gradice.core.errors import PlateError
from gradice.core.primitives.unmapped import forbid_mapping
from gradice.core.tracing.location import in_program
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.language.host.function import HostFunction


@dataclass(frozen=True, eq=False)
class StatefulFunction(HostFunction):
    """Its first operand and its first result are the token, whose shape is that of the rows.

    Attributes:
        owner: An object that a trainer queries for statistics and notifies on resuming, such as an `Environment`.
        rows: How many rows it must be called with, if that is known.
    """

    stateful = True
    owner: Any = None
    rows: int | None = None

    def __call__(self, *operands: Any) -> list[np.ndarray]:
        token = np.asarray(operands[0])
        return [token, *self.call_eagerly(operands[1:], token.shape)]

    def call_eagerly(self, operands: Sequence[Any], batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        self.check_rows(math.prod(batch))
        return super().call_eagerly(operands, batch)

    def check_rows(self, rows: int) -> None:
        if self.rows not in (None, rows):
            raise PlateError(
                f"{self.name} has {self.rows} rows, and is called for {rows}. "
                f"Call it in a program, inside `with gd.plate(name, {self.rows}):`."
            )
        if rows > 1 and not self.batched:
            raise PlateError(
                f"{self.name} is stateful and is called for {rows} rows, so one state would serve them all in turn. "
                "Pass batched=True, and keep a state for each row."
            )

    def bind(self, token: jax.Array, *operands: Any) -> list[jax.Array]:
        """The call, as compiled code makes it. The operands and the results have the token's rows in front."""
        results = [jax.ShapeDtypeStruct(token.shape + result.shape, result.dtype) for result in self.results]
        return io_callback(
            self, [jax.ShapeDtypeStruct(token.shape, token.dtype), *results], token, *operands, ordered=True
        )

    def run(self, token: jax.Array, *operands: Any) -> list[jax.Array]:
        """`bind`, which rejects the transforms under which the call would be made several times."""
        return self.bind(*forbid_mapping([token, *operands], self.name))


@dataclass(frozen=True, eq=False)
class CallStateful(Marker):
    """Its operands are those of `host`, without the token."""

    function = "blackbox"
    host: StatefulFunction

    def __str__(self) -> str:
        return self.host.name


def call_stateful(host: StatefulFunction, operands: Sequence[Any]) -> list[jax.Array]:
    if in_program():
        return bind_marker(CallStateful(host), operands, host.results)
    host.check_rows(1)
    return host.run(jnp.zeros((), jnp.uint32), *operands)[1:]
