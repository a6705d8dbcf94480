"""An exact sum over the likeliest outcomes, and one sample of the rest."""

import jax
import jax.numpy as jnp

from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable
from gradice.estimators.draws import Draws
from gradice.estimators.without_replacement.beam import run_beam_search
from gradice.estimators.without_replacement.distinct import Distinct, make_weighted_draws


class SumAndSample(Distinct):
    """Sums the k − 1 likeliest outcomes exactly, and samples one of the rest (Liu et al. 2019), for finite sites.

    With C the likeliest and m the mass outside C,

        g = Σ_{x∈C} ∇(p(x) f(x)) + m · (f(x′) ∇log p(x′) + ∇f(x′)),    x′ ~ p(· | not in C)

    It is unbiased at every order, and at its best when a few outcomes hold most of the mass.

    Args:
        k: The number of outcomes, 2 or more.
    """

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        table = OutcomeTable(distribution)
        k = table.count_joint_outcomes(self.k)
        if k == 1:
            return Draws(table.get_values(jnp.zeros((1, table.variable_count), int)), faults=table.check_total_mass())
        likeliest = run_beam_search(table.compute_log_probs(), k - 1)
        # Of k outcomes sampled without replacement, the first that is outside C is a sample from the rest.
        sampled = run_beam_search(table.compute_log_probs(), k, key).index
        outside = (sampled[:, None] != likeliest.index[None]).any(-1).all(-1)
        x = table.get_values(jnp.vstack([likeliest.index, sampled[jnp.argmax(outside)]]))
        log_weights = jnp.append(likeliest.log_probs, likeliest.log_rest)
        return make_weighted_draws(distribution, x, log_weights)
