"""Combines an evaluation's costs, corrections and fits into one loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import infinitesimal
from gradice.engine.surrogate.corrections import compute_corrections, compute_site_costs
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.engine.surrogate.runtime_checks import apply_runtime_checks
from gradice.estimators.draws import Downstream
from gradice.language.control.branches import cond


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Aux:
    """What a loss made with `has_aux=True` reports beside its value.

    Attributes:
        costs: The estimate of each cost, a scalar, by name. They sum to the loss, unless samples are reweighted.
        metrics: The mean of each metric, by name.
        fits: By site, the loss that trains its critic or control variate.
        output: What the program returned, with each array as a `Plated`. It carries no scores, so it is for reading:
            to differentiate an expectation, make it a cost.
        faults: Booleans, each under a message that names a site and a cause. Where one is true, the loss is NaN.
        metric_weights: For each metric that has a `weight=` or lies in a branch, the mean weight of a row. To combine
            such a metric over batches, weigh each batch by this times its rows.
    """

    costs: dict[str, jax.Array]
    metrics: dict[str, jax.Array]
    fits: dict[str, jax.Array]
    output: Any = None
    faults: dict[str, jax.Array] = field(default_factory=dict)
    metric_weights: dict[str, jax.Array] = field(default_factory=dict)


def estimate_loss(
    evaluation: Evaluation,
    *,
    fit: bool,
    costs: Mapping[int, Downstream] | None = None,
    observe: bool = True,
    differentiable_costs: bool = False,
) -> tuple[jax.Array, Aux]:
    """The loss: the estimate of the objective, whose derivatives estimate the objective's.

    Args:
        fit: Whether it trains critics and control variates.
        costs: By site, the costs that its samples led to, if they are known already.
        observe: Whether, with `fit`, it also updates moving averages.
        differentiable_costs: Whether each of `aux.costs` has the derivatives of its own expectation. Where a method or
            a correction replaces a score in the loss, that takes a second contraction.
    """
    objective, methods = evaluation.compute_surrogates(evaluation.loss_credit), evaluation.plan.methods
    corrections = compute_corrections(evaluation, compute_site_costs(evaluation) if costs is None else costs, fit=fit)
    loss = sum(objective.values(), jnp.zeros(()))
    for method in methods:
        loss = method.amend_loss(evaluation, loss)
    fits = map(infinitesimal, corrections.fits.values())
    loss = sum([*evaluation.compute_bootstrap_terms(), *corrections.terms, *fits], loss)
    loss, checks = apply_runtime_checks(evaluation, loss)
    for observer, cost, when in corrections.observations if observe else ():
        if when is None:
            observer(cost)
        else:
            cond(jnp.any(evaluation.values[when].array), observer, lambda _: None, cost)
    metrics, metric_weights = compute_metrics(evaluation)
    if differentiable_costs and evaluation.full_credit is not evaluation.loss_credit:
        objective = evaluation.compute_surrogates(evaluation.full_credit)
    return loss, Aux(objective, metrics, corrections.fits, faults=checks, metric_weights=metric_weights)


def compute_metrics(evaluation: Evaluation) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The mean of each metric, and the total weight of those whose batch elements do not all count alike."""
    by_name: dict[str, list[Any]] = {}
    for metric in evaluation.plan.program.metrics:
        part = evaluation.values[metric.value], evaluation.reach(metric), metric.slots[1:]
        by_name.setdefault(metric.name, []).append(part)
    means, weights = {}, {}
    for name, parts in by_name.items():
        means[name], weight = evaluation.compute_pooled_mean(parts)
        if any(factors for _, _, factors in parts):
            weights[name] = weight
    for method in evaluation.plan.methods:
        means = method.compute_metrics(evaluation) | means
    return means, weights
