"""The Greeks of an up-and-out call, in plain JAX, beside `jax.grad` and central differences with many more samples.

The payoff drops to zero where the price touches the barrier. `jax.grad` misses the paths that cross it when a parameter
moves, and gets even the sign of the sensitivity to volatility wrong.
"""

import argparse

import jax
import jax.numpy as jnp

import gradice as gd

STRIKE, DATE_COUNT = 100.0, 50
PARAMETERS = {"spot": 100.0, "volatility": 0.2, "barrier": 130.0}


def simulate_payoff(parameters, key):
    scale = parameters["volatility"] / DATE_COUNT**0.5

    def step(state, noise):
        price = state[0] * jnp.exp(scale * noise - scale**2 / 2)
        return (price, state[1] & (price < parameters["barrier"])), None

    (price, is_active), _ = jax.lax.scan(step, (parameters["spot"], True), jax.random.normal(key, (DATE_COUNT,)))
    return is_active * jnp.maximum(price - STRIKE, 0)


@jax.jit
def average_payoff(parameters, keys):
    return jax.vmap(simulate_payoff, (None, 0))(parameters, keys).mean()


def compute_difference(name, keys):
    above, below = (average_payoff(PARAMETERS | {name: factor * PARAMETERS[name]}, keys) for factor in (1.01, 0.99))
    return (above - below) / (0.02 * PARAMETERS[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="batches of 10,000 paths")
    args = parser.parse_args()

    estimate_greeks = jax.jit(jax.grad(gd.expectation(simulate_payoff, num_samples=10_000)))
    greeks = [estimate_greeks(PARAMETERS, key) for key in jax.random.split(jax.random.key(0), args.steps)]
    batches = jax.random.split(jax.random.key(1), (args.steps, 50_000))
    pathwise = jax.grad(average_payoff)(PARAMETERS, batches[0])
    print(f"{'':12}{'gradice':>10}{'differences':>13}{'jax.grad':>10}")
    for name in PARAMETERS:
        ours = sum(batch[name] for batch in greeks) / args.steps
        difference = sum(compute_difference(name, keys) for keys in batches) / args.steps
        print(f"{name:12}{ours:10.3f}{difference:13.3f}{pathwise[name]:10.3f}")


if __name__ == "__main__":
    main()
