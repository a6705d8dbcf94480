"""The hidden Markov model in NumPyro, which enumerates the states of its `scan` with Funsor."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate, enum, log_density

from benchmarks.hmm_plain import STATES, checked_step

numpyro.enable_validation(False)


def model(params, xs):
    logits = jnp.concatenate([params["transition"], params["start"][None]])

    def step(state, x):
        with numpyro.plate("sequences", len(x), dim=-1):
            state = numpyro.sample("state", dist.Categorical(logits=logits[state]))
            numpyro.sample("x", dist.Normal(params["means"][state], jnp.exp(params["log_scales"])[state]), obs=x)
        return state, None

    scan(step, jnp.full(len(xs), STATES), xs.T)


def loss(params, xs):
    return -log_density(enum(config_enumerate(model), first_available_dim=-2), (params, xs), {}, {})[0] / len(xs)


WORKLOADS = {"hmm": lambda: checked_step(loss)}
