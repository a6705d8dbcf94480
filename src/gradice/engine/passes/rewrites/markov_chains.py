"""Lets `Enumerate` work in a scan whose carry depends on enumerated sites only through the latest step's samples.

Such a carry is a table with one entry for each outcome of those samples. The rewrite splits that table along a new
axis, "previous", which has one more index for the first carry. A step then runs for every pair of a previous outcome
and a present one. The weights of "previous" are the probabilities of those outcomes, which the forward algorithm
carries from step to step. The code after the scan gets an axis "last" in the same way.

>>> def program(logits):
...     def step(state, _):
...         gd.cost("c", state)
...         return gd.sample("z", gd.Bernoulli(logits=logits * state), gd.Enumerate()), None
...     gd.scan(step, 1.0, length=5)
>>> show(program, 0.5, after="chain_enumerated_scans")
before:
  %0: f32[] = carry{time} 1.0 then %1
  %2: f32[] = mul in0 %0
  ...
  %1: f32[] = alias %11
  ...
after:
  ...
  %4: f32[2] = tabulate{z} %3
  ...
  %6: f32[3] = concatenate %4 %5
  %7: f32[] = split{previous z} %6
  ...
  plate previous z[3]: weights %25
  plate last z[2]: weights %26
  ...

In a `gd.marginalize` block the costs take part in that recursion, so it is left to `runtime/chains.py`.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import safe_divide
from gradice.core.errors import EstimatorError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.blocks import Chain
from gradice.engine.ir.dataflow import propagate_facts, sort_topologically
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import (
    Alias,
    Carry,
    Count,
    Final,
    Join,
    SiteValue,
    Split,
    Step,
    Tabulate,
    get_operands,
    get_read_slots,
)
from gradice.engine.passes.analysis import Analysis

# The axes that a slot may vary over, and the sampled sites that reach it with a sample for each enumerated outcome.
Facts = frozenset[Any]


def chain_enumerated_scans(program: Program, analysis: Analysis) -> Program:
    enumerated: dict[Axis, list[Axis]] = defaultdict(list)  # by the innermost scan around them
    for site in program.sites:
        if site.times and site.coupled and site.estimator.enumerates and site.plate:
            enumerated[site.times[-1]].append(site.plate)
    if not enumerated:
        return program
    rewriter, blocks, checks = Rewriter(program), list(program.blocks), program.checks
    rewriter.steps = [part for step in program.steps for part in _split_alias(step)]
    block_of: dict[int | None, int] = {latent.site: i for i, block in enumerate(blocks) for latent in block.latents}
    for time in sorted((axis for axis in program.axes if axis.kind == "time"), key=lambda axis: -axis.depth):
        if not enumerated[time] or not (scan := _EnumeratedScan(rewriter, time, enumerated[time])).carries:
            continue
        if not time.size:
            scan.remove_carries()
            continue
        if (index := block_of.get(scan.owner)) is None:
            chain, summed = scan.build_chain(starts=()), {axis.owner for axis in scan.ancestry}
            scan.emit_forward_weights(chain)
            # A cost may rest on these sites through the weights alone, so their runtime checks always count.
            checks = tuple(dataclasses.replace(f, site=None) if f.site in summed else f for f in checks)
        else:
            chain = scan.build_chain(starts=[axis for axis in rewriter.axes if block_of.get(axis.owner) == index])
            scan.emit_uniform_weights(chain)
            blocks[index] = dataclasses.replace(blocks[index], chains=(*blocks[index].chains, chain))
        if time.depth > 1:
            enumerated[program.sites[scan.owner].times[time.depth - 2]].append(chain.last)
        rewriter.steps = sort_topologically(rewriter.steps)
    return rewriter.finish(blocks=tuple(blocks), checks=checks)


class _EnumeratedScan:
    """One scan, with the enumerated axes of its body. Scans inside it have been rewritten.

    Attributes:
        carries: Those that depend on the enumerated axes.
        states: The enumerated axes that they vary over.
        ancestry: The states, and the enumerated axes of the same step that their probabilities vary over.
    """

    def __init__(self, rewriter: Rewriter, time: Axis, enumerated: Sequence[Axis]) -> None:
        self.rewriter, self.sites, self.time = rewriter, rewriter.program.sites, time
        self.enumerated, self.facts = frozenset(enumerated), dict[Slot, Facts]()
        self.carries: list[Carry] = []
        propagate_facts(rewriter.steps, self.facts, self._transfer)
        own = [step for step in rewriter.steps if getattr(step, "axis", None) is time]
        self.halts = any(isinstance(step, Carry) and step.running for step in own)
        for step in own:
            if isinstance(step, Join) and (stacked := self._find_enumerated_axes(step.inputs)):
                self._reject(
                    stacked,
                    "its scan stacks a value that depends on it. That array would need every path of samples. "
                    "Return None in its place, and add costs step by step. gd.posterior gives the likely samples.",
                )
        self.carries = [step for step in own if isinstance(step, Carry) and self._find_enumerated_axes([step.next])]
        if not self.carries:
            return
        self.facts.clear()
        propagate_facts(rewriter.steps, self.facts, self._transfer)
        self.states = self.ancestry = self._find_enumerated_axes(carry.next for carry in self.carries)
        while (more := self._find_enumerated_axes(self._get_weights(), self.ancestry)) != self.ancestry:
            self.ancestry = more
        self._check_markov()
        self.owner: Any = self.states[0].owner
        self.rows = self._find_data_plates(self.states[0])

    # The axes of each slot. `Analysis` cannot supply them, since it is valid only for the rewritten program.

    def _get_facts(self, slots: Iterable[Slot | None]) -> Facts:
        return frozenset().union(*(self.facts.get(slot, ()) for slot in slots if slot is not None))

    def _find_enumerated_axes(self, slots: Iterable[Slot | None], also: Iterable[Axis] = ()) -> tuple[Axis, ...]:
        """The enumerated axes of the body that the slots vary over."""
        return tuple(
            sorted(self.enumerated.intersection(self._get_facts(slots)).union(also), key=lambda axis: axis.order)
        )

    def _get_weights(self) -> list[Slot]:
        return jax.tree.leaves([self.rewriter.axes[axis].weights for axis in self.ancestry])

    def _find_data_plates(self, axis: Axis) -> list[Axis]:
        """The data plates in which an enumerated axis stands for a different sample in each row."""
        facts = self._get_facts([] if axis.owner is None else [self.sites[axis.owner].count])
        return [plate for plate in self.rewriter.axes if plate.kind == "data" and plate in facts]

    def _transfer(self, step: Step) -> list[Facts]:
        facts = self._get_facts(get_read_slots(step))
        match step:
            case Carry() if step in self.carries:  # it is about to become a table, so it marks what reads it
                facts = frozenset([step, self.time])
            case Carry(axis=axis) if axis.depth < self.time.depth:  # an outer scan carries only finished samples
                facts = self._get_facts(get_operands(step)) | {axis}
            case Carry(axis=axis):  # an inner loop runs as a whole, so its results cannot come before the step begins
                facts |= {axis, self.time}
            case Split(axis=axis):
                facts |= {axis}
            case Join(axis=axis) | Final(axis=axis):
                facts -= {axis}
            case Count():
                facts = facts.union(
                    step.axes, *(self._find_data_plates(axis) for axis in facts if isinstance(axis, Axis))
                )
            case SiteValue() if _needs_downstream_costs(site := self.sites[step.site]):
                if not self._get_facts([site.count]).isdisjoint([*self.enumerated, *self.carries]):
                    facts |= {site}
        return [facts] * len(step.outputs)

    def _check_markov(self) -> None:
        for carry in self.carries:
            if not self._get_facts([carry.next]).isdisjoint(self.carries):
                self._reject(
                    self._find_enumerated_axes([carry.next]) or self.states,
                    "the state of its gd.while_loop depends on it. Use Score, or a gd.scan that carries the last "
                    "sample."
                    if self.halts
                    else f"{carry.name} of its scan depends on the samples of earlier steps, not only the latest. "
                    "Carry a function of the latest samples alone, or use Score. To sum over steps, add a cost at "
                    "each. "
                    "To end a sequence early, let the chain run on, and switch its costs off with weight= or where=.",
                )
        feeding = self._get_facts([*(carry.next for carry in self.carries), *self._get_weights()])
        for site in self.sites:
            if site in feeding:
                self._reject(
                    self.states,
                    f"site {site.name!r} depends on enumerated samples and also reaches the next step, where "
                    f"{type(site.estimator).__name__} cannot follow it. Enumerate both sites, or sample both.",
                )
        if any(self._find_data_plates(axis) != self._find_data_plates(self.states[0]) for axis in self.states):
            self._reject(
                self.states, "the carry also holds an enumerated site of another plate. Put both in one plate."
            )

    def _reject(self, axes: Sequence[Axis], reason: str) -> None:
        site = self.sites[axes[0].owner or 0]
        with annotate_error(site.origin):
            raise EstimatorError(f"Site {site.name!r} is enumerated in a loop, and {reason}")

    # The carries

    def remove_carries(self) -> None:
        """For a scan of no steps, in which the first carry is also the last."""
        for carry in self.carries:
            self._replace_carry(carry, carry.inputs[0], carry.inputs[0])
        self.rewriter.steps = sort_topologically(self.rewriter.steps)

    def build_chain(self, starts: Sequence[Axis]) -> Chain:
        """Makes the carries tables. The first carry gets an index for each outcome of those `starts` that it reads."""
        rewriter, time = self.rewriter, self.time
        starts = [axis for axis in starts if axis in self._get_facts(carry.inputs[0] for carry in self.carries)]
        size, name = math.prod(axis.size for axis in self.states), self.sites[self.owner].name
        name += "" if len(self.sites[self.owner].times) == time.depth else f" of {time.name}"
        previous = rewriter.add_axis(
            f"previous {name}", "sample", size + math.prod(a.size for a in starts), owner=self.owner
        )
        last = rewriter.add_axis(f"last {name}", "sample", size, owner=self.owner)
        for carry in self.carries:
            table = self._tabulate(carry.next, self.states, self.enumerated | {previous})
            first = self._tabulate(carry.inputs[0], starts, frozenset())
            earlier = table
            # At the first step these entries weigh nothing, but must be harmless.
            if time in self._get_facts([carry.next]):
                initial = rewriter.call(lambda x: jnp.repeat(x[:1], size, 0), first)
                earlier = self._add_carry(initial, lambda _: table)[0]  # noqa: B023
            final = self._add_carry(rewriter.call(jnp.zeros_like, table), lambda _: table)[1]  # noqa: B023
            self._replace_carry(
                carry,
                rewriter.split(rewriter.call(jnp.concatenate, [earlier, first]), previous),
                rewriter.split(final, last),
            )
        return Chain(time, self.states, tuple(starts), previous, last)

    def _tabulate(self, slot: Slot, axes: Sequence[Axis], forgets: frozenset[Axis]) -> Slot:
        """The slot's values for all joint outcomes of `axes`, along one leading dimension."""
        rewriter, shape = self.rewriter, self.rewriter.avals[slot].shape
        for axis in reversed(axes):
            like = jax.core.ShapedArray((axis.size, *rewriter.avals[slot].shape), rewriter.avals[slot].dtype)
            (slot,) = rewriter.emit(Tabulate, [slot], [like], axis, forgets)
        return rewriter.call(lambda x: x.reshape(math.prod(axis.size for axis in axes), *shape), slot)

    def _add_carry(self, init: Slot, advance: Callable[[Slot], Slot]) -> tuple[Slot, Slot]:
        """Adds a carry to the scan, and returns its value in a step and after the last."""
        rewriter = self.rewriter
        following = rewriter.add_slot(rewriter.avals[init])
        (current,) = rewriter.emit_like(Carry, [init], self.time, following)
        rewriter.fill([following], [advance(current)])
        return current, rewriter.emit(Final, [current, following], [rewriter.avals[init]], self.time)[0]

    def _replace_carry(self, carry: Carry, current: Slot, final: Slot) -> None:
        rewriter = self.rewriter
        finals = [step for step in rewriter.steps if isinstance(step, Final) and step.inputs[0] == carry.outputs[0]]
        rewriter.steps = [step for step in rewriter.steps if step is not carry and step not in finals]
        rewriter.fill([*carry.outputs, *(step.outputs[0] for step in finals)], [current] + [final] * len(finals))

    # The weights of the new axes

    def emit_forward_weights(self, chain: Chain) -> None:
        """Gives each outcome its probability, and marks those that no path can reach."""
        rewriter, size = self.rewriter, chain.last.size
        weights = self._get_weights()
        active_masks = jax.tree.leaves([rewriter.axes[axis].mask for axis in self.ancestry])
        summed = [chain.previous, *(axis for axis in self.ancestry if axis not in self.states)]

        def recursion(init: Slot, joint: Callable[[Slot], Slot], total: Callable[[Any], Any]) -> tuple[Slot, Slot]:
            def advance(current: Slot) -> Slot:
                terms = joint(rewriter.split(current, chain.previous))
                table = self._tabulate(terms, [*summed, *self.states], self.enumerated | {chain.previous})
                return rewriter.call(lambda table: jnp.pad(total(table.reshape(-1, size)), (0, 1)), table)

            current, final = self._add_carry(init, advance)
            return rewriter.split(current, chain.previous), rewriter.split(
                rewriter.call(lambda x: x[:size], final), chain.last
            )

        with rewriter.use_label("forward"):
            start = rewriter.call(lambda: jnp.arange(size + 1) == size)
            masks = recursion(
                start, lambda active: rewriter.call(_all, [active, *active_masks]), lambda table: table.any(0)
            )
            active = rewriter.call(_all, [masks[0], *active_masks])
            dtype = rewriter.avals[rewriter.call(_multiply_weights, active, weights)].dtype
            probabilities = recursion(
                self._broadcast_to_rows(rewriter.call(lambda x: x.astype(dtype), start)),
                lambda weight: rewriter.call(_multiply_weights, active, [weight, *weights]),
                lambda table: safe_divide(
                    table.sum(0), table.sum()
                ),  # the sum is 1, but its rounding errors would pile up
            )
        rewriter.axes[chain.previous], rewriter.axes[chain.last] = map(Measure, probabilities, masks)

    def emit_uniform_weights(self, chain: Chain) -> None:
        """For a block, whose sum reads no weights. They go first, as the analysis reads them before the axes."""
        rewriter = self.rewriter
        rest, rewriter.steps = rewriter.steps, []
        with rewriter.use_label("even"):
            for axis in chain.previous, chain.last:
                even = rewriter.call(functools.partial(jnp.full, axis.size, 1 / axis.size))
                rewriter.update_measure(axis, weights=rewriter.split(self._broadcast_to_rows(even), axis))
        rewriter.steps += rest

    def _broadcast_to_rows(self, weights: Slot) -> Slot:
        """Weights that vary by row tell the analysis that each row has its own chain, which may not be mixed."""
        rewriter = self.rewriter
        for plate in self.rows:
            weights = rewriter.split(
                rewriter.call(functools.partial(jax.lax.broadcast, sizes=(plate.size,)), weights), plate
            )
        return weights


def _split_alias(step: Step) -> list[Step]:
    """An alias of several slots as one step for each, since the table may need one of them and feed another."""
    if not isinstance(step, Alias) or len(step.inputs) < 2:
        return [step]
    return [
        dataclasses.replace(step, inputs=(a,), outputs=(b,)) for a, b in zip(step.inputs, step.outputs, strict=True)
    ]


def _needs_downstream_costs(site: Site) -> bool:
    """Whether a site's derivatives need more than backpropagation through its value or its weights."""
    return site.score is not None or site.needs_costs or site.offset is not None


def _all(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_and, flags)


def _multiply_weights(active: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.multiply, [jnp.where(active, weight, 0) for weight in weights])
