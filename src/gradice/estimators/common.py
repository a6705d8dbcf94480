"""What several estimators share."""

from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.checks import as_count, as_floats, as_scalar, as_setting
from gradice.core.errors import ArgumentError, EstimatorError
from gradice.core.primitives.derivatives import box, hold, limit_order
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.distributions.foreign.wrappers import Distrax, NumPyro
from gradice.estimators.base import Estimator

# An estimator is constructed before its distribution is known, so this hint cannot be specific to one.
ANY_K_HINT = "These take any k from 1 up: Score, Importance, Pathwise, RELAX, LAX and the biased relaxations."


def as_k(estimator: Estimator, k: Any, minimum: int = 1) -> int:
    """`k` as a number of samples."""
    try:
        return as_count(k, f"{type(estimator).__name__}'s k", minimum)
    except ArgumentError as error:
        raise EstimatorError(f"{error} {ANY_K_HINT}") from None


def as_plate(estimator: Estimator, plate: Any) -> str:
    """`plate` as the name of a shared sample plate."""
    if not isinstance(plate, str) or not plate:
        raise ArgumentError(f'{type(estimator).__name__}\'s plate must be a name, such as "samples", not {plate!r}.')
    return plate


def as_one_number(value: Any, what: str) -> jax.Array:
    """`value` as a scalar float. Unlike a cost it may have the shape `(1,)`, which a critic's last layer gives."""
    array = as_floats(value, what)
    return as_scalar(array.reshape(()) if array.size == 1 else array, what)


def as_temperature(estimator: Estimator, temperature: Any) -> jax.Array:
    """`temperature` as a positive scalar."""
    what = f"{type(estimator).__name__}'s temperature"
    return as_setting(temperature, what, "positive", lambda t: t > 0)


def log_prob(distribution: Distribution, value: jax.Array) -> jax.Array:
    """The score of one sample: its log-probability, summed over the batch in float32 at least."""
    return guard_support(distribution, widen(distribution._sampled_log_prob(value)).sum())


def guard_support(distribution: Distribution, total: jax.Array) -> jax.Array:
    """`total`, whose derivative is an error if it reaches an array of `distribution` whose effect a score omits."""
    for message, arrays in distribution._unscored().items():
        for array in limit_order(arrays, 0, message):
            total += 0 * jnp.nan_to_num(array, posinf=0, neginf=0).sum().astype(total.dtype)
    return total


def check_own_sample(distribution: Distribution, value: jax.Array) -> dict[str, jax.Array]:
    """A runtime check that another library's continuous distribution has a `log_prob` at its own sample `value`."""
    if not (isinstance(distribution, Distrax | NumPyro) and distribution.reparameterised):
        return {}
    distribution, value = jax.lax.stop_gradient((distribution, value))
    message = (
        "its log_prob is NaN at its own sample, as when a tanh rounds to 1. Use gd.Pathwise at this site, or sample "
        "the base distribution and apply the transform in the program"
    )
    return {message: jnp.isnan(distribution._sampled_log_prob(value)).any()}


def compute_scores(distribution: Distribution, values: jax.Array) -> jax.Array:
    """The scores `(k,)` of k samples."""
    return jax.vmap(lambda value: log_prob(distribution, value))(values)


def subtract_baseline(scores: jax.Array | None, baseline: jax.Array) -> jax.Array | None:
    """(1 − box(s)) · b: zero, with derivatives of mean zero at every order if b does not depend on the sample."""
    return None if scores is None else jnp.multiply(*promote_arrays(1 - box(scores), jnp.asarray(hold(baseline))))
