"""Calibrates the epidemic of simulators/sir.py to daily case counts, and plots its expected curve and sensitivities.

The counts are one simulated outbreak. The loss is the squared distance between them and the *expected* curve, so it
multiplies two independent estimates of that curve: squaring one estimate would also penalize the model's variance.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from simulators.sir import simulate_cases

import gradice as gd

TRUE_RATES, RATE_NAMES = jnp.array([0.6, 0.2]), ("infection rate", "recovery rate")
estimate_cases = gd.expectation(simulate_cases, num_samples=64)


def calibrate(observed, step_count):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, step_count))

    def compute_loss(log_rates, key):
        first, second = jax.random.split(key)
        residuals = jax.lax.stop_gradient(estimate_cases(jnp.exp(log_rates), first) - observed)
        return residuals @ estimate_cases(jnp.exp(log_rates), second)

    def update(state, key):
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(state[0], key), state[1])
        return (state[0] + updates, optimizer_state), None

    initial = jnp.log(jnp.array([0.4, 0.3]))
    keys = jax.random.split(jax.random.key(1), step_count)
    return jnp.exp(jax.lax.scan(update, (initial, optimizer.init(initial)), keys)[0][0])


def plot_fit(rates, observed, path):
    estimate = gd.expectation(simulate_cases, num_samples=4000)
    sensitivities, curve = jax.jacfwd(lambda rates: (estimate(rates, jax.random.key(2)),) * 2, has_aux=True)(rates)
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(observed, "o", label="observed")
    left.plot(curve, label="expected")
    left.set(xlabel="day", ylabel="new cases")
    right.plot(sensitivities * rates / 100, label=RATE_NAMES)
    right.set(xlabel="day", ylabel="change of expected cases for a 1% higher rate")
    left.legend()
    right.legend()
    figure.savefig(path)
    return curve


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="epidemic.png")
    args = parser.parse_args()

    observed = simulate_cases(TRUE_RATES, jax.random.key(0))
    rates = calibrate(observed, args.steps)
    error = jnp.sqrt(((plot_fit(rates, observed, args.plot) - observed) ** 2).mean())
    for name, fitted, true in zip(RATE_NAMES, rates, TRUE_RATES, strict=True):
        print(f"The {name} is {fitted:.3f}; the outbreak had {true:.3f}.")
    print(f"The root mean square error is {error:.1f} cases a day. The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
