"""Distributions of counts, which are right at a rate, count or probability of zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_constrained, as_key, as_real
from gradice.core.primitives.derivatives import limit_order
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.boundaries import BoundaryTerm, describe_zero_mass, make_certainty_term, make_zero_mass_term

_ALTERNATIVE = "another parameterization"


def _as_probs(probs: ArrayLike, family: str) -> jax.Array:
    return widen(as_constrained(probs, f"{family}'s probs", "in [0, 1]", lambda p: (p >= 0) & (p <= 1)))


def _multiply_log(count: jax.Array, x: jax.Array) -> jax.Array:
    """count · log x, which is zero with all its derivatives where the count is."""
    return count * jnp.log(jnp.where(count == 0, 1, x))


def _multiply_log_complement(count: jax.Array, p: jax.Array) -> jax.Array:
    """count · log(1 − p), likewise."""
    return count * jnp.log1p(-jnp.where(count == 0, 0, p))


class _Count(Distribution):
    """A sample has the shape of the batch. Integers and floats are both accepted as values."""

    def _get_parameter(self) -> jax.Array:
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the parameters."""
        return self._get_parameter().shape

    def _get_sample_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*arrays.as_shape(shape), *self.batch_shape)

    def _promote(self, value: ArrayLike) -> Any:
        return arrays.promote_arrays(as_real(value, f"The value of {self._name}.log_prob"), self._get_parameter())

    def _faults(self) -> dict[str, jax.Array]:
        return {"its parameters hold NaN": jnp.isnan(self._get_parameter()).any()}


class Poisson(_Count):
    """Independent Poisson counts. A sample holds integers.

    Args:
        rate: The mean, which may be zero.
    """

    def __init__(self, rate: ArrayLike) -> None:
        self.rate = widen(as_constrained(rate, "Poisson's rate", "at least 0", lambda rate: rate >= 0))

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws integers of shape `(*shape, *batch_shape)`."""
        return jax.random.poisson(as_key(key), self.rate, self._get_sample_shape(shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """value · log rate − rate − log value!, elementwise."""
        value, rate = self._promote(value)
        return jnp.where(value < 0, -jnp.inf, _multiply_log(value, rate) - rate - gammaln(value + 1))

    @property
    def mean(self) -> jax.Array:
        """`rate`."""
        return self.rate

    @property
    def mode(self) -> jax.Array:
        """`rate`, rounded down."""
        return jnp.floor(self.rate).astype(int)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, jax.dtypes.canonicalize_dtype(int))

    def _get_parameter(self) -> jax.Array:
        return self.rate

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        return [(describe_zero_mass("an entry of its rate is exactly 0", _ALTERNATIVE), make_zero_mass_term(self.rate))]


class Geometric(_Count):
    """The number of trials up to and including the first success, as in `jax.random.geometric`.

    Args:
        probs: The probability of a success, above zero.
    """

    def __init__(self, probs: ArrayLike) -> None:
        self.probs = widen(as_constrained(probs, "Geometric's probs", "in (0, 1]", lambda p: (p > 0) & (p <= 1)))

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws integers from 1 up, of shape `(*shape, *batch_shape)`."""
        return jax.random.geometric(as_key(key), self.probs, self._get_sample_shape(shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """(value − 1) · log(1 − p) + log p, elementwise."""
        value, probs = self._promote(value)
        return jnp.where(value < 1, -jnp.inf, _multiply_log_complement(value - 1, probs) + jnp.log(probs))

    @property
    def mean(self) -> jax.Array:
        """1 / `probs`."""
        return 1 / self.probs

    @property
    def mode(self) -> jax.Array:
        """Ones."""
        return jnp.ones(self.batch_shape, int)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, jax.dtypes.canonicalize_dtype(int))

    def _get_parameter(self) -> jax.Array:
        return self.probs

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        message = describe_zero_mass("an entry of its probs is exactly 1", _ALTERNATIVE)
        return [(message, make_zero_mass_term(1 - self.probs))]


class Binomial(_Count):
    """The number of successes in `count` trials. A sample holds floats, as that of `jax.random.binomial` does.

    Args:
        count: The number of trials, as integers or floats. It may be another sample, and must have no derivative.
        probs: The probability of a success.
    """

    def __init__(self, count: ArrayLike, probs: ArrayLike) -> None:
        message = "A derivative reached the count of a Binomial, which is an integer. Apply jnp.floor to it."
        count = limit_order(as_constrained(count, "Binomial's count", "at least 0", lambda n: n >= 0), 0, message)
        self.count, self.probs = jnp.broadcast_arrays(
            *arrays.promote_arrays(jnp.floor(count), _as_probs(probs, "Binomial"))
        )

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws whole numbers of shape `(*shape, *batch_shape)`."""
        return jax.random.binomial(as_key(key), self.count, self.probs, self._get_sample_shape(shape), self.probs.dtype)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """log C(count, value) + value · log p + (count − value) · log(1 − p), elementwise."""
        value, probs = self._promote(value)
        failures = jnp.subtract(*arrays.promote_arrays(self.count, value))
        coefficient = gammaln(value + failures + 1) - gammaln(value + 1) - gammaln(failures + 1)
        log_prob = coefficient + _multiply_log(value, probs) + _multiply_log_complement(failures, probs)
        return jnp.where((value < 0) | (failures < 0), -jnp.inf, log_prob)

    @property
    def mean(self) -> jax.Array:
        """`count` · `probs`."""
        return self.count * self.probs

    @property
    def mode(self) -> jax.Array:
        """The likeliest number of successes."""
        return jnp.minimum(jnp.floor((self.count + 1) * self.probs), self.count)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, self.probs.dtype)

    def _get_parameter(self) -> jax.Array:
        return self.probs

    def _faults(self) -> dict[str, jax.Array]:
        return {"its parameters hold NaN": jnp.isnan(self.probs + self.count).any()}

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        message = describe_zero_mass("an entry of its probs is exactly 0 or 1", _ALTERNATIVE)
        return [(message, make_certainty_term(self.probs, self.count > 0))]
