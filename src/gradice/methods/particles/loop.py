"""Puts the resampling and the reweighting of a particle filter into the scan of its block.

A value that varies over the particles is *early* if it is computed before the scan, and *late* if after it. The carries
are resampled at the start of each step. An early value is read at each particle's ancestor from before the first step.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_key
from gradice.core.errors import GradiceError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.build.keys import emit_key
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Carry, Final, Join, Split, Step
from gradice.lifting.dataflow import Dataflow, Editor
from gradice.methods.particles import filtering
from gradice.methods.particles.terms import LogFactor


class FilterResults(NamedTuple):
    """The slots that a filter fills.

    Attributes:
        stages: The reweighting before the scan, that in each step, and that after the scan.
        ancestors: Those of each step, or `None` if there is no scan.
    """

    cost: Slot
    stages: tuple[Any, Any, Any]
    ancestors: Slot | None


class FilterEditor(Editor):
    def __init__(self, program: Program, block: ParticleBlock, time: Axis | None) -> None:
        super().__init__(program)
        self._block, self._time, self._dataflow, self.origin = block, time, Dataflow(program), block.origin
        ends = (step for step in program.steps if isinstance(step, Final | Join) and step.axis is time)
        self.late = self._dataflow.find_descendants(
            [slot for step in ends for slot in step.outputs], lambda step, slot: time not in self._get_axes(slot)
        )
        self._emit_origins = functools.cache(self._emit_origin_carry)
        self._read_lineage = functools.cache(self._emit_lineage_read)
        self._resampling: Any = None

    def emit_filter(self, terms: Sequence[LogFactor]) -> FilterResults:
        count, time = self._block.particles.size, self._time
        dtype = jnp.result_type(jnp.float32, *(self.avals[term.value].dtype for term in terms))
        uniform = self.call(lambda: jnp.full(count, -math.log(count), dtype))
        before = self._reweigh(uniform, [x for x in terms if not x.is_in_step and x.value not in self.late])
        if time is None:
            return FilterResults(self.call(jnp.negative, before.log_likelihood), (before, None, before), None)
        following = self.add_slot(self.avals[uniform])
        (log_weights,) = self.emit_like(Carry, [before.log_weights], time, following)
        key = emit_key(
            self, self.program.seed, f"\0resample {self._block.name}", self.emit_count([*self._block.within, time])
        )
        resample = functools.partial(filtering.resample, self._block.resample_threshold, self._block.discount)
        self._resampling, resampled = self.call(
            resample, log_weights, self.call(lambda key: jax.random.uniform(key, (), dtype), key)
        )
        for step in self.program.steps:
            self._align_step(step)
        in_step = [x._replace(value=self._align(x.value, is_late=False)) for x in terms if x.is_in_step]
        during = self._reweigh(resampled, in_step)
        self.fill([following], [during.log_weights])
        (final,) = self.emit(Final, [log_weights, following], [self.avals[following]], time)
        after = self._reweigh(final, [x for x in terms if x.value in self.late])
        parts = before.log_likelihood, self.join(during.log_likelihood, time), after.log_likelihood
        cost = self.call(lambda *parts: -sum(part.sum() for part in parts), *parts)
        return FilterResults(cost, (before, during, after), self._resampling.ancestors)

    def _reweigh(self, log_weights: Slot, terms: Sequence[LogFactor]) -> Any:
        def reweigh(log_weights: jax.Array, increments: list[jax.Array], scores: list[jax.Array]) -> Any:
            zeros = jnp.zeros_like(log_weights)
            return filtering.reweigh(log_weights, sum(increments, zeros), sum(scores, zeros) if scores else None)

        particles = self._block.particles
        groups = (
            [self.join(x.value, particles) for x in terms if x.is_proposal_score == flag] for flag in (False, True)
        )
        return self.call(reweigh, log_weights, *groups)

    def _get_axes(self, slot: Slot | None) -> frozenset[Axis]:
        return self._dataflow.get_axes(slot)

    def _is_early(self, slot: Slot | None) -> bool:
        """Keys do not count: each is used once, so a particle may take any other's."""
        axes = self._get_axes(slot)
        is_varying = self._block.particles in axes and self._time not in axes
        return slot is not None and is_varying and slot not in self.late and not is_key(self.avals[slot])

    def _align_step(self, step: Step) -> None:
        """Makes a step read what belongs to its particle after resampling."""
        particles, time, output = self._block.particles, self._time, step.outputs[0] if step.outputs else None
        is_late = output in self.late
        if output is None or not (is_late or time in self._get_axes(output)):
            return
        if self._is_early(step.when):
            raise self._reject(step, "its scan, or the code after it, is in a branch that only some particles take")
        if not (isinstance(step, Carry | Final | Split | Join) and step.axis is time):
            if any(map(self._is_early, step.inputs)):
                self.replace(step, inputs=tuple(self._align(slot, is_late=is_late) for slot in step.inputs))
        elif particles not in self._get_axes(output) or isinstance(step, Final):
            return
        elif isinstance(step, Join):
            raise self._reject(
                step,
                "the stacked outputs of its scan are used, though resampling reorders the particles. Keep what is "
                "needed in the carry",
            )
        elif isinstance(step, Carry):
            self._resample_carry(step)
        elif self._is_early(step.inputs[0]):
            self.fill([output], [self._read_lineage(self.detach(output), False)])

    def _resample_carry(self, carry: Carry) -> None:
        (slot,), particles = carry.outputs, self._block.particles
        moved = self.detach(slot)
        self.fill(
            [slot],
            [
                self.split(
                    self.call(filtering.select_ancestors, self._resampling, self.join(moved, particles)), particles
                )
            ],
        )
        for step in self.program.steps:
            if isinstance(step, Final) and step.inputs[0] == slot:
                self.replace(step, inputs=(moved, carry.next))

    def _align(self, slot: Slot, *, is_late: bool) -> Slot:
        return self._read_lineage(slot, is_late) if self._is_early(slot) else slot

    def _emit_lineage_read(self, slot: Slot, is_late: bool) -> Slot:
        particles = self._block.particles
        origins = self._emit_origins()[is_late]
        return self.split(self.call(lambda x, origins: x[origins], self.join(slot, particles), origins), particles)

    def _emit_origin_carry(self) -> tuple[Slot, Slot]:
        """Each particle's ancestor from before the first step: in each step, and after the last."""
        first = self.call(lambda: jnp.arange(self._block.particles.size))
        following = self.add_slot(self.avals[first])
        (origins,) = self.emit_like(Carry, [first], self._time, following)
        self.fill([following], [self.call(filtering.select_ancestors, self._resampling, origins)])
        return following, self.emit(Final, [origins, following], [self.avals[first]], self._time)[0]

    def _reject(self, step: Step, reason: str) -> GradiceError:
        with annotate_error(step.origin):
            raise GradiceError(f"gd.marginalize({self._block.name!r}) cannot filter, because {reason}.")
