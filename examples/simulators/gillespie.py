"""Gene expression by Gillespie's algorithm, in plain JAX: mRNA is transcribed and decays, and so is its protein."""

import jax
import jax.numpy as jnp

DURATION, MRNA_DECAY, PROTEIN_DECAY = 4.0, 1.0, 0.5
CHANGES = jnp.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])  # of mRNA and protein, for each reaction


def simulate_counts(rates, key):
    """The numbers of mRNA and protein molecules at the end. `rates` are those of transcription and translation."""

    def react(state):
        time, counts, key = state
        key, time_key, reaction_key = jax.random.split(key, 3)
        mrna, protein = counts
        propensities = jnp.stack([rates[0], MRNA_DECAY * mrna, rates[1] * mrna, PROTEIN_DECAY * protein])
        time += jax.random.exponential(time_key) / propensities.sum()
        change = jax.random.choice(reaction_key, CHANGES, p=propensities / propensities.sum())
        return time, jnp.where(time < DURATION, counts + change, counts), key

    return jax.lax.while_loop(lambda state: state[0] < DURATION, react, (0.0, jnp.zeros(2), key))[1]
