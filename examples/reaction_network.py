"""Fits two rates of the reaction network of simulators/gillespie.py, so that its mean counts reach a target."""

import argparse

import jax
import jax.numpy as jnp
import optax
from simulators.gillespie import simulate_counts

import gradice as gd

TARGET = jnp.array([3.0, 6.0])  # molecules of mRNA and of protein
estimate_counts = gd.expectation(simulate_counts, num_samples=128, max_steps=400)


def compute_loss(log_rates, key):
    """Its gradient is that of half the squared relative error of the means, since the two estimates are independent."""
    first, second = (estimate_counts(jnp.exp(log_rates), key) / TARGET for key in jax.random.split(key))
    return jax.lax.stop_gradient(first - 1) @ second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()

    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, args.steps))

    @jax.jit
    def update(log_rates, state, key):
        updates, state = optimizer.update(jax.grad(compute_loss)(log_rates, key), state)
        return log_rates + updates, state

    log_rates, state = jnp.zeros(2), optimizer.init(jnp.zeros(2))
    for key in jax.random.split(jax.random.key(0), args.steps):
        log_rates, state = update(log_rates, state, key)
    rates = jnp.exp(log_rates)
    means = jax.vmap(simulate_counts, (None, 0))(rates, jax.random.split(jax.random.key(1), 10_000)).mean(0)
    print(f"With transcription at {rates[0]:.2f} and translation at {rates[1]:.2f}, the means are ", end="")
    print(f"{means[0]:.2f} mRNA and {means[1]:.2f} protein molecules. The target is {TARGET}.")


if __name__ == "__main__":
    main()
