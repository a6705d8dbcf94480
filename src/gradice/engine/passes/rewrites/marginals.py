"""Makes the costs of each `gd.marginalize` block one cost, −log Σ p(z) · exp(−their sum).

Lowering has enumerated the block's sites, and has added the cost −log p(z) for each. Every cost c now becomes the
factor exp(−c), and one `Eliminate` step sums their product over the sites' axes. Its result depends on none of those
sites, so it is an ordinary cost to all later passes.

>>> def program(means, x):
...     with gd.marginalize("mixture"):
...         z = gd.sample("z", gd.OneHot(logits=jnp.zeros(2)))
...         gd.cost("error", (x - z @ means) ** 2)
>>> show(program, jnp.zeros(2), 0.5, after="eliminate_blocks")
before:
  ...
  cost 'z': value %22 where %8
  cost 'error': value %23 where %8
  ...
after:
  ...
  %24: f32[], %25: f32[], %26: f32[] = <factors> %8 %22 %7 %23
  %27: f32[] = eliminate{z} %24 %25 %26
  ...
  cost 'mixture': value %27
  ...

It comes after NaN masking, which has then treated the block's costs like any others.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import FactorGraph, MarginalBlock
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.steps import Eliminate
from gradice.engine.passes.analysis import Analysis


def eliminate_blocks(program: Program, analysis: Analysis) -> Program:
    if not program.blocks:
        return program
    rewriter = Rewriter(program)
    results = [_eliminate_block(rewriter, analysis, block) for block in program.blocks]
    costs = list(program.costs)
    for block, result in reversed(list(zip(program.blocks, results, strict=True))):
        implicit_deps = frozenset().union(*(costs[index].implicit_deps for index in block.costs))
        whole = Reduction(
            block.name, result, block.within, when=block.when, implicit_deps=implicit_deps, origin=block.origin
        )
        costs[block.costs.start : block.costs.stop] = [whole]
        if block.when is not None:
            rewriter.masks[result] = block.when
    shown: dict[Any, Any] = {(block.shown,): (result,) for block, result in zip(program.blocks, results, strict=True)}
    summed = {latent.site for block in program.blocks for latent in block.latents}
    named = tuple(dataclasses.replace(n, slots=shown.get(n.slots, n.slots)) for n in program.inspection.named)
    return rewriter.finish(
        costs=tuple(costs),
        blocks=tuple(dataclasses.replace(block, costs=range(0)) for block in program.blocks),
        inspection=dataclasses.replace(program.inspection, named=named),
        checks=tuple(dataclasses.replace(f, site=None) if f.site in summed else f for f in program.checks),
    )


def _eliminate_block(rewriter: Rewriter, analysis: Analysis, block: MarginalBlock) -> Slot:
    program = rewriter.program
    costs = {index: program.costs[index] for index in block.costs}
    axes = {axis for cost in costs.values() for axis in analysis.of(cost.slots, cost.within).axes}
    outer = analysis.of([] if block.when is None else [block.when], block.within).axes
    inner = frozenset(axis for axis in axes - outer if axis.kind != "sample")
    plates: dict[int, Any] = {latent.prior: program.sites[latent.site].plate for latent in block.latents}
    variables = {plates[latent.prior]: analysis.get_site_axes(latent.site) & inner for latent in block.latents}
    for chain in block.chains:  # the inner scans come first
        variables[chain.previous] = variables[chain.states[0]]
        variables[chain.last] = variables[chain.previous] - {chain.time}
    weighted = tuple(
        axis
        for axis in program.axes
        if axis in inner and axis.kind == "data" and rewriter.axes[axis].weights is not None
    )
    avals = [program.avals[slot] for cost in costs.values() for slot in cost.slots]
    dtype = functools.reduce(_choose_wider, (aval.dtype for aval in avals if is_float(aval)), jnp.dtype("float32"))

    inputs: list[Slot] = []
    with rewriter.use_label("factors"):
        for index, cost in costs.items():
            log = _emit_log_factor(rewriter, cost, () if index in plates else inner, dtype)
            inputs += rewriter.call(_split_prior, log, *program.axes[plates[index]][:2]) if index in plates else [log]
        inputs += [
            rewriter.call(lambda weights: weights.astype(dtype), rewriter.axes[axis].weights) for axis in weighted
        ]
    factors = tuple((inner.intersection(cost.within), index in plates) for index, cost in costs.items())
    graph = FactorGraph(block.name, factors, variables, inner, weighted, block.chains)
    rewriter.origin = block.origin
    (result,) = rewriter.emit(Eliminate, inputs, [jax.core.ShapedArray((), dtype)], graph)
    return result


def _choose_wider(a: Any, b: Any) -> Any:
    return b if b.itemsize > a.itemsize else a


def _emit_log_factor(rewriter: Rewriter, cost: Reduction, scans: Collection[Axis], dtype: Any) -> Slot:
    """Minus the cost, with its weight and the discounts of `scans`, or zero where it does not count."""
    discounts = [
        rewriter.axes[axis].weights
        for axis in cost.within
        if axis in scans and rewriter.axes[axis].discount is not None
    ]

    def log(parts: list[jax.Array], active: jax.Array | None) -> jax.Array:
        parts = [part.astype(dtype) if active is None else jnp.where(active, part.astype(dtype), 0) for part in parts]
        return -functools.reduce(jnp.multiply, parts)

    return rewriter.call(log, jax.tree.leaves([cost.value, cost.weight, discounts]), rewriter.masks.get(cost.value))


def _split_prior(log: jax.Array, probability: jax.Array, possible: jax.Array) -> list[jax.Array]:
    """A probability as a logarithm and a unit. Where it is zero, the unit is the probability, with its derivative."""
    zero = log == -jnp.inf
    return [jnp.where(zero, 0, log), jnp.where(possible, jnp.where(zero, probability.astype(log.dtype), 1), 0)]
