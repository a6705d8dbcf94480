"""Draws each member of a `gd.perturb` population by itself, and keeps its low-rank steps apart from the weights.

The estimator's sample builds the weights of all the members in one array. This replaces it by steps for one member,
which `chunks.py` can run a few members at a time. With `rank=`, a member's matrix is W + AᵀB, and its three parts are
followed through the program, by the rules in `low_rank.py`. Below, a member is 50 numbers in place of 600. The fold
`<low rank>` holds the product of x and W, which reads no member and so runs once, and two small products.

    >>> def program(w, x):
    ...     gd.cost("c", (x @ gd.perturb("w", w, k=8, rank=1)).sum())
    >>> show(program, jnp.ones((30, 20)), jnp.ones(30), after="Populations.rewrite")
    before:
      ...
      %6: f32[30,20] = gradice_limit in0
      %7: f32[] = gradice_limit %5
      %8: u32[] = count{}
      %9: f32[8,600], %10: f32[8] = <Evolution.draw> key %8 %6 %7
      %11: f32[600] = split{w} %9
      %12: f32[] = split{w} %10
      %13: f32[600] = site_value 'w' %11
      ...
    after:
      ...
      %6: f32[30,20] = gradice_limit in0
      %7: f32[] = gradice_limit %5
      %8: u32[] = count{}
      %9: u32[2], %10: f32[8] = <Evolution.draw> key %8 %6 %7
      %11: f32[] = split{w} %10
      %12: f32[50] = <member> %7 %9
      %13: f32[50] = site_value 'w' %12
      %14: f32[1,30,1], %15: f32[1,1,20], %16: f32[30,20] = <unpack> %13 %6
      %17: f32[20] = <low rank> in1 %16 %14 %15
      %18: f32[] = reduce_sum %17
      site 'w' by Evolution: value %13, score %11
      cost 'c': value %18

A step that no rule covers gets the sum, built for each member, and the listing ends with a note that says so.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.tracing import jaxprs
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import Alias, Count, Offset, Op, SiteValue, Split, Step, get_read_slots
from gradice.methods.evolution.estimator import Evolution, Factors, get_population
from gradice.methods.evolution.low_rank import LowRank, materialize_if_vector
from gradice.methods.evolution.low_rank_evaluator import LowRankEvaluator


def expand_populations(program: Program) -> Program:
    return _Expansion(program).run()


class _Expansion(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.sites, self.notes = list(program.sites), dict.fromkeys(program.inspection.notes)
        self.evaluator = LowRankEvaluator(lambda weight, equation: self._add_note(weight, _describe_equation(equation)))
        self.members: dict[Slot, list[Any]] = {}  # from a site's old value, to the flat weights that it is split into
        self.weights: dict[
            Slot, tuple[LowRank, Step]
        ] = {}  # the old slots that are stored as factors, with their steps
        self.materialized: set[Slot] = set()  # those of them that have been filled too

    def run(self) -> Program:
        self.steps = []
        for step in self.program.steps:
            with self.use_context_of(step):
                outputs = self._rewrite_step(step)
            if outputs is None:
                self._copy_step(step)
                continue
            for slot, output in zip(step.outputs, outputs, strict=False):
                if isinstance(output, LowRank):
                    self.weights[slot] = output, step
                else:
                    self._redefine_slot(slot, output)
        sites = tuple(dataclasses.replace(site, follows=self._get_parts(site.follows)) for site in self.sites)
        # A later site's distribution may hold a weight. An estimator that does not read it leaves XLA nothing to build.
        parameter_slots = [slot for site in sites for slot in site.parameters]
        results = Counter(dataclasses.replace(self.program, sites=sites).list_results()) - Counter(parameter_slots)
        self._materialize_slots(parameter_slots, None)
        self._materialize_slots(list(results), "a result of the program")
        return self.finish(
            sites=sites, inspection=dataclasses.replace(self.program.inspection, notes=tuple(self.notes))
        )

    def _copy_step(self, step: Step) -> None:
        if isinstance(step, Count | Offset):
            self.clone(step, {}, outputs=step.outputs, follows=self._get_parts(step.follows))
        else:
            self._materialize_slots(
                get_read_slots(step),
                _describe_equation(step.equation) if isinstance(step, Op) else "a carry or a plate",
            )
            self.steps.append(step)

    def _get_parts(self, slots: Sequence[Slot]) -> tuple[Slot, ...]:
        """Slots that together vary over the same axes as `slots`, and depend on the same samples."""
        return tuple(jax.tree.leaves([self.weights[slot][0] if slot in self.weights else slot for slot in slots]))

    def _rewrite_step(self, step: Step) -> Sequence[Any] | None:
        """The step's outputs, as new slots or as parts. `None` means that the step stays."""
        if isinstance(step, SiteValue) and (population := get_population(self.sites[step.site])):
            parts = self.members[step.outputs[0]] = self._emit_member(step, population)
            return parts if len(parts) == 1 else []  # JAX may leave out a split into one part
        # `gd.perturb` splits the vector at once.
        if isinstance(step, Op) and step.name == "split" and step.inputs[0] in self.members:
            return self.members[step.inputs[0]]
        if self.weights.keys().isdisjoint(step.inputs):
            return None
        operands: list[Any] = [self.weights[slot][0] if slot in self.weights else slot for slot in step.inputs]
        with self.use_label("low rank"):
            match step:
                case Op(equation=equation):
                    return self._rewrite_op(step, equation, operands)
                case Split() if operands[0].shape == self.avals[operands[0].base].shape:
                    return [self._split_stack(step, operands[0])]
                case Alias(name=str()) if not isinstance(step, SiteValue):
                    return jax.tree.map(lambda slot: self.emit_like(Alias, [slot], step.name)[0], operands)
        return None

    def _emit_member(self, step: SiteValue, population: Evolution) -> list[Any]:
        """Emits one member of the site's population, and returns its weights."""
        site: Site = self.sites[step.site]
        assert site.plate is not None
        distribution = site.distribution.fill

        def member(key: jax.Array, parameters: Any, index: jax.Array) -> jax.Array:
            return population.member(key, distribution(parameters), index)

        def weights(vector: jax.Array, parameters: Any) -> list[Any]:
            noise = distribution(parameters)
            return list(map(_flatten_weight, population.unpack(vector, noise), noise.weights, noise.names))

        with self.use_predicate(site.when), self.use_label("member"):
            indices = self.call(lambda: jnp.arange(population.k))
            vector = self.call(member, site.draws.extras, site.parameters, self.split(indices, site.plate))
        (value,) = self.emit_like(SiteValue, [vector], step.name, step.site)
        draws = dataclasses.replace(site.draws, values=indices)
        self.sites[step.site] = dataclasses.replace(site, value=value, draws=draws)
        with self.use_predicate(site.when), self.use_label("unpack"):
            return self.call(weights, value, site.parameters)

    def _rewrite_op(self, step: Op, equation: jaxprs.Equation, operands: list[Any]) -> Sequence[Any] | None:
        for position, slot in enumerate(step.inputs):
            if slot in self.weights:
                traced = self.trace(lambda operands: self.evaluator.apply_factored(equation, operands), operands)
                if traced[1] is not None:
                    return self.replay(traced, operands)
                # In a product of two weights, the second may stay in parts.
                self._materialize_slots([slot], _describe_equation(equation))
                operands[position] = slot
        return None

    def _split_stack(self, step: Split, stack: LowRank) -> Any:
        """One index of a stack of weights, as a scan over layers or a plate sees it."""

        def row(factor: Slot) -> Slot:
            if self.avals[factor].shape[1] < step.axis.size:
                return self.call(lambda x: x[:, 0], factor)
            return self.split(self.call(lambda x: x.swapaxes(0, 1), factor), step.axis)

        left, right = map(row, stack.factors)
        layer = LowRank(self.split(stack.base, step.axis), left, right, stack.shape[1:], stack.name)
        return self.call(materialize_if_vector, layer)

    def _materialize_slots(self, slots: Sequence[Slot], reader: str | None) -> None:
        """Fills those of `slots` that are stored as factors, and notes that `reader` needs them."""
        for slot in filter(self.weights.__contains__, slots):
            weight, step = self.weights[slot]
            if reader is not None:
                self._add_note(weight, reader)
            if slot not in self.materialized:
                self.materialized.add(slot)
                with self.use_context_of(step), self.use_label("build"):
                    self._redefine_slot(slot, self.call(LowRank.materialize, weight))

    def _redefine_slot(self, slot: Slot, value: Slot) -> None:
        """Gives one of the program's old slots a new value."""
        self.fill([slot], [value])
        self.steps[-1] = dataclasses.replace(self.steps[-1], label=self.steps[-2].label)

    def _add_note(self, weight: LowRank, reader: str) -> None:
        shape = " × ".join(map(str, weight.shape))
        self.notes[f"the weight {weight.name!r} ({shape}) is built for each member, since {reader} needs it whole"] = (
            None
        )


def _flatten_weight(part: jax.Array | Factors, weight: jax.Array, name: str) -> Any:
    if not isinstance(part, Factors):
        return part
    left, right = part.left.reshape(-1, *weight.shape[:-1], 1), jnp.expand_dims(part.right, range(1, weight.ndim))
    return LowRank(jax.lax.stop_gradient(weight), left, right, (weight.size,), name)


def _describe_equation(equation: jaxprs.Equation) -> str:
    location = jaxprs.format_location(equation)
    return f"the `{equation.primitive.name}`" + f" at {location}" * bool(location)
