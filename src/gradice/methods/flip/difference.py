"""`Flip`'s gradient, as a term that keeps `Score`'s samples and its higher derivatives.

Both estimate the gradient by a site's logits, so their difference has mean zero. The term is that difference times the
logits, whose derivatives of every order then have mean zero too.
"""

from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.base import Distribution
from gradice.engine.ir.program import Program, Site
from gradice.engine.surrogate.callbacks import call_estimator
from gradice.engine.surrogate.corrections import compute_site_costs
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.neighbors import Neighbours
from gradice.estimators.score_function.score import Score
from gradice.methods.flip.estimator import Flip
from gradice.methods.flip.method import Counterfactuals


class ScoreWithFlip(Score):
    """What the default selects for many `Bernoulli` or `OneHot` variables that a network reads."""

    mixable = False

    def neighbours(self, distribution: Distribution, value: jax.Array) -> Neighbours:
        return Flip().neighbours(distribution, value)


class FlipDifferences(Counterfactuals):
    replaces_scores = False

    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        return isinstance(site.estimator, ScoreWithFlip)

    def amend_loss(self, evaluation: Evaluation, loss: jax.Array) -> jax.Array:
        costs, sites = compute_site_costs(evaluation), evaluation.plan.program.sites
        for index in self._flipped:
            term = call_estimator(evaluation, index, "correction", _linearize_score, costs[index])
            reach = evaluation.get_site_reach(sites[index])
            loss -= evaluation.expect(term, reach, evaluation.stopped_weights, None).array  # type: ignore[arg-type]
        return sum(self._compute_terms(evaluation, loss), loss)


def _linearize_score(estimator: Estimator, distribution: Any, draws: Draws, costs: Downstream) -> jax.Array:
    """The advantage times the score, to first order in the logits."""
    gradient = jax.lax.stop_gradient(estimator.advantage(costs) * (draws.values - distribution.probs))
    return jnp.sum(gradient * infinitesimal(distribution.logits))
