"""Keys among the arguments, and the keys that would make a score wrong."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random

import gradice as gd
from tests.helpers import KEY
from tests.lifting.assertions import assert_gradient, assert_rejected
from tests.statistics import assert_unbiased


def count_successes(p, key):
    return random.bernoulli(key, p, (20,)).sum()


def test_a_key_may_be_typed_or_raw_and_positional_or_named():
    loss, raw = jax.value_and_grad(gd.expectation(count_successes, estimators=gd.Score())), random.key_data(KEY)
    expected = loss(0.3, KEY)
    assert loss(0.3, raw) == loss(0.3, key=KEY) == loss(0.3, key=raw) == jax.jit(loss)(0.3, KEY) == expected
    assert loss(0.3, random.key(1)) != expected


def test_a_key_parameter_that_is_left_open_gets_a_fresh_key():
    loss = gd.expectation(lambda theta, key: theta * random.normal(key))
    assert loss(1.0) != loss(1.0)


@pytest.mark.parametrize(
    "make_key",
    [
        lambda key: random.fold_in(key, 3),
        lambda key: random.split(key, (2, 3))[1, 2],
        lambda key: random.key_data(key),
        lambda key: random.PRNGKey(random.randint(key, (), 0, 2**30)),
        lambda key: gd.key(),
    ],
)
def test_a_derived_key(make_key):
    assert_gradient(lambda p, key: count_successes(p, make_key(key)), 0.3, 20.0, draws=10_000)


def test_a_raw_key_in_a_carry():
    def simulate(p, key):
        def step(key, _):
            key, own = random.split(key)
            return key, random.bernoulli(own, p)

        return lax.scan(step, key, length=5)[1].sum()

    gradient = jax.grad(gd.expectation(simulate))
    assert_unbiased(lambda key: gradient(0.3, random.key_data(key)), 5.0, draws=10_000)


def test_an_integer_seed_and_a_key_in_a_pytree():
    by_seed = gd.expectation(lambda p, seed: count_successes(p, random.key(seed)))
    by_state = gd.expectation(lambda p, state: count_successes(p, state["key"]))
    expected = jax.grad(gd.expectation(count_successes))(0.3, KEY)
    assert jax.grad(by_seed)(0.3, jnp.array(0), key=KEY) == jax.jit(jax.grad(by_state))(0.3, {"key": KEY}) == expected


SHARED = {
    "two samplers": lambda p, key: random.bernoulli(key, p) * random.normal(key),
    "one sampler twice": lambda p, key: 1.0 * random.bernoulli(key, p) * random.bernoulli(key, p / 2),
    "two splits": lambda p, key: random.poisson(random.split(key)[0], p) * random.normal(random.split(key)[0]),
    "every step": lambda p, key: lax.scan(lambda x, _: (x + random.bernoulli(key, p / (1 + x)), x), 0.0, length=5)[0],
    "an unsplit carry": lambda p, key: lax.scan(lambda key, _: (key, random.poisson(key, p)), key, length=5)[1].sum(),
    "every row": lambda p, key: jax.vmap(lambda x: random.bernoulli(key, p * x))(jnp.ones(3)).sum(),
    "a threshold": lambda p, key: (random.normal(key) > p) * random.uniform(key),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_key_is_rejected(name):
    assert_rejected(SHARED[name], 0.3, r"@test_keys.py:\d+' (shares its key|has the same noise)")


def test_a_key_that_rows_of_a_plate_share_is_rejected():
    def program(p, key):
        with gd.plate("rows", jnp.ones(3)) as x:
            gd.cost("c", random.bernoulli(key, p * x))

    assert_rejected(program, 0.3, "same noise at every index of 'rows'")


@pytest.mark.parametrize("get_key", [lambda: KEY, lambda: random.key(1)])
def test_a_constant_key_is_rejected(get_key):
    assert_rejected(lambda p, key: count_successes(p, get_key()), 0.3, "constant key")


def test_branches_may_share_a_key():
    def simulate(p, key):
        first, second = random.split(key)
        return lax.cond(
            random.bernoulli(first), lambda: 1 * random.bernoulli(second, p), lambda: random.poisson(second, 2 * p)
        )

    assert_gradient(simulate, 0.3, 1.5)


def test_samples_that_are_not_scored_may_share_a_key():
    def simulate(p, key):
        first, second = random.split(key)
        return random.bernoulli(first, p) * (random.normal(second) * random.normal(second))

    assert_gradient(simulate, 0.3, 1.0)
