"""A stochastic SIR epidemic in plain JAX, with binomial transitions (the chain-binomial model)."""

import functools

import jax
import jax.numpy as jnp

POPULATION, INITIALLY_INFECTED, DAY_COUNT = 1000.0, 10.0, 30


def advance(rates, population, state, key):
    """The susceptible and infected after one step, and its new cases. `rates` are those of infection and recovery."""
    susceptible, infected = state
    infection_key, recovery_key = jax.random.split(key)
    cases = jax.random.binomial(infection_key, susceptible, -jnp.expm1(-rates[0] * infected / population))
    recoveries = jax.random.binomial(recovery_key, infected, -jnp.expm1(-rates[1]))
    return (susceptible - cases, infected + cases - recoveries), cases


def simulate_cases(rates, key):
    """The number of new cases on each day."""
    initial = POPULATION - INITIALLY_INFECTED, INITIALLY_INFECTED
    return jax.lax.scan(functools.partial(advance, rates, POPULATION), initial, jax.random.split(key, DAY_COUNT))[1]
