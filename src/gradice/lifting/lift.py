"""Lowers a traced function, and lifts the samplers and discontinuities in its ordinary JAX code.

The first pass opens all of JAX's loops and branches, to find what needs a site. The loops that need none are then left
as they are, so a function with nothing to lift is computed exactly as JAX would compute it.

    >>> def program(p):
    ...     gd.cost("c", jax.random.bernoulli(gd.key(), p))
    >>> show(program, 0.3, after="lift", before=False)
    after:
      ...
      %...: f32[] = sample 'bernoulli@<doctest gradice.lifting.lift[0]>:2' ...
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gradice.core.arrays import is_float
from gradice.core.errors import ArgumentError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.primitives.runtime_checks import check_p
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import iter_equations
from gradice.distributions.base import Distribution
from gradice.distributions.normal import Normal
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.primitives import get_traits
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Alias, Op, Step
from gradice.engine.lower.jax_control_flow import MISSING_MAX_STEPS, OPENED_PRIMITIVES, ControlFlow
from gradice.engine.lower.tracing import Traced
from gradice.language.observations import Observe
from gradice.language.sites import Sample
from gradice.lifting.continuous.discontinuities import get_deciding_slots
from gradice.lifting.continuous.gumbel import lift_gumbel_maxima
from gradice.lifting.continuous.kinks import find_order_limits
from gradice.lifting.continuous.projections import project_noise
from gradice.lifting.continuous.resolution import Resolver
from gradice.lifting.continuous.sinking import sink_noise
from gradice.lifting.continuous.statements import can_expand, expand_sites, score_sites
from gradice.lifting.continuous.straight_through import find_straight_through
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall, get_arguments
from gradice.lifting.finished_rows import renew_finished_rows
from gradice.lifting.key_reuse import find_key_errors
from gradice.lifting.samplers import lift_discrete_samplers, mark_call, mark_inlined_samplers
from gradice.lifting.sites import SiteEditor, name_sample

# Lowers the traced function, with a hook for each equation.
type Lowerer = Callable[[ControlFlow, Any], Program]


class Inputs(NamedTuple):
    """Arrays among a function's inputs: those that are probably data, and those that are never differentiated."""

    later: Collection[Any]
    data: Collection[Any]


def lower_and_lift(
    traced: Traced, lower: Lowerer, max_steps: int | None, inputs: Inputs, policy: Callable[[str, Distribution], Any]
) -> Program:
    """The abstract program, which may still have a `KnownCall` for each sampler. `policy` gives the user's choices."""
    equations = list(iter_equations(traced.jaxpr))
    has_sampler = any(get_traits(equation.primitive.name).random for equation in equations)
    if not has_sampler and not any(map(_may_be_continuous_site, equations)):
        return lower(ControlFlow(max_steps), None)
    lifter = _Lifter(find_key_errors(traced.jaxpr, traced.inputs) if has_sampler else {}, inputs, policy)
    # A `while` is opened for the analysis even if it has no bound.
    everything = ControlFlow(max_steps, lambda equation: True, allows_unbounded=True)
    opened = lower(everything, mark_call)
    program, touched = lifter.lift(opened)
    # With a bound, a `while` that samples is opened even if nothing in it is lifted, so that reverse mode works.
    bounded = {id(x) for x in everything.opened.values() if max_steps and x.primitive.name == "while" and _samples(x)}
    if touched is None and not bounded:
        is_changed = has_sampler or any(equation.primitive.name in OPENED_PRIMITIVES for equation in equations)
        unchanged = lower(ControlFlow(max_steps), None) if is_changed else opened
        return dataclasses.replace(unchanged, order_limits=_keep_inputs(program))
    touched = touched or set()
    loops = bounded | {
        id(loop)
        for axis, loop in everything.opened.items()
        if axis in touched or not touched.isdisjoint(map(id, _iter_inner_equations(loop)))
    }
    unbounded = {id(x) for x in equations if x.primitive.name == "while" and id(x) in loops and max_steps is None}
    if not unbounded and all(id(equation) in loops for equation in everything.opened.values()):
        return program

    def should_open(equation: jaxprs.Equation) -> bool:
        inner = _iter_inner_equations(equation)
        is_needed = equation.primitive.name not in ("scan", "while") or any(id(x) in loops for x in (equation, *inner))
        return is_needed and id(equation) not in unbounded

    narrower = lifter.lift(_reject_unbounded(lower(ControlFlow(max_steps, should_open), mark_call), unbounded))[0]
    return dataclasses.replace(narrower, order_limits=_keep_inputs(program))


