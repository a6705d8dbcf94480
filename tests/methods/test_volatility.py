"""A particle filter finds the maximum likelihood of a stochastic volatility model."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import gradice as gd


def constrain(xp, parameters):
    """The mean of the log-variance, its persistence, the deviation of a step, and the stationary deviation."""
    persistence, scale = xp.tanh(parameters[1]), xp.exp(parameters[2])
    return parameters[0], persistence, scale, scale / xp.sqrt(1 - persistence**2)


def simulate_returns():
    rng, x, returns = np.random.default_rng(0), 0.0, []
    for _ in range(200):
        x = 0.9 * x + 0.5 * rng.normal()
        returns.append(np.exp((x - 1) / 2) * rng.normal())
    return np.float32(returns)


RETURNS = simulate_returns()


def integrate_on_grid(parameters):
    mean, persistence, scale, stationary = constrain(np, np.asarray(parameters, float))
    grid, spacing = np.linspace(-7 * stationary, 7 * stationary, 301, retstep=True)
    transitions = spacing * stats.norm.pdf(grid, persistence * grid[:, None], scale)
    probabilities, cost = spacing * stats.norm.pdf(grid, 0, stationary), 0.0
    for likelihoods in stats.norm.pdf(RETURNS[:, None], 0, np.exp((mean + grid) / 2)):
        joint = probabilities @ transitions * likelihoods
        probabilities, cost = joint / joint.sum(), cost - np.log(joint.sum())
    return cost


def filter_returns(parameters):
    mean, persistence, scale, stationary = constrain(jnp, parameters)

    def step(x, y):
        x = gd.sample("x", gd.Normal(persistence * x, scale))
        gd.observe("y", gd.Normal(0.0, jnp.exp((mean + x) / 2)), y)
        return x, None

    with gd.marginalize("likelihood", num_particles=256):
        gd.scan(step, gd.sample("x0", gd.Normal(0.0, stationary)), RETURNS)


@pytest.mark.slow
def test_the_fit_is_within_half_a_nat_of_the_maximum_on_a_grid():
    initial = jnp.array([0.5, 0.3, -1.5])
    trainer = gd.Trainer(filter_returns, initial, optax.adam(optax.cosine_decay_schedule(0.1, 300), b2=0.9))
    trainer.fit(steps=300)
    best = optimize.minimize(integrate_on_grid, [-1, 1.5, -0.7]).fun
    assert integrate_on_grid(initial) > best + 20
    assert best - 0.01 < integrate_on_grid(trainer.model) < best + 0.5
