"""Fits the epidemic of simulators/sir.py to an influenza outbreak with a particle filter, and plots the filtered band.

The data are the boys in bed on each day from 22 January 1978, of 763 in a boarding school in the north of England:
"Influenza in a boarding school", British Medical Journal 1978, volume 1, page 587. They were read from its figure by
de Vries et al. (2006), and are published in the R package `outbreaks`.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from simulators.sir import advance

import gradice as gd

IN_BED = jnp.array([3.0, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
POPULATION, STEPS_PER_DAY = 763.0, 2


def filter_outbreak(log_parameters, key):
    """The parameters are the daily rates of infection and recovery, and the relative error of a count."""
    *rates, error = jnp.exp(log_parameters)
    advance_step = functools.partial(advance, jnp.stack(rates) / STEPS_PER_DAY, POPULATION)

    def observe_day(state, inputs):
        state, _ = jax.lax.scan(advance_step, state, jax.random.split(inputs[0], STEPS_PER_DAY))
        infected = gd.deterministic("infected", state[1])
        gd.observe("in bed", gd.Normal(infected, jnp.sqrt(1 + infected + (error * infected) ** 2)), inputs[1])
        return state, None

    with gd.marginalize("likelihood", num_particles=500):
        jax.lax.scan(observe_day, (POPULATION - 1, 1.0), (jax.random.split(key, len(IN_BED)), IN_BED))


def plot_band(log_parameters, path):
    posterior = gd.posterior(filter_outbreak)(log_parameters, jax.random.key(0))
    particles, weights = np.asarray(posterior.particles["infected"]), np.asarray(posterior.weights["infected"])
    low, high = np.quantile(particles, [0.05, 0.95], axis=1, weights=weights, method="inverted_cdf")
    figure, days = Figure(figsize=(6, 4), layout="constrained"), np.arange(1, len(IN_BED) + 1)
    axes = figure.subplots()
    axes.fill_between(days, low, high, alpha=0.3, label="90% of the filtering distribution")
    axes.plot(days, posterior.means["infected"], label="filtering mean")
    axes.plot(days, IN_BED, "ko", label="in bed")
    axes.set(xlabel="day", ylabel="boys")
    axes.legend()
    figure.savefig(path)
    return posterior.means["infected"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--plot", default="boarding_school.png")
    args = parser.parse_args()

    optimizer = optax.adam(optax.cosine_decay_schedule(0.08, args.steps), b2=0.9)
    trainer = gd.Trainer(filter_outbreak, jnp.log(jnp.array([1.5, 0.3, 0.5])), optimizer)
    losses = trainer.fit(steps=args.steps)["loss"]
    error = jnp.sqrt(((plot_band(trainer.model, args.plot) - IN_BED) ** 2).mean())
    infection, recovery, _ = jnp.exp(trainer.model)
    print(f"The negative log-likelihood went from {losses[0]:.1f} to {losses[-1]:.1f}.")
    print(f"The daily rate of infection is {infection:.2f}, and that of recovery {recovery:.2f}.")
    print(f"The filtering mean is off by {error:.1f} boys, as a root mean square. The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
