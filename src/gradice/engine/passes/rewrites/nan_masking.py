"""Keeps the NaN of a cost of weight zero, an impossible outcome or a masked row out of the gradient.

A batch element is *masked* if it must add nothing to the loss. Selecting zero there is not enough, because
backpropagation multiplies that zero by the NaN again. So each step gets a predicate, `when`, that is false where all
its readers are masked, and `runtime/masking.py` applies it.

    >>> def program(a, xs):
    ...     with gd.plate("data", xs) as x:
    ...         gd.cost("root", jnp.sqrt(a * x), weight=x > 0)
    >>> show(program, 1.0, jnp.array([1.0, -1.0]), after="mask_inactive_elements")
    before:
      ...
      %3: f32[] = mul %2 %1
      %4: f32[] = sqrt %3
      %5: bool[] = gt %1 0.0
      cost 'root': value %4, weight %5
    after:
      ...
      %2: bool[] = gt %1 0.0
      ...
      %7: f32[] = mul %6 %5  when %2
      %8: f32[] = sqrt %7  when %2
      ...
      cost 'root': value %9 where %2, weight %2

A step whose value is also read in masked batch elements, by a metric for example, is copied if it is cheap. If it is
not, it ends the masked region.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.differentiability import find_differentiable_slots
from gradice.engine.ir.program import Program, Reduction, Site
from gradice.engine.ir.steps import Alias, Carry, Join, Op, Split, Step, get_read_slots, is_effectful
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.schedule import find_pinning_axes


def mask_inactive_elements(program: Program, analysis: Analysis) -> Program:
    has_mask = any(measure.mask is not None for measure in program.axes.values())
    if not has_mask and not any(_can_be_zero(program, cost.weight) for cost in program.costs):
        return program
    return _Masking(program, analysis).run()


def _can_be_zero(program: Program, weight: Slot | None) -> bool:
    if weight is None or weight not in program.constants:
        return weight is not None
    value = program.constants[weight]
    return isinstance(value, jax.core.Tracer) or bool(np.asarray(value) == 0)


class _Masking:
    def __init__(self, program: Program, analysis: Analysis) -> None:
        self.program, self.analysis, self.rewriter = program, analysis, Rewriter(program)
        self.differentiable = find_differentiable_slots(program)
        self.pinning = {axis for step in program.steps for axis in find_pinning_axes(step, self.analysis)}
        filtered = (program.costs[index] for block in program.filters for index in block.costs)  # a loop reads these
        self.pinning.update(axis for cost in filtered for axis in cost.within if axis.kind == "time")
        self.masks = self.rewriter.masks
        self.axes: dict[Slot, frozenset[Axis]] = {}  # of the predicates made here
        self.narrowed: dict[Slot, Slot] = {}  # from a predicate made here to the branch that it lies in
        self.unmasked: set[Slot] = set()  # the slots that are read in every batch element
        self.readers: dict[Slot, set[Slot]] = defaultdict(set)  # the predicates under which a slot is read
        self.roots: dict[Slot, Slot] = {}  # from each masked result to the slot that it copies
        self.exists, self.either = functools.cache(self._emit_exists), functools.cache(self._emit_any)

    def run(self) -> Program:
        program, rewriter = self.program, self.rewriter
        costs = tuple(map(self._mask_cost, program.costs))
        sites = tuple(self._mask_site(index, site) for index, site in enumerate(program.sites))
        checks = tuple(
            dataclasses.replace(check, flag=self._mask_flag(check.flag, check.site)) for check in program.checks
        )
        rest = dataclasses.replace(
            program, costs=costs, sites=sites, checks=checks, masks=self.masks, axes=rewriter.axes
        )
        self.unmasked.update(rest.list_results())
        regions = [(step, self._visit(step)) for step in reversed(program.steps)]

        # The masked steps go last, since their predicates may read any unmasked one.
        renamed: dict[Slot, Slot] = {}
        for step, when in reversed(regions):
            if when is not None:
                copies = rewriter.clone(step, renamed, when=when if isinstance(step, Op) else step.when)
                renamed.update(zip(step.outputs, copies, strict=True))
        rewriter.fill(list(self.roots), [renamed.get(slot, slot) for slot in self.roots.values()])
        return rewriter.finish(costs=costs, sites=sites, checks=checks)

    # Where each result is active

    def _find_masks(self, slots: Iterable[Slot], axes: Iterable[Axis], but: Axis | None = None) -> list[Slot]:
        """The flags of the masked rows and impossible outcomes that lie on the way to `slots`."""
        reached = sorted(self.analysis.reach(slots, axes).axes - {but}, key=lambda axis: axis.order)
        return jax.tree.leaves([self.program.axes[axis].mask for axis in reached])

    def _mask_cost(self, cost: Reduction) -> Reduction:
        axes = self.analysis.of(cost.slots).axes | {
            axis for axis in cost.within if self.program.axes[axis].mask is not None
        }
        flags = self._find_masks(cost.slots, axes)
        if cost.weight is not None and _can_be_zero(self.program, cost.weight):
            # The derivative by a weight is the cost. So a zero weight that may be learned leaves a finite cost active.
            operands = [cost.weight, cost.value] if cost.weight in self.differentiable else [cost.weight]
            self.unmasked.update(operands)
            flags.append(self._combine_flags(_is_active, operands))
        return dataclasses.replace(cost, value=self._add_root(cost.value, flags, axes))

    def _mask_site(self, index: int, site: Site) -> Site:
        if site.coupled and (plate := site.plate) and (weights := self.program.axes[plate].weights) is not None:
            axes = self.analysis[weights].axes
            self.rewriter.update_measure(
                plate, weights=self._add_root(weights, self._find_masks([weights], axes, plate), axes)
            )
        if site.score is None:
            return site
        axes = self.analysis.get_site_axes(index) | self.analysis[site.score].axes
        return dataclasses.replace(site, score=self._add_root(site.score, self._find_masks([site.score], axes), axes))

    def _mask_flag(self, flag: Slot, index: int | None) -> Slot:
        axes = self.analysis[flag].axes if index is None else self.analysis.get_site_axes(index)
        active_masks = self._find_masks([flag] if index is None else self.program.sites[index].parameters, axes)
        return self.exists((flag, self.exists(tuple(active_masks), axes)), axes) if active_masks else flag

    def _add_root(self, slot: Slot, flags: list[Slot], axes: frozenset[Axis]) -> Slot:
        """A new result equal to `slot`, which counts only where some combination of outcomes has all `flags` true."""
        if not flags:
            return slot
        root = self.rewriter.add_slot(self.program.avals[slot])
        self.roots[root] = slot
        self.masks[root] = self.exists((*flags, *([self.masks[slot]] if slot in self.masks else [])), axes)
        self.readers[slot].add(self.masks[root])
        return root

    # Where each step is active

    def _visit(self, step: Step) -> Slot | None:
        """The predicate of the step's masked copy, if it gets one. All that reads the step has been visited."""
        predicates = {predicate for slot in step.outputs for predicate in self.readers.get(slot, ())}
        shared = isinstance(step, Carry) or is_effectful(step) or not self.unmasked.isdisjoint(step.outputs)
        when = (
            self._emit_predicate(step, predicates) if predicates and self._can_mask(step, predicates, shared) else None
        )
        if when is None or shared:
            self.unmasked.update(get_read_slots(step))
        if when is not None:
            for slot in step.inputs:
                self.readers[slot].add(when)
        return when

    def _can_mask(self, step: Step, predicates: set[Slot], shared: bool) -> bool:
        if not isinstance(step, Op | Alias | Split | Join) or is_effectful(step):
            return False
        # A decision is never made twice: rounding could make the copy differ from the one that the program acted on.
        if shared and (
            self.differentiable.isdisjoint(step.outputs) or (isinstance(step, Op) and not step.traits.cheap)
        ):
            return False
        axes = self.analysis.of(step.outputs).axes
        masked = frozenset().union(*map(self._get_axes, predicates))
        # A step that a loop reads cannot wait for a predicate that is known only once the loop has ended.
        if self.pinning & ((masked | self.analysis.of(step.inputs).axes) - axes):
            return False
        return not isinstance(step, Op) or self._is_cheap_to_broadcast(step, masked & axes)

    def _is_cheap_to_broadcast(self, op: Op, masked: frozenset[Axis]) -> bool:
        """Whether no operand that masking would broadcast over more axes is larger than what the op holds already."""
        sizes = {slot: self.program.avals[slot].size for slot in (*op.inputs, *op.outputs)}
        repeated = {slot for slot in op.inputs if frozenset() < self.analysis[slot].axes & masked < masked}
        largest = max((size for slot, size in sizes.items() if self.analysis[slot].axes >= masked), default=0)
        return all(sizes[slot] <= largest for slot in repeated)

    def _emit_predicate(self, step: Step, predicates: set[Slot]) -> Slot:
        axes = self.analysis.of(step.outputs).axes
        when = self.either(frozenset(self.exists((predicate,), axes) for predicate in predicates))
        if step.when is None:
            return when
        # A predicate that has been narrowed to this branch is kept, so that the branch's steps go on sharing one.
        if self.narrowed.get(when) != step.when or not self._get_axes(step.when) & axes <= self._get_axes(when):
            when = self.exists((when, step.when), axes)
            self.narrowed[when] = step.when
        # A branch's predicate pins its steps in the loops that it varies over. `_can_mask` allows for no new ones.
        if all(axis in self.pinning for axis in self._get_axes(when) if axis.kind == "time"):
            self.rewriter.branches.add(when)
        return when

    # Predicates

    def _get_axes(self, slot: Slot) -> frozenset[Axis]:
        return self.axes[slot] if slot in self.axes else self.analysis[slot].axes

    def _combine_flags(self, function: Callable[..., jax.Array], operands: list[Slot]) -> Slot:
        with self.rewriter.use_label("mask"):
            result = self.rewriter.call(function, *operands)
        self.axes[result] = frozenset().union(*map(self._get_axes, operands))
        return result

    def _emit_exists(self, flags: tuple[Slot, ...], axes: frozenset[Axis]) -> Slot:
        self.unmasked.update(flags)
        given = frozenset().union(*map(self._get_axes, flags))
        if len(flags) == 1 and given <= axes:
            return flags[0]
        result = self.rewriter.emit_exists(flags, axes)
        self.axes[result] = given & axes
        return result

    def _emit_any(self, predicates: frozenset[Slot]) -> Slot:
        return functools.reduce(lambda a, b: self._combine_flags(jnp.logical_or, [a, b]), sorted(predicates))


def _is_active(weight: jax.Array, value: jax.Array | None = None) -> jax.Array:
    return weight.astype(bool) if value is None else weight.astype(bool) | jnp.isfinite(value)
