"""The bindings that have no estimator: a plain sample, the mode, and a substituted value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_real
from gradice.core.errors import ArgumentError, PlateError
from gradice.core.primitives.derivatives import limit_order
from gradice.distributions.base import Distribution
from gradice.distributions.reparameterization import guard_discontinuous_parameters
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.statements import AbstractSite, Mode
from gradice.engine.passes.analysis import Analysis


def sample_without_estimator(step: AbstractSite, key: jax.Array, distribution: Distribution) -> jax.Array:
    """The mode or one sample. A sample has no score, so it rejects derivatives unless it carries them itself."""
    if isinstance(step.binding, Mode):
        return jnp.asarray(distribution.mode)
    if distribution.reparameterised:
        return guard_discontinuous_parameters(distribution).sample(key)
    message = (
        f"gd.run was differentiated through the sample at site {step.name!r}, which would ignore it. "
        "Differentiate gd.expectation(program), or apply jax.lax.stop_gradient to the arguments of the run."
    )
    return limit_order(distribution, 0, message).sample(key)


def emit_substitute(builder: Builder, analysis: Analysis, step: AbstractSite, value: Any, like: Any) -> Slot:
    """Emits the given `value` of a site whose samples have the type `like`. `analysis` is of the abstract program."""
    axes = sorted(analysis[step.outputs[0]].axes, key=lambda axis: axis.order)
    full = (*(axis.size for axis in axes), *like.shape)
    array = as_real(value, f"The value given for site {step.name!r}")
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating):
        raise ArgumentError(f"Site {step.name!r} draws {like.dtype}, but its given value is {array.dtype}.")
    if array.shape not in (like.shape, full):
        raise PlateError(
            f"The value given for site {step.name!r} has shape {array.shape}. It must be {like.shape} for all rows "
            f"and steps alike, or {full} over {axes}."
        )
    return functools.reduce(builder.split, axes, builder.add_constant(jnp.broadcast_to(array.astype(like.dtype), full)))
