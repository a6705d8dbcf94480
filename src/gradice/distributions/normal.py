"""The normal distribution."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_constrained, as_floats, as_key, as_real
from gradice.core.errors import ArgumentError
from gradice.distributions import arrays
from gradice.distributions.base import Distribution

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Normal(Distribution):
    """Independent Gaussians. A sample has the broadcast shape and the common dtype of the parameters.

    Args:
        loc: The mean.
        scale: The standard deviation, above zero.
    """

    reparameterised = True

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        # A traced scale may underflow to zero, where a pathwise gradient is still right.
        traced = isinstance(scale, jax.core.Tracer)
        loc = as_floats(loc, "Normal's loc")
        scale = as_constrained(scale, "Normal's scale", "positive", lambda s: s >= 0 if traced else s > 0)
        try:
            jnp.broadcast_shapes(loc.shape, scale.shape)
        except ValueError:
            raise ArgumentError(f"Normal's loc {loc.shape} and scale {scale.shape} do not broadcast.") from None
        dtype = arrays.find_common_dtype(loc, scale)
        self.loc = loc.astype(dtype)
        self.scale = scale.astype(dtype)

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws loc + scale · ε, of shape `(*shape, *batch_shape)`."""
        loc, scale = self._widen_parameters()
        noise = jax.random.normal(as_key(key), (*arrays.as_shape(shape), *self.batch_shape), loc.dtype)
        loc, scale, noise = arrays.promote_ranks(loc, scale, noise)
        return (loc + scale * noise).astype(self.loc.dtype)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-density of `value`, elementwise."""
        value = as_real(value, "The value of Normal.log_prob")
        arrays.find_common_shape("The value and the batch of Normal.log_prob", value.shape, self.batch_shape)
        value, loc, scale = arrays.promote_arrays(value, *self._widen_parameters())
        return -0.5 * jnp.square((value - loc) / scale) - (jnp.log(scale) + _LOG_SQRT_2PI)

    def entropy(self) -> jax.Array:
        """The differential entropy in nats, of shape `batch_shape`."""
        return jnp.broadcast_to(jnp.log(widen(self.scale)) + (0.5 + _LOG_SQRT_2PI), self.batch_shape)

    def kl(self, other: Distribution) -> jax.Array:
        """KL(self ‖ other) in nats for another `Normal`, elementwise."""
        other = arrays.check_same_family(self, other, Normal)
        loc, scale, other_loc, other_scale = arrays.promote_arrays(
            *self._widen_parameters(), *other._widen_parameters()
        )
        ratio = scale / other_scale
        return 0.5 * (jnp.square(ratio) + jnp.square((loc - other_loc) / other_scale) - 1) - jnp.log(ratio)

    @property
    def mean(self) -> jax.Array:
        """`loc`, of shape `batch_shape`."""
        return jnp.broadcast_to(self.loc, self.batch_shape)

    @property
    def mode(self) -> jax.Array:
        """`loc`, of shape `batch_shape`."""
        return self.mean

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The broadcast shape of `loc` and `scale`."""
        return jnp.broadcast_shapes(self.loc.shape, self.scale.shape)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, self.loc.dtype)

    def _get_bounds(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _widen_parameters(self) -> tuple[jax.Array, jax.Array]:
        return widen(self.loc), widen(self.scale)
