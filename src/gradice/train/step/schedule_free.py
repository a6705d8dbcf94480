"""The two sets of weights of a schedule-free optimiser (Defazio et al. 2024).

Gradients are taken at y = b1·x + (1 − b1)·z, where z is in the optimiser's state. The model to evaluate is x.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

from gradice.transforms.optimizer import Optimizer
from gradice.variables.objects.variable import Variable, assign_all


class ScheduleFreeWeights:
    """Switches the weights between y and x. It does nothing for any other optimiser."""

    def __init__(self, *optimizers: Optimizer) -> None:
        self._entries = [entry for optimizer in optimizers for entry in _find_entries(optimizer)]
        self._saved: list[tuple[jax.Array, jax.Array]] = []  # y and x, while the variables store x

    def use_evaluation_weights(self) -> None:
        if self._entries and not self._saved:
            iterates = [(weight.value, z.value, b1.value) for weight, z, b1 in self._entries]
            self._saved = [(y, x) for (y, _, _), x in zip(iterates, _compute_averages(iterates), strict=True)]
            assign_all((weight, x) for (weight, _, _), (_, x) in zip(self._entries, self._saved, strict=True))

    def use_training_weights(self) -> None:
        """Restores y exactly, or recomputes it for a weight to which the user has assigned another x."""
        for (weight, z, b1), (y, x) in zip(self._entries, self._saved, strict=False):
            weight.assign(y if weight.value is x else _interpolate(weight.value, z.value, b1.value))
        self._saved = []

    @contextlib.contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """A block, during training, in which the variables store x."""
        self.use_evaluation_weights()
        try:
            yield
        finally:
            self.use_training_weights()


@jax.jit
def _compute_averages(iterates: list[tuple[jax.Array, jax.Array, jax.Array]]) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        return [((y - (1 - b1) * z) / b1).astype(y.dtype) for y, z, b1 in iterates]


def _interpolate(x: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return (b1 * x + (1 - b1) * z).astype(x.dtype)


def _find_entries(optimizer: Optimizer) -> Iterator[tuple[Variable, Variable, Variable]]:
    """The variables of y, z and b1, for each weight that a schedule-free transform updates."""
    state_type = getattr(sys.modules.get("optax.contrib"), "ScheduleFreeState", ())
    state = optimizer._treedef.unflatten(optimizer.state.values())
    nodes: list[Any] = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, (state_type, Variable)))
    for node in nodes:
        if not isinstance(node, Variable):
            for weight, z in zip(optimizer._weights, optimizer._params_treedef.flatten_up_to(node.z), strict=True):
                if isinstance(z, Variable):  # `optax.masked` leaves a placeholder for a weight that it skips
                    yield weight, z, node.b1
