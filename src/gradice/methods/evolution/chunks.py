"""Runs a population a few members at a time, or on several devices.

The steps that no member affects run first, once. The others run for one *chunk* of members after another, and only
their results are stored. Nothing in a program mixes the members of a population, so each chunk is a complete run.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim
from gradice.core.errors import EstimatorError
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.stateful import find_stateful_calls
from gradice.engine.ir.steps import Alias, Step, flatten_loops, get_operands, get_read_slots, is_effectful
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.loops import saves_black_boxes
from gradice.engine.runtime.tensors import Tensor, move_axis
from gradice.methods.evolution.estimator import Evolution, get_population
from gradice.methods.evolution.sharding import get_population_mesh, map_shards

Values = dict[Slot, Tensor]


def find_chunked_populations(program: Program) -> list[tuple[Axis, Evolution]]:
    """The populations that do not run all at once on one device, each as its axis and its estimator."""
    populations = [(site.plate, get_population(site)) for site in program.sites]
    return [(axis, own) for axis, own in populations if axis and own and own.members_per_chunk < axis.size]


class Chunks:
    """The steps that compute `requested`, divided by whether the members of the population `axis` affect them.

    Attributes:
        shared_steps: Those that run first.
        shared_slots: What they must compute.
        member_steps: Those that run for each chunk.
        exports: What these must compute.
        possible: Whether the members can run apart. If not, `chunk=` is an error, and every device runs all of them.
    """

    def __init__(
        self, analysis: Analysis, axis: Axis, population: Evolution, steps: Sequence[Step], requested: Collection[Slot]
    ) -> None:
        self._analysis, self._axis, self._size = analysis, axis, population.members_per_chunk
        self.shared_steps: list[Step] = []
        self.member_steps: list[Step] = []
        produced: set[Slot] = set()
        for step in steps:
            if any(slot in produced or self._varies(slot) for slot in get_operands(step)):
                self.member_steps.append(step)
                produced.update(step.outputs)
            else:
                self.shared_steps.append(step)
        self._inputs = sorted({slot for step in self.member_steps for slot in get_operands(step)} - produced)
        self.shared_slots = sorted({*requested, *self._inputs} - produced)
        self.exports = sorted(produced.intersection(requested))
        self._partial = self._find_partial_slots()
        obstacle = self._find_obstacle()
        self.possible = obstacle is None
        if obstacle and population.chunk:
            raise EstimatorError(
                f"The members of gd.perturb({axis.name!r}) cannot run in chunks, since {obstacle}, or leave out chunk=."
            )

    def run(self, run_chunk: Callable[[Axis, Values], None], values: Values, *, may_shard: bool) -> Values:
        """The `exports`. `run_chunk(part, values)` adds them to the values of a chunk, whose members lie on `part`."""
        if not self.exports and not any(map(is_effectful, self.member_steps)):
            return {}
        axis, others = self._axis, {}
        members = {slot: _to_leading(values[slot], axis) for slot in self._inputs if self._varies(slot)}

        def chunk(members: dict[Slot, jax.Array]) -> dict[Slot, jax.Array]:
            part = dataclasses.replace(axis, size=len(next(iter(members.values()))))
            local = values | {s: _from_leading(part, x, set(values[s].axes) - {axis}) for s, x in members.items()}
            run_chunk(part, local)
            others.update({slot: sort_axes(set(local[slot].axes) - {part}) for slot in self.exports})
            return {
                s: _to_leading(local[s], part) if self._is_per_member(s) else local[s].array[None] for s in self.exports
            }

        if not any(map(is_effectful, self.member_steps)):  # a derivative runs each chunk again, and stores nothing
            chunk = jax.checkpoint(chunk, policy=functools.partial(saves_black_boxes, None))
        run, mesh = functools.partial(_map_chunks, chunk, self._size), get_population_mesh()
        stacks = map_shards(run, mesh, members) if mesh is not None and may_shard else run(members)
        return {slot: self._combine_chunks(slot, stacks, others, values) for slot in self.exports}

    def _varies(self, slot: Slot) -> bool:
        return self._axis in self._analysis[slot].axes

    def _find_partial_slots(self) -> set[Slot]:
        """The slots that differ between chunks. Some lack the axis, such as whether any member takes a branch."""
        facts: dict[Slot, bool] = {}

        def transfer(step: Step) -> list[bool]:
            groups = (
                [[slot] for slot in step.inputs]
                if isinstance(step, Alias)
                else [get_read_slots(step)] * len(step.outputs)
            )
            return [any(facts.get(slot) or self._varies(slot) for slot in group) for group in groups]

        propagate_facts(self._analysis.program.steps, facts, transfer)
        return {slot for slot, differs in facts.items() if differs}

    def _is_per_member(self, slot: Slot) -> bool:
        """Whether each member gets a result of its own. One that only the members in a branch read is of that kind."""
        if self._varies(slot) or slot not in self._partial:
            return self._varies(slot)
        program = self._analysis.program
        return self._varies(program.masks[slot]) if slot in program.masks else program.avals[slot].dtype != bool

    def _combine_chunks(
        self, slot: Slot, stacks: Mapping[Slot, jax.Array], axes: Mapping[Slot, tuple[Axis, ...]], values: Values
    ) -> Tensor:
        """One result from those of all the members or all the chunks."""
        stack, mask = stacks[slot], self._analysis.program.masks.get(slot)
        if self._is_per_member(slot):
            return _from_leading(self._axis, stack[: self._axis.size], axes[slot])
        if slot not in self._partial or (mask is not None and mask not in stacks):
            return Tensor(stack[0], axes[slot])
        if mask is None:
            return Tensor(stack.any(0), axes[slot])
        # Each batch element is taken from the first chunk in which it is active.
        every, chunks = sort_axes({*axes[slot], *axes[mask]}), dataclasses.replace(self._axis, size=len(stack))
        stack, active = (
            _to_leading(_from_leading(chunks, stacks[s], axes[s]).broadcast(every), chunks) for s in (slot, mask)
        )
        return Tensor(jnp.take_along_axis(stack, expand_to_ndim(active.argmax(0)[None], stack.ndim), 0)[0], every)

    def _find_obstacle(self) -> str | None:
        for site in self._analysis.program.sites:
            if site.when in self._partial and not self._varies(site.when):
                return (
                    f"they decide whether the site {site.name!r}, which they share, is drawn. Draw it before the branch"
                )
        for step in flatten_loops(self.member_steps):
            if (is_effectful(step) or find_stateful_calls([step])) and self._axis not in self._analysis.get_step_axes(
                step
            ):
                return (
                    "a side effect that they share, such as a print or a stateful black box, lies in their loop or "
                    "branch, and would happen once for each chunk. Move it out"
                )
        return None


def _map_chunks(function: Callable[[Any], Any], size: int, members: Any) -> Any:
    """Calls `function` on `size` members at a time, and then on those left over. It concatenates the results."""
    count, rest = divmod(len(jax.tree.leaves(members)[0]), size)
    if count + bool(rest) == 1:
        return function(members)
    whole = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), members)
    results = jax.tree.map(lambda x: x.reshape(count * x.shape[1], *x.shape[2:]), jax.lax.map(function, whole))
    if not rest:
        return results
    last = function(jax.tree.map(lambda x: x[-rest:], members))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, last)


def _to_leading(tensor: Tensor, axis: Axis) -> jax.Array:
    """The array of `tensor`, with `axis` as its first dimension."""
    full = tensor.broadcast([axis])
    return move_axis(full.array, full.axes.index(axis), 0)


def _from_leading(axis: Axis, array: jax.Array, others: Iterable[Axis]) -> Tensor:
    """The inverse of `_to_leading`, for an array whose next dimensions are the `others`."""
    axes = sort_axes([axis, *others])
    return Tensor(move_axis(array, 0, axes.index(axis)), axes)
