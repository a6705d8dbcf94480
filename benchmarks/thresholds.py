"""Thresholds on Normal noise in ordinary JAX, against the same split written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import measure_first_call, time_paired

KEY, SAMPLE_COUNT, STEP_COUNT = jax.random.key(0), 4, 50


def compare_plainly(mean, scale, noise, level):
    x = mean + scale * noise
    return x, x > level, 0.0


def compare_with_split(mean, scale, noise, level):
    """The sample with the derivative that keeps its quantile on its side, that side, and the side's score."""
    root = (level - mean) / scale
    is_above = mean + scale * noise > level
    side = jnp.where(is_above, 1.0, -1.0)
    score = log_ndtr(-side * root)
    shift = side * jnp.exp(log_ndtr(-side * noise) - norm.logpdf(noise)) * (jax.lax.stop_gradient(score) - score)
    return mean + scale * (noise + shift), is_above, score


# Each model returns its costs and its scores. One cost stands for a cost after the last step.
def price_barrier_option(compare, theta, noises):
    spot, volatility, level = theta
    scale = volatility / STEP_COUNT**0.5

    def step(state, noise):
        x, is_out, score = compare(state[0] - scale**2 / 2, scale, noise, jnp.log(level))
        return (x, state[1] & ~is_out), jnp.where(state[1], score, 0)

    (x, is_active), scores = jax.lax.scan(step, (jnp.log(spot), True), noises)
    return is_active * jnp.maximum(jnp.exp(x) - 100, 0), scores


def manage_inventory(compare, theta, noises):
    def step(stock, noise):
        deficit, orders, score = compare(10 - stock, 3, noise, -theta[0])
        cost = jnp.maximum(-deficit, 0) + 5 * jnp.maximum(deficit, 0) + 30 * orders
        return jnp.where(orders, theta[1], -deficit), (cost / STEP_COUNT, score)

    return jax.lax.scan(step, theta[1], noises)[1]


def count_spikes(compare, theta, noises):
    def step(voltage, noise):
        voltage, fires, score = compare(0.9 * voltage + theta[0], 0.3, noise, theta[1])
        return jnp.where(fires, 0, voltage), (fires, score)

    spikes, scores = jax.lax.scan(step, 0.0, noises)[1]
    return (spikes.sum() - 5.0) ** 2, scores


MODELS = {
    "barrier": (price_barrier_option, np.float32([100, 0.2, 130])),
    "inventory": (manage_inventory, np.float32([12, 35])),
    "neuron": (count_spikes, np.float32([0.2, 1])),
}


def simulate(model, theta, key):
    return model(compare_plainly, theta, jax.random.normal(key, (STEP_COUNT,)))[0].sum()


def compute_surrogate(model, theta, key):
    noises = jax.vmap(lambda key: jax.random.normal(key, (STEP_COUNT,)))(jax.random.split(key, SAMPLE_COUNT))
    costs, scores = jax.vmap(functools.partial(model, compare_with_split, theta))(noises)
    advantages = jax.lax.stop_gradient(costs - costs.mean(0)) / (SAMPLE_COUNT - 1)
    return (
        costs.sum() / SAMPLE_COUNT + (advantages * (jnp.cumsum(scores, 1) if costs.ndim > 1 else scores.sum(1))).sum()
    )


def report(options):
    """A step is 1,000 gradients of 4 samples each."""
    columns = "Step", "× hand-written", "First call, × hand-written", "Gradient", "Variance", "Hand-written variance"
    print_table("Thresholds", "Model", *columns)
    for name, (model, theta) in MODELS.items():
        losses = functools.partial(compute_surrogate, model), gd.expectation(functools.partial(simulate, model))
        gradients = [functools.partial(jax.jit(jax.vmap(jax.grad(loss), (None, 0))), theta) for loss in losses]
        batches = jax.random.split(KEY, (20, 1000))
        steps = {index: functools.partial(gradient, batches[0]) for index, gradient in enumerate(gradients)}
        first_calls = list(map(measure_first_call, steps.values()))
        ours = time_paired(steps, rounds=options.rounds, seconds=0.05)[1]
        expected, actual = (np.concatenate(list(map(gradient, batches))) for gradient in gradients)
        np.testing.assert_array_less(abs((actual - expected).mean(0)), 5 * (actual.std(0) + expected.std(0)) / 141)
        figures = (", ".join(f"{x:.3g}" for x in row) for row in (actual.mean(0), actual.var(0), expected.var(0)))
        first_ratio = first_calls[1] / first_calls[0]
        print_row(name, format_duration(ours.seconds), f"{ours.ratio:.2f}", f"{first_ratio:.2f}", *figures)