def _may_be_continuous_site(equation: jaxprs.Equation) -> bool:
    return isinstance(equation.params.get("marker"), Sample | Observe) and any(
        is_float(x.aval) for x in equation.outvars
    )


def _keep_inputs(program: Program) -> dict[Slot, str]:
    """The order limits of the program's inputs, whose slots are the same in each lowering."""
    return {slot: message for slot, message in program.order_limits.items() if slot in program.inputs}


def _samples(equation: jaxprs.Equation) -> bool:
    return any(get_traits(inner.primitive.name).random for inner in _iter_inner_equations(equation))


def _iter_inner_equations(equation: jaxprs.Equation) -> Iterable[jaxprs.Equation]:
    return (inner for body in jaxprs.get_bodies(equation) for inner in iter_equations(body))


def remove_known_calls(program: Program) -> Program:
    """Replaces each `KnownCall` by its result."""
    if not any(isinstance(step, KnownCall) for step in program.steps):
        return program
    rewriter = Rewriter(program)
    for index, step in enumerate(program.steps):
        if isinstance(step, KnownCall):
            rewriter.steps[index] = Alias(step.inputs[:1], step.outputs, None, checkpoints=step.checkpoints)
    return rewriter.finish()


def _reject_unbounded(program: Program, loops: Collection[int]) -> Program:
    """The error waits for a derivative if the program has costs of its own, which may need none from the loop."""
    editor = Editor(program)
    for step in program.steps:
        if isinstance(step, Op) and id(step.equation) in loops:
            with jaxprs.annotate_error(step.equation):
                if program.returned is not None:
                    raise ArgumentError(MISSING_MAX_STEPS)
            floats = [slot for slot in step.inputs if is_float(program.avals[slot])]
            editor.attach_guard(step, floats, lambda arrays: limit_order(arrays, 0, MISSING_MAX_STEPS))
    return editor.finish()


