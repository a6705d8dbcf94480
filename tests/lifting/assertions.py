"""Assertions on `gd.expectation` of a plain function of (θ, key)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import KEY
from tests.statistics import assert_unbiased


def assert_gradient(function, theta, exact, *, draws=100_000, derive=jax.grad, **options):
    """`exact` is the derivative, or the expectation as a function of θ."""
    theta = jax.tree.map(lambda x: jnp.asarray(x, float), theta)
    estimate = derive(gd.expectation(function, **options))
    assert_unbiased(lambda key: estimate(theta, key), derive(exact)(theta) if callable(exact) else exact, draws=draws)


def assert_rejected(function, theta, pattern, error=gd.EstimatorError, derive=jax.grad, **options):
    with pytest.raises(error, match=pattern):
        jax.eval_shape(derive(gd.expectation(function, **options)), theta, KEY)


def assert_same_as_jax(function, theta):
    """The value and the gradient are those of `jax.value_and_grad`, for the same key."""
    actual, expected = (jax.jit(jax.value_and_grad(f))(theta, KEY) for f in (gd.expectation(function), function))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-7), actual, expected)


def measure_variance(loss, theta, draws=2000):
    keys = jax.random.split(KEY, draws)
    return jax.jit(jax.vmap(lambda key: jax.grad(loss)(theta, key=key)))(keys).var(0).sum()


def list_sites(function, *args, **options):
    """The names of the lifted samplers, without their lines."""
    graph = gd.trace(gd.expectation(function, **options))(*args)
    return [name.partition("@")[0] for name, node in graph.items() if node.kind == "sample"]
