"""The exact expectation over a finite site."""

import functools

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.core.errors import EstimatorError, PlateError
from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable, is_finite
from gradice.distributions.structured.selection import Selection
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Draws


class Enumerate(Estimator):
    """Sums over every outcome, which is exact at every order.

        E[f] = Σ p(x) · f(x)

    A site of D variables with n outcomes each has nᴰ joint outcomes. Separate sites, and the rows of a data plate, are
    summed one at a time where the costs allow it. So are the steps of a `gd.scan` whose carry depends only on the
    latest samples.

    Args:
        limit: The most joint outcomes to accept. More is a `PlateError`.
    """

    order = None
    enumerates = True

    def __init__(self, limit: int = 100_000) -> None:
        self.limit = as_count(limit, "Enumerate's limit", error=EstimatorError)

    def supports(self, distribution: Distribution) -> bool:
        return is_finite(distribution) or isinstance(distribution, Selection)  # so that `draw` says it is too large

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        if not is_finite(distribution):
            raise PlateError(f"{distribution!r} has too many outcomes for Enumerate to list. Use gd.Score.")
        table = OutcomeTable(distribution)
        n, variables, count = table.outcomes, table.variable_count, table.count_joint_outcomes(self.limit + 1)
        if count > self.limit:
            raise PlateError(
                f"Enumerate would need {n}^{variables} outcomes, over its limit of {self.limit:,}. If each variable "
                "has costs of its own, sample them in a gd.plate; otherwise use gd.Score or gd.UnorderedSet."
            )
        digits = jnp.arange(count)[:, None] // n ** jnp.arange(variables)[None, ::-1] % n
        # A product of probabilities, unlike exp(Σ log p), keeps its derivatives where one of them is zero.
        probs, possible = table.compute_probs()
        return Draws(
            table.get_values(digits),
            weights=_compute_outer_product(probs),
            possible=_compute_outer_product(possible),
            faults=table.check_total_mass(),
        )


def _compute_outer_product(factors: jax.Array) -> jax.Array:
    """The outer product `(nᴰ,)` of the rows of `factors`, `(D, n)`."""
    return functools.reduce(lambda a, b: jnp.outer(a, b).ravel(), factors, jnp.ones(1, factors.dtype))
