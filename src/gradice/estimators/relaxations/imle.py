"""Implicit maximum likelihood estimation, for the sites of a solver."""

import jax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from gradice.core.arrays import is_float
from gradice.core.checks import as_setting
from gradice.core.errors import EstimatorError
from gradice.core.text import format_type
from gradice.distributions.base import Distribution
from gradice.distributions.structured.argmax import Argmax, NoisyScores
from gradice.estimators.base import Estimator
from gradice.estimators.common import as_k, as_plate
from gradice.estimators.control_variates.base import attach_gradient
from gradice.estimators.draws import Downstream, Draws


class IMLE(Estimator):
    """Solves again with the scores moved against the cost's gradient (Niepert et al. 2021), for `gd.Argmax` sites.

    With θ̃ the noisy scores, z = solver(θ̃), and ∇f the gradient of one example's cost at z,

        g = (z − solver(θ̃ − step · ∇f)) / step

    The solver must return the floats z, shaped like the scores, that maximize scores · z. So for a shortest path, the
    scores are minus the lengths. The cost must be differentiable in z. The estimate is biased and first order, and the
    scale of the noise gets no gradient.

    Args:
        step: How far to move the scores, above zero. If it is too small to change the solution, the gradient is zero.
        k: The number of samples.
        plate: The sample plate, shared with other sites that name it.
    """

    unbiased = False
    mixable = True
    needs_slope = True

    def __init__(self, step: ArrayLike = 10.0, k: int = 1, *, plate: str = "samples") -> None:
        self.step = as_setting(step, "IMLE's step", "positive and finite", lambda s: (s > 0) & (s < float("inf")))
        self.k = as_k(self, k)
        self.plate = as_plate(self, plate)

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Argmax | NoisyScores)

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        if not isinstance(distribution, NoisyScores):
            raise EstimatorError("IMLE needs its site to be drawn by gd.sample.")
        noisy = stop_gradient(distribution).sample(key)
        solution = jax.eval_shape(distribution.solve, noisy)
        if not is_float(solution) or solution.shape != noisy.shape:
            raise EstimatorError(
                f"IMLE needs a solver that returns floats in the shape of its scores, {format_type(noisy)}, and this "
                f"one returns {format_type(solution)}. Return 1.0 for each item that is chosen, and 0.0 for the others."
            )
        return Draws(noisy)

    def correction(self, distribution: NoisyScores, draws: Draws, costs: Downstream) -> jax.Array:  # type: ignore[override]
        assert costs.slope is not None
        noisy, solution = stop_gradient((draws.values, draws.extras))
        step, cost_gradient = stop_gradient((self.step.astype(noisy.dtype), costs.slope.astype(noisy.dtype)))
        target = stop_gradient(distribution).solve(noisy - step * cost_gradient)
        gradient = (solution.astype(noisy.dtype) - target.astype(noisy.dtype)) / step
        # A solver would turn a NaN gradient into an ordinary solution.
        return attach_gradient(distribution.loc, gradient + 0 * cost_gradient)
