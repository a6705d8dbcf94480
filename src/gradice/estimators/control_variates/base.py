"""What REBAR, RELAX and LAX share: the score gradient with a learned control variate.

Each is g = f · ∇log p + h, where h has mean zero whatever the control variate is. The sample's score gives the first
term and the correction adds h. The control variate is fitted to lower g², and with it the variance.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_float, widen
from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import hold, infinitesimal
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, as_one_number, as_plate
from gradice.estimators.draws import Downstream, Draws
from gradice.variables.objects.module import Module, is_stateful, unwrap_variables
from gradice.variables.objects.variable import StateVar, TrainVar


def attach_gradient(parameters: Any, h: Any) -> jax.Array:
    """Zero, whose gradient in `parameters` is `h`, and in nothing else."""
    terms = jax.tree.map(
        lambda theta, h: jnp.multiply(*promote_arrays(widen(infinitesimal(theta)), h)).sum(), parameters, hold(h)
    )
    return _sum_leaves(terms)


def compute_squared_gradient(f: jax.Array, score: Any, h: Any) -> jax.Array:
    """‖f · score + h‖²."""
    terms = jax.tree.map(lambda score, h: jnp.square(hold(f).astype(h.dtype) * score + h).sum(), score, h)
    return _sum_leaves(terms)


def _sum_leaves(terms: Any) -> jax.Array:
    """The sum of a pytree of scalars, whose dtypes may differ."""
    return jnp.asarray(sum(promote_arrays(jnp.asarray(0.0), *jax.tree.leaves(terms))))


def _as_variable(leaf: Any) -> Any:
    """A module treats a bare array as a constant, so those of a control from another library become variables."""
    if not isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    return TrainVar(leaf) if is_float(leaf) else StateVar(leaf)


class Controlled(Estimator, Module):
    """An estimator whose control variate is a network. Its samples' extras are ∇log p and h."""

    mixable = True
    needs_costs = True

    def __init__(self, control: Callable[[jax.Array], ArrayLike], k: int = 1, *, plate: str = "samples") -> None:
        if not callable(control) or isinstance(control, type):
            raise ArgumentError(
                f"{type(self).__name__}'s control must be a network or a function that maps an array shaped like a "
                f"sample to a scalar, not {control!r}."
            )
        self.control = jax.tree.map(_as_variable, control, is_leaf=is_stateful)
        self.k = as_k(self, k)
        self.plate = as_plate(self, plate)

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array:
        return attach_gradient(self._get_parameters(distribution), draws.extras[1])

    def fit(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array:
        return compute_squared_gradient(costs.value, *draws.extras)

    def _get_parameters(self, distribution: Distribution) -> Any:
        """θ, in which the gradients are taken."""
        raise NotImplementedError

    def _evaluate_control(self, x: jax.Array) -> jax.Array:
        control = unwrap_variables(self.control)
        return widen(as_one_number(control(x), f"The output of {type(self).__name__}'s control"))
