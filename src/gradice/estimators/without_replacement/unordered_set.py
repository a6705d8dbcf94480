"""Sampling without replacement, averaged over the order of the samples."""

import math

import jax
import jax.numpy as jnp

from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable
from gradice.estimators.common import subtract_baseline
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.without_replacement.beam import run_beam_search
from gradice.estimators.without_replacement.distinct import Distinct, compute_log_gumbel_survival, make_weighted_draws


class UnorderedSet(Distinct):
    """Sampling without replacement, averaged over the order of the samples (Kool et al. 2020), for finite sites.

    With S the sample, m the mass outside it, and I(C) = ∫₀^∞ e⁻ᵗ Π_{i∈S∖C} (1 − exp(−t pᵢ / m)) dt,

        wₛ = pₛ · I({s}) / I(∅)
        bₛ = pₛ fₛ + Σ_{j∈S∖s} pⱼ fⱼ · I({s, j}) / I({s})
        g  = Σₛ wₛ · ((fₛ − bₛ) ∇log pₛ + ∇fₛ)

    It is unbiased at every order. It acts like leave-one-out on a diffuse site, and like enumeration on a peaked one.

    Args:
        k: The number of outcomes, 2 or more.
    """

    needs_costs = True

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        table = OutcomeTable(distribution)
        beam = run_beam_search(table.compute_log_probs(), table.count_joint_outcomes(self.k), key)
        log_p = beam.log_probs
        less_one, less_two = _compute_log_ratios(log_p, beam.log_rest)
        mixture = jnp.exp(log_p[None] + jnp.where(jnp.eye(len(log_p), dtype=bool), 0, less_two - less_one[:, None]))
        return make_weighted_draws(distribution, table.get_values(beam.index), log_p + less_one, extras=mixture)

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        f = costs.value if draws.possible is None else jnp.where(draws.possible, costs.value, 0)
        return subtract_baseline(draws.scores, jnp.multiply(*promote_arrays(draws.extras, f)).sum(-1))


def _compute_log_ratios(log_p: jax.Array, log_rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log I({s})/I(∅), `(k,)`, and log I({s, j})/I(∅), `(k, k)`, by the trapezoid rule in y = log t.

    Inclusion–exclusion would give them exactly on paper, but it cancels to noise at k = 8 even in float64.
    """
    k = len(log_p)
    # The integrand peaks by t = k + 1, with a width in y of 1/√k.
    y = jnp.linspace(-20, max(5, math.log(4 * k)), 128 * math.ceil(math.sqrt(k) / 4), dtype=log_p.dtype)
    log_factors = compute_log_gumbel_survival(log_p[:, None], log_rest - y[None])
    largest = log_factors[:, -1]  # taken out, so that what is left fits a float32 even where log p is in the hundreds
    log_factors -= largest[:, None]
    integrand = jax.nn.softmax(y - jnp.exp(y) + log_factors.sum(0))
    inverse = jnp.exp(-log_factors)
    less_one = integrand[None] * inverse
    less_two = jnp.matmul(less_one, inverse.T, precision="highest")
    return jnp.log(less_one.sum(-1)) - largest, jnp.log(less_two) - largest[None] - largest[:, None]
