"""The value and gradient of a particle filter, against the same filter written by hand."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

KEY, POPULATION, INNER_STEP_COUNT = jax.random.key(0), 100_000.0, 7


class Model(NamedTuple):
    """`advance(theta, state, key)` returns a state and its score, for one particle or for an array of them."""

    theta: Any
    initial: Any
    advance: Callable
    get_observation_law: Callable
    length: int


def advance_volatility(theta, x, key):
    return theta[0] * x + theta[1] * jax.random.normal(key, x.shape), 0.0


def advance_epidemic(theta, state, key):
    def step(state, key):
        susceptible, infected = state
        counts = jnp.stack(state)
        p = -jnp.expm1(-jnp.stack([theta[0] * (infected + 1) / POPULATION, jnp.full_like(infected, theta[1])]))
        moved = stop_gradient(jax.random.binomial(key, counts, p))
        score = (moved * jnp.log(p) + (counts - moved) * jnp.log1p(-p)).sum(0)
        return (susceptible - moved[0], infected + moved[0] - moved[1]), score

    state, scores = jax.lax.scan(step, state, jax.random.split(key, INNER_STEP_COUNT))
    return state, scores.sum(0)


MODELS = {
    "volatility": Model(
        np.float32([0.9, 0.5, -1]), 0.0, advance_volatility, lambda theta, x: (0.0, jnp.exp((theta[2] + x) / 2)), 1000
    ),
    "epidemic": Model(
        np.float32([0.03, 0.015, 0.1]),
        (POPULATION - 100, 100.0),
        advance_epidemic,
        lambda theta, state: (state[1], 5 + theta[2] * state[1]),
        100,
    ),
}


def simulate_observations(model, length):
    def step(state, key):
        keys = jax.random.split(key)
        state = model.advance(model.theta, state, keys[0])[0]
        location, scale = model.get_observation_law(model.theta, state)
        return state, location + scale * jax.random.normal(keys[1])

    return jax.lax.scan(step, model.initial, jax.random.split(jax.random.key(1), length))[1]


def filter_with_gradice(model, count, theta, ys, key):
    def step(state, inputs):
        state = model.advance(theta, state, inputs[0])[0]
        gd.observe("y", gd.Normal(*model.get_observation_law(theta, state)), inputs[1])
        return state, None

    with gd.marginalize("likelihood", num_particles=count):
        jax.lax.scan(step, model.initial, (jax.random.split(key, len(ys)), ys))


def filter_by_hand(model, count, theta, ys, key):
    def resample(state, log_weights, key):
        ends = jnp.ceil(count * jnp.cumsum(jnp.exp(stop_gradient(log_weights))) - jax.random.uniform(key)).astype(int)
        ancestors = jnp.cumsum(jnp.zeros(count, int).at[ends[:-1]].add(1, mode="drop"))
        state, selected = jax.tree.map(lambda x: x[ancestors], (state, log_weights))
        return state, selected - stop_gradient(selected) - math.log(count)

    def step(carry, inputs):
        is_due = jnp.exp(2 * carry[1]).sum() > 2 / count
        state, log_weights = jax.lax.cond(is_due, resample, lambda *carry: carry[:2], *carry, inputs[0][0])
        state, score = model.advance(theta, state, inputs[0][1])
        log_weights += score - stop_gradient(score)
        log_weights += jax.scipy.stats.norm.logpdf(inputs[1], *model.get_observation_law(theta, state))
        log_likelihood = jax.nn.logsumexp(log_weights)
        return (state, log_weights - log_likelihood), log_likelihood

    initial = jax.tree.map(lambda x: jnp.full(count, x), (model.initial, -math.log(count)))
    return -jax.lax.scan(step, initial, (jax.random.split(key, (len(ys), 2)), ys))[1].sum()


def compile_filter(form, model, count, length):
    """A function of a key that returns the value and gradient, and its temporary memory."""
    ys, loss = simulate_observations(model, length), functools.partial(form, model, count)
    loss = gd.expectation(loss) if form is filter_with_gradice else loss
    compiled = jax.jit(jax.value_and_grad(loss)).lower(model.theta, ys, KEY).compile()
    return functools.partial(compiled, model.theta, ys), compiled.memory_analysis().temp_size_in_bytes


def assert_same_mean(filters):
    """The filters use different noise, so only their distributions can agree."""
    first, second = (np.array([np.hstack(run(key)) for key in jax.random.split(KEY, 8)]) for run in filters)
    assert (np.abs(first.mean(0) - second.mean(0)) < 5 * np.sqrt((first.var(0) + second.var(0)) / 7)).all()


def report_pypomp():
    print_table("Particle filters against pypomp", "Model", "pypomp", "gradice × pypomp")
    for name, model in MODELS.items():
        ys = simulate_observations(model, model.length)
        theirs = importlib.import_module("benchmarks.peers.pypomp").compile_filter(model, ys, 1000)
        filters = {"pypomp": theirs, "ours": compile_filter(filter_with_gradice, model, 1000, model.length)[0]}
        assert_same_mean(filters.values())
        peer, ours = time_paired({x: functools.partial(run, KEY) for x, run in filters.items()}, rounds=5).values()
        print_row(name, format_duration(peer.seconds), f"{ours.ratio:.2f}")


def report(options):
    print_table("Particle filters", "Model", "Value and gradient", "× hand-written", "Memory", "× hand-written")
    for name, model in MODELS.items():
        compiled = [compile_filter(form, model, 1000, model.length) for form in (filter_by_hand, filter_with_gradice)]
        (by_hand, baseline_size), (ours, size) = compiled
        assert_same_mean([by_hand, ours])
        steps = {"by hand": functools.partial(by_hand, KEY), "ours": functools.partial(ours, KEY)}
        timing = time_paired(steps, rounds=min(options.rounds, 7))["ours"]
        print_row(
            name,
            format_duration(timing.seconds),
            f"{timing.ratio:.2f}",
            f"{size / 1e6:.1f} MB",
            f"{size / baseline_size:.2f}",
        )

    if options.peers and importlib.util.find_spec("pypomp"):
        report_pypomp()

    print_table("Scaling of the volatility filter", "Particles", "Steps", "Time", "Memory")
    sizes = (1000, 200), (10_000, 200), (1000, 2000)
    filters = {size: compile_filter(filter_with_gradice, MODELS["volatility"], *size) for size in sizes}
    timings = time_paired({size: functools.partial(run, KEY) for size, (run, _) in filters.items()}, rounds=5)
    for size in sizes:
        print_row(
            *(f"{x:,}" for x in size),
            f"{timings[size].ratio:.1f} ×",
            f"{filters[size][1] / filters[sizes[0]][1]:.1f} ×",
        )
