"""Keeps the samples that no evidence depends on, such as those of padded steps, from changing a posterior's mode.

Summing over such a sample gives 1. Maximizing over it gives its largest probability, which depends on its parents and
so would count as evidence about them. Dividing its probabilities by their maximum removes that factor.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradice.engine.ir.axes import Axis
from gradice.engine.ir.blocks import FactorGraph, MarginalBlock
from gradice.engine.runtime.scaled import Scaled, finite_max_log
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.evaluation import Evaluation


def neutralize_unobserved(
    evaluation: Evaluation, block: MarginalBlock, graph: FactorGraph, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The `inputs` of the block's elimination, with a maximum of 1 in each prior that no evidence depends on."""
    remaining = iter(inputs)
    factors = [Scaled(next(remaining), next(remaining) if is_prior else None) for _, is_prior in graph.factors]
    weights = dict(zip(graph.weighted, remaining, strict=True))
    sites = [evaluation.plan.program.sites[latent.site] for latent in block.latents]
    indices = [index for index, (_, is_prior) in enumerate(graph.factors) if is_prior]
    priors = {site.plate: index for site, index in zip(sites, indices, strict=True) if site.plate is not None}
    observed = _find_observed(graph, factors, priors, weights)
    for site, (variable, index) in zip(sites, priors.items(), strict=True):
        counts = observed[variable]
        if site.when is not None:  # where its branch is not taken, its prior is a uniform placeholder
            counts = map_pointwise(jnp.logical_and, counts, evaluation.values[site.when])
        prior = factors[index]
        largest = lift(lambda x: finite_max_log(x)[0], jax.tree.map(lambda x, axis=variable: x.join(axis), prior))
        log = map_pointwise(
            lambda counts, log, largest: jnp.where(counts, log, log - largest), counts, prior.log, largest
        )
        factors[index] = prior._replace(log=log)
    return jax.tree.leaves([factors, list(weights.values())])


def _find_observed(
    graph: FactorGraph, factors: Sequence[Scaled], priors: dict[Axis, int], weights: dict[Axis, Tensor]
) -> dict[Axis, Tensor]:
    """For each enumerated axis, booleans over its rows and steps: whether an active cost depends on that draw."""
    observed = dict.fromkeys(graph.variables, Tensor(False))

    def mark(variable: Axis, flags: Tensor) -> None:
        flags = flags.reduce(graph.inner.union(graph.variables) - graph.variables[variable], jnp.any)
        observed[variable] = map_pointwise(jnp.logical_or, observed[variable], flags)

    def mark_variables(factor: Scaled, flags: Tensor) -> None:
        for variable in {axis for tensor in jax.tree.leaves(factor) for axis in tensor.axes} & observed.keys():
            mark(variable, flags)

    for factor, (scope, is_prior) in zip(factors, graph.factors, strict=True):
        if not is_prior:
            parts = [factor.log, *(weights[axis] for axis in scope.intersection(weights))]
            mark_variables(
                factor, map_pointwise(lambda *xs: functools.reduce(jnp.logical_and, xs, jnp.array(True)), *parts)
            )
    for _ in range(2 * len(graph.chains) + 1):  # a dependency path enters and leaves each chain at most once
        for variable, index in reversed(priors.items()):
            mark_variables(factors[index], observed[variable])
        for chain in reversed(graph.chains):
            is_read = observed[chain.previous].join(chain.time)
            for variable in chain.states:
                mark(variable, lift(_any_later, is_read).split(chain.time))
                mark(variable, observed[chain.last])
            for variable in chain.starts:
                mark(variable, lift(jnp.any, is_read))
    return observed


def _any_later(flags: jax.Array) -> jax.Array:
    """For each step, whether the flag of a later step is true."""
    return jax.lax.cumsum(flags.astype(jnp.int32), reverse=True) > flags.astype(jnp.int32)
