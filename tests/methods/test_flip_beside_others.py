"""`Flip` above the features that rewrite the program below it."""

import jax
import jax.numpy as jnp

import gradice as gd
from tests.helpers import enumerate_bernoulli, make_gradient_fn, sample_bernoulli
from tests.statistics import assert_unbiased


def test_above_a_marginal_an_enumerated_scan_and_dreg():
    def program(theta):
        a = sample_bernoulli("a", theta, gd.Flip())
        with gd.marginalize("mixture"):
            gd.cost("fit", 3 * a * sample_bernoulli("component", theta))
        gd.cost("chain", gd.scan(lambda z, _: (enumerate_bernoulli("z", a + z), None), 0.0, length=2)[0])
        x, log_q = gd.sample_and_log_prob("x", gd.Normal(a * theta, 1.0), gd.DReG())
        gd.cost("elbo", log_q + x**2 / 2)

    def given(a, theta):
        p, first = jax.nn.sigmoid(theta), jax.nn.sigmoid(a)
        chain = first * jax.nn.sigmoid(a + 1) + (1 - first) * first
        return -jnp.log(1 - p + p * jnp.exp(-3 * a)) + chain + (a * theta) ** 2 / 2

    def exact(theta):
        return jax.nn.sigmoid(theta) * given(1.0, theta) + jax.nn.sigmoid(-theta) * given(0.0, theta)

    assert_unbiased(make_gradient_fn(program, 0.5), jax.grad(exact)(0.5), draws=20_000)
