"""The variance and the time of the default estimator, against `Score` with the same four samples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from benchmarks import simulators
from benchmarks.tables import print_row, print_table
from benchmarks.timing import time_paired

KEY = jax.random.key(0)


def simulate_predation(rates, key):
    """Lotka and Volterra's predators and prey, by tau leaping."""

    def step(state, key):
        prey, predators = state
        events = jax.random.poisson(key, rates * jnp.stack([prey, prey * predators / 300, predators]))
        state = jnp.maximum(state + events[:2] - events[1:], 1)
        return state, ((state / 300 - 1) ** 2).sum()

    return jax.lax.scan(step, jnp.array([400, 250]), jax.random.split(key, 15))[1].sum()


def simulate_spins(coupling, key):
    """Glauber dynamics on a ring."""

    def step(spins, key):
        field = 0.1 + coupling * (jnp.roll(spins, 1) + jnp.roll(spins, -1))
        return jnp.where(jax.random.bernoulli(key, jax.nn.sigmoid(2 * field)), 1.0, -1.0), None

    spins = jax.lax.scan(step, jnp.ones(64), jax.random.split(key, 12))[0]
    return -(spins * jnp.roll(spins, 1)).mean()


def simulate_navigation(policy, key):
    """A point that takes one of four moves towards a goal."""
    moves = 0.2 * jnp.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def step(position, key):
        position += moves[jax.random.categorical(key, jnp.append(position, 1) @ policy)]
        return position, jnp.sqrt(0.1 + ((position - 1) ** 2).sum())

    return jax.lax.scan(step, jnp.zeros(2), jax.random.split(key, 40))[1].mean()


def simulate_kicked_rotor(weights, key):
    """Chirikov's standard map, which is chaotic, with random kicks."""

    def step(state, key):
        angle, momentum = state
        momentum += 3 * jnp.sin(angle) + 0.3 * jax.random.bernoulli(key, jax.nn.sigmoid(weights @ jnp.cos(state)))
        return jnp.stack([angle + momentum, momentum]), jnp.cos(momentum)

    return jax.lax.scan(step, jnp.array([1.0, 0.0]), jax.random.split(key, 30))[1].sum()


@functools.partial(gd.blackbox, result=jax.ShapeDtypeStruct((), jnp.float32))
def count_runs(bits):
    return np.float32(np.count_nonzero(np.diff(bits)))


def call_black_box(logits, key):
    return count_runs(jax.random.bernoulli(key, jax.nn.sigmoid(logits)))


def list_models():
    """Each model's name, function and parameters. Nothing in gradice was tuned on the last five."""
    for name, make_model in simulators.MODELS.items():
        model = make_model()
        yield name, functools.partial(simulators.simulate, model), model.theta
    yield "predation", simulate_predation, jnp.array([0.1, 0.1, 0.1])
    yield "spins", simulate_spins, 0.3
    yield "navigation", simulate_navigation, jnp.zeros((3, 4))
    yield "kicked rotor", simulate_kicked_rotor, jnp.array([0.5, -0.5])
    yield "black box", call_black_box, jnp.linspace(-1, 1, 32)


def make_training_step(function, theta, estimators):
    trainer = gd.Trainer(
        lambda theta, key: function(theta, key), jnp.asarray(theta), optax.sgd(0.0), estimators=estimators
    )
    return lambda: trainer.fit(steps=trainer.step + 640, progress=False)


def report(options):
    print_table(
        "The default estimator", "Model", "Variance of `Score`", "Of the default", "Time × `Score`", "In a `Trainer`"
    )
    for name, function, theta in list_models():
        choices = {"score": gd.Score(), "default": None}
        gradients = {x: jax.jit(jax.grad(gd.expectation(function, estimators=y))) for x, y in choices.items()}
        keys = list(jax.random.split(KEY, 1000 if name.startswith(("epidemic", "agents")) else 3000))
        score, default = (np.var([f(theta, key) for key in keys], 0).sum() for f in gradients.values())
        steps = {x: functools.partial(f, theta, KEY) for x, f in gradients.items()}
        ratio, training = time_paired(steps, rounds=options.rounds, seconds=0.03)["default"].ratio, ""
        if default > 0.8 * score:
            steps = {x: make_training_step(function, theta, y) for x, y in choices.items()}
            training = f"{time_paired(steps, rounds=7)['default'].ratio:.2f}"
        print_row(name, f"{score:.3g}", f"{default:.3g}", f"{ratio:.2f}", training)
