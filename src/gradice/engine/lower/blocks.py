"""Lowers `gd.marginalize`. The block's sites are to be enumerated, and each adds the cost −log p of its outcomes.

`passes/rewrites/marginals.py` later makes all the block's costs one.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradice.core.errors import EstimatorError, GradiceError
from gradice.core.pytrees import make_placeholder, partition
from gradice.core.tracing.jaxprs import Equation, annotate_error
from gradice.distributions.finite import OutcomeTable, is_finite
from gradice.distributions.sequences import check_is_listed
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import Latent, MarginalBlock, ParticleBlock
from gradice.engine.ir.program import NamedValue, Program, Reduction
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Carry, get_read_slots
from gradice.engine.lower.sites import Sites
from gradice.engine.passes.dependencies import find_dependencies
from gradice.language.marginals import OpenBlock
from gradice.language.sites import Sample


@dataclass(frozen=True)
class _Extent:
    """The sites and costs that lie in one call of `gd.marginalize`, by their indices."""

    name: str
    node: str
    within: tuple[Axis, ...]
    sites: range
    costs: range
    origin: Equation | None
    marker: OpenBlock
    first_slot: Slot


class Blocks:
    """The blocks of one program. `costs` and `labels` are the program's lists, to which this adds."""

    def __init__(self, builder: Builder, sites: Sites, costs: list[Reduction], labels: list[NamedValue]) -> None:
        self.builder, self.sites, self.costs, self.labels = builder, sites, costs, labels
        self.finished: list[MarginalBlock] = []
        self.filters: list[ParticleBlock] = []
        self._open: list[_Extent] = []
        self._closed: list[_Extent] = []
        self._latents: list[Latent] = []

    @property
    def inside(self) -> bool:
        return bool(self._open)

    def reject_inside(self, statement: str) -> None:
        if self._open:
            raise GradiceError(
                f"{statement} cannot be used inside gd.marginalize({self._open[-1].name!r}). Move it out."
            )

    def open(self, marker: OpenBlock) -> None:
        builder, name = self.builder, marker.name
        if self._open and (marker.num_particles or self._open[-1].marker.num_particles):
            raise GradiceError(f"gd.marginalize({name!r}) is in another block, so neither can have num_particles.")
        if self._open and any(
            builder.axes[axis].discount is not None for axis in builder.within[len(self._open[-1].within) :]
        ):
            raise GradiceError(
                f"gd.marginalize({name!r}) is in a discounted gd.scan in gd.marginalize({self._open[-1].name!r}), "
                "which is not supported. Remove the inner block, or the discount."
            )
        name, sites, costs = builder.reserve_name(builder.qualify(name), "cost"), len(self.sites.steps), len(self.costs)
        ranges = range(sites, sites), range(costs, costs)
        self._open.append(
            _Extent(name, builder.nodes[-1], tuple(builder.within), *ranges, builder.origin, marker, len(builder.avals))
        )
        if count := marker.num_particles:
            builder.within.append(builder.add_axis(f"{name}/particles", "data", count, scale=1 / count))

    def close(self) -> None:
        builder, extent = self.builder, self._open.pop()
        sites, costs = range(extent.sites.start, len(self.sites.steps)), range(extent.costs.start, len(self.costs))
        self._closed.append(dataclasses.replace(extent, sites=sites, costs=costs))
        particles = builder.within.pop() if extent.marker.num_particles else None
        if self._open or not costs:  # the sum over an inner block's sites is a part of the outer block's sum
            return
        shown = builder.add_constant(np.float32(0))
        follows = *(self.costs[i].value for i in costs), *(latent.value for latent in self._latents)
        self.labels.append(NamedValue(extent.node, "cost", (shown,), partition(0.0)[1], builder.when, follows))
        fields = extent.name, extent.within, builder.when, costs
        if particles is None:
            self.finished.append(MarginalBlock(*fields, tuple(self._latents), shown, extent.origin))
        else:
            slots, options = range(extent.first_slot, shown), (extent.marker.resample_threshold, extent.marker.discount)
            self.filters.append(ParticleBlock(*fields, shown, extent.origin, particles, slots, *options))
        self._latents = []

    def lower_site(
        self, marker: Sample, name: str, inputs: list[Slot], results: list[Any], sequence: tuple[Any, ...] = ()
    ) -> list[Slot]:
        """Lowers a site. In a block it also has a prior."""
        builder = self.builder
        if sequence and self._open and self._open[-1].marker.num_particles:
            self.reject_inside("gd.generate")
        if not self._open or self._open[-1].marker.num_particles:
            return list(self.sites.lower(marker, name, inputs, results, None, sequence))
        like = self._infer_prior_type(marker, name, inputs[: marker.distribution.arity], is_sequence=bool(sequence))
        *outputs, prior = self.sites.lower(marker, name, inputs, [*results, like], self._open[-1].name, sequence)
        self._latents.append(Latent(len(self.sites.steps) - 1, len(self.costs), outputs[0], builder.when))
        self.costs.append(Reduction(name, prior, tuple(builder.within), origin=builder.origin))
        return outputs

    def replace_latent_value(self, value: Slot) -> None:
        """Says that the program gets `value`, in the branch that is open, in place of the latest site's sample."""
        if self._latents:
            self._latents[-1] = dataclasses.replace(self._latents[-1], value=value, when=self.builder.when)

    def _infer_prior_type(self, marker: Sample, name: str, parameters: list[Slot], is_sequence: bool) -> Any:
        avals = [self.builder.avals[slot] for slot in parameters]
        distribution = make_placeholder(marker.distribution, avals)
        if is_sequence:
            check_is_listed(name, distribution)
        if not is_finite(distribution):
            raise EstimatorError(
                f"Site {name!r} is in gd.marginalize({self._open[-1].name!r}), which sums over all outcomes, but "
                f"{distribution._name} does not list its outcomes. Draw it before the block, or give the block "
                "num_particles. If it is a gd.observe that may lack its value, do not use what it returns."
            )
        log_probs = jax.eval_shape(
            lambda arrays: OutcomeTable(marker.distribution.fill(arrays)).compute_log_probs(), avals
        )
        return jax.core.ShapedArray((), log_probs.dtype)

    def check_confined(self, program: Program) -> None:
        """Checks that nothing outside a block depends on its sites."""
        if not self._closed:
            return
        get_sites = find_dependencies(program)
        for extent in self._closed:
            for user, slots in _iter_outside_uses(program, self.sites.steps, extent):
                if leaked := get_sites(slots).intersection(extent.sites):
                    with annotate_error(extent.origin):
                        raise GradiceError(
                            f"{user} depends on site {self.sites.steps[min(leaked)].name!r}, which "
                            f"gd.marginalize({extent.name!r}) has summed out, so it has no one value. Only costs and "
                            "sites inside the block may depend on it. gd.posterior gives its likely values, and gd.run "
                            "draws it."
                        )


def _iter_outside_uses(program: Program, sites: list[AbstractSite], extent: _Extent) -> Iterator[tuple[str, list[Any]]]:
    """All that uses values and is no part of the block's sum, as a description and some slots."""

    def slots(reduction: Reduction) -> list[Slot | None]:
        return [*reduction.slots, *(program.axes[axis].weights for axis in reduction.within)]

    for index, site in enumerate(sites):
        if index not in extent.sites:
            yield f"Site {site.name!r}", list(get_read_slots(site))
    for index, cost in enumerate(program.costs):
        if index not in extent.costs:
            yield f"Cost {cost.name!r}", slots(cost)
    for metric in program.metrics:
        yield f"Metric {metric.name!r}", slots(metric)
    for step in program.steps:
        if isinstance(step, Carry) and step.axis in extent.within:
            yield f"In the loop around the block, {step.name}", [step.next]
    yield "A variable that the program writes", list(program.writes)
    yield "What the program returns", list(program.outputs)
