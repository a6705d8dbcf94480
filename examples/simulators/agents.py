"""An agent-based epidemic in plain JAX. Each agent lives in a district, which has a susceptibility of its own."""

import jax
import jax.numpy as jnp

DISTRICT_COUNT, DISTRICT_SIZE, WEEK_COUNT = 1000, 100, 5


def simulate_attack_rates(log_susceptibilities, key):
    """The share of each district that is ever infected. An agent is infectious for one week, and meets anyone."""

    def simulate_week(state, key):
        is_susceptible, is_infectious = state
        risk = -jnp.expm1(-jnp.exp(log_susceptibilities)[:, None] * is_infectious.mean())
        is_infectious = is_susceptible & (jax.random.uniform(key, is_susceptible.shape) < risk)
        return (is_susceptible & ~is_infectious, is_infectious), None

    is_seed = jnp.broadcast_to(jnp.arange(DISTRICT_SIZE) < 5, (DISTRICT_COUNT, DISTRICT_SIZE))
    (is_susceptible, _), _ = jax.lax.scan(simulate_week, (~is_seed, is_seed), jax.random.split(key, WEEK_COUNT))
    return 1 - is_susceptible.mean(1)
