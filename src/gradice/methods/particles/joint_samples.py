"""Makes the samples of all particles in one call, with one key.

A key for each particle costs a hash for each, and makes the rejection loops of count samplers several times slower.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradice.distributions.base import Distribution
from gradice.distributions.counts import Binomial, Poisson
from gradice.engine.build.keys import emit_key
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Step
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.samplers import describe_call
from gradice.methods.particles.estimator import ScoredParticle

_NOISES: dict[str, Callable[..., jax.Array]] = {"normal": jax.random.normal, "uniform": jax.random.uniform}


def sample_jointly(program: Program) -> Program:
    """An abstract program with its estimators selected, whose filters sample in that way outside of branches."""
    if not program.filters:
        return program
    editor = _JointSampler(program)
    for block in program.filters:
        for step in program.steps:
            if isinstance(step, AbstractSite | KnownCall) and step.when is None:
                with editor.use_context_of(step):
                    editor.replace_sampler(step, block.particles)
    return editor.finish()


class _JointSampler(Editor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._dataflow = Dataflow(program)

    def replace_sampler(self, step: AbstractSite | KnownCall, particles: Axis) -> None:
        like, source = (
            self.avals[step.outputs[0]],
            step.outputs[0] if isinstance(step, AbstractSite) else step.operands[0],
        )
        if particles not in self._dataflow.get_axes(source):
            return
        if isinstance(step, AbstractSite):
            is_scored = isinstance(step.binding, Estimated) and isinstance(step.binding.estimator, ScoredParticle)
            if is_scored and type(self.program.get_distribution(step)) in (Binomial, Poisson):
                draw = functools.partial(_sample_counts, lambda *arrays: step.distribution.fill(arrays), like.dtype)
                sample = self._emit_sample(step, particles, draw, step.parameters)
                self.replace(step, inputs=(*step.parameters, sample), drawn_count=1, is_lifted=True)
            return
        if step.function in _NOISES:
            draw = functools.partial(_NOISES[step.function], shape=(particles.size, *like.shape), dtype=like.dtype)
            self.replace(step, inputs=(self._emit_sample(step, particles, draw, ()), *step.operands))
        # One whose parameters have a derivative is a site, or has a guard that must stay.
        is_unscored = step.function in ("binomial", "poisson") and self._dataflow.differentiable.isdisjoint(
            step.operands
        )
        if is_unscored and (family := describe_call(self, self._dataflow, step)) is not None:
            draw = functools.partial(_sample_counts, family[0], like.dtype)
            self.replace(step, inputs=(self._emit_sample(step, particles, draw, family[1]), *step.operands))

    def _emit_sample(
        self, step: Step, particles: Axis, draw: Callable[..., jax.Array], parameters: Sequence[Slot]
    ) -> Slot:
        joined = [self.join(slot, particles) for slot in parameters]
        axes = sorted(self._dataflow.get_axes(step.outputs[0]) - {particles}, key=lambda axis: axis.order)
        name = f"\0particles {self.program.steps.index(step)}"
        key = emit_key(self, self.program.seed, name, self.emit_count(axes, joined))
        return self.split(self.call(draw, key, *joined), particles)


def _sample_counts(
    make_distribution: Callable[..., Distribution], dtype: Any, key: jax.Array, *arrays: jax.Array
) -> jax.Array:
    return make_distribution(*jax.lax.stop_gradient(arrays)).sample(key).astype(dtype)
