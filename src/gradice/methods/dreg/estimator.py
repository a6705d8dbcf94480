"""The doubly reparameterized gradient."""

import jax

from gradice.distributions.base import Distribution
from gradice.estimators.common import check_own_sample, guard_support
from gradice.estimators.draws import Draws
from gradice.estimators.pathwise import Pathwise


class DReG(Pathwise):
    """`Pathwise` without the noisy score of log q (Tucker et al. 2019), for a site drawn by `gd.sample_and_log_prob`.

    With z = z(η, ε) and ℓ = log q_η(z), the gradient of a cost F(z, ℓ) holds the term a · ∂ℓ/∂η at fixed z, where
    a = ∂F/∂ℓ. That term has the same mean as (da/dz) · ∂z/∂η, which takes its place.

    In an ELBO a is constant, so the term simply goes. That is "sticking the landing" (Roeder et al. 2017), whose
    variance is zero when q is the true posterior. Under `gd.iwae`, with w̃ the normalized importance weights,

        g = −Σᵢ w̃ᵢ² · (d log wᵢ / dzᵢ) · ∂zᵢ/∂η

    It is unbiased and first order, also in a hierarchy of latents. Any other use of ℓ in a cost is an error, and so is
    a later site with a score or with weights that depends on z.

    Args:
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    order = 1
    draws_plainly = False  # its log-probability must be a function of the sample, with the parameters constant
    reparameterises_score = True

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        # The score that is dropped has mean zero only if the support does not move.
        value = guard_support(distribution, super().draw(key, distribution).values)
        return Draws(value, faults=check_own_sample(distribution, value))
