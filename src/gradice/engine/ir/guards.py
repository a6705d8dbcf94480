"""Guards define what happens when a derivative arrives at an op. None of them changes a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.primitives.derivatives import limit_order
from gradice.core.tracing import jaxprs
from gradice.engine.ir.steps import Op


class DerivativeGuard:
    def apply(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        """The op's outputs, computed under this guard."""
        raise NotImplementedError


@dataclass(frozen=True)
class RejectDerivative(DerivativeGuard):
    """Raises an `EstimatorError` when a derivative arrives at an operand. `errors` has its message, by position."""

    errors: Mapping[int, str]

    def apply(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        watched = list(inputs)
        for position, message in self.errors.items():
            watched[position] = limit_order(watched[position], 0, message)
        return jaxprs.apply_equation(op.equation, *watched)


@dataclass(frozen=True)
class StopDerivative(DerivativeGuard):
    """Replaces an identity that rejects derivatives by `stop_gradient`, because no cost needs them."""

    def apply(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        return jax.lax.stop_gradient(inputs)


Guards = Mapping[Op, DerivativeGuard]
