"""A discrete sample as the argmax of noisy logits, which is what relaxations and their control variates smooth."""

from typing import Protocol, cast

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import sample_gumbel, sample_uniform
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import OneHot

# Replaces an infinite logit. It gives the same probability, and its derivative in a temperature is 0 and not 0 · ∞.
_SATURATED_LOGIT = 1e4


class GumbelMax(Protocol):
    """The pieces of the Gumbel-max trick for one family. Every array has the shape of the logits θ."""

    def sample_noise(self, key: jax.Array, theta: jax.Array) -> jax.Array:
        """The noise that perturbs θ."""

    def perturb(self, theta: jax.Array, noise: jax.Array) -> jax.Array:
        """The noisy logits z."""

    def perturb_conditionally(self, theta: jax.Array, noise: jax.Array, b: jax.Array) -> jax.Array:
        """z̃, a sample of z given that it hardens to b."""

    def harden(self, z: jax.Array) -> jax.Array:
        """The discrete sample b."""

    def soften(self, z: jax.Array) -> jax.Array:
        """The smooth counterpart of `harden`. At z = θ it is the mean of b."""

    def multiply_covariance(self, mean: jax.Array, x: jax.Array) -> jax.Array:
        """The covariance of a b with that mean, times x. That matrix is also the Jacobian of `soften`."""


class _Binary:
    def sample_noise(self, key: jax.Array, theta: jax.Array) -> jax.Array:
        u = sample_uniform(key, theta.shape, theta.dtype)
        return jnp.log(u / (1 - u))

    def perturb(self, theta: jax.Array, noise: jax.Array) -> jax.Array:
        return theta + noise

    def perturb_conditionally(self, theta: jax.Array, noise: jax.Array, b: jax.Array) -> jax.Array:
        s = 2 * b - 1
        return s * jax.nn.softplus(noise + jax.nn.softplus(s * theta))

    def harden(self, z: jax.Array) -> jax.Array:
        return (z > 0).astype(z.dtype)

    def soften(self, z: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(z)

    def multiply_covariance(self, mean: jax.Array, x: jax.Array) -> jax.Array:
        return mean * (1 - mean) * x


class _Simplex:
    def sample_noise(self, key: jax.Array, theta: jax.Array) -> jax.Array:
        return sample_gumbel(key, theta.shape, theta.dtype)

    def perturb(self, theta: jax.Array, noise: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(theta) + noise

    def perturb_conditionally(self, theta: jax.Array, noise: jax.Array, b: jax.Array) -> jax.Array:
        top = (b * noise).sum(-1, keepdims=True)
        return jnp.where(b == 1, top, -jnp.logaddexp(-top, -self.perturb(theta, noise)))

    def harden(self, z: jax.Array) -> jax.Array:
        return jax.nn.one_hot(jnp.argmax(z, -1), z.shape[-1], dtype=z.dtype)

    def soften(self, z: jax.Array) -> jax.Array:
        return jax.nn.softmax(z)

    def multiply_covariance(self, mean: jax.Array, x: jax.Array) -> jax.Array:
        return mean * (x - (mean * x).sum(-1, keepdims=True))


def is_relaxable(distribution: Distribution) -> bool:
    """Whether the samples of `distribution` are corners of a convex set."""
    return isinstance(distribution, Bernoulli | OneHot)


def make_gumbel_max(distribution: Distribution) -> tuple[GumbelMax, jax.Array]:
    """The trick for a relaxable `distribution`, and its logits, made finite."""
    theta = cast("Bernoulli | OneHot", distribution).logits
    theta = jnp.where(jnp.abs(theta) > _SATURATED_LOGIT, jnp.sign(theta) * _SATURATED_LOGIT, theta)
    return _Binary() if isinstance(distribution, Bernoulli) else _Simplex(), theta
