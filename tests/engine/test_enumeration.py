import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import (
    KEY,
    enumerate_bernoulli,
    list_equations,
    sigmoid,
    sigmoid_derivative,
    trace_loss,
    value_and_grad,
)


def test_a_hundred_separate_bernoulli_variables_are_exact():
    def program(logits):
        for i, logit in enumerate(logits):
            gd.cost(f"c{i}", enumerate_bernoulli(f"z{i}", logit))

    value, grad = value_and_grad(program, jnp.zeros(100))
    assert value == 50
    assert_allclose(grad, 0.25)


def test_one_cost_on_a_hundred_bernoulli_variables_is_rejected_before_any_allocation():
    with pytest.raises(gd.PlateError, match=r"131,072 combinations.*max_samples"):
        trace_loss(lambda t: gd.cost("c", sum(enumerate_bernoulli(f"z{i}", t) for i in range(100))), 0.0)


def test_max_samples_sets_the_limit():
    with pytest.raises(gd.PlateError, match="max_samples is 3"):
        trace_loss(
            lambda t: gd.cost("c", enumerate_bernoulli("a", t) + enumerate_bernoulli("b", t)), 0.0, max_samples=3
        )


def chain(t, length, regime=False):
    z, shift = 0.0, enumerate_bernoulli("regime", t) if regime else 0.0
    for i in range(length):
        z = enumerate_bernoulli(f"z{i}", t - 2 * z + shift)
        gd.cost(f"c{i}", z)


def test_a_markov_chain_of_fifty_steps_is_exact():
    def forward(t):
        p, total = 0.0, 0.0
        for _ in range(50):
            p = p * sigmoid(t - 2) + (1 - p) * sigmoid(t)
            total += p
        return total

    exact = forward(0.3), (forward(0.3 + 1e-6) - forward(0.3 - 1e-6)) / 2e-6
    assert_allclose(value_and_grad(lambda t: chain(t, 50), 0.3), exact, rtol=1e-5)


@pytest.mark.parametrize("regime", [False, True])
def test_the_work_for_a_chain_grows_linearly(regime):
    short, long = (trace_loss(lambda t, n=n: chain(t, n, regime), 0.3) for n in (6, 24))
    assert len(list_equations(long)) < 4.4 * len(list_equations(short))
    assert max(var.aval.size for eqn in list_equations(long) for var in eqn.outvars) <= 8


def test_a_probability_of_zero_keeps_its_derivative():
    def program(p):
        gd.cost("c", 3 * gd.sample("z", gd.Bernoulli(probs=p), gd.Enumerate()) + 1)

    assert_allclose(value_and_grad(program, 0.0), [1, 3])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_impossible_outcome_adds_nothing_whatever_its_cost(bad):
    def program(t):
        z = gd.sample("z", gd.Categorical(logits=jnp.array([0, t, -jnp.inf])), gd.Enumerate())
        value = jnp.array([0.0, 1.0, bad])[z]
        gd.cost("direct", t * value)
        gd.cost("below", enumerate_bernoulli("y", value * 0 + t))

    exact = 1.3 * sigmoid(0.3), sigmoid(0.3) + 1.3 * sigmoid_derivative(0.3)
    assert_allclose(value_and_grad(program, 0.3), exact, rtol=1e-6)


def test_a_site_below_an_enumerated_row_draws_for_each_row():
    def program(t):
        with gd.plate("data", 3):
            z = enumerate_bernoulli("z", t)
        y = gd.sample("y", gd.Normal(z, 1.0))
        gd.cost("c", y)
        return y

    assert jax.eval_shape(gd.expectation(program, has_aux=True), 0.0, key=KEY)[1].output.plate_shape == (3, 2)
