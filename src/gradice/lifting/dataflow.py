"""Queries on an abstract program, and a rewriter that edits one in place."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float
from gradice.core.tracing import jaxprs
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts, sort_topologically
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Abstract, Alias, Carry, Op, Step, get_operands, get_sources, is_effectful
from gradice.engine.passes.analysis import Analysis


@dataclass(frozen=True, eq=False)
class KnownCall(Step):
    """The identity on the result of a sampler or a search. Its other inputs are that call's operands.

    The steps that compute the result stay in the program. Lifting reads this one in their place.

    Attributes:
        function: The name of the function in `jax.random` or `jax.numpy`.
        equation: An equation of the call, which identifies it.
        site: The `gd.sample` statement that it is a part of, if that has been expanded.
    """

    has_predicate = True
    function: str
    equation: jaxprs.Equation
    site: AbstractSite | None = None

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.inputs[1:]


def get_arguments(step: Step, output: Slot | None = None) -> tuple[Slot, ...]:
    """The slots that a step's results, or that one output, derive from. The inside of a `KnownCall` is left out."""
    if isinstance(step, Alias) and output is not None:
        return (step.inputs[step.outputs.index(output)],)
    return step.operands if isinstance(step, KnownCall) else get_sources(step)


def is_continuous_site(program: Program, site: AbstractSite) -> bool:
    """Whether a statement samples from a continuous distribution."""
    if site.is_lifted or not is_float(program.avals[site.outputs[0]]):
        return False
    distribution = program.get_distribution(site)
    support = getattr(getattr(distribution, "source", None), "support", None)  # NumPyro's
    return distribution.reparameterised or not getattr(support, "is_discrete", True)


def is_pathwise_site(program: Program, site: AbstractSite) -> bool:
    """Whether a derivative may pass through the site's sample."""
    if not isinstance(site.binding, Estimated):
        return not site.drawn and program.get_distribution(site).reparameterised
    estimator = site.binding.estimator
    is_relaxed = estimator.needs_slope or not estimator.unbiased
    return not estimator.scores_plainly and (is_relaxed or is_continuous_site(program, site))


