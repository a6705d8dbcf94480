"""Importance sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.arrays import is_float, widen
from gradice.core.errors import EstimatorError
from gradice.distributions.adapter import as_distribution
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.closures import convert_closures
from gradice.distributions.finite import is_finite
from gradice.distributions.structured.argmax import Argmax, NoisyScores
from gradice.distributions.structured.selection import Selection
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, compute_scores
from gradice.estimators.draws import Draws


class Importance(Estimator):
    """Draws from a proposal q, and weighs each sample by p(x) / q(x) (Kahn and Marshall 1953).

        g = Σⱼ ∇(p(xⱼ) · f(xⱼ)) / (k · q(xⱼ)),    xⱼ ~ q

    It is unbiased at every order. q must be able to sample whatever p can, and no derivative flows into it.
    In a particle filter, each particle draws one sample from q, and q is trained to lower the variance of the weights.

    Args:
        proposal: q, a distribution whose samples have the shape of the site's.
        k: The number of samples.
    """

    order = None
    k: int

    def __init__(self, proposal: Any, k: int = 4) -> None:
        self.proposal, _ = convert_closures(as_distribution(proposal))
        self.k = as_k(self, k)

    def supports(self, distribution: Distribution) -> bool:
        return not isinstance(distribution, Argmax | NoisyScores)  # a solution has no probability to weigh

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        q, like = stop_gradient(self.proposal), distribution._like()
        checks = check_proposal(q, distribution)
        x = jax.vmap(q.sample)(jax.random.split(key, self.k)).astype(like.dtype)
        log_p = compute_scores(distribution, x)
        log_q = compute_scores(q, x).astype(log_p.dtype)
        return Draws(x, weights=jnp.exp(log_p - log_q) / self.k, possible=log_p != -jnp.inf, faults=checks)


def check_proposal(q: Distribution, distribution: Distribution) -> dict[str, jax.Array]:
    """Rejects a proposal of another shape or kind, and returns the runtime checks on its support."""
    like = distribution._like()
    if q._like().shape != like.shape:
        raise EstimatorError(
            f"Importance's proposal draws samples of shape {q._like().shape}, and the site's have {like.shape}. "
            "Broadcast the proposal's parameters."
        )
    if not _is_compatible_proposal(q, distribution):
        raise EstimatorError(
            f"Importance cannot weigh this {distribution._name} against this {q._name}, whose values are of "
            "another kind or number. Use a proposal over the same values."
        )
    return _check_coverage(q, stop_gradient(distribution))


def _check_coverage(q: Distribution, p: Distribution) -> dict[str, jax.Array]:
    """A runtime check that q can sample all that p can, where their outcomes or their bounds are known."""
    message = (
        "Importance's proposal cannot sample some values that the site can, so their costs would be omitted. Use a "
        "proposal whose support contains the site's"
    )
    if is_finite(p) and p.batch_shape == q.batch_shape:
        like = q._like()
        values = jnp.asarray(p.outcomes).astype(like.dtype)
        log_q = jax.vmap(lambda value: q.log_prob(jnp.broadcast_to(value, like.shape)), out_axes=-1)(values)
        return {message: ((p._outcome_log_probs() > -jnp.inf) & (log_q == -jnp.inf)).any()}
    p_bounds, q_bounds = p._get_bounds(), q._get_bounds()
    if p_bounds is None or q_bounds is None:
        return {}
    p_low, p_high, q_low, q_high = promote_arrays(*map(widen, (*p_bounds, *q_bounds)))
    return {message: jnp.any(q_low > p_low) | jnp.any(q_high < p_high)}


def _is_compatible_proposal(q: Distribution, p: Distribution) -> bool:
    """Whether q may be able to draw all that p can, as far as shapes and types tell."""
    for selection, other in (q, p), (p, q):
        if isinstance(selection, Selection):
            return selection._has_same_outcomes(other)
    q_outcomes, p_outcomes = jax.eval_shape(lambda: (q.outcomes, p.outcomes))
    if q.reparameterised or p.reparameterised:  # a density cannot be weighed against a probability
        return q_outcomes is None and p_outcomes is None and is_float(q._like()) and is_float(p._like())
    if q_outcomes is None or p_outcomes is None:
        return True
    extra_count = len(q_outcomes) - len(p_outcomes)
    # A Bernoulli's log_prob is meant for relaxed values too, and does not rule others out.
    return q_outcomes.shape[1:] == p_outcomes.shape[1:] and (
        extra_count == 0 if isinstance(p, Bernoulli) else extra_count >= 0
    )
