"""Checks that an estimator suits its site, and that its `draw` follows the protocol."""

from typing import Any

import numpy as np

from gradice.core.errors import EstimatorError
from gradice.core.text import format_type
from gradice.distributions.base import Distribution
from gradice.distributions.categorical import Categorical, OneHot
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite
from gradice.estimators.base import Estimator


def explain_unsupported(estimator: Estimator, distribution: Distribution) -> str:
    reason = f"{type(estimator).__name__} does not support {distribution._name}."
    if isinstance(distribution, Categorical) and estimator.supports(OneHot(logits=np.zeros(2))):
        reason += " It does support gd.OneHot, whose samples are floats."
    return reason


def check_context(program: Program, step: AbstractSite, estimator: Estimator) -> None:
    """Checks the estimator against the scans around its site, and against an external sample."""
    name, kind, coupled = step.name, type(estimator).__name__, estimator.plate is None
    if step.drawn and not estimator.scores_plainly:
        raise EstimatorError(
            f"Site {name!r} has an external sample, but {kind} must draw its own. Use Score or PPO there."
        )
    if coupled and not estimator.enumerates and step.times:
        raise EstimatorError(
            f"Site {name!r} is in a gd.scan, where the coupled samples of {kind} would multiply at every step. "
            "Use Score or Enumerate, or write a Python loop with a gd.scope for each step."
        )
    if (coupled or estimator.needs_slope) and any(program.axes[axis].starts is not None for axis in step.times):
        raise EstimatorError(
            f"Site {name!r} uses {kind}, which cannot take account of gd.end_episode. Use Score or PPO there."
        )


def check_draws(name: str, estimator: Estimator, draws: Any, like: Any) -> int | None:
    """Checks the result of an estimator's `draw`, and returns the number of samples if they are coupled."""
    lead = draws.values.shape[:1] if estimator.plate is None else ()
    prefix = f"Site {name!r}: {type(estimator).__name__}.draw returned"
    if estimator.plate is None and not any(lead):
        raise EstimatorError(
            f"{prefix} no leading axis of samples. To return one sample, give the estimator a `plate`."
        )
    if (draws.values.shape, draws.values.dtype) != ((*lead, *like.shape), like.dtype):
        raise EstimatorError(
            f"{prefix} values of {format_type(draws.values)}, where "
            f"{like.dtype}{[*lead, *like.shape]} is right. Only a coupled estimator has a leading axis of samples."
        )
    if not lead and (draws.weights is not None or draws.possible is not None):
        raise EstimatorError(f"{prefix} weights, which only a coupled estimator may. Set its `plate` to None.")
    for field in ("weights", "scores", "possible"):
        if (array := getattr(draws, field)) is not None and array.shape != lead:
            raise EstimatorError(
                f"{prefix} {field} of shape {array.shape}, where {lead} is right: one for each sample."
            )
    for cause, flag in draws.faults.items():
        if flag.shape or flag.dtype != bool:
            raise EstimatorError(
                f"{prefix} {format_type(flag)} for the runtime check {cause!r}, where one boolean is right."
            )
    return lead[0] if lead else None