class Dataflow:
    """An index of one program.

    Args:
        data: Arrays among its inputs that are never differentiated.
        is_pathwise: Whether the user has named a pathwise estimator for a continuous sampler.
    """

    def __init__(
        self, program: Program, data: Collection[Any] = (), is_pathwise: Callable[[KnownCall], bool] = lambda _: False
    ) -> None:
        self.program, self.avals, self.is_pathwise = program, program.avals, is_pathwise
        data_ids = set(map(id, data))
        self.data = {slot for slot, x in program.constants.items() if id(x) in data_ids}
        self.producers = {slot: step for step in program.steps for slot in step.outputs}
        self.analysis = Analysis(program)
        self._results = set(program.list_results())

    def get_consumers(self, slot: Slot) -> list[Step | None]:
        """One step for each read of the slot, and `None` if it is a result of the program."""
        return [*self._consumers[slot], *[None] * (slot in self._results)]

    @functools.cached_property
    def _consumers(self) -> dict[Slot, list[Step]]:
        """Without the steps inside a `KnownCall`."""
        roots = [step for step in self.program.steps if isinstance(step, Abstract) or is_effectful(step)]
        visible = self.find_ancestors(
            [*self._results, *(slot for step in roots for slot in (*step.inputs, *step.outputs))],
            lambda step, _: [*get_arguments(step), *filter(None, [step.when])],
        )
        consumers = defaultdict(list)
        for step in self.program.steps:
            if not step.outputs or not visible.isdisjoint(step.outputs):
                for slot in get_arguments(step):
                    consumers[slot].append(step)
        return consumers

    def get_op(self, slot: Slot, *names: str) -> Op | None:
        """The producer of the slot, if it is an op with one of these names."""
        step = self.producers.get(slot)
        return step if isinstance(step, Op) and step.name in names else None

    def get_literal(self, slot: Slot) -> float | None:
        """The value of a scalar that is known while tracing."""
        value = self.program.constants.get(slot)
        if (op := self.get_op(slot, "convert_element_type")) is not None and is_float(self.avals[slot]):
            return self.get_literal(op.inputs[0])
        is_known = value is not None and not isinstance(value, jax.Array) and np.ndim(value) == 0
        return float(value) if is_known and not np.iscomplexobj(value) else None  # type: ignore[arg-type]

    def get_axes(self, *slots: Slot | None) -> frozenset[Axis]:
        return self.analysis.of(slot for slot in slots if slot is not None).axes

    @functools.cached_property
    def differentiable(self) -> set[Slot]:
        return self.find_differentiable()

    def find_differentiable(self, stopped: Collection[Slot] = (), added: Collection[Slot] = ()) -> set[Slot]:
        """The slots that a derivative can reach, if it ended at the slots `stopped` and also started at `added`."""
        inputs = (slot for slot, x in self.program.constants.items() if isinstance(x, jax.core.Tracer) and is_float(x))

        def passes(step: Step, slot: Slot) -> bool:
            is_discrete = isinstance(step, KnownCall) and step.function == "binomial"
            if isinstance(step, AbstractSite):  # a log-probability always has a derivative
                is_discrete = slot == step.outputs[0] and not is_pathwise_site(self.program, step)
            return slot not in stopped and not is_discrete and passes_derivative(step, self.avals[slot])

        return self.find_descendants({*inputs, *added}.difference(self.data), passes)

    def find_descendants(self, slots: Iterable[Slot], passes: Callable[[Step, Slot], bool] | None = None) -> set[Slot]:
        """`slots`, and what derives from them through steps whose output satisfies `passes`."""
        facts = dict.fromkeys(slots, True)

        def transfer(step: Step) -> list[bool]:
            return [
                facts.get(slot)
                or (any(map(facts.get, get_arguments(step, slot))) and (not passes or passes(step, slot)))
                for slot in step.outputs
            ]

        propagate_facts(self.program.steps, facts, transfer)
        return {slot for slot, is_reached in facts.items() if is_reached}

    def find_ancestors(self, slots: Iterable[Slot], get_parents: Callable[[Step, Slot], Iterable[Slot]]) -> set[Slot]:
        """`slots`, and what they derive from. `get_parents` gives the slots to go on to, from a step and its output."""
        ancestors, pending = set(), list(slots)
        while pending:
            if (slot := pending.pop()) not in ancestors:
                ancestors.add(slot)
                pending += get_parents(self.producers[slot], slot) if slot in self.producers else ()
        return ancestors

    def find_prerequisites(self, slots: Iterable[Slot]) -> set[Slot]:
        """The slots that must be computed before these. An earlier iteration of a loop that is running is left out."""
        return self.find_ancestors(
            slots, lambda step, _: step.inputs if isinstance(step, Carry) else get_operands(step)
        )


class Editor(Rewriter):
    """A rewriter whose new steps may go anywhere. `finish` sorts them."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.producers = {slot: step for step in program.steps for slot in step.outputs}
        self._replacements: dict[Step, Step] = {}
        self.reserve_orders(
            max((step.order + 2 for step in program.steps if isinstance(step, AbstractSite)), default=0)
        )

    def replace(self, step: Step, **changes: Any) -> Step:
        """Changes fields of a step of the program, and returns its new version."""
        self._replacements[step] = dataclasses.replace(self._replacements.get(step, step), **changes)
        return self._replacements[step]

    def detach(self, slot: Slot) -> Slot:
        """Moves the value of `slot` to a new one, which it returns. The caller then fills `slot` for its readers."""
        step, moved = self.producers[slot], self.add_slot(self.avals[slot])
        outputs = self._replacements.get(step, step).outputs
        self.replace(step, outputs=tuple(moved if output == slot else output for output in outputs))
        return moved

    def attach_guard(self, step: Step, slots: Sequence[Slot], guard: Callable[[list[jax.Array]], Any]) -> None:
        """Applies `guard`, an identity that rejects derivatives, to some inputs of a step."""
        with self.use_context_of(step):
            guarded = dict(zip(slots, self.call(guard, list(slots)), strict=True))
            if isinstance(step, KnownCall):  # its operands do not outlive lifting
                guarded = {step.inputs[0]: self.call(depend_on, step.inputs[0], list(guarded.values()))}
        self.replace(step, inputs=tuple(guarded.get(slot, slot) for slot in step.inputs))

    def finish(self, **changes: Any) -> Program:
        self.steps = sort_topologically([self._replacements.get(step, step) for step in self.steps])
        return super().finish(**changes)


def depend_on(value: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    """`value`, computed from the floats `others` too, so that a guard on those is not dead code."""
    is_nan = functools.reduce(jnp.logical_or, (jnp.isnan(x).any() for x in others if is_float(x)), jnp.array(False))
    return jnp.where(is_nan, value, value)
