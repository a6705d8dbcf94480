"""Gives the costs below `DReG` sites the doubly reparameterized gradient. Their values stay as they are.

Each log q is computed again from the samples, with every other input stopped. That removes its score, and keeps the
dependency path from an earlier sample into a later one's log q. Under `gd.iwae`, the log-weight is then computed again
from samples whose derivatives are scaled by the normalized weight. That happens once, at the end of the chain of sites.
XLA merges the copies' forward passes with the originals.

    >>> def program(loc):
    ...     z, log_q = gd.sample_and_log_prob("z", gd.Normal(loc, 1.0), gd.DReG())
    ...     gd.cost("elbo", log_q - z)
    >>> show(program, jnp.zeros(()), after="DoubleReparameterization.rewrite")
    before:
      %0: f32[] = gradice_limit in0
      %1: f32[] = gradice_limit 1.0
      %2: u32[] = count{}
      %3: f32[] = <DReG.draw> key %2 %1 %0
      %4: f32[] = site_value 'z' %3
      %5: f32[] = <log_prob> %4 in0
      %6: f32[] = alias %5
      %7: f32[] = sub %6 %4
      site 'z' by DReG: value %4
      cost 'elbo': value %7
    after:
      %0: f32[] = gradice_limit in0
      %1: f32[] = gradice_limit 1.0
      %2: u32[] = count{}
      %3: f32[] = <DReG.draw> key %2 %1 %0
      %4: f32[] = site_value 'z' %3
      %5: f32[] = <log_prob>
      %6: f32[] = stop_gradient in0
      %7: f32[] = stop_gradient %5
      %8: f32[] = <log_prob> %4 %6 %7
      %9: f32[] = alias %8
      %10: f32[] = sub %9 %4
      site 'z' by DReG: value %4
      cost 'elbo': value %10
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import find_required_steps, propagate_facts
from gradice.engine.ir.program import Program, Reduction, Site
from gradice.engine.ir.steps import Carry, Step, get_sources, is_effectful
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.methods.dreg.log_prob_uses import find_costs_to_reparameterize


class DoubleReparameterization(Method):
    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        return site.estimator.reparameterises_score

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        return reparameterize_scores(analysis, self.sites)


def reparameterize_scores(analysis: Analysis, indices: Sequence[int]) -> Program:
    program = analysis.program
    plain, bounds = find_costs_to_reparameterize(analysis, indices)
    rewriter, sites = Rewriter(program), [program.sites[i] for i in indices]
    log_probs: list[Any] = [site.log_prob for site in sites]
    draws = {site.value: site.value for site in sites}
    values: dict[Slot, Slot] = {}

    def rerun(targets: Sequence[Slot], draws: Mapping[Slot, Slot]) -> None:
        scoreless = _recompute(rewriter, draws, log_probs, stop=True)
        changed = {old: new for old, new in (*draws.items(), *scoreless.items()) if old != new}
        values.update(_recompute(rewriter, changed, targets, fixed=draws))

    rerun([cost.value for cost in plain], draws)
    for cost, bound_sites in bounds.items():
        share = _emit_normalized_weight(rewriter, cost)
        scaled = {}
        for site in (program.sites[i] for i in bound_sites):
            with rewriter.use_predicate(site.when), rewriter.use_label("scale the derivative"):
                scaled[site.value] = rewriter.call(_scale_derivative, site.value, share)
        rerun([cost.value], draws | scaled)
    rewriter.masks.update({new: program.masks[old] for old, new in values.items() if old in program.masks})
    return rewriter.finish(
        costs=tuple(dataclasses.replace(c, value=values.get(c.value, c.value)) for c in program.costs)
    )


def _recompute(
    rewriter: Rewriter,
    given: Mapping[Slot, Slot],
    targets: Sequence[Slot],
    *,
    fixed: Collection[Slot] = (),
    stop: bool = False,
) -> dict[Slot, Slot]:
    """Copies the steps from the `given` slots to `targets`, to read other slots in their place, and maps the targets.

    The `fixed` slots are not computed again. With `stop`, no derivative enters the copies but through `given`.
    """
    retained = {*given, *fixed}
    steps = [step for step in rewriter.program.steps if retained.isdisjoint(step.outputs) and not is_effectful(step)]
    steps, below = find_required_steps(steps, targets), dict.fromkeys(given, True)

    carries = {step.next: step.outputs for step in steps if isinstance(step, Carry)}  # a copied carry needs its own

    def transfer(step: Step) -> list[bool]:
        read = [*get_sources(step), *carries.get(step.outputs[0], ())] if step.inputs else []
        return [any(map(below.get, read))] * len(step.outputs)

    propagate_facts(steps, below, transfer)
    steps = [step for step in steps if below[step.outputs[0]]]
    renamed = {slot: rewriter.add_slot(rewriter.avals[slot]) for step in steps for slot in step.outputs} | dict(given)
    for slot in sorted({slot for step in steps for slot in step.inputs} - renamed.keys()) if stop else ():
        known = slot in rewriter.constants and not isinstance(rewriter.constants[slot], jax.core.Tracer)
        if is_float(rewriter.avals[slot]) and not known:
            renamed[slot] = rewriter.call(jax.lax.stop_gradient, slot)
    for step in steps:
        changes = {"next": renamed[step.next]} if isinstance(step, Carry) else {}
        rewriter.clone(step, renamed, outputs=tuple(map(renamed.__getitem__, step.outputs)), **changes)
    return {slot: renamed.get(slot, slot) for slot in targets}


def _emit_normalized_weight(rewriter: Rewriter, bound: Reduction) -> Slot:
    """w̃ of each particle of a `gd.iwae`."""
    baseline: Any = bound.baseline
    axis = baseline.axis
    with rewriter.use_predicate(bound.when), rewriter.use_label("normalise"):
        columns = [
            rewriter.join(slot, axis) for slot in (baseline.source, rewriter.axes[axis].weights) if slot is not None
        ]
        return rewriter.split(rewriter.call(_softmax, *columns), axis)


def _softmax(log_weights: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    if weights is not None:
        log_weights = jnp.where(weights == 0, -jnp.inf, log_weights + jnp.log(weights).astype(log_weights.dtype))
    return jnp.nan_to_num(jax.nn.softmax(jax.lax.stop_gradient(log_weights)))  # there may be no active particle


@jax.custom_jvp
def _scale_derivative(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


@_scale_derivative.defjvp
def _scale_derivative_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, factor = primals
    return x, factor.astype(x.dtype) * tangents[0]
