"""The samplers of `jax.random`, and their hand-written forms, against exact derivatives."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.nn import sigmoid, softmax

import gradice as gd
from tests.helpers import KEY
from tests.lifting.assertions import assert_gradient, assert_rejected, assert_same_as_jax, list_sites

TABLE = np.array([1.0, 2.0, 6.0], np.float32)
LOGITS = np.array([0.3, -0.5, 0.1], np.float32)


def look_up(index):
    return jnp.asarray(TABLE)[index]


def average_table(logits):
    return softmax(logits) @ TABLE


def average_ordered_pair(logits):
    p = softmax(logits)
    return sum(p[i] * p[j] / (1 - p[i]) * TABLE[i] * TABLE[j] ** 2 for i, j in itertools.permutations(range(3), 2))


def sample_ordered_pair(logits, key):
    first, second = look_up(random.choice(key, 3, (2,), replace=False, p=softmax(logits)))
    return first * second**2


def sample_gumbel_by_hand(logits, key):
    return look_up(jnp.argmax(logits - jnp.log(-jnp.log(random.uniform(key, (3,))))))


# A function of (θ, key), θ, and its expectation.
CASES = {
    "bernoulli": (lambda t, key: random.bernoulli(key, sigmoid(t)), 0.3, sigmoid),
    "bernoulli by probability": (lambda t, key: random.bernoulli(key, t**2, (3,)).sum(), 0.6, lambda t: 3 * t**2),
    "uniform below p": (lambda t, key: random.uniform(key) < t**2, 0.6, lambda t: t**2),
    "p below uniform": (lambda t, key: t**2 < random.uniform(key), 0.6, lambda t: 1 - t**2),
    "poisson": (lambda t, key: random.poisson(key, t) ** 2, 2.0, lambda t: t + t**2),
    "binomial": (lambda t, key: random.binomial(key, 3, t) ** 2, 0.5, lambda t: 3 * t + 6 * t**2),
    "geometric": (lambda t, key: random.geometric(key, t), 0.7, lambda t: 1 / t),
    "categorical": (lambda t, key: look_up(random.categorical(key, t)), LOGITS, average_table),
    "choice": (lambda t, key: random.choice(key, TABLE, p=softmax(t)), LOGITS, average_table),
    "choice without replacement": (sample_ordered_pair, LOGITS, average_ordered_pair),
    "multinomial": (
        lambda t, key: (random.multinomial(key, 2, softmax(t)) @ TABLE) ** 2,
        LOGITS,
        lambda t: 2 * softmax(t) @ TABLE**2 + 2 * average_table(t) ** 2,
    ),
    "searchsorted": (
        lambda t, key: look_up(jnp.searchsorted(jnp.cumsum(softmax(t)), random.uniform(key))),
        LOGITS,
        average_table,
    ),
    "count of cumulative sums": (
        lambda t, key: look_up((jnp.cumsum(softmax(t)) < random.uniform(key)).sum()),
        LOGITS,
        average_table,
    ),
    "gumbel": (lambda t, key: look_up(jnp.argmax(t + random.gumbel(key, (3,)))), LOGITS, average_table),
    "gumbel by hand": (sample_gumbel_by_hand, LOGITS, average_table),
}


# Heavy tails need more samples, and rejection samplers are slow.
DRAWS = {"geometric": 600_000, "multinomial": 30_000}


def differentiate_twice(function):
    return lambda *args: (jax.grad(function)(*args), jax.hessian(function)(*args))


@pytest.mark.parametrize("name", CASES)
def test_a_sampler_is_unbiased_to_second_order(name):
    assert_gradient(*CASES[name], derive=differentiate_twice, draws=DRAWS.get(name, 100_000))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_sampler_under_vmap_with_a_parameter_for_each_row(name):
    function, theta, exact = CASES[name]
    weights, scales = jnp.array([1.0, 2.0]), jnp.array([1.0, 0.8])

    def simulate(theta, key):
        return jax.vmap(lambda scale, key: 1.0 * function(scale * theta, key))(scales, random.split(key)) @ weights

    assert_gradient(simulate, theta, lambda t: jax.vmap(lambda scale: exact(scale * t))(scales) @ weights, draws=30_000)


@pytest.mark.parametrize("name", ["bernoulli", "choice", "searchsorted", "poisson", "gumbel by hand"])
def test_one_sample_has_the_value_of_the_function(name):
    function, theta, _ = CASES[name]
    assert gd.expectation(function, num_samples=1)(theta, KEY) == jax.jit(function)(theta, KEY)


@pytest.mark.parametrize(
    ("function", "theta", "exact"),
    [(lambda t, key: random.binomial(key, 10, t) ** 2, 0.3, 64.0), (CASES["geometric"][0], 0.25, -16.0)],
)
def test_larger_counts(function, theta, exact):
    assert_gradient(function, theta, exact, draws=20_000)


def test_the_example_of_arya_and_others():
    def simulate(p, key):
        keys = random.split(key, 3)
        a, b = p * (1 - p), random.binomial(keys[0], 10, p)
        c = 2 * b + 3 * random.bernoulli(keys[1], p)
        return a * c * (b + a * random.normal(keys[2]))

    assert_gradient(simulate, 0.5, 57.5)


def test_a_count_that_is_a_sample_carries_no_derivative():
    def simulate(theta, key):
        def step(state, key):
            susceptible, infected = state
            cases = random.binomial(key, susceptible, -jnp.expm1(-theta * infected))
            return (susceptible - cases, cases), cases

        return jax.lax.scan(step, (5.0, 1.0), random.split(key, 3))[1].sum()

    def average(theta, susceptible=5, infected=1, steps=3):
        p = -jnp.expm1(-theta * infected)
        return sum(
            math.comb(susceptible, n) * p**n * (1 - p) ** (susceptible - n)
            * (n + average(theta, susceptible - n, n, steps - 1))
            for n in range(1, susceptible + 1) if steps
        )  # fmt: skip

    np.testing.assert_allclose(exact := jax.grad(average)(0.2), 9.607, atol=1e-3)
    assert_gradient(simulate, 0.2, exact, draws=30_000)


def test_a_count_that_depends_on_continuous_noise_is_a_floor():
    def simulate(theta, key):
        first, second = random.split(key)
        return random.binomial(first, theta + 2 * random.normal(second), 0.5)

    assert_gradient(simulate, 10.0, 0.5)


@pytest.mark.parametrize("sample", [random.poisson, lambda key, p: random.binomial(key, 5.0, p), random.bernoulli])
def test_a_parameter_of_zero_is_right_unless_it_has_a_tangent(sample):
    loss = gd.expectation(lambda theta, factor, key: theta + sample(key, theta * factor))
    assert jax.grad(loss)(0.3, 0.0, KEY) == 1
    assert jnp.isnan(jax.grad(loss)(0.0, 1.0, KEY))


@pytest.mark.parametrize("library", ["gradice", "numpyro", "distrax"])
def test_the_sample_method_of_a_distribution(library):
    def simulate(logits, key):
        if library == "gradice":
            return look_up(gd.Categorical(logits=logits).sample(key))
        if library == "numpyro":
            return look_up(module.Categorical(logits=logits).sample(key))
        return look_up(module.Categorical(logits=logits).sample(seed=key))

    module = pytest.importorskip("numpyro.distributions" if library == "numpyro" else library)
    assert_gradient(simulate, LOGITS, average_table)


def test_a_function_with_nothing_to_lift_gets_the_result_of_jax():
    def simulate(theta, key):
        def step(x, key):
            first, second, third = random.split(key, 3)
            kept = random.bernoulli(first, 0.8, (3,))
            return jax.nn.leaky_relu(x * kept + theta * random.normal(second, (3,))) + random.gamma(third, theta), x

        return jax.lax.scan(step, jnp.ones(3), random.split(key, 4))[1].sum()

    assert_same_as_jax(simulate, 0.7)
    assert list_sites(simulate, 0.7, KEY) == []


def test_stop_gradient_leaves_a_sampler_alone():
    assert_same_as_jax(lambda t, key: t * random.bernoulli(key, jax.lax.stop_gradient(t), (9,)).sum(), 0.3)


def test_random_bits_that_are_not_understood_are_rejected():
    assert_rejected(lambda t, key: 1.0 * (random.bits(key) / 2.0**32 < t), 0.3, r"`lt` at .*test_samplers.py:\d+")


@pytest.mark.parametrize("estimator", [gd.Enumerate(), gd.DisARM(), gd.Flip(), gd.Score(k=8)], ids=repr)
def test_any_estimator_can_be_given_for_a_lifted_site(estimator):
    def simulate(theta, key):
        return (random.bernoulli(key, sigmoid(theta)) @ TABLE - 2) ** 2

    def average(theta):
        p = sigmoid(theta)
        return (p @ TABLE - 2) ** 2 + (p * (1 - p)) @ TABLE**2

    assert_gradient(simulate, LOGITS, average, estimators={"bernoulli*": estimator})
