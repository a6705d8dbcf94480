"""Under `Pathwise`, a certain discontinuity is an error, and a continuous cost never is, however it is written."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import gradice as gd
from tests.helpers import sample_bernoulli, trace_loss
from tests.statistics import assert_unbiased


def differentiate(function, loc=0.3, **options):
    def program(loc):
        gd.cost("c", function(gd.sample("x", gd.Normal(loc, 1.0), gd.Pathwise())))

    return trace_loss(program, loc, derive=jax.grad, max_steps=9, **options)


ADDED = {
    "comparison": lambda x: x + (x > 0),
    "scaled": lambda x: (jnp.sin(x) - 3 * (x > 0)) / 2 + 1,
    "where": lambda x: x**2 + jnp.where(abs(x) < 1, 2.0, 0.0),
    "sawtooth": lambda x: x - jnp.floor(x),
    "sign": lambda x: jnp.sign(x) + jax.nn.relu(x),
    "int cast": lambda x: x + x.astype(int),
    "vector": lambda x: (x * jnp.ones(3) + (x > jnp.arange(3.0))).mean(),
    "beside logsumexp": lambda x: jax.nn.logsumexp(x * jnp.arange(3.0)) + (x > 0),
    "beside a later site": lambda x: sample_bernoulli("z", x) + (x > 0),
    "in a checkpoint": jax.checkpoint(lambda x: x + (x > 0)),
    "in an inner expectation": gd.expectation(lambda x: gd.cost("inner", x + (x > 0))),
}


@pytest.mark.parametrize("function", ADDED.values(), ids=ADDED)
def test_a_discontinuity_added_to_a_continuous_part(function):
    with pytest.raises(
        gd.EstimatorError,
        match=r"depends on site 'x' through a discontinuous operation .*Use Score",
    ):
        differentiate(function)
    differentiate(function, estimators={"x": gd.Score()})


ONLY = {
    "payload of a sort": (lambda x: jax.lax.sort_key_val(jnp.stack([x, 0.0]), jnp.arange(2.0))[1][0], "sort"),
    "second key": (lambda x: jax.lax.sort((jnp.stack([x, 0.0]), jnp.arange(2.0)), num_keys=2)[1][0], "sort"),
    "index of top_k": (lambda x: jax.lax.top_k(jnp.stack([x, 0.0]), 1)[1][0], "top_k"),
    "sign bit": (lambda x: jnp.copysign(1.0, x), "bitcast_convert_type"),
    "after a pole": (lambda x: 1 / x > 0, "gt"),
    "length of a loop": (lambda x: jax.lax.while_loop(lambda n: n < x, lambda n: n + 1, 0.0), "lt"),
    "slope of max pooling": (
        lambda x: jax.grad(lambda v: jax.lax.reduce_window(v, -jnp.inf, jax.lax.max, (2,), (2,), "VALID").sum())(
            jnp.stack([x, 0.0])
        )[0],
        "select_and_scatter_add",
    ),
    "gd.cond": (lambda x: gd.cond(x > 0, lambda: sample_bernoulli("z", 0.0), lambda: jnp.zeros(())), "gt"),
    "inner expectation": (gd.expectation(lambda x: gd.cost("inner", (x > 0) * sample_bernoulli("z", 0.0))), "gt"),
    "inner site's parameter": (gd.expectation(lambda x: gd.cost("inner", sample_bernoulli("z", jnp.sign(x)))), "sign"),
}


@pytest.mark.parametrize(("function", "op"), ONLY.values(), ids=ONLY)
def test_a_discontinuity_that_is_the_only_dependency_path(function, op):
    with pytest.raises(
        gd.EstimatorError, match=rf"depends on site 'x' (only )?through a discontinuous operation \(`{op}`"
    ):
        differentiate(function)


def huber(x):
    return jnp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)


ALLOWED = {
    "leaky_relu": lambda x: x + jax.nn.leaky_relu(x),
    "huber": huber,
    "gate": lambda x: x + x * (x > 0),
    "interpolation": lambda x: jnp.interp(x, jnp.arange(3.0), jnp.array([0.0, 2.0, 1.0])),
    "periodic": lambda x: jnp.sin(2 * jnp.pi * (x - jnp.floor(x))),
    "triangle wave": lambda x: abs(x - jnp.round(x)),
    "whole and fractional parts": lambda x: (x - jnp.floor(x)) + jnp.floor(x),
    "stopped whole part": lambda x: x - jnp.floor(x) + stop_gradient(jnp.floor(x)),
    "two sides": lambda x: x + (x > 0) + (x <= 0),
    "one side twice": lambda x: x + (side := 1.0 * (x > 0)) - side,
    "one side, scaled by zero": lambda x: x + 0 * (x > 0),
    "never met": lambda x: x + (x == 0) + (jnp.exp(x) < 0),
    "out of range": lambda x: x + 100 * (jnp.tanh(x) > 1),
    "count of the largest": lambda x: x + ((v := x * jnp.arange(3.0)) >= v.max()).sum(),
    "sorted keys": lambda x: jax.lax.sort_key_val(jnp.stack([x, 0.0]), jnp.arange(2.0))[0][0],
    "payload": lambda x: jax.lax.sort_key_val(jnp.arange(2.0), jnp.stack([x, 0.0]))[1][0],
    "values of top_k": lambda x: jax.lax.top_k(jnp.stack([x, 0.0]), 1)[0][0],
    "straight-through": lambda x: x + stop_gradient(jnp.round(x) - x),
    "straight-through, hard first": lambda x: jnp.round(x) + x - stop_gradient(x),
    "straight-through, written twice": lambda x: (x > 0) - stop_gradient(jnp.tanh(2 * x)) + jnp.tanh(2 * x),
    "straight-through, scaled": lambda x: jnp.sign(x) + 0.5 * (x - stop_gradient(x)),
    "inner score": gd.expectation(lambda x: gd.cost("inner", sample_bernoulli("z", x))),
    "inner kink": gd.expectation(lambda x: gd.cost("inner", huber(x) * sample_bernoulli("z", 0.0))),
}


# The derivative of each function in ALLOWED, where it is not 1. For an inner expectation it is the exact one.
DERIVATIVES = {
    "leaky_relu": lambda x: np.where(x > 0, 2, 1.01),
    "huber": lambda x: np.clip(x, -1, 1),
    "gate": lambda x: 1 + (x > 0),
    "interpolation": lambda x: np.select([x < 0, x < 1, x < 2], [0, 2, -1], 0),
    "periodic": lambda x: 2 * np.pi * np.cos(2 * np.pi * x),
    "triangle wave": lambda x: np.sign(x - np.round(x)),
    "sorted keys": lambda x: 1.0 * (x < 0),
    "values of top_k": lambda x: 1.0 * (x > 0),
    "straight-through, written twice": lambda x: 2 / np.cosh(2 * x) ** 2,
    "straight-through, scaled": lambda x: 0.5,
    "inner score": lambda x: 0.25 / np.cosh(x / 2) ** 2,
    "inner kink": lambda x: 0.5 * np.clip(x, -1, 1),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_what_may_be_continuous_or_is_straight_through_is_allowed(name):
    def program(loc):
        x = gd.sample("x", gd.Normal(loc, 1.0), gd.Pathwise())
        gd.metric("sample", x)
        gd.cost("c", ALLOWED[name](x))

    def estimate_gradient(key):
        gradient, aux = jax.grad(gd.expectation(program, has_aux=True), has_aux=True)(0.3, key=key)
        return gradient, aux.metrics["sample"]

    derivative = DERIVATIVES.get(name, np.ones_like)
    if name.startswith("inner"):  # the gradient is random even given x
        grid = np.linspace(-8, 8, 16_001)
        expected = np.average(derivative(0.3 + grid), weights=np.exp(-(grid**2) / 2))
        assert_unbiased(lambda key: estimate_gradient(key)[0], expected, draws=200_000)
    else:
        gradients, samples = jax.jit(jax.vmap(estimate_gradient))(jax.random.split(jax.random.key(0), 100))
        np.testing.assert_allclose(gradients, derivative(np.asarray(samples, float)), rtol=1e-5, atol=1e-5)


def test_discontinuities_in_two_costs_may_cancel():
    def program(loc):
        x = gd.sample("x", gd.Normal(loc, 1.0))
        gd.cost("up", x + (x > 0))
        gd.cost("down", x - (x > 0))

    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(0.3, key=key), 2.0)


@pytest.mark.parametrize(
    ("function", "value", "gradient"),
    [
        (lambda t, x: t * x + (x > 0), 0.5, 0.0),
        (lambda t, x: jax.lax.sort_key_val(jnp.stack([x, 0.0]), t * jnp.arange(2.0))[1][0], 0.15, 0.5),
        (lambda t, x: jax.lax.scan(lambda total, _: (total + t * (x > 0), None), 0.0, length=2)[0], 0.3, 1.0),
    ],
    ids=["added", "sort", "loop"],
)
def test_a_discontinuity_that_no_derivative_moves_is_allowed(function, value, gradient):
    def program(t):
        gd.cost("c", function(t, gd.sample("x", gd.Normal(0.0, 1.0))))

    assert_unbiased(lambda key: jax.value_and_grad(gd.expectation(program))(0.3, key=key), (value, gradient))


def test_a_discontinuity_inside_a_plain_loop_is_reported_at_its_own_line():
    def body(total, x):
        return total + jnp.floor(x), None

    line = inspect.getsourcelines(body)[1] + 1
    with pytest.raises(gd.EstimatorError, match=rf"`floor` at .*test_guards.py:{line}\b"):
        differentiate(lambda x: jax.lax.scan(body, 0.0, x * jnp.ones(2))[0])


@pytest.mark.parametrize(
    ("function", "loc", "exact"),
    [
        (ADDED["comparison"], 0.0, 1 + 1 / np.sqrt(2 * np.pi)),
        (ONLY["inner expectation"][0], 0.3, np.exp(-(0.3**2) / 2) / np.sqrt(2 * np.pi) / 2),
    ],
    ids=["added", "inner"],
)
def test_the_fix_that_the_error_names_is_right(function, loc, exact):
    loss = gd.expectation(lambda loc: gd.cost("c", function(gd.sample("x", gd.Normal(loc, 1.0), gd.Score()))))
    assert_unbiased(lambda key: jax.grad(loss)(loc, key=key), exact)
