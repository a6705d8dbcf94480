"""What the author of an estimator, a baseline, a distribution or a decoder needs."""

from gradice.core.primitives.derivatives import box, hold, infinitesimal
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.estimators.baselines.base import Baseline, Trajectory
from gradice.estimators.common import log_prob, subtract_baseline
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.neighbors import Neighbours
from gradice.language.decoders import Decoder

__all__ = [
    "Baseline",
    "Decoder",
    "Distribution",
    "Downstream",
    "Draws",
    "Estimator",
    "Neighbours",
    "Trajectory",
    "box",
    "hold",
    "infinitesimal",
    "log_prob",
    "subtract_baseline",
]
