"""Turns the costs and the sites of a particle filter into what each adds to its particle's log-weight."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.errors import PlateError
from gradice.core.primitives.derivatives import infinitesimal
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Reduction, Site
from gradice.engine.ir.steps import Carry, Op, SiteValue, Step
from gradice.engine.passes.analysis import Analysis
from gradice.lifting.dataflow import Editor
from gradice.lifting.layout import RESHAPES


class LogFactor(NamedTuple):
    """A scalar for each particle. If `is_in_step`, it has one for each step of the filter too."""

    value: Slot
    is_in_step: bool
    is_proposal_score: bool = False


def mask_impossible(rewriter: Rewriter, cost: Reduction) -> tuple[Reduction, Slot]:
    """The cost with a weight of zero where it is infinite, to keep NaN out of the gradient, and a flag for there."""
    masks = [rewriter.masks.get(cost.value), *(rewriter.axes[axis].mask for axis in cost.within)]
    weight, is_impossible = rewriter.call(_split_infinite, cost.value, cost.weight, jax.tree.leaves(masks))
    return dataclasses.replace(cost, weight=weight), is_impossible


def _split_infinite(value: jax.Array, weight: jax.Array | None, masks: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    is_infinite = jax.lax.stop_gradient(value) == jnp.inf
    if weight is None:
        return ~is_infinite, functools.reduce(jnp.logical_and, masks, is_infinite)
    is_infinite &= jax.lax.stop_gradient(weight) >= 0
    flags = [*masks, jax.lax.stop_gradient(weight) != 0]
    return jnp.where(is_infinite, jnp.zeros_like(weight), weight), functools.reduce(jnp.logical_and, flags, is_infinite)


class TermEmitter:
    """Sums each term over the plates and scans inside the block, but for the filter's own scan `time`."""

    def __init__(self, rewriter: Rewriter, analysis: Analysis, block: ParticleBlock, time: Axis | None) -> None:
        self._rewriter, self._analysis, self._block, self._time = rewriter, analysis, block, time
        self._outer = analysis.of(jax.tree.leaves(block.when), block.within).axes | {block.particles, time}

    def emit_cost(self, cost: Reduction, is_impossible: Slot | None) -> LogFactor:
        rewriter, axes = self._rewriter, self._analysis.of(cost.slots, cost.within).axes
        weights = [cost.weight, *(rewriter.axes[axis].weights for axis in self._find_inner(axes))]
        parts = jax.tree.leaves([cost.value, weights]), rewriter.masks.get(cost.value), is_impossible
        return LogFactor(self._sum_inner(rewriter.call(_compute_log_factor, *parts), axes), self._time in axes)

    def emit_site(self, index: int, site: Site) -> Iterator[LogFactor]:
        rewriter, axes = self._rewriter, self._analysis.get_site_axes(index)
        for axis in self._find_inner(axes):
            if axis.kind == "data" and (axis.scale != 1 or rewriter.axes[axis].weights is not None):
                with annotate_error(site.origin):
                    raise PlateError(
                        f"Site {site.name!r} is in plate {axis.name!r} inside gd.marginalize({self._block.name!r}), so "
                        f"each row must weigh 1. Give the plate total={axis.size} and no weights or mask, or open it "
                        "around the block, for one filter in each row."
                    )
        if site.score is not None:
            terms = rewriter.call(_compute_site_terms, site.score, site.draws.extras, rewriter.masks.get(site.score))
            for position, term in enumerate(terms):
                yield LogFactor(self._sum_inner(term, axes), self._time in axes, is_proposal_score=position > 0)

    def _find_inner(self, axes: Collection[Axis]) -> list[Axis]:
        return sorted((x for x in axes if x not in self._outer and x.kind != "sample"), key=lambda x: -x.order)

    def _sum_inner(self, slot: Slot, axes: Collection[Axis]) -> Slot:
        for axis in self._find_inner(axes):
            slot = self._rewriter.call(functools.partial(_sum_scaled, axis.scale), self._rewriter.join(slot, axis))
        return slot


def _sum_scaled(scale: float, terms: jax.Array) -> jax.Array:
    return scale * terms.sum()


def _compute_log_factor(
    parts: list[jax.Array], is_active: jax.Array | None, is_impossible: jax.Array | None
) -> jax.Array:
    factors = (widen(x) if is_active is None else jnp.where(is_active, widen(x), 0) for x in parts)
    log_factor = -functools.reduce(jnp.multiply, factors)
    return log_factor if is_impossible is None else jnp.where(is_impossible, -jnp.inf, log_factor)


def _compute_site_terms(log_p: jax.Array, log_q: jax.Array | None, is_active: jax.Array | None) -> list[jax.Array]:
    """log p − stop(log q), where q is p unless there is a proposal, and then log q if there is one."""
    terms = [infinitesimal(log_p)] if log_q is None else [log_p - jax.lax.stop_gradient(log_q), log_q]
    return terms if is_active is None else [jnp.where(is_active, term, 0) for term in terms]


def can_be_infinite(editor: Editor, analysis: Analysis, cost: Reduction, particles: Axis) -> bool:
    """Whether a cost may be infinite for some particles other than by overflow, as a Normal observation's may not."""

    def is_positive(slot: Slot) -> bool:
        op = editor.producers.get(slot)
        if particles not in analysis[slot].axes or not isinstance(op, Op):
            return particles not in analysis[slot].axes
        is_closed = op.name in ("mul", "sqrt", "select_n", "convert_element_type", *RESHAPES)
        return op.name == "exp" or (is_closed and all(map(is_positive, op.inputs[op.name == "select_n" :])))

    def reaches_singularity(op: Op) -> bool:
        return _has_singularity(op) and not is_positive(op.inputs[op.traits.pole or 0])

    pending, visited = [cost.value], set[Step]()
    while pending:
        step = editor.producers.get(slot := pending.pop())
        if particles in analysis[slot].axes and step is not None and step not in visited:
            visited.add(step)
            if isinstance(step, Op) and (step.traits.control or reaches_singularity(step)):
                return True
            pending += () if isinstance(step, Carry | SiteValue) else step.inputs
    return False


def _has_singularity(op: Op) -> bool:
    is_power = op.name == "integer_pow" and op.equation.params["y"] >= 0
    return not is_power and (op.traits.branch_cut or op.traits.pole is not None or op.name == "lgamma")