@dataclasses.dataclass(frozen=True)
class _Lifter:
    key_errors: Mapping[int, str]
    inputs: Inputs
    policy: Callable[[str, Distribution], Any]

    def lift(self, program: Program) -> tuple[Program, set[Axis | int] | None]:
        """The lifted program, and `SiteEditor.touched` for what has changed, or `None` if nothing has."""
        program, errors = renew_finished_rows(mark_inlined_samplers(program))
        return dataclasses.replace(self, key_errors={**errors, **self.key_errors})._lift_marked(sink_noise(program))

    def _lift_marked(self, program: Program) -> tuple[Program, set[Axis | int] | None]:
        touched = set[Axis | int]()
        editor = self._make_editor(program, touched)
        relevant = _find_relevant(editor.dataflow, through_stops=True)
        lift_discrete_samplers(editor, relevant)
        lift_gumbel_maxima(editor, relevant)
        has_changed = len(editor.steps) > len(program.steps)
        first = self._plan(editor.finish() if has_changed else program, touched)
        resolver = min(self._iter_plans(first, touched), key=lambda plan: len(plan.unresolved))
        editor = resolver.editor
        limits = find_order_limits(editor.dataflow, resolver.discontinuities, resolver.unstopped)
        resolver.apply()
        if not (has_changed or resolver is not first or len(editor.steps) > len(editor.program.steps)):
            return dataclasses.replace(program, order_limits=limits), None
        program = editor.finish(order_limits=limits)
        if resolver.moved:  # split noise has a derivative now, which may reach more samplers
            editor = self._make_editor(program, touched)
            lift_discrete_samplers(editor, _find_relevant(editor.dataflow, through_stops=True))
            program = editor.finish()
        return program, touched

    def _iter_plans(self, first: Resolver, touched: set[Axis | int]) -> Iterator[Resolver]:
        """Plans in the order of preference, up to one that resolves every discontinuity."""
        plan = first
        if sites := self._find_sites_to_expand(first):
            plan = self._plan(sink_noise(expand_sites(first.editor.program, sites)), touched)
        projected = plan
        if plan.unresolved:
            ancestors = set().union(*map(plan.discontinuities.find_noisy_ancestors, plan.unresolved))
            projected = self._plan(project_noise(plan.editor.dataflow, ancestors), touched)
        if sites and projected.unresolved:
            yield self._plan(score_sites(first.editor.program, sites), touched)
        yield from (plan, projected)

    def _find_sites_to_expand(self, plan: Resolver) -> list[AbstractSite]:
        program, sites = plan.editor.program, dict[AbstractSite, None]()
        learned = Dataflow(program, self.inputs.later).differentiable if plan.unresolved else set()
        for step in plan.unresolved:
            is_learned = not learned.isdisjoint(get_deciding_slots(step))
            for source in plan.discontinuities.find_sources(step):
                if isinstance(source, AbstractSite) and can_expand(source) and (is_learned or source.binding is None):
                    sites[source] = None
        return list(sites)

    def _make_editor(self, program: Program, touched: set[Axis | int]) -> SiteEditor:
        return SiteEditor(Dataflow(program, self.inputs.data, self._is_pathwise), self.key_errors, touched)

    def _plan(self, program: Program, touched: set[Axis | int]) -> Resolver:
        editor = self._make_editor(program, touched)
        return Resolver(editor, *(_find_relevant(editor.dataflow, through_stops=flag) for flag in (True, False)))

    def _is_pathwise(self, call: KnownCall) -> bool:
        return getattr(self.policy(name_sample(call), Normal()), "draws_plainly", False)


def _find_relevant(dataflow: Dataflow, *, through_stops: bool) -> set[Slot]:
    """The slots that a cost depends on. The hard value of a straight-through derivative does not count."""
    program, straight_through = dataflow.program, find_straight_through(dataflow.program)

    def get_terms(step: Step, _: Slot) -> Iterable[Slot]:
        return step.inputs if isinstance(step, Op) and step.name in ("add", "sub", "neg", "stop_gradient") else ()

    def is_zero(slot: Slot) -> bool:
        """Whether it is a multiple of `x - stop_gradient(x)`."""
        if (op := dataflow.get_op(slot, "mul", "sub")) is None or op not in straight_through:
            return False
        if op.name == "mul":
            return any(map(is_zero, op.inputs))
        return (stop := dataflow.get_op(op.inputs[1], "stop_gradient")) is not None and stop.inputs == op.inputs[:1]

    def get_parents(step: Step, slot: Slot) -> Iterable[Slot]:
        if isinstance(step, AbstractSite) and step.is_lifted:  # the sampler inside it has been dealt with
            return [*step.parameters, *filter(None, [step.when])]
        if isinstance(step, Op) and step.equation.primitive is check_p:  # it only turns a value into NaN
            return ()
        is_first = straight_through.isdisjoint(map(dataflow.producers.get, step.inputs))
        if step in straight_through and (is_first or (get_terms(step, slot) and any(map(is_zero, step.inputs)))):
            terms = dataflow.find_ancestors(step.inputs, get_terms) & dataflow.differentiable
            return [
                term
                for term in terms
                if not get_terms(dataflow.producers.get(term, step), term) or term not in dataflow.producers
            ]
        if isinstance(step, Op) and step.traits.stops_gradient and is_float(dataflow.avals[slot]) and not through_stops:
            return ()
        return [*get_arguments(step, slot), *filter(None, [step.when])]

    costs = [slot for cost in program.costs for slot in cost.slots]
    weights = [slot for measure in program.axes.values() for slot in measure if slot is not None]
    episodes = [slot for episode in program.episodes for slot in episode.guess.slots]
    return dataflow.find_ancestors([*(costs or program.outputs), *weights, *episodes], get_parents)
