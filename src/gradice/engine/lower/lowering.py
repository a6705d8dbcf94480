"""Turns a traced program into a flat `Program`, and drops its dead code.

Calls are inlined, and each marker is replaced by the steps that it stands for.

    >>> def program(xs):
    ...     with gd.plate("data", xs) as x:
    ...         gd.cost("c", jax.jit(jnp.sin)(x))
    ...         unused = jnp.cos(x)
    >>> show(program, jnp.ones(3), after="lower")
    after:
      %0: f32[] = split{data} in0
      %1: f32[] = alias 'data' %0
      %2: f32[] = sin %1
      cost 'c': value %2
"""

import dataclasses
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.pytrees import partition
from gradice.core.tracing.markers import FreshKey, Marker
from gradice.engine.build import keys
from gradice.engine.build.builder import Builder, Hook
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import find_required_steps
from gradice.engine.ir.program import Episodes, Inspection, NamedValue, Program, Reduction, RuntimeCheck
from gradice.engine.ir.statements import AbstractScore, AbstractSolution
from gradice.engine.ir.steps import Alias
from gradice.engine.lower.best_of import lower_best_of
from gradice.engine.lower.blocks import Blocks
from gradice.engine.lower.branches import lower_switch
from gradice.engine.lower.episodes import lower_end_episode
from gradice.engine.lower.loops import emit_loop
from gradice.engine.lower.observations import Observations
from gradice.engine.lower.plates import Plates
from gradice.engine.lower.sites import Sites
from gradice.engine.lower.stateful import StatefulCalls
from gradice.engine.lower.tracing import Traced
from gradice.language.best_of import BestOf
from gradice.language.control.branches import Switch, Taken
from gradice.language.control.episodes import EndEpisode
from gradice.language.control.scan import Overrun, Scan
from gradice.language.costs import Cost, Metric
from gradice.language.generation import Generate, KLPenalty
from gradice.language.host.stateful import CallStateful
from gradice.language.inner_expectation import InnerDraws, InnerScore
from gradice.language.marginals import CloseBlock, OpenBlock
from gradice.language.names import Deterministic, Prefix
from gradice.language.observations import Observe
from gradice.language.plates import Average, Bound, ClosePlate, Gather, OpenPlate, Reduce
from gradice.language.sites import Sample
from gradice.language.solvers import Solved


def lower(
    traced: Traced,
    hooks: Sequence[Hook],
    *,
    keep_output: bool,
    max_samples: int,
    inspect: bool = False,
    marginalize: bool = True,
) -> Program:
    """Lowers `traced`. With `inspect`, it keeps the values that `gd.trace` shows. `gd.run` turns `marginalize` off.

    Without `keep_output`, what it returns is dropped if it has a cost.
    """
    drawn: set[int] = set()
    while True:  # once, unless a block reads an observation that may be missing
        lowering = _Lowering(marginalize, drawn)
        lowering.builder.hooks = hooks
        program = lowering.lower_program(traced, keep_output, inspect, max_samples)
        if not (read_placeholders := lowering.observations.find_read_placeholders(program)):
            lowering.blocks.check_confined(program)
            return program
        drawn |= read_placeholders


