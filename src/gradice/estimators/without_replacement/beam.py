"""The k best joint outcomes of many independent variables, without listing them all."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import sample_gumbel

Pair = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Beam:
    """The outcomes that a search selected, best first, and a summary of the rest.

    Attributes:
        index: Each variable's outcome, `(k, D)`.
        log_probs: `(k,)`. Where fewer than k outcomes are possible, the rest have −inf.
        threshold: κ, the best value among the outcomes left out.
        log_rest: The log of their total probability. It is summed and not subtracted from 1, so it can be tiny.
    """

    index: jax.Array
    log_probs: jax.Array
    threshold: jax.Array
    log_rest: jax.Array


def run_beam_search(log_probs: jax.Array, k: int, key: jax.Array | None = None) -> Beam:
    """Finds the k likeliest outcomes or, with a key, samples k without replacement. It passes no derivative.

    The sample is the top k by G = log p + Gumbel (Kool et al. 2019, "Stochastic Beams and Where to Find Them"). A
    prefix's G is the largest among its completions, so the top k prefixes lead to the top k outcomes, and κ is the
    best G ever dropped.

    Args:
        log_probs: The normalized log-probabilities of D variables, `(D, n)`.
        k: The width of the beam.
        key: The key of the Gumbel noise, or `None` for no noise.
    """
    log_probs = jax.lax.stop_gradient(log_probs)
    (variables, n), dtype = log_probs.shape, log_probs.dtype
    root = jnp.where(jnp.arange(k) == 0, 0, -jnp.inf).astype(dtype)
    root_value, noise = root, None
    if key is not None:
        noise = sample_gumbel(key, (1 + variables * k * n,), dtype)
        root_value, noise = root + noise[0], noise[1:].reshape(variables, k, n)

    def extend(beam: Pair, step: tuple[jax.Array, jax.Array | None]) -> tuple[Pair, tuple[jax.Array, ...]]:
        (phi, value), (log_p, noise) = beam, step
        phi = phi[:, None] + log_p[None]
        value = phi if noise is None else _condition_on_maximum(phi + noise, value[:, None])
        phi = phi.ravel()
        value, selected = _find_top_k(value.ravel(), k + 1)
        selected = selected[:k]
        dropped = jax.nn.logsumexp(phi.at[selected].set(-jnp.inf))
        return (phi[selected], value[:k]), (selected, value[k], dropped)

    def retrace(slot: jax.Array, selected: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.divmod(selected[slot], n)

    (phi, _), (selected, thresholds, dropped) = jax.lax.scan(extend, (root, root_value), (log_probs, noise))
    _, index = jax.lax.scan(retrace, jnp.arange(k, dtype=selected.dtype), selected, reverse=True)
    return Beam(index.T, phi, thresholds.max(initial=-jnp.inf), jax.nn.logsumexp(dropped))


def _find_top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The k largest of `values` and their indices, padded with −inf."""
    return jax.lax.top_k(jnp.pad(values, (0, max(k - len(values), 0)), constant_values=-jnp.inf), k)


def _condition_on_maximum(g: jax.Array, parent: jax.Array) -> jax.Array:
    """Moves each row of independent Gumbels `g` so that its maximum is `parent`."""
    moved = -jnp.logaddexp(-parent, -g + jnp.log(-jnp.expm1(g - g.max(-1, keepdims=True))))
    return jnp.where(g == -jnp.inf, g, moved)
