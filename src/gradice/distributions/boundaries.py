"""Parameter values at which a score omits a part of the derivative.

A score differentiates the probability of the outcomes that are sampled. It omits the probability mass that moves to an
outcome of probability zero, or across an end of the support. That is harmless if the mass does not move, which depends
on how the parameters were computed. So a distribution only lists these terms, and the engine differentiates them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen

# A probability that only rounds to 0 or 1 has a derivative of a few rounding errors.
_ROUNDING_ERROR_COUNT = 128


class BoundaryTerm(NamedTuple):
    """A function of a distribution's parameters that must have a derivative of zero for a score to be unbiased.

    Attributes:
        value: Floats of any shape, such as the probabilities of outcomes.
        active: Booleans of that shape, which select the entries that are on the boundary.
        tolerance: The largest derivative of one entry that counts as zero.
    """

    value: jax.Array
    active: jax.Array
    tolerance: float


def make_zero_mass_term(mass: ArrayLike, where: ArrayLike = True) -> BoundaryTerm:
    """The term for those entries of `mass`, a probability or a rate, that are exactly zero and selected by `where`."""
    mass = jnp.asarray(mass)
    tolerance = min(_ROUNDING_ERROR_COUNT * float(jnp.finfo(jnp.result_type(mass, 0.0)).eps), 0.25)
    mass, where = jnp.broadcast_arrays(widen(mass), where)
    return BoundaryTerm(mass, (mass == 0) & where, tolerance)


def make_certainty_term(probs: ArrayLike, where: ArrayLike = True) -> BoundaryTerm:
    """The term for those entries of `probs` that are exactly 0 or 1."""
    probs = jnp.asarray(probs)
    return make_zero_mass_term(jnp.where(jax.lax.stop_gradient(probs) > 0.5, 1 - probs, probs), where)


def describe_zero_mass(condition: str, alternative: str = "gd.Enumerate") -> str:
    """The message of a runtime check for an outcome of probability zero. `condition` names the parameter's value."""
    return (
        f"{condition} and has a nonzero derivative. The estimator never samples an outcome of probability zero, so it "
        f"would omit that derivative. Use {alternative} at this site, or keep the parameter off the boundary, as a "
        "logit or a logarithm does"
    )
