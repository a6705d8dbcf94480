"""Checks that the log q of each `DReG` site enters the costs in a way for which its formulas hold.

They need ∂cost/∂log q to be constant in the sample, as in an ELBO, or to be a normalized weight, as under `gd.iwae`. So
log q must reach a cost, or a bound's log-weight, only through linear steps whose coefficients ignore the sample.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import Reduction
from gradice.engine.ir.steps import Alias, Op, Step, get_sources
from gradice.engine.passes.analysis import Analysis

# By site, how a value depends on its log q: as that multiple of it, linearly in some other way (None), or through an
# op that is not linear.
Uses = dict[int, float | Op | None]


def find_costs_to_reparameterize(
    analysis: Analysis, indices: Sequence[int]
) -> tuple[list[Reduction], dict[Reduction, list[int]]]:
    """The ordinary costs that hold a log q of these sites, and the bounds, each with the sites that it depends on."""
    return _Checker(analysis, indices).run()


class _Checker:
    def __init__(self, analysis: Analysis, indices: Sequence[int]) -> None:
        self.analysis, self.program, self.indices = analysis, analysis.program, set(indices)
        self.sites = {self.program.sites[i].log_prob: i for i in indices}
        self.uses: dict[Any, Uses] = {}

    def run(self) -> tuple[list[Reduction], dict[Reduction, list[int]]]:
        program = self.program
        for index in self.indices:
            if program.sites[index].log_prob is None:
                self._reject(index, "needs the site's log-probability from gd.sample_and_log_prob. Draw it with that")
        propagate_facts(program.steps, self.uses, self._transfer)
        latents = {latent.site for block in program.blocks for latent in block.latents}  # these become one plain cost
        for position, site in enumerate(program.sites):
            for index in () if position in latents else self._find_sites(site.follows):
                if not site.pathwise or site.draws.weights is not None or site.score is not None:
                    self._reject(index, f"cannot lie above site {site.name!r}, which is not pathwise")
            for index in {i for slot in site.follows for i in self.uses.get(slot, ())}:
                self._reject(index, f"cannot let its log-probability set the parameters of site {site.name!r}")
        plain, bounds = [], {}
        summed = {index for block in program.blocks for index in block.costs}
        for position, cost in enumerate(program.costs):
            weights = [program.axes[axis].weights for axis in self.analysis.get_reduction_reach(cost).axes]
            factors = [slot for slot in (*cost.slots[1:], *weights) if slot is not None]
            bound = cost.baseline if cost.baseline and not cost.baseline.independent else None  # and not gd.best_of
            used = self.uses.get(cost.value, {}) if bound is None else self._find_sites([bound.source])
            if any(self.uses.get(slot) for slot in factors) or (used and self._find_sites(factors)):
                self._reject(
                    min(self._find_sites(factors)), f"cannot let its sample weigh or switch cost {cost.name!r}"
                )
            if used and position in summed:
                self._reject(min(used), f"cannot have its log-probability in cost {cost.name!r}, inside gd.marginalize")
            if used and bound is not None:
                bounds[cost] = self._check_bound(cost)
            elif used:
                self._check_linear(cost, cost.value)
                plain.append(cost)
        return plain, bounds

    def _check_linear(self, cost: Reduction, slot: Slot) -> None:
        for index, use in self.uses.get(slot, {}).items():
            if isinstance(use, Op):
                self._reject(
                    index,
                    "needs its log-probability to be a term of a cost, as in an ELBO, or of a gd.iwae's log-weight. "
                    f"It reaches cost {cost.name!r} through a `{use.name}` whose derivative depends on the sample",
                )

    def _check_bound(self, cost: Reduction) -> list[int]:
        baseline: Any = cost.baseline
        self._check_linear(cost, baseline.source)
        deps = [dep for dep in self.analysis[baseline.source].deps if dep.site in self.indices]
        for dep in deps:
            if self.program.sites[dep.site].times:
                self._reject(dep.site, f"cannot be in a scan below the bound {cost.name!r}")
            if dep.mixed or baseline.axis not in self.analysis.get_site_axes(dep.site):
                self._reject(dep.site, f"needs each particle of {cost.name!r} to depend only on its own sample")
            if self.uses.get(baseline.source, {}).get(dep.site) != -1:
                self._reject(dep.site, f"needs the log-weight of {cost.name!r} to subtract its log-probability once")
        return sorted({dep.site for dep in deps})

    def _find_sites(self, slots: Iterable[Slot]) -> set[int]:
        """Those of the sites whose samples reach the slots."""
        return {dep.site for dep in self.analysis.of(slots).deps} & self.indices

    def _transfer(self, step: Step) -> list[Uses]:
        if step.outputs and step.outputs[0] in self.sites:
            return [{self.sites[step.outputs[0]]: 1.0}]
        inputs = [self.uses.get(slot, {}) for slot in get_sources(step)] if step.inputs else []
        if isinstance(step, Alias):
            return inputs
        factors = self._get_coefficients(step, inputs) if isinstance(step, Op) and any(inputs) else [None] * len(inputs)
        result: Uses = {}
        for uses, factor in zip(inputs, factors, strict=True):
            for index, use in uses.items():
                term = _combine(np.multiply, use, factor)
                result[index] = _combine(np.add, result[index], term) if index in result else term
        return [result if passes_derivative(step, self.program.avals[slot]) else {} for slot in step.outputs]

    def _get_coefficients(self, op: Op, inputs: list[Uses]) -> list[Any]:
        """The derivative of `op` by each input: a number, `None` for some other constant, or `op` if it can vary."""
        avals, count = self.program.avals, len(inputs)
        bilinear = op.traits.product or op.name == "mul" or (op.name == "div" and not inputs[1])
        coefficients = [
            s for s, uses in zip(op.inputs, inputs, strict=True) if not (uses if bilinear else is_float(avals[s]))
        ]
        if not (op.traits.linear or (bilinear and coefficients)) or self._find_sites(coefficients):
            return [op] * count
        if any(avals[slot].shape for slot in (*op.inputs, *op.outputs)):
            return [None] * count
        if op.name == "mul":
            known = self.program.constants.get(coefficients[0])
            return [None if known is None or isinstance(known, jax.core.Tracer) else float(known)] * count
        signs = {"neg": [-1.0], "sub": [1.0, -1.0]}
        return signs.get(op.name, [1.0 if op.traits.additive else None] * count)

    def _reject(self, index: int, reason: str) -> NoReturn:
        site = self.program.sites[index]
        with annotate_error(site.origin):
            raise EstimatorError(f"{type(site.estimator).__name__} at site {site.name!r} {reason}. Or use gd.Pathwise.")


def _combine(combine: Any, a: float | Op | None, b: float | Op | None) -> float | Op | None:
    if isinstance(a, Op) or isinstance(b, Op):
        return a if isinstance(a, Op) else b
    return None if a is None or b is None else float(combine(a, b))
