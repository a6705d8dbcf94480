"""The standard distributions of `jax.random`'s continuous samplers, and the mass of an interval under each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, gammaln

type _Function = Callable[[jax.Array], jax.Array]


class Law(NamedTuple):
    """A distribution on (`low`, `high`), whose functions hold inside that interval.

    Attributes:
        log_density: Up to a constant. It takes a sample, and then the sampler's parameters, if it has any.
        log_cdf: `None` if there is no closed form.
        log_sf: The logarithm of 1 − cdf. `None` means that the distribution is symmetric about zero.
        median: Or any other point in the middle.
    """

    log_density: Callable[..., jax.Array]
    log_cdf: _Function | None
    log_sf: _Function | None = None
    low: float = -math.inf
    high: float = math.inf
    median: float = 0.0

    def compute_log_tail(self, x: jax.Array, is_upper: jax.Array) -> jax.Array:
        """The log-probability of lying above `x` where `is_upper`, and otherwise below it."""
        assert self.log_cdf is not None
        if self.log_sf is None:
            return self.log_cdf(jnp.where(is_upper, -x, x))
        return jnp.where(is_upper, self.log_sf(x), self.log_cdf(x))

    def compute_log_mass(self, low: jax.Array, has_low: jax.Array, high: jax.Array, has_high: jax.Array) -> jax.Array:
        """Of an interval that may lack either end. It subtracts within the nearer tail, so that nothing cancels."""
        is_upper = has_low & (~has_high | (low > self.median))
        near = self.compute_log_tail(jnp.where(is_upper, low, high), is_upper)
        far = self.compute_log_tail(jnp.where(is_upper, high, low), is_upper)
        gap = jnp.where(has_low & has_high, jnp.minimum(far - near, -jnp.finfo(near.dtype).tiny), -1.0)
        return jnp.where(has_low | has_high, near, 0) + jnp.where(has_low & has_high, _log1mexp(gap), 0)


def _log1mexp(x: jax.Array) -> jax.Array:
    return jnp.log(-jnp.expm1(x))


def _normal_log_cdf(x: jax.Array) -> jax.Array:
    """`log_ndtr` in a third of its operations. Below −8 it is the asymptotic series of the Mills ratio."""
    is_tail = x < -8
    tail = jnp.where(is_tail, x, -8)
    series = 1 + tail**-2 * (-1 + tail**-2 * (3 - 15 * tail**-2))
    mass = jnp.where(is_tail, series / (-tail * math.sqrt(2 * math.pi)), erfc(-jnp.where(is_tail, 0, x) / 2**0.5) / 2)
    return jnp.log(mass) - jnp.where(is_tail, tail**2 / 2, 0)


def _laplace_log_cdf(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, x - math.log(2), jnp.log1p(-jnp.exp(-jnp.where(x < 0, 0, x)) / 2))


LAWS = {
    "uniform": Law(jnp.zeros_like, jnp.log, lambda x: jnp.log1p(-x), 0.0, 1.0, 0.5),
    "normal": Law(lambda x: -(x**2) / 2 - math.log(2 * math.pi) / 2, _normal_log_cdf),
    "exponential": Law(jnp.negative, lambda x: _log1mexp(-x), jnp.negative, low=0.0, median=math.log(2)),
    "gumbel": Law(lambda x: -x - jnp.exp(-x), lambda x: -jnp.exp(-x), lambda x: _log1mexp(-jnp.exp(-x))),
    "laplace": Law(lambda x: -jnp.abs(x) - math.log(2), _laplace_log_cdf),
    "logistic": Law(lambda x: jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x), jax.nn.log_sigmoid),
    "cauchy": Law(lambda x: -jnp.log1p(x**2) - math.log(math.pi), lambda x: jnp.log(jnp.arctan2(1, -x) / math.pi)),
    "gamma": Law(lambda x, shape: (shape - 1) * jnp.log(x) - x - gammaln(shape), None, low=0.0, median=1.0),
}
