"""Adds lifted sites to a program."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import limit_order
from gradice.core.pytrees import partition
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import is_inlined_from
from gradice.distributions.base import Distribution
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractPenalty, AbstractScore, AbstractSite, AbstractSolution
from gradice.engine.ir.steps import Op, Step
from gradice.engine.passes.dependencies import find_dependencies
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall, depend_on

_COMPOSITE_SAMPLERS = ("multinomial", "choice", "categorical")


class ScoreOnly(Distribution):
    """A distribution that only scores a sample which the program has made, so it suits only `Score` and `PPO`."""

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Zeros, which give binding the type of a sample."""
        return jnp.zeros((*shape, *self.batch_shape), self._like().dtype)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._like().shape


def name_sample(call: KnownCall) -> str:
    """Such as `binomial@sir.py:12`."""
    if call.site is not None:
        return call.site.name
    origin = call.origin or call.equation
    function = next((name for name in _COMPOSITE_SAMPLERS if is_inlined_from(origin, name)), call.function)
    file, line = jaxprs.get_file_and_line(origin)
    return f"{function}@{os.path.basename(file)}:{line}"


class SiteEditor(Editor):
    """An editor that adds sites.

    Args:
        key_errors: By the `id` of a sampler's equation, why its key rules out a score.
        touched: The axes, and the `id`s of the equations, of all that lifting changes. This adds to them.
    """

    def __init__(self, dataflow: Dataflow, key_errors: Mapping[int, str], touched: set[Axis | int]) -> None:
        super().__init__(dataflow.program)
        self.dataflow, self._key_errors, self.touched = dataflow, key_errors, touched
        self.names = dict(dataflow.program.inspection.names)
        sites = [step for step in dataflow.program.steps if isinstance(step, AbstractSite)]
        self._latents = {step.index for step in sites if step.block is not None}
        self._next_index = len(sites)
        self.noisy: Collection[Slot] = ()  # the slots that vary continuously with noise, once they are known

    def add_site(
        self,
        call: KnownCall,
        sample: Slot,
        make_distribution: Callable[..., Distribution],
        parameters: Sequence[Slot],
        axes: Collection[Axis],
        *noise: Slot,
    ) -> Slot:
        """Makes `sample`, which `call` produced over `axes`, a site. Returns its value, which has no derivative.

        If it cannot be scored, a derivative of its `parameters` raises an error in place of that. `noise` is
        where the program reads the call's result, if that has gained axes on its way.
        """
        self.touched.update([*axes, id(call.equation)])
        sample = self.call(jax.lax.stop_gradient, sample)
        if (reason := self._find_obstacle(call, parameters, axes, noise)) is not None:
            message = f"The sample {name_sample(call)!r} {reason}"
            return self.call(lambda x, arrays: depend_on(x, limit_order(arrays, 0, message)), sample, list(parameters))
        treedefs = []

        def flatten(*arrays: Any) -> list[jax.Array]:
            leaves, treedef = partition(make_distribution(*arrays))
            treedefs.append(treedef)
            return leaves

        leaves, node = self.call(flatten, *parameters), self._make_unique(name_sample(call))
        self.names[node], self.origin = "site", call.origin
        name, binding = (call.site.name, call.site.binding) if call.site else (node, None)
        fields = self._next_index, name, node, treedefs[0], binding, 1, self._enclose(axes), self.reserve_orders(1)
        self._next_index += 1
        return self.emit(AbstractSite, [*leaves, sample], [self.avals[sample]], *fields, False, None, True)[0]

    def touch(self, steps: Iterable[Step]) -> None:
        """Records that lifting needs to see these steps, so that the loops around them are opened."""
        for step in steps:
            self.touched.update(self.dataflow.get_axes(*step.outputs))
            self.touched.update([id(step.equation)] if isinstance(step, Op | KnownCall) else [])

    def finish(self, **changes: Any) -> Program:
        inspection = dataclasses.replace(self.program.inspection, names=MappingProxyType(self.names))
        return renumber_sites(super().finish(inspection=inspection, **changes))

    def _find_obstacle(
        self, call: KnownCall, parameters: Sequence[Slot], axes: Collection[Axis], sources: Sequence[Slot]
    ) -> str | None:
        if (reason := self._key_errors.get(id(call.equation))) is not None:
            return reason
        key_axes = self.dataflow.get_axes(call.operands[0])
        noise_axes = key_axes | self.dataflow.get_axes(*sources)
        if shared := [axis for axis in axes if axis.size > 1 and axis not in noise_axes]:
            return (
                f"has the same noise at every index of {shared[0].name!r}, so its score would be wrong. Give each row "
                "and step a key of its own, with jax.random.split or gd.key()."
            )
        if self._latents and not self._latents.isdisjoint(find_dependencies(self.program)(self._get_roots(parameters))):
            return "depends on a site that gd.marginalize sums over. Draw it with gd.sample, so that it is summed too."
        return None

    def _get_roots(self, slots: Sequence[Slot]) -> set[Slot]:
        """The slots of the original program that these derive from."""
        pending, roots = list(slots), set()
        while pending:
            if (slot := pending.pop()) < len(self.program.avals):
                roots.add(slot)
            elif slot in self.producers:
                pending += self.producers[slot].inputs
        return roots

    def _make_unique(self, name: str) -> str:
        candidates = (name if number == 1 else f"{name}#{number}" for number in range(1, len(self.names) + 2))
        return next(candidate for candidate in candidates if candidate not in self.names)

    def _enclose(self, axes: Collection[Axis]) -> tuple[Axis, ...]:
        """The axes in order, with every loop around them."""
        enclosing = set(axes)
        for axis in axes:
            for depth in range(1, axis.depth):
                outer = (other for other in self.axes if other.depth == depth and other.order < axis.order)
                enclosing.add(max(outer, key=lambda other: other.order))
        return tuple(sorted(enclosing, key=lambda axis: axis.order))


def renumber_sites(program: Program) -> Program:
    """Numbers the sites in the order of their steps."""
    numbers = {step.index: i for i, step in enumerate(s for s in program.steps if isinstance(s, AbstractSite))}

    def renumber(step: Step) -> Step:
        if isinstance(step, AbstractSite):
            return dataclasses.replace(step, index=numbers[step.index])
        is_follower = isinstance(step, AbstractPenalty | AbstractScore | AbstractSolution)
        return dataclasses.replace(step, site=numbers[step.site]) if is_follower else step  # type: ignore[attr-defined, call-arg]

    blocks = tuple(
        dataclasses.replace(block, latents=tuple(dataclasses.replace(x, site=numbers[x.site]) for x in block.latents))
        for block in program.blocks
    )
    return dataclasses.replace(program, steps=tuple(map(renumber, program.steps)), blocks=blocks)
