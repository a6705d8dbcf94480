"""Makes the costs of each `gd.marginalize` block that has particles one cost, −log Ẑ.

Lowering has put the block in a plate of particles. `terms.py` turns its costs and scores into log-weights, and
`loop.py` adds the steps of `filtering.py` to its scan. The result is an ordinary cost to all later passes.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.errors import GradiceError
from gradice.core.primitives.runtime_checks import INDEX
from gradice.core.tracing.jaxprs import annotate_error
from gradice.core.tracing.location import in_program
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.stateful import StatefulCall
from gradice.engine.ir.steps import Carry, Count, Split
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.tensors import Tensor, lift
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.lifting.dataflow import Editor
from gradice.methods.particles.filtering import compute_effective_size
from gradice.methods.particles.loop import FilterEditor, FilterResults
from gradice.methods.particles.terms import TermEmitter, can_be_infinite, mask_impossible

_ADVICE = "Use more particles, or an observation model that allows that step's data."


class Filter(NamedTuple):
    """A block, its scan, the slots that its filter fills, and the slots that are computed after its scan."""

    block: ParticleBlock
    time: Axis | None
    results: FilterResults
    late: frozenset[Slot]


class ParticleFilters(Method):
    def __init__(self) -> None:
        super().__init__(())
        self.filters: list[Filter] = []
        self._impossible: dict[int, Slot] = {}  # by the index of a cost, whether it is infinite

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        editor, costs = Editor(program), list(program.costs)
        for block in program.filters:
            with annotate_error(block.origin):
                _check_block(analysis, block)
            # The weights vary over these, and so will all that is resampled. Masking must know that in advance.
            reached = frozenset().union(*(analysis.get_reduction_reach(costs[index]).axes for index in block.costs))
            plates = [axis for axis in program.axes if axis in reached and axis.kind == "sample"]
            for step in program.steps:
                if isinstance(step, Split) and step.axis is block.particles and plates:
                    editor.replace(step, inputs=(editor.call(_vary_with, *step.inputs, editor.emit_count(plates)),))
                elif isinstance(step, Count) and block.particles in step.axes and plates:
                    editor.replace(step, axes=(*step.axes, *plates))
            for index in block.costs:
                if can_be_infinite(editor, analysis, costs[index], block.particles):
                    costs[index], self._impossible[index] = mask_impossible(editor, costs[index])
        return editor.finish(costs=tuple(costs), retained=(*program.retained, *self._impossible.values()))

    def rewrite_masked(self, program: Program, analysis: Analysis) -> Program:
        for block in reversed(program.filters):  # the indices of earlier costs stay valid
            program = self._filter_block(Analysis(program, analysis), block)
        return program

    def run_checks(self, evaluation: Evaluation) -> dict[str, jax.Array]:
        return {
            f"In gd.marginalize({name!r}), every particle is impossible at the step that the metric "
            f"{name + '/impossible_step'!r} gives. {_ADVICE}": find_impossible_step(evaluation, own) >= 0
            for own in self.filters
            for name in [own.block.name]
        }

    def compute_metrics(self, evaluation: Evaluation) -> dict[str, jax.Array]:
        metrics = {}
        for own in self.filters:
            log_weights = (evaluation.values[stage.log_weights] for stage in own.results.stages if stage)
            sizes = [lift(compute_effective_size, x).array.min(initial=jnp.inf) for x in log_weights]
            metrics[f"{own.block.name}/min_effective_sample_size"] = jnp.stack(sizes).min()
            metrics[f"{own.block.name}/impossible_step"] = find_impossible_step(evaluation, own).astype(float)
        return metrics

    def _filter_block(self, analysis: Analysis, block: ParticleBlock) -> Program:
        program, time = analysis.program, _find_scan(analysis.program, block)
        editor, sites = Editor(program), list(program.sites)
        emitter = TermEmitter(editor, analysis, block, time)
        terms = [emitter.emit_cost(program.costs[index], self._impossible.get(index)) for index in block.costs]
        for index, site in enumerate(program.sites):
            if block.particles in analysis.get_site_axes(index):
                terms += emitter.emit_site(index, site)
                if site.score is not None:  # the weights have its derivative now
                    sites[index] = dataclasses.replace(site, score=editor.call(jax.lax.stop_gradient, site.score))
        retained = (*program.retained, *(term.value for term in terms))
        filter_editor = FilterEditor(editor.finish(sites=tuple(sites), retained=retained), block, time)
        results = filter_editor.emit_filter(terms)
        self.filters.append(Filter(block, time, results, frozenset(filter_editor.late)))
        if block.when is not None:
            filter_editor.masks[results.cost] = block.when
        whole = Reduction(block.name, results.cost, block.within, when=block.when, origin=block.origin)
        named = (
            dataclasses.replace(x, slots=whole.slots) if x.slots == (block.shown,) else x
            for x in program.inspection.named
        )
        return filter_editor.finish(
            costs=(*program.costs[: block.costs.start], whole, *program.costs[block.costs.stop :]),
            inspection=dataclasses.replace(program.inspection, named=tuple(named)),
            retained=(*program.retained, *jax.tree.leaves(results)),
        )


def list_impossible_steps(evaluation: Evaluation, filters: Sequence[Filter]) -> list[tuple[Any, ...]]:
    """For each filter, a message for `raise_if`, whether it applies, and the step that it names."""
    steps = {own.block.name: find_impossible_step(evaluation, own) for own in filters}
    return [
        (f"In gd.marginalize({name!r}), every particle is impossible at step {INDEX}. {_ADVICE}", step >= 0, step)
        for name, step in steps.items()
    ]


def find_impossible_step(evaluation: Evaluation, own: Filter) -> jax.Array:
    """The first step at which every particle of some row is impossible, or −1. The scan's length stands for its end."""
    before, during, after = (stage and evaluation.values[stage.is_impossible] for stage in own.results.stages)
    steps = jnp.zeros(0, bool) if own.time is None else _any_row(during.join(own.time))
    flags = jnp.append(steps, after.array.any())
    return jnp.where(before.array.any(), 0, jnp.where(flags.any(), flags.argmax(), -1))


