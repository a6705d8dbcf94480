"""Calls an estimator's methods, which see one example, for all the samples of a site."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import EstimatorError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.distributions.base import Distribution
from gradice.engine.ir.program import Site
from gradice.engine.runtime.masking import MaskedRegion, apply_mask
from gradice.engine.runtime.tensors import Tensor, lift
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Downstream, Draws

EstimatorCallback = Callable[[Estimator, Distribution, Draws, Downstream], jax.Array | None]


@contextlib.contextmanager
def annotate_site_error(site: Site) -> Iterator[None]:
    """Adds the site's name and line to an estimator's error."""
    with annotate_error(site.origin):
        try:
            yield
        except EstimatorError as error:
            raise EstimatorError(f"Site {site.name!r}: {error}") from error


def call_estimator(
    evaluation: Evaluation,
    index: int,
    method: str,
    callback: EstimatorCallback,
    costs: Downstream,
    scores: Tensor | None = None,
) -> Tensor | None:
    """Calls `callback` for each example, and for each sample of an independent estimator.

    It returns one number, or for the `method` "correction" of a coupled estimator, one for each sample. `scores`
    replaces the samples' own.
    """
    site = evaluation.plan.program.sites[index]
    plate = site.plate if site.coupled else None
    slots = site.parameters, site.settings, site.draws
    parameters, settings, draws = jax.tree.map(evaluation.values.__getitem__, slots)
    scores = scores or evaluation.scores.get(index)
    if plate is not None:
        costs, scores = jax.tree.map(lambda tensor: tensor.join(plate), (costs, scores))
    per_draw = plate is not None and method == "correction"
    shape = (plate.size,) if plate and per_draw else ()

    def apply_one(parameters: Any, settings: Any, draws: Any, costs: Downstream) -> jax.Array | None:
        estimator = site.build_estimator(settings)
        result = callback(estimator, site.distribution.fill(parameters), draws, costs)
        if result is not None and jnp.shape(result) != shape:
            raise EstimatorError(
                f"{type(estimator).__name__}.{method} returned shape {jnp.shape(result)}, where {shape} is right."
            )
        return result

    arguments = parameters, settings, dataclasses.replace(draws, scores=scores), costs
    active = None if site.when is None else evaluation.values[site.when]
    with annotate_site_error(site):
        result = lift(
            apply_one, *(arguments if active is None else jax.tree.map(MaskedRegion(active).enter, arguments))
        )
    if result is not None and active is not None:
        result = apply_mask(active, result)
    return result.split(plate) if result is not None and per_draw else result
