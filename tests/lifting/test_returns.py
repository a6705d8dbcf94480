"""What a function returns is its cost, with credit by step and by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.nn import sigmoid

import gradice as gd
from tests.helpers import KEY
from tests.lifting.assertions import assert_gradient, assert_rejected, measure_variance


def simulate_growth(theta, key):
    def step(count, key):
        count += random.poisson(key, theta[0] + theta[1] * count)
        return count, count

    return lax.scan(step, 0, random.split(key, 3))[1]


def average_growth(theta):
    return lax.scan(lambda mean, _: (mean + theta[0] + theta[1] * mean,) * 2, 0.0, length=3)[1]


THETA = np.array([1.0, 0.3], np.float32)


def test_the_jacobian_of_a_whole_curve():
    assert_gradient(simulate_growth, THETA, average_growth, derive=jax.jacobian, draws=20_000)


@pytest.mark.slow
def test_the_value_and_the_hessian_of_a_pytree_over_rows_and_steps():
    def simulate(theta, key):
        counts = jax.vmap(simulate_growth)(jnp.stack([theta, theta / 2]), random.split(key))
        return {"curves": counts.T, "last": counts[0, -1], "constant": theta**2}

    def average(theta):
        means = jax.vmap(average_growth)(jnp.stack([theta, theta / 2]))
        return {"curves": means.T, "last": means[0, -1], "constant": theta**2}

    def derive(function):
        return lambda *args: (function(*args), jax.jacfwd(jax.jacfwd(function))(*args))

    assert_gradient(simulate, THETA, average, derive=derive)


def test_each_entry_has_a_baseline_of_its_own():
    def simulate(theta, key):
        return jnp.array([1000.0, -1000.0]) + random.bernoulli(key, sigmoid(theta))

    assert jnp.abs(jax.jacobian(gd.expectation(simulate))(0.3, KEY)).max() < 1


def test_has_aux_takes_a_pair():
    def simulate(theta, key):
        counts = simulate_growth(theta, key)
        return counts.sum(), {"counts": counts, "label": "growth"}

    (value, aux), _ = jax.value_and_grad(gd.expectation(simulate, has_aux=True), has_aux=True)(THETA, KEY)
    assert aux.output["label"] == "growth"
    np.testing.assert_allclose(aux.output["counts"].reduce().array.sum(), value, rtol=1e-6)
    assert_rejected(simulate_growth, THETA, "must return a pair", gd.ArgumentError, has_aux=True)


@pytest.mark.parametrize("result", ["text", KEY, 1j])
def test_a_cost_must_be_real(result):
    assert_rejected(lambda theta, key: (theta, result), 0.3, "must be real numbers", gd.ArgumentError)


def test_num_samples_averages_independent_runs():
    def simulate(theta, key):
        return (theta + random.normal(key)) ** 2

    keys = random.split(KEY, 8)
    expected = jax.grad(lambda t: jax.vmap(simulate, (None, 0))(t, keys).mean())(0.3)
    np.testing.assert_allclose(jax.grad(gd.expectation(simulate, num_samples=8))(0.3, KEY), expected, rtol=1e-5)


def advance(x, action):
    x = 0.5 * x + action
    return x, (x - 1) ** 2


def roll_out(theta, key, spelling):
    def step(carry, key):
        x, cost = advance(carry[0], random.bernoulli(key, sigmoid(theta - carry[0])))
        return (x, carry[1] + cost), cost

    (_, total), costs = lax.scan(step, (0.0, 0.0), random.split(key, 20))
    return {"sum": costs.sum(), "mean": 20 * costs.mean(), "carry": total, "dot": costs @ jnp.ones(20)}[spelling]


def roll_out_with_statements(theta):
    def step(x, _):
        x, cost = advance(x, gd.sample("action", gd.Bernoulli(logits=theta - x)))
        gd.cost("cost", cost)
        return x, None

    with gd.plate("rows", jnp.arange(8)):
        gd.scan(step, 0.0, length=20)


@pytest.fixture(scope="module")
def ported_variance():
    return measure_variance(gd.expectation(roll_out_with_statements), 0.3)


@pytest.mark.parametrize("spelling", ["sum", "mean", "carry", "dot"])
def test_credit_is_as_sharp_as_with_statements(spelling, ported_variance):
    def simulate(theta, key):
        return jax.vmap(lambda key: roll_out(theta, key, spelling))(random.split(key, 8)).mean()

    assert measure_variance(gd.expectation(simulate), 0.3) < 1.15 * ported_variance


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x * x[::-1],
        lambda x: x * jnp.roll(x, 1),
        lambda x: x * x.mean(),
        jnp.cumprod,
        lambda x: jnp.outer(x, x),
    ],
)
def test_rows_that_meet_are_charged_each_others_costs(mix):
    outcomes = jnp.array(np.indices((2,) * 4).reshape(4, -1).T, float)

    def average(theta):
        masses = jnp.where(outcomes, sigmoid(theta), sigmoid(-theta)).prod(1)
        return masses @ jax.vmap(lambda x: mix(x).sum())(outcomes)

    assert_gradient(lambda t, key: mix(1.0 * random.bernoulli(key, sigmoid(t))).sum(), np.linspace(-1, 1, 4), average)