def _vary_with(array: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(count == 0, array, array)


def _any_row(flags: Tensor) -> Any:
    return flags.reduce(flags.axes, jnp.any).array


def _find_scan(program: Program, block: ParticleBlock) -> Axis | None:
    """The outermost scan in the block that holds costs."""
    inner = (
        [x for x in program.costs[index].within if x.kind == "time" and x not in block.within] for index in block.costs
    )
    scans: Sequence[Axis] = list(dict.fromkeys(axes[0] for axes in inner if axes))
    if len(scans) > 1:
        raise GradiceError(
            f"gd.marginalize({block.name!r}) has costs in {len(scans)} scans, but a particle filter follows one. "
            "Join them, or give each a block."
        )
    return scans[0] if scans else None


def _check_block(analysis: Analysis, block: ParticleBlock) -> None:
    program, subject = analysis.program, f"gd.marginalize({block.name!r})"
    time = _find_scan(program, block)
    is_halting = any(isinstance(step, Carry) and step.axis is time and step.running for step in program.steps)
    if time is not None and (is_halting or program.axes[time].discount is not None):
        raise GradiceError(
            f"The costs of {subject} are in a while_loop or a discounted scan. A particle filter needs a plain scan."
        )
    if in_program():
        raise GradiceError(
            f"{subject} has particles, so it cannot be in an expectation inside another program. "
            "Move the block to the outer one."
        )
    if program.blocks or any(site.provenance.external for site in program.sites):
        raise GradiceError(
            f"{subject} has particles, so its program can have no exact block and no external sample. "
            "Make two expectations, and add them."
        )
    for user, slots in _iter_outside_uses(program, block):
        if block.particles in analysis.of(slots).axes:
            raise GradiceError(
                f"{user} depends on the particles of {subject}, so it has no one value. "
                "gd.posterior gives their means and paths."
            )


def _iter_outside_uses(program: Program, block: ParticleBlock) -> Iterator[tuple[str, Sequence[Slot]]]:
    yield from ((f"Cost {x.name!r}", x.slots) for index, x in enumerate(program.costs) if index not in block.costs)
    yield from ((f"Metric {metric.name!r}", metric.slots) for metric in program.metrics)
    for step in program.steps:
        if isinstance(step, StatefulCall) or (isinstance(step, Carry) and step.axis in block.within):
            yield "A stateful black box, or the carry of a loop around the block,", step.outputs
    yield "A variable that the program writes", program.writes
    yield "What the program returns", program.outputs
