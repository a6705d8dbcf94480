"""Small sites whose expectations can be summed by hand, without gradice."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd


class Family(NamedTuple):
    """A site with three parameters, θ."""

    name: str
    make: Callable  # θ -> the distribution
    support: Callable  # θ -> the points, and their probabilities
    features: Callable  # a sample -> three numbers

    def expect(self, theta, f):
        points, probs = self.support(theta)
        return probs @ jax.vmap(lambda z: f(self.features(z)))(points)

    def sample(self, name, theta, estimator):
        return self.features(gd.sample(name, self.make(theta), estimator))

    def __repr__(self):
        return self.name


def make_bernoulli(theta):
    points = np.array(list(itertools.product([0.0, 1.0], repeat=len(theta))))
    return points, jax.nn.sigmoid((2 * points - 1) * theta).prod(-1)


def _make_class_logits(theta):
    return jnp.array([[theta[0], theta[1], 0], [theta[2], 0, 0]])


def _make_categorical(theta):
    first, second = jax.nn.softmax(_make_class_logits(theta))
    return np.array(list(itertools.product(range(3), repeat=2))), jnp.outer(first, second).ravel()


def _make_one_hot(theta):
    points, probs = _make_categorical(theta)
    return np.eye(3)[points], probs


def _compute_one_hot_features(z):
    return jnp.array([z[0, 0] - z[0, 2], z[0, 1], z[1, 0] + 0.5 * z[1, 1]])


def _get_loc_and_scale(theta):
    return 0.3 * theta[:2], 0.5 + 0.5 * jax.nn.sigmoid(theta[2])


def _compute_quadrature(theta):
    nodes, weights = np.polynomial.hermite_e.hermegauss(10)
    loc, scale = _get_loc_and_scale(theta)
    points = loc + scale * np.array(list(itertools.product(nodes, repeat=2)))
    return points, jnp.asarray(np.outer(weights, weights).ravel() / (2 * np.pi))


BERNOULLI = Family("Bernoulli", lambda theta: gd.Bernoulli(logits=theta), make_bernoulli, lambda z: z)
ONE_HOT = Family(
    "OneHot", lambda theta: gd.OneHot(logits=_make_class_logits(theta)), _make_one_hot, _compute_one_hot_features
)
CATEGORICAL = Family(
    "Categorical",
    lambda theta: gd.Categorical(logits=_make_class_logits(theta)),
    _make_categorical,
    lambda z: _compute_one_hot_features(jax.nn.one_hot(z, 3)),
)
NORMAL = Family(
    "Normal",
    lambda theta: gd.Normal(*_get_loc_and_scale(theta)),
    _compute_quadrature,
    lambda z: jnp.array([jnp.sin(z[0]), 0.5 * z[1], jnp.cos(z[0])]),
)


def compute_cost(x):
    """Neither linear nor separable, and far from zero on average, so that a wrong baseline shows."""
    return 1 + (x[0] + 2 * x[1] - x[2] - 0.3) ** 2 + 2 * x[0] * x[2]
