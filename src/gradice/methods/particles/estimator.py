"""How a site in a particle filter samples. Its score goes to its particle's weight, and not to a cost."""

import dataclasses
from typing import Any

import jax

from gradice.core.errors import EstimatorError
from gradice.core.pytrees import make_placeholder, partition
from gradice.distributions.base import Distribution
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Binding, Estimated
from gradice.estimators.base import Estimator
from gradice.estimators.common import check_own_sample, log_prob
from gradice.estimators.draws import Draws
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.score_function.importance import Importance, check_proposal


class ScoredParticle(Estimator):
    """One sample from the site's own distribution."""

    order, mixable, plate, scores_plainly = None, True, "samples", True

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        x = jax.lax.stop_gradient(distribution).sample(key)
        return Draws(x, scores=log_prob(distribution, x), faults=check_own_sample(distribution, x))


class ProposedParticle(Estimator):
    """One sample from `proposal`. Its `extras` are its log-probability there."""

    order, mixable, plate = None, True, "samples"

    def __init__(self, proposal: Distribution) -> None:
        self.proposal = proposal

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        proposal = jax.lax.stop_gradient(self.proposal)
        checks = check_proposal(proposal, distribution)
        x = proposal.sample(key).astype(distribution._like().dtype)
        return Draws(x, scores=log_prob(distribution, x), extras=log_prob(self.proposal, x), faults=checks)


def select_particle_estimator(
    program: Program, block: ParticleBlock, site: AbstractSite, choice: Estimator | Binding | None
) -> Estimator | Binding:
    """The estimator of a site in `block`. Of the user's `choice`, only a proposal or a request for a score counts."""
    if site.drawn and not site.is_lifted:
        raise EstimatorError(
            f"Site {site.name!r} has an external sample, but the particles of gd.marginalize({block.name!r}) must draw "
            "their own. Use gd.observe for data."
        )
    estimator: Any = choice.estimator if isinstance(choice, Estimated) else choice
    if isinstance(estimator, Importance):
        proposed = ProposedParticle(estimator.proposal)
        return _replace_estimator(program, choice) if isinstance(choice, Estimated) else proposed
    is_scored = site.is_lifted or getattr(estimator, "scores_plainly", False)
    return Pathwise() if program.get_distribution(site).reparameterised and not is_scored else ScoredParticle()


def _replace_estimator(program: Program, importance: Estimated) -> Estimated:
    """The binding of a `ProposedParticle` that has the same arrays."""
    avals, treedefs = [program.avals[slot] for slot in importance.settings], []
    jax.eval_shape(
        lambda arrays: treedefs.append(partition(ProposedParticle(importance.treedef.fill(arrays).proposal))[1]), avals
    )
    return dataclasses.replace(importance, estimator=make_placeholder(treedefs[0], avals), treedef=treedefs[0])