class _Lowering:
    def __init__(self, marginalize: bool, drawn: set[int]) -> None:
        self.builder = Builder(self.lower_statement)
        self.seed = self.builder.add_slot(jax.core.ShapedArray((2,), np.dtype("uint32")))
        self.sites = Sites(self.builder)
        self.plates = Plates(self.builder)
        self.stateful = StatefulCalls(self.builder, self.seed)
        self.costs: list[Reduction] = []
        self.metrics: list[Reduction] = []
        self.episodes: list[Episodes] = []
        self.labels: list[NamedValue] = []
        self.blocks = Blocks(self.builder, self.sites, self.costs, self.labels)
        self.observations = Observations(self.blocks, self.add_cost, drawn)
        self.marginalize = marginalize
        self.keys = 0

    def lower_program(self, traced: Traced, keep_output: bool, inspect: bool, max_samples: int) -> Program:
        builder = self.builder
        inputs = [builder.add_constant(array) for array in traced.inputs]
        self.sites.variables.update(zip(reversed(inputs), reversed(traced.reads), strict=False))
        results = builder.inline(traced.jaxpr, inputs)
        self.stateful.finish()
        outputs = results[: traced.output.arity]
        # A final value is averaged with every weight in view, which is right even for rows that cannot be mixed.
        writes = [self.plates.unreduced.get(slot, slot) for slot in results[len(outputs) :]]
        names = MappingProxyType({node: builder.names.get(node, "site") for node in builder.nodes})
        program = Program(
            steps=(),
            seed=self.seed,
            inputs=tuple(inputs),
            costs=tuple(self.costs),
            metrics=tuple(self.metrics),
            outputs=tuple(outputs) if keep_output or not self.costs else (),
            writes=tuple(writes),
            blocks=tuple(self.blocks.finished),
            filters=tuple(self.blocks.filters),
            episodes=tuple(self.episodes),
            inspection=Inspection(names, (*self.plates.named.values(), *self.labels) if inspect else ()),
            max_samples=max_samples,
            **builder.get_program_fields(),
        )
        return dataclasses.replace(program, steps=tuple(find_required_steps(builder.steps, program.list_results())))

    def lower_statement(self, marker: Marker, inputs: list[Slot], results: list[Any]) -> Sequence[Slot]:
        builder = self.builder
        match marker:
            case InnerDraws():
                return self.blocks.lower_site(marker, builder.make_unique_name(marker.name), inputs, results)
            case InnerScore():
                builder.emit(AbstractScore, inputs, [], self.sites.latest[marker.site])
            case Sample():
                return self.blocks.lower_site(marker, builder.qualify(marker.name), inputs, results)
            case Solved():
                return builder.emit_like(AbstractSolution, inputs, self.sites.latest[marker.site])
            case Observe():
                return self.observations.lower(marker, inputs, results)
            case Generate():
                sequence = builder.reserve_time_name(), marker.slack
                return self.blocks.lower_site(marker.site, builder.qualify(marker.name), inputs, results, sequence)
            case KLPenalty():
                tokens, weight, *arrays = inputs
                total, value = self.sites.lower_penalty(marker, [tokens, *arrays], results[0], len(self.costs))
                self.add_cost(self.make_reduction(marker.name, "cost", value, weight))
                return [total]
            case OpenBlock() if self.marginalize:
                self.blocks.open(marker)
            case CloseBlock() if self.marginalize:
                self.blocks.close()
            case Cost():
                self.add_cost(self.make_reduction(marker.name, "cost", *inputs))
            case Bound():
                self.add_cost(self.plates.lower_bound(marker, inputs[0]))
            case BestOf():
                self.add_cost(lower_best_of(self.plates, marker, inputs[0]))
            case EndEpisode() if self.marginalize:
                self.blocks.reject_inside("gd.end_episode")
                self.episodes.append(lower_end_episode(builder, *inputs))
            case Metric():
                self.metrics.append(self.make_reduction(marker.name, "metric", *inputs))
            case Deterministic():
                builder.reserve_name(builder.qualify(marker.name), "deterministic value")
                slots = builder.emit_like(Alias, inputs, builder.nodes[-1])
                self.labels.append(NamedValue(builder.nodes[-1], "deterministic", slots, marker.value, builder.when))
                return self.labels[-1].slots
            case Prefix(name=None):
                builder.scopes.pop()
            case Prefix(name=str(prefix)):
                builder.scopes.append(prefix)
            case FreshKey():
                return [self.lower_key(inputs)]
            case OpenPlate():
                return self.plates.open(marker, inputs)
            case ClosePlate():
                builder.within.pop()
            case Gather():
                return [self.plates.gather_as(inputs[0], marker.name, results[0])]
            case Average():
                return [self.plates.average(inputs[0], marker.name)]
            case Reduce():
                return [self.plates.reduce(marker, inputs[0])]
            case Scan():
                return self.lower_scan(marker, inputs)
            case Switch():
                return lower_switch(builder, marker, inputs)
            case CallStateful():
                return self.stateful.lower(marker.host, inputs)
            case Taken():
                return [builder.add_constant(np.True_) if builder.when is None else builder.when]
            case Overrun():
                builder.checks.append(RuntimeCheck(marker.message, builder.select_or(inputs[0], False)))
        return []

    def make_reduction(self, name: str, kind: str, value: Slot, weight: Slot | None = None) -> Reduction:
        builder = self.builder
        return Reduction(
            builder.reserve_name(builder.qualify(name), kind),
            value,
            tuple(builder.within),
            weight,
            when=builder.when,
            origin=builder.origin,
        )

    def add_cost(self, cost: Reduction) -> None:
        builder = self.builder
        if self.blocks.inside:  # to the graph, it is a value on the way to the block's one cost
            cost = dataclasses.replace(cost, value=builder.emit_like(Alias, [cost.value], builder.nodes[-1])[0])
            self.labels.append(
                NamedValue(builder.nodes[-1], "deterministic", (cost.value,), partition(0.0)[1], builder.when)
            )
        else:
            self.labels.append(
                NamedValue(builder.nodes[-1], "cost", (cost.value,), partition(0.0)[1], builder.when, cost.slots)
            )
        baseline = cost.baseline and dataclasses.replace(cost.baseline, value=builder.mask_result(cost.baseline.value))
        value = builder.mask_result(cost.value)
        self.costs.append(
            dataclasses.replace(cost, value=value, baseline=baseline, when=builder.when, origin=builder.origin)
        )

    def lower_key(self, source: list[Slot]) -> Slot:
        builder = self.builder
        if source:
            return keys.emit_key(
                builder, builder.call(keys.derive_seed, source[0]), "", builder.emit_count(builder.within)
            )
        self.keys += 1
        return keys.emit_key(builder, self.seed, f"\0key {self.keys}", builder.emit_count(builder.within))

    def lower_scan(self, marker: Scan, inputs: list[Slot]) -> list[Slot]:
        builder = self.builder
        axis = builder.add_time_axis(marker.length)
        if marker.discounted:
            discount, *inputs = inputs
            with builder.use_predicate(None):
                powers = builder.call(lambda d: d ** jnp.arange(axis.size, dtype=d.dtype), discount)
            builder.update_measure(axis, discount=discount, weights=builder.split(powers, axis))
        first_x = len(inputs) - marker.scanned
        first_carry = first_x - marker.carried

        def run_step(carry: Sequence[Slot], xs: Sequence[Slot]) -> list[Slot]:
            return builder.inline(marker.body, [*inputs[:first_carry], *carry, *xs])

        init, scanned = inputs[first_carry:first_x], inputs[first_x:]
        return emit_loop(builder, axis, init, scanned, run_step, halts=marker.halts, names=marker.parts)
