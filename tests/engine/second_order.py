"""A value with its first two derivatives, by JAX and by finite differences, to hold one against the other."""

import jax
import numpy as np

import gradice as gd
from tests.helpers import KEY


def assert_exact(program, exact, theta, **options):
    """Checks a program's value, its gradient, and its Hessian times a direction, against a NumPy function."""
    loss, theta = gd.expectation(program, **options), np.asarray(theta, float)
    direction = np.cos(np.arange(theta.size) + 0.5)
    first = jax.value_and_grad(lambda theta: loss(theta, key=KEY))
    (value, gradient), (_, curvature) = jax.jit(lambda theta: jax.jvp(first, [theta], [direction]))(theta)

    def gradients(theta):
        return np.array([_differentiate(exact, theta, unit) for unit in np.eye(theta.size)])

    np.testing.assert_allclose(value, exact(theta), rtol=1e-11)
    np.testing.assert_allclose(gradient, gradients(theta), rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(curvature, _differentiate(gradients, theta, direction), rtol=1e-6, atol=1e-7)


def _differentiate(function, x, direction, step=1e-3):
    """Central differences of the fourth order."""
    near, far = (function(x + h * direction) - function(x - h * direction) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)
