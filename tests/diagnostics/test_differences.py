"""`gd.check` on the samplers of `jax.random`."""

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from tests.helpers import KEY


def sum_in_scan(key, p):
    return jax.lax.scan(lambda _, key: (None, jax.random.binomial(key, 5, p)), None, jax.random.split(key))[1].sum()


@pytest.mark.parametrize(("sampler", "exact"), [(jax.random.poisson, 1), (sum_in_scan, 10)])
def test_a_sampler_that_cannot_be_enumerated_is_compared_with_differences(sampler, exact):
    result = gd.check(lambda p: gd.cost("cost", 1.0 * sampler(gd.key(), p)), 0.3, key=KEY, draws=4000)
    assert result and result.reference == "differences"
    assert abs(result.mean - exact) < 0.1 * exact


def test_a_sampler_that_no_derivative_reaches_passes():
    def program(t):
        count = jax.random.poisson(gd.key(), jax.lax.stop_gradient(t))
        gd.cost("cost", t * count + jnp.tanh(t * jax.random.normal(gd.key())))

    assert gd.check(program, 0.3, key=KEY, draws=500)
