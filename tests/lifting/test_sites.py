"""Which samples of a program with statements become sites, and what those are called."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import random
from jax.lax import stop_gradient
from jax.nn import sigmoid, softmax

import gradice as gd
from tests.engine.listings import collect_programs
from tests.helpers import sample_bernoulli, sigmoid_derivative, trace_loss
from tests.statistics import assert_unbiased


def list_lifted_sites(function):
    """It also traces the gradient, which would raise any error."""

    def program(t):
        gd.cost("c", jnp.sum(function(t)))

    trace_loss(program, 0.3, derive=jax.grad)
    return [site.name for site in collect_programs(program, 0.3)["bind"].sites if site.provenance.is_lifted]


def three(t):
    return t * jnp.arange(3.0)


def scanned(t, key):
    def step(carry, key):
        total, logit = carry
        return (total + random.bernoulli(key, sigmoid(logit)), t), None  # t gets there only in the second step

    return jax.lax.scan(step, (0.0, 0.0), random.split(key))[0][0]


DRAWS = {
    "Bernoulli": lambda t, key: gd.Bernoulli(logits=t).sample(key),
    "Categorical": lambda t, key: gd.Categorical(logits=three(t)).sample(key),
    "OneHot": lambda t, key: gd.OneHot(logits=three(t)).sample(key)[0],
    "bernoulli": lambda t, key: random.bernoulli(key, sigmoid(t)),
    "categorical": lambda t, key: random.categorical(key, three(t)),
    "choice": lambda t, key: random.choice(key, 3, p=softmax(three(t))),
    "choice, no replacement": lambda t, key: random.choice(key, 3, (2,), replace=False, p=softmax(three(t))),
    "poisson": lambda t, key: random.poisson(key, jnp.exp(t)),
    "binomial": lambda t, key: random.binomial(key, 5.0, sigmoid(t)),
    "geometric": lambda t, key: random.geometric(key, sigmoid(t)),
    "multinomial": lambda t, key: random.multinomial(key, 5.0, softmax(three(t)))[0],
    "Gumbel-max": lambda t, key: jnp.argmax(three(t) + random.gumbel(key, (3,))),
    "uniform < p": lambda t, key: t * (random.uniform(key) < sigmoid(t)),
    "added": lambda t, key: (x := t + random.normal(key)) + (x > 0),
    "after a kink": lambda t, key: random.bernoulli(key, sigmoid(jax.nn.leaky_relu(t + random.normal(gd.key())))),
    "into a site": lambda t, key: sample_bernoulli("z", 1.0 * random.bernoulli(key, sigmoid(t))),
    "vmap": lambda t, key: jax.vmap(random.bernoulli)(random.split(key, 3), sigmoid(three(t))),
    "cond": lambda t, key: jax.lax.cond(t > 0, lambda: random.bernoulli(key, sigmoid(t)), lambda: False),
    "gd.cond": lambda t, key: gd.cond(t > 0, lambda: random.bernoulli(key, sigmoid(t)), lambda: False),
    "scan": scanned,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_site_has_the_users_line_and_stop_gradient_prevents_it(draw):
    line = inspect.getsourcelines(draw)[1] + (3 if draw is scanned else 0)
    (name,) = list_lifted_sites(lambda t: draw(t, gd.key()))
    assert name.endswith(f"@test_sites.py:{line}")
    assert not list_lifted_sites(lambda t: t * draw(stop_gradient(t), gd.key()))


def test_a_key_of_another_generator():
    loss = gd.expectation(DRAWS["bernoulli"])
    assert_unbiased(lambda key: jax.grad(loss)(0.3, random.key(random.bits(key), impl="rbg")), sigmoid_derivative(0.3))


def in_plate_and_scan(t):
    with gd.plate("rows", jnp.ones(2)) as x:
        total, _ = gd.scan(lambda c, _: (c + gd.Bernoulli(logits=t * x + c).sample(gd.key()), None), 0.0, length=2)
    return total


@pytest.mark.parametrize(
    "function",
    [
        in_plate_and_scan,
        lambda t: (x := gd.sample("x", gd.Normal(t, 1.0))) + DRAWS["bernoulli"](x, gd.key()),
    ],
    ids=["plate and scan", "below a pathwise site"],
)
def test_a_sampler_among_statements(function):
    assert len(list_lifted_sites(function)) == 1


def dropout_in_a_loop(t):
    def layer(x, key):
        return jax.nn.leaky_relu(t * x * random.bernoulli(key, rate, x.shape)), None

    rate = 0.5 + 0 * stop_gradient(t)
    return jax.lax.scan(layer, three(t), random.split(gd.key()))[0]


def straight_through(t):
    p = sigmoid(t)
    return random.bernoulli(gd.key(), p) + p - stop_gradient(p)


QUIET = {
    "dropout": lambda t: jax.nn.leaky_relu(t * gd.nn.Dropout(0.5)(three(t))),
    "dropout in a loop": dropout_in_a_loop,
    "noise and a kink": lambda t: jax.nn.leaky_relu(t + random.normal(gd.key())),
    "a random row": lambda t: t * (t * jnp.arange(3.0)[random.randint(gd.key(), (), 0, 3)] > 1),
    "gamma": lambda t: random.gamma(gd.key(), jnp.exp(t)),
    "truncated normal": lambda t: random.truncated_normal(gd.key(), t, t + 1),
    "triangular": lambda t: random.triangular(gd.key(), t - 1, t, t + 1),
    "straight-through": straight_through,
    "no cost": lambda t: (gd.metric("m", random.bernoulli(gd.key(), sigmoid(t))), t)[1],
    "below a scored site": lambda t: random.bernoulli(gd.key(), sigmoid(sample_bernoulli("z", t))),
    "noise into a site": lambda t: sample_bernoulli("z", jax.nn.leaky_relu(t + random.normal(gd.key())), gd.DisARM()),
    "an estimator's own": lambda t: gd.sample("z", gd.Categorical(logits=three(t)), gd.UnorderedSet(2)),
    "an inner estimator's own": gd.expectation(lambda t: gd.cost("inner", sample_bernoulli("z", t))),
    "a fixed threshold": lambda t: t * (gd.sample("z", gd.Normal(t, 1.0), gd.Score()) > 0),
    "a threshold on a coin": lambda t: sample_bernoulli("z", t) > t,
    "a learned kink": lambda t: jax.nn.leaky_relu(gd.sample("z", gd.Normal(t, 1.0), gd.Score()) - t),
}


@pytest.mark.parametrize("function", QUIET.values(), ids=QUIET)
def test_noise_that_hides_no_derivative_needs_no_site(function):
    assert not list_lifted_sites(function)
