"""Calibrates the 1,000 parameters of simulators/agents.py, with 100,000 agents, to each district's attack rate.

The gradient of the squared error of the *expected* rates is that of the rates, weighted by the residuals of another
run. The plot compares gradice's default with `gd.Score` and with evolution strategies, at five runs for each update.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from simulators.agents import DISTRICT_COUNT, simulate_attack_rates

import gradice as gd

RUNS_PER_UPDATE, PERTURBATION_SCALE = 5, 0.1


def weigh_rates(parameters, residuals, key):
    return residuals @ simulate_attack_rates(parameters, key)


def estimate_by_evolution(parameters, residuals, key):
    """Two antithetic pairs, each with common random numbers."""

    def estimate_pair(key):
        noise_key, key = jax.random.split(key)
        noise = PERTURBATION_SCALE * jax.random.normal(noise_key, parameters.shape)
        change = weigh_rates(parameters + noise, residuals, key) - weigh_rates(parameters - noise, residuals, key)
        return change * noise / (2 * PERTURBATION_SCALE**2)

    return jax.vmap(estimate_pair)(jax.random.split(key)).mean(0)


GRADIENTS = {
    "the default": jax.grad(gd.expectation(weigh_rates)),
    "Score": jax.grad(gd.expectation(weigh_rates, estimators=gd.Score())),
    "evolution strategies": estimate_by_evolution,
}


def calibrate(estimate_gradient, observed, step_count):
    """The mean squared error before each update."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, step_count), b1=0.5)

    def update(state, key):
        first, second = jax.random.split(key)
        residuals = simulate_attack_rates(state[0], first) - observed
        updates, optimizer_state = optimizer.update(estimate_gradient(state[0], residuals, second), state[1])
        return (state[0] + updates, optimizer_state), (residuals**2).mean()

    initial, keys = jnp.full(DISTRICT_COUNT, 0.4), jax.random.split(jax.random.key(2), step_count)
    return jax.lax.scan(update, (initial, optimizer.init(initial)), keys)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="agent_based_model.png")
    args = parser.parse_args()

    true_parameters = 0.4 + 0.7 * jax.random.normal(jax.random.key(0), (DISTRICT_COUNT,))
    observed = simulate_attack_rates(true_parameters, jax.random.key(1))
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, estimate_gradient in GRADIENTS.items():
        errors = calibrate(estimate_gradient, observed, args.steps)
        axes.semilogy(RUNS_PER_UPDATE * jnp.arange(args.steps), errors, label=name)
        print(f"With {name}, the mean squared error went from {errors[0]:.4f} to {errors[-1]:.4f}.")
    axes.set(xlabel="runs of the simulator", ylabel="mean squared error of a district's attack rate")
    axes.legend()
    figure.savefig(args.plot)
    print(f"The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
