"""Importance-weighted sampling without replacement."""

import jax

from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable
from gradice.estimators.draws import Draws
from gradice.estimators.without_replacement.beam import run_beam_search
from gradice.estimators.without_replacement.distinct import Distinct, compute_log_gumbel_survival, make_weighted_draws


class WithoutReplacement(Distinct):
    """Importance-weighted sampling without replacement (Kool et al. 2019), for finite sites.

    S is the top k by log p + Gumbel, and κ is the next value. An outcome is in S with probability
    q = 1 − exp(−exp(log p − κ)), and

        g = Σ_{x∈S} ∇(p(x) f(x)) / q(x)

    It is unbiased at every order, but its weights are heavy-tailed and it has no baseline. Prefer `gd.UnorderedSet`.

    Args:
        k: The number of outcomes, 2 or more.
    """

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        table = OutcomeTable(distribution)
        beam = run_beam_search(table.compute_log_probs(), table.count_joint_outcomes(self.k), key)
        log_q = compute_log_gumbel_survival(beam.log_probs, beam.threshold)
        return make_weighted_draws(distribution, table.get_values(beam.index), beam.log_probs - log_q)
