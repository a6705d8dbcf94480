"""What the estimators share that never spend two samples on one outcome."""

import jax
import jax.numpy as jnp

from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable, is_finite
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, compute_scores
from gradice.estimators.draws import Draws


class Distinct(Estimator):
    """Takes k distinct joint outcomes of a finite site. If there are no more than k, it takes all and is exact."""

    order = None
    k: int

    def __init__(self, k: int = 4) -> None:
        self.k = as_k(self, k, minimum=2)

    def supports(self, distribution: Distribution) -> bool:
        return is_finite(distribution)


def make_weighted_draws(
    distribution: Distribution, x: jax.Array, log_weights: jax.Array, extras: jax.Array | None = None
) -> Draws:
    """Samples whose weights are constants times p(x) / stop(p(x))."""
    scores, possible = compute_scores(distribution, x), log_weights != -jnp.inf
    return Draws(x, jnp.exp(log_weights), scores, possible, extras, OutcomeTable(distribution).check_total_mass())


def compute_log_gumbel_survival(location: jax.Array, threshold: jax.Array) -> jax.Array:
    """log P(location + Gumbel > threshold). It is 0 for an impossible outcome, which so drops out of any product."""
    x = location - threshold
    log_survival = jnp.where(x < -20, x, jnp.log(-jnp.expm1(-jnp.exp(jnp.minimum(x, 20)))))
    return jnp.where(location == -jnp.inf, 0, log_survival)
