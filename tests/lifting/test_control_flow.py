"""Samplers and statements inside JAX's own loops and branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.nn import sigmoid

import gradice as gd
from tests.helpers import KEY, list_equations
from tests.lifting.assertions import assert_gradient, assert_rejected


def sample_plainly(name, logit, key):
    return 1.0 * random.bernoulli(key, sigmoid(logit))


def sample_site(name, logit, key):
    return gd.sample(name, gd.Bernoulli(logits=logit))


with_both_spellings = pytest.mark.parametrize("sample", [sample_plainly, sample_site])


def average_chain(theta):
    """Σ (t + 1) · E[xₜ] for three steps of xₜ ~ Bernoulli(σ(θ − 2 xₜ₋₁))."""
    p, total = 0.0, 0.0
    for t in range(3):
        p = p * sigmoid(theta - 2) + (1 - p) * sigmoid(theta)
        total += (t + 1) * p
    return total


@with_both_spellings
@pytest.mark.parametrize("reverse", [False, True])
def test_scan(sample, reverse):
    def simulate(theta, key):
        def step(x, key):
            return (x := sample("x", theta - 2 * x, key)), x

        weights = jnp.arange(1.0, 4.0)[:: -1 if reverse else 1]
        return (weights * lax.scan(step, 0.0, random.split(key, 3), reverse=reverse)[1]).sum()

    assert_gradient(simulate, 0.4, average_chain)


@with_both_spellings
def test_fori_loop_with_the_key_and_a_running_total_in_its_carry(sample):
    def simulate(theta, key):
        def step(t, carry):
            x, total, key = carry
            key, own = random.split(key)
            x = jax.jit(sample, static_argnums=0)("x", theta - 2 * x, own)
            return x, total + (t + 1) * x, key

        return lax.fori_loop(0, 3, step, (0.0, 0.0, key))[1]

    assert_gradient(simulate, 0.4, average_chain)


def count_trials(theta, key, sample=sample_plainly):
    def step(state):
        return sample("x", theta, random.fold_in(key, state[1])) > 0, state[1] + 1

    return lax.while_loop(lambda state: ~state[0], step, (False, 0))[1]


@with_both_spellings
def test_while_loop(sample):
    assert_gradient(lambda t, key: count_trials(t, key, sample), 1.0, lambda t: 1 / sigmoid(t), max_steps=14)


def test_a_bounded_while_loop_with_nothing_to_lift_has_a_reverse_derivative():
    def simulate(theta, key):
        def step(state):
            return random.bernoulli(random.fold_in(key, state[1])), state[1] + 1, state[2] + theta**2

        return lax.while_loop(lambda state: ~state[0], step, (False, 0, 0.0))[2]

    assert_gradient(simulate, 0.3, 1.2, max_steps=40, draws=10_000)


@pytest.mark.slow
def test_while_loop_under_vmap():
    def simulate(theta, key):
        return jax.vmap(count_trials)(theta, random.split(key)).prod()

    assert_gradient(simulate, np.array([1.0, 1.5]), lambda t: 1 / sigmoid(t).prod(), max_steps=14)


@with_both_spellings
def test_a_while_loop_that_samples_needs_max_steps(sample):
    assert_rejected(lambda t, key: count_trials(t, key, sample), 0.3, "max_steps", gd.ArgumentError)


def test_a_while_loop_that_overruns_fails_a_runtime_check():
    value, aux = gd.expectation(lambda t, key: (count_trials(t, key), None), max_steps=3, has_aux=True)(-9.0, KEY)
    assert jnp.isnan(value)
    assert [message for message, failed in aux.faults.items() if failed] == [
        "A jax.lax.while_loop was still running after max_steps=3. Raise max_steps."
    ]


def test_a_while_loop_that_does_not_sample_needs_no_bound():
    def simulate(theta, key):
        count = random.poisson(key, theta)
        return lax.while_loop(lambda state: state[0] < count, lambda state: (state[0] + 1, state[1] + 2), (0, 0))[1]

    assert_gradient(simulate, 1.5, 2.0)


@with_both_spellings
def test_cond_whose_untaken_branch_is_nan(sample):
    def simulate(theta, key):
        first, second = random.split(key)
        x = sample("x", theta, first)
        return lax.cond(x > 0, lambda: 3 * sample("y", theta * jnp.sqrt(2 * x - 1), second), lambda: theta**2)

    assert_gradient(simulate, 0.4, lambda t: 3 * sigmoid(t) ** 2 + sigmoid(-t) * t**2)


def test_switch_in_a_scan_under_vmap():
    def simulate(theta, key):
        def step(total, key):
            first, second = random.split(key)
            branches = [
                lambda key: 4.0 * random.bernoulli(key, theta[0] ** 2 / 4),
                lambda key: theta[1],
                random.uniform,
            ]
            return total + lax.switch(random.categorical(first, theta), branches, second), None

        return jax.vmap(lambda key: lax.scan(step, 0.0, random.split(key))[0])(random.split(key, 3)).mean()

    assert_gradient(
        simulate, np.array([1.0, 0.2, -0.4]), lambda t: 2 * jax.nn.softmax(t) @ jnp.stack([t[0] ** 2, t[1], 0.5])
    )


def test_a_comparison_that_only_the_carry_reads():
    def simulate(theta, key):
        def step(x, key):
            return jnp.where(random.uniform(key) < sigmoid(theta - 2 * x), 1.0, 0.0), None

        return lax.scan(step, 0.0, random.split(key))[0]

    assert_gradient(simulate, 0.4, lambda t: sigmoid(t) * sigmoid(t - 2) + sigmoid(-t) * sigmoid(t))


def test_a_checkpoint():
    assert_gradient(jax.checkpoint(lambda t, key: t * sample_plainly("x", t, key)), 0.4, lambda t: t * sigmoid(t))


def test_a_sampler_under_shard_map_is_rejected():
    mesh, replicated = jax.sharding.Mesh(jax.devices()[:1], "devices"), jax.P()
    simulate = jax.shard_map(
        lambda t, key: sample_plainly("x", t, key), mesh=mesh, in_specs=replicated, out_specs=replicated
    )
    assert_rejected(simulate, 0.4, "shard_map")


def test_nested_scans():
    def simulate(theta, key):
        def step_day(total, key):
            def step_hour(x, key):
                return (x := sample_plainly("x", theta - 2 * x, key)), x

            return total + lax.scan(step_hour, 0.0, random.split(key, 3))[1] @ jnp.arange(1.0, 4.0), None

        return lax.scan(step_day, 0.0, random.split(key))[0]

    assert_gradient(simulate, 0.4, lambda t: 2 * average_chain(t))


def test_noise_that_is_sampled_before_the_loop():
    def simulate(theta, key):
        def step(x, u):
            return (x := 1.0 * (u < sigmoid(theta - 2 * x))), x

        return lax.scan(step, 0.0, random.uniform(key, (3,)))[1] @ jnp.arange(1.0, 4.0)

    assert_gradient(simulate, 0.4, average_chain)


def test_costs_in_a_scan_beside_a_plain_sampler_in_a_plate():
    def program(theta, key):
        def step(x, t):
            x = sample_plainly("x", theta - 2 * x, gd.key())
            gd.cost("c", t * x * scale * sample_site("z", theta, None))
            return x, None

        with gd.plate("rows", jnp.array([1.0, 3.0])) as scale:
            lax.scan(step, 0.0, jnp.arange(1.0, 4.0))

    assert_gradient(program, 0.4, lambda t: 2 * average_chain(t) * sigmoid(t))


def test_the_size_of_the_gradient_does_not_grow_with_the_length_of_a_loop():
    def count_equations(length):
        def simulate(theta, key):
            return lax.scan(
                lambda x, key: (x + sample_plainly("x", theta - x, key), x), 0.0, random.split(key, length)
            )[1].sum()

        return len(list_equations(jax.make_jaxpr(jax.grad(gd.expectation(simulate)))(0.3, KEY).jaxpr))

    assert count_equations(50) == count_equations(50_000)
