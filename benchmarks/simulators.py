"""Simulators in ordinary JAX, against the same programs in statements and against a hand-written score estimator."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import measure_first_call, time_paired

KEY, SAMPLE_COUNT = jax.random.key(0), 4


class Model(NamedTuple):
    """A Markov chain of binomial samples.

    `get_parameters(theta, state)` returns their counts, or None for Bernoulli variables, and their probabilities.
    `advance(state, sample, index)` returns the next state and a cost.
    """

    theta: Any
    initial: Any
    length: int
    get_parameters: Callable
    advance: Callable


def move_infections(state, sample, _):
    state += jnp.stack([-sample[0], sample[0] - sample[1]])
    return state, state[1].sum()


def make_epidemic(population):
    def get_parameters(beta, state):
        return state, jnp.stack([-jnp.expm1(-beta * state[1] / population), 0.1])

    def advance(*arguments):
        state, infected = move_infections(*arguments)
        return state, infected / population

    return Model(0.3, np.float32([0.98 * population, 0.02 * population]), 30, get_parameters, advance)


def make_agents(population, group_count=1):
    """The epidemic with a Bernoulli variable for each person, and a susceptibility for each group."""

    def get_parameters(betas, state):
        beta = jnp.repeat(betas, population // group_count)
        return None, jnp.stack([state[0] * -jnp.expm1(-beta * state[1].mean()), 0.1 * state[1]])

    infected = np.float32(np.arange(population) < population // 50)
    theta, initial = np.full(group_count, 0.3, np.float32), np.stack([1 - infected, infected])
    return Model(theta, initial, 30, get_parameters, make_epidemic(population).advance)


def make_walk():
    def advance(x, is_up, index):
        x += 2 * is_up - 1
        return x, jnp.where(index == 99, x**2, 0)

    return Model(200.0, 0.0, 100, lambda scale, x: (None, jnp.exp(-x / scale)), advance)


def make_queue():
    def advance(x, is_up, index):
        x = jnp.maximum(x + 2 * is_up - 1, 0)
        return x, jnp.where(index == 49, x, 0)

    return Model(15.0, 0.0, 50, lambda rate, x: (None, rate / (rate + jnp.minimum(x, 25))), advance)


def make_rollout():
    rng = np.random.default_rng(0)
    dynamics, effects = 0.95 * np.linalg.qr(rng.normal(size=(8, 8)))[0], 0.3 * rng.normal(size=(4, 8))

    def advance(state, action, _):
        state = jnp.tanh(state @ dynamics + (2 * action - 1) @ effects)
        return state, ((state - 0.3) ** 2).sum()

    weights = np.float32(0.3 * rng.normal(size=(8, 4)))
    return Model(weights, np.full(8, 0.5, np.float32), 32, lambda w, x: (None, jax.nn.sigmoid(x @ w)), advance)


MODELS = {
    "epidemic-100": functools.partial(make_epidemic, 100),
    "epidemic-100000": functools.partial(make_epidemic, 100_000),
    "agents-1000": functools.partial(make_agents, 1000),
    "walk": make_walk,
    "queue": make_queue,
    "rollout-32": make_rollout,
}


def run_chain(model, theta, key, report):
    """Stacks `report(cost, sample, counts, probabilities)` over the steps."""

    def step(state, inputs):
        counts, p = model.get_parameters(theta, state)
        key, index = inputs
        sample = 1.0 * jax.random.bernoulli(key, p) if counts is None else jax.random.binomial(key, counts, p)
        state, cost = model.advance(state, sample, index)
        return state, report(cost, sample, 1 if counts is None else counts, p)

    return jax.lax.scan(step, model.initial, (jax.random.split(key, model.length), jnp.arange(model.length)))[1]


def simulate(model, theta, key):
    return run_chain(model, theta, key, lambda cost, *_: cost).sum()


def simulate_with_statements(model, theta):
    def step(state, index):
        counts, p = model.get_parameters(theta, state)
        sample = gd.sample("x", gd.Bernoulli(probs=p) if counts is None else gd.Binomial(counts, p))
        state, cost = model.advance(state, sample, index)
        gd.cost("cost", cost)
        return state, None

    gd.scan(step, model.initial, jnp.arange(model.length))


def compute_surrogate(model, theta, key):
    """The score estimator, with costs-to-go and a leave-one-out baseline."""

    def report(cost, sample, counts, p):
        sample, failures = jax.lax.stop_gradient((sample, counts - sample))
        score = sample * jnp.log(jnp.where(sample > 0, p, 1)) + failures * jnp.log1p(-jnp.where(failures > 0, p, 0))
        return jax.lax.stop_gradient(cost), score.sum()

    costs, scores = jax.vmap(lambda key: run_chain(model, theta, key, report))(jax.random.split(key, SAMPLE_COUNT))
    return (jnp.cumsum(scores, 1) * (costs - costs.mean(0))).sum() / (SAMPLE_COUNT - 1)


def compute_differences(model, theta, key):
    def average(theta):
        return jax.vmap(lambda key: simulate(model, theta, key))(jax.random.split(key, SAMPLE_COUNT)).mean()

    return jax.lax.map(lambda h: (average(theta + h) - average(theta - h)) / (2 * h.sum()), jnp.diag(0.01 * theta))


def make_gradients(model):
    with_statements = gd.expectation(functools.partial(simulate_with_statements, model), estimators=gd.Score())
    losses = {
        "hand-written": functools.partial(compute_surrogate, model),
        "statements": lambda theta, key: with_statements(theta, key=key),
        "lifted": gd.expectation(functools.partial(simulate, model), estimators=gd.Score()),
    }
    return {name: functools.partial(jax.jit(jax.grad(loss)), model.theta, KEY) for name, loss in losses.items()}


def report(options):
    print_table("Simulators", "Model", "Gradient", "× hand-written", "× statements", "First call", "× hand-written")
    for name in "epidemic-100000", "agents-1000", "walk", "rollout-32":
        gradients = make_gradients(MODELS[name]())
        first_calls = {form: measure_first_call(gradient) for form, gradient in gradients.items()}
        expected = gradients["hand-written"]()
        np.testing.assert_allclose(gradients["lifted"](), expected, atol=0.01 * np.abs(expected).max())
        _, statements, lifted = time_paired(gradients, rounds=options.rounds, seconds=0.05).values()
        ratios = f"{lifted.ratio:.2f}", f"{lifted.ratio / statements.ratio:.2f}"
        first_ratio = first_calls["lifted"] / first_calls["hand-written"]
        first_call = format_duration(first_calls["lifted"])
        print_row(name, format_duration(lifted.seconds), *ratios, first_call, f"{first_ratio:.2f}")

    print_table("Parameters of agents-1000", "Parameters", "gradice", "Central differences")
    for count in 1, 100, 1000:
        model = make_agents(1000, count)
        differences = functools.partial(jax.jit(functools.partial(compute_differences, model)), model.theta, KEY)
        default = jax.jit(jax.grad(gd.expectation(functools.partial(simulate, model))))
        ours = time_paired({"ours": functools.partial(default, model.theta, KEY)}, rounds=5)["ours"]
        compiled = differences.func.lower(*differences.args).compile()
        seconds = measure_first_call(functools.partial(compiled, *differences.args))
        print_row(f"{count:,}", format_duration(ours.seconds), format_duration(seconds))
