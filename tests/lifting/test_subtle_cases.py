"""Programs on which a plausible analysis gives a wrong gradient."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from jax.scipy.stats import norm

import gradice as gd
from tests.helpers import KEY
from tests.lifting.assertions import assert_gradient, assert_rejected
from tests.statistics import assert_unbiased


def compare_before_the_update(t, key):
    return lax.scan(lambda x, noise: (x + noise, x > t), jnp.zeros(()), random.normal(key, (3,)))[1].sum()


def sample_below_a_split(t, key):
    first, second = random.split(key)
    x = random.normal(first)
    return (x > t) & random.bernoulli(second, jax.nn.sigmoid(3 * x))


def count_stockouts(t, key):
    return (lax.map(lambda noise: jnp.maximum(t + noise, 0), random.normal(key, (2,))) == 0).sum()


def shuffle_noise(t, key):
    first, second = random.split(key)
    return (random.permutation(second, t + random.normal(first, (3,))) > 0).sum()


def shuffle_rows(t, key):
    first, second = random.split(key)
    return (random.permutation(second, 1.0 * random.bernoulli(first, t, (3,))) ** 2).sum()


def retry_until_a_row_succeeds(t, key):
    def step(state):
        return 1.0 * random.bernoulli(random.fold_in(key, state[1]), t, (2,)), state[1] + 1

    return lax.while_loop(lambda state: state[0].sum() == 0, step, (jnp.zeros(2), 0))[0].sum()


def add_a_temporal_difference(t, key):
    first, second = random.split(key)
    values = random.normal(second, (2,))
    return random.bernoulli(first, t) + lax.stop_gradient(values[1]) - values[0]


def divide_in_flattened_branches(t, key):
    def run_row(is_first, n):
        return lax.cond(is_first, lambda: n / (1 + n), lambda: n / (2 + n))

    return jax.vmap(run_row)(jnp.array([True, False]), 1.0 * random.bernoulli(key, t, (2,))).sum()


def compare_in_flattened_branches(t, key):
    def run_row(is_first, x):
        return lax.cond(is_first, lambda: 1.0 * (x > t), lambda: 2.0 * (x > t))

    return jax.vmap(run_row)(jnp.array([True, False]), random.normal(key, (2,))).sum()


def mask_by_a_large_integer(t, key):
    first, second = random.split(key)
    return (random.normal(first) > t) & (random.randint(second, (), 10, 11) > 5)


def compare_in_a_narrow_window(t, key):
    x = 105 + 5 * random.normal(key)
    return (x > 104.5 + t) & (x > 104) & (x < 106)


def interpolate_with_a_step(t, key):
    return jnp.interp(t + random.normal(key), jnp.array([0.5, 9.0]), jnp.ones(2), left=0.0)


def evaluate_a_bounded_density(t, key):
    return 9 * jax.scipy.stats.uniform.pdf(t + random.normal(key), 0.5, 9.0)


# The exact derivative at t = 0.5.
DERIVATIVES = {
    compare_before_the_update: lambda: -norm.pdf(0.5) - norm.pdf(0.5, 0, 2**0.5),
    sample_below_a_split: lambda: -norm.pdf(0.5) * jax.nn.sigmoid(1.5),
    count_stockouts: lambda: -2 * norm.pdf(0.5),
    shuffle_noise: lambda: 3 * norm.pdf(0.5),
    shuffle_rows: lambda: 3.0,
    retry_until_a_row_succeeds: lambda: 2 / 1.5**2,
    add_a_temporal_difference: lambda: 1.0,
    divide_in_flattened_branches: lambda: 1 / 2 + 1 / 3,
    compare_in_flattened_branches: lambda: -3 * norm.pdf(0.5),
    mask_by_a_large_integer: lambda: -norm.pdf(0.5),
    compare_in_a_narrow_window: lambda: -norm.pdf(0.0, 0, 5),
    interpolate_with_a_step: lambda: norm.pdf(0.0),
    evaluate_a_bounded_density: lambda: norm.pdf(0.0),
}


@pytest.mark.parametrize("function", DERIVATIVES, ids=lambda function: function.__name__)
def test_the_gradient_is_unbiased(function):
    assert_gradient(function, 0.5, DERIVATIVES[function](), max_steps=16, draws=30_000)


def test_a_buffer_that_delays_the_noise_is_rejected():
    def simulate(t, key):
        def step(buffer, noise):
            return jnp.append(buffer[1:], noise), buffer[0] > t

        return lax.scan(step, jnp.zeros(2), random.normal(key, (4,)))[1].sum()

    assert_rejected(simulate, 0.5, "neither be split")


def test_a_product_of_a_sample_with_itself_is_rejected():
    assert_rejected(lambda t, key: (x := random.normal(key)) * x > t, 0.5, "neither be split")


def test_equal_thresholds_fail_a_runtime_check_only_if_a_derivative_separates_them():
    gradient = jax.grad(gd.expectation(lambda t, key: (random.normal(key) > t * jnp.ones(2)) @ jnp.array([1.0, 3.0])))
    assert jnp.isnan(gradient(jnp.zeros(2), KEY)).all()
    assert jnp.isfinite(gradient(0.0, KEY))


def test_a_key_that_a_while_loop_under_vmap_returns():
    def run_row(t, length, key):
        def step(state):
            key, own = random.split(state[2])
            return state[0] + 1, state[1] + random.bernoulli(own, t), key

        state = lax.while_loop(lambda state: state[0] < length, step, (0, 0, key))
        return step(state)[1]

    def simulate(t, key):
        return jax.vmap(run_row, (None, 0, 0))(t, jnp.array([1, 3]), random.split(key)).sum()

    assert_gradient(simulate, 0.5, 6.0, max_steps=3, draws=10_000)


def test_a_finished_row_does_not_repeat_a_score_or_the_sample_that_follows_its_loop():
    def run_row(t, length, key):
        def step(state):
            return state[0] + 1, state[1] + random.bernoulli(random.fold_in(key, state[0]), t)

        return step(lax.while_loop(lambda state: state[0] < length, step, (0, 0)))[1]

    def simulate(t, key):
        return jax.vmap(run_row, (None, 0, 0))(t, jnp.array([0, 4]), random.split(key)).prod()

    loss = gd.expectation(simulate, max_steps=4, num_samples=4)
    scales = jnp.array([1.0, 0.3])  # so that the power is checked on the gradient
    derive = jax.value_and_grad(jax.grad(loss))
    assert_unbiased(lambda key: scales * jnp.stack(derive(0.4, key)), scales * jnp.array([4, 10]), draws=40_000)
    assert gd.expectation(simulate, max_steps=4, num_samples=1)(0.9, KEY) == simulate(0.9, KEY)


def test_a_sample_in_the_condition_of_a_while_loop_under_vmap_is_rejected():
    def count_trials(t, key):
        return lax.while_loop(lambda n: random.bernoulli(random.fold_in(key, n), t), lambda n: n + 1, 0)

    def simulate(t, key):
        return jax.vmap(count_trials, (None, 0))(t, random.split(key)).sum()

    assert_rejected(simulate, 0.5, "Sample in the body", max_steps=9)


WEIGHTS = jnp.array([[1.0, 0.5, -2.0], [0.0, 1.0, -1.0], [2.0, 0.0, 0.5]])


@pytest.mark.parametrize("in_axis", [0, 1])
def test_choice_under_two_vmaps_of_one_size_keeps_each_sample_with_its_probabilities(in_axis):
    def function(a, key):
        sample_row = jax.vmap(lambda key, p: random.choice(key, 3, p=p), (0, in_axis))
        classes = jax.vmap(sample_row, (0, None))(random.split(key, (3, 3)), jax.nn.softmax(a * WEIGHTS, 1 - in_axis))
        return (classes * WEIGHTS).sum()

    def compute_exact(a):
        return jnp.moveaxis(jax.nn.softmax(a * WEIGHTS, 1 - in_axis), in_axis, 0) @ jnp.arange(3.0) @ WEIGHTS.sum(0)

    gradient = jax.grad(gd.expectation(function))
    assert_unbiased(lambda key: gradient(0.3, key), jax.grad(compute_exact)(0.3), draws=60_000)


def test_a_search_whose_edges_are_in_the_columns_of_a_square_is_rejected():
    def function(a, key):
        edges = jnp.cumsum(jax.nn.softmax(a * WEIGHTS, 0), 0)
        return jax.vmap(jnp.searchsorted, (1, 0))(edges, random.uniform(key, (3,))).sum()

    with pytest.raises(gd.EstimatorError, match="neither be split there nor scored"):
        jax.grad(gd.expectation(function))(0.3, KEY)


def test_one_run_of_ordinary_jax_is_not_its_own_baseline_beside_a_statement():
    def function(t, key):
        return 2.0 * random.bernoulli(key, t) + gd.sample("z", gd.Bernoulli(probs=t))

    assert_gradient(function, 0.4, 3.0, num_samples=1, draws=20_000)
