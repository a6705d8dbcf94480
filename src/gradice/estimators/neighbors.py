"""The outcomes that differ from a sample in one variable, and what each says about the gradient."""

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.primitives.derivatives import hold, infinitesimal
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot


class Neighbours:
    """The m neighbors of one sample z. A *flip* is the step s from z to one of them. For any cost f,

        ∇E[f] = E[ Σ rates · (f(z + s) − f(z)) · ∇directions ]

    If the sample has a gradient, as floats do, a flip and its reverse must be equally frequent: p(z) times the rate of
    s at z is p(z + s) times the rate of −s at z + s. Their directions must be opposite.

    Attributes:
        value: The sample z.
        rates: The weight of each flip, `(m,)`. A flip of rate zero is never tried.
        directions: Zeros `(m,)` that carry derivatives by the distribution's parameters.
        sloped: Whether the cost's gradient at the sample may be used. If so, `along` is defined.
    """

    sloped = False

    def __init__(self, value: jax.Array, rates: jax.Array, directions: jax.Array) -> None:
        self.value, self.rates, self.directions = value, hold(rates).ravel(), directions.ravel()

    def at(self, picked: jax.Array) -> jax.Array:
        """The neighbor that the booleans `picked`, `(m,)`, mark. It is the sample itself if they mark none."""
        raise NotImplementedError

    def along(self, slope: jax.Array) -> jax.Array:
        """slope · s for each flip, `(m,)`, given an array shaped like the sample."""
        raise NotImplementedError


class BernoulliFlips(Neighbours):
    """Each variable may flip between 0 and 1. The rate is half the probability of its other outcome."""

    sloped = True

    def __init__(self, distribution: Bernoulli, value: jax.Array) -> None:
        logits = distribution.logits
        self._steps = 1 - 2 * value.astype(logits.dtype)
        super().__init__(value, jax.nn.sigmoid(self._steps * logits) / 2, self.along(infinitesimal(logits)))

    def at(self, picked: jax.Array) -> jax.Array:
        return jnp.where(picked.reshape(self.value.shape), 1 - self.value, self.value)

    def along(self, slope: jax.Array) -> jax.Array:
        return (self._steps * slope.astype(self._steps.dtype)).ravel()


class ClassFlips(Neighbours):
    """Each variable may move to another class. The rate is half the probability of that class."""

    def __init__(self, distribution: Categorical | OneHot, value: jax.Array) -> None:
        self.sloped = isinstance(distribution, OneHot)
        probs = distribution.probs
        self._drawn = value == 1 if self.sloped else jax.nn.one_hot(value, probs.shape[-1], dtype=bool)
        self._dtype = probs.dtype
        # A flip reads only differences of logits, so they need not be normalized.
        logits = widen(distribution._parameter) if distribution._from_logits else distribution.logits
        super().__init__(value, jnp.where(self._drawn, 0, probs / 2), self.along(infinitesimal(logits)))

    def at(self, picked: jax.Array) -> jax.Array:
        picked = picked.reshape(self._drawn.shape)
        drawn = jnp.where(picked.any(-1, keepdims=True), picked, self._drawn)
        return (drawn if self.sloped else jnp.argmax(drawn, -1)).astype(self.value.dtype)

    def along(self, slope: jax.Array) -> jax.Array:
        slope = slope.astype(self._dtype)
        return (slope - jnp.where(self._drawn, slope, 0).sum(-1, keepdims=True)).ravel()


class CountFlips(Neighbours):
    """Each count may rise by one. `rates` and `parameter` broadcast to the shape of the sample."""

    def __init__(self, value: jax.Array, rates: jax.Array, parameter: jax.Array) -> None:
        super().__init__(value, *(jnp.broadcast_to(x, value.shape) for x in (rates, infinitesimal(parameter))))

    def at(self, picked: jax.Array) -> jax.Array:
        return self.value + picked.reshape(self.value.shape).astype(self.value.dtype)
