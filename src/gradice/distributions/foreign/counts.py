"""Log-probabilities of NumPyro's count distributions whose derivatives are finite at a mean or a probability of zero.

NumPyro's own formulas give 0 / 0 there. Each function evaluates that formula at substitute parameters, and selects the
limit where the real ones are on the boundary.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_floats
from gradice.distributions.foreign.libraries import get_exact_family

NEGATIVE_BINOMIALS = ("GammaPoisson", "NegativeBinomial2", "NegativeBinomialProbs", "NegativeBinomialLogits")


def compute_odds(part: Any) -> jax.Array:
    """The mean of a negative binomial divided by its concentration.

    `NegativeBinomial2` stores only concentration / mean, whose derivative is NaN at a mean of zero. The engine replaces
    the reciprocal of that quotient by mean / concentration, in `rewrites/reciprocals.py`.
    """
    match get_exact_family(part, "numpyro"):
        case "NegativeBinomialProbs":
            return widen(part.probs) / (1 - widen(part.probs))
        case "NegativeBinomialLogits":
            return jnp.exp(widen(part.logits))
    return widen(jax.lax.reciprocal(as_floats(part.rate, "rate")))  # no conversion may come between the two divisions


def compute_zero_surprisal(part: Any, odds: jax.Array) -> jax.Array:
    """−log P(0) of a negative binomial."""
    concentration, odds = jnp.broadcast_arrays(widen(part.concentration), odds)
    return concentration * jnp.log1p(odds)


def compute_poisson_log_prob(part: Any, value: ArrayLike) -> jax.Array:
    rate = widen(part.rate)
    log_prob = _evaluate_log_prob(part, value, rate=jnp.where(rate == 0, 1, rate))
    return jnp.where(rate == 0, jnp.where(value == 0, -rate, -jnp.inf), log_prob)


def compute_negative_binomial_log_prob(part: Any, odds: jax.Array, value: ArrayLike) -> jax.Array:
    is_zero = (part.concentration == 0) | (odds == 0)
    concentration = jnp.where(is_zero, 1, part.concentration)
    if get_exact_family(part, "numpyro") == "NegativeBinomialLogits":
        substitutes = {"total_count": concentration, "logits": jnp.where(is_zero, 0, part.logits)}
    else:
        substitutes = {"concentration": concentration, "rate": 1 / jnp.where(is_zero, 1, odds)}
    limit = jnp.where(value == 0, -compute_zero_surprisal(part, odds), -jnp.inf)
    return jnp.where(is_zero, limit, _evaluate_log_prob(part, value, **substitutes))


def compute_multinomial_log_prob(part: Any, value: ArrayLike) -> jax.Array:
    log_prob = _evaluate_log_prob(part, value, probs=jnp.where(part.probs == 0, 1, part.probs))
    return jnp.where(((part.probs == 0) & (jnp.asarray(value) != 0)).any(-1), -jnp.inf, log_prob)


def _evaluate_log_prob(part: Any, value: ArrayLike, **parameters: jax.Array) -> jax.Array:
    """The `log_prob` of the class of `part`, with these parameters in place of its own."""
    substitute = copy.copy(part)
    vars(substitute).update(parameters)
    return type(part).log_prob(substitute, value)
