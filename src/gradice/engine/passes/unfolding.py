"""Inlines JAX's own loops, branches and checkpoints, so that an analysis sees one flat list of steps.

The result has the dataflow of the program, but cannot be run.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Carry, Op, Step, get_sources

_LOOP = Axis("loop", "time", 0, 0)


@dataclass(frozen=True, eq=False)
class Choice(Step):
    """One of several values, by a branch's index or a loop's condition. All of them are its inputs."""


@dataclass(frozen=True)
class Unfolded:
    """A program whose ops hold no code, but for those with a custom derivative.

    Attributes:
        owners: For each step that came out of an op of the original program, that op.
        parents: For each op that came out of another, the innermost such op.
    """

    program: Program
    owners: Mapping[Step, Op]
    parents: Mapping[Op, Op]

    def owner(self, op: Op) -> Op:
        return self.owners.get(op, op)

    def origin(self, op: Op) -> jaxprs.Equation:
        """The user's equation behind `op`. In a loop of JAX's own, as a sampler has, that is the call around it."""
        equation = op.origin or op.equation
        return equation if op not in self.parents or jaxprs.format_location(equation) else self.origin(self.parents[op])

    def find_owner_operands(self, op: Op, slots: Sequence[Slot]) -> list[int]:
        """The positions of the operands of the owner of `op` from which a derivative can get to these inputs of it."""
        owner, reached = self.owner(op), set(slots)
        inside = [step for step, step_owner in self.owners.items() if step_owner is owner]
        size = 0
        while size < len(reached):
            size = len(reached)
            for step in reversed(inside):
                if any(s in reached and passes_derivative(step, self.program.avals[s]) for s in step.outputs):
                    reached.update(get_sources(step))
        return [position for position, slot in enumerate(owner.inputs) if slot in reached]


def unfold(program: Program) -> Unfolded:
    builder = _Unfolding(program)
    for step in program.steps:
        start = len(builder.steps)
        if isinstance(step, Op) and builder.open(step):
            builder.owners.update(dict.fromkeys(builder.steps[start:], step))
        else:
            builder.steps.append(step)
    flat = dataclasses.replace(program, steps=tuple(builder.steps), avals=builder.avals, constants=builder.constants)
    return Unfolded(flat, builder.owners, builder.parents)


class _Unfolding:
    def __init__(self, program: Program) -> None:
        self.avals, self.constants = list(program.avals), dict(program.constants)
        self.steps: list[Step] = []
        self.owners: dict[Step, Op] = {}
        self.parents: dict[Op, Op] = {}

    def open(self, op: Op) -> bool:
        """Emits the code that `op` holds, if it holds any that can be followed."""
        control = op.traits.control
        if control in (None, "custom"):
            return False
        bodies, inputs = jaxprs.get_bodies(op.equation), op.inputs
        if control == "while":
            results = [self._inline_while(op)]
        elif not bodies or any(len(body.invars) != len(inputs) - (control == "cond") for body in bodies):
            return False
        elif control == "cond":
            results = [[inputs[0]] * len(op.outputs), *(self._inline(op, body, inputs[1:]) for body in bodies)]
        elif control == "scan":
            results = [self._inline_scan(op, bodies[0])]
        else:
            results = [self._inline(op, bodies[0], inputs)]
        for output, *options in zip(op.outputs, *results, strict=True):
            self.steps.append(Choice(tuple(options), (output,)) if options[1:] else Alias((*options,), (output,), None))
        return True

    def _inline_scan(self, op: Op, body: Any) -> list[Slot]:
        """The operands are constants, the carry, and then what is scanned, which alone loses a dimension inside."""
        scanned = sum(self.avals[s].ndim != var.aval.ndim for s, var in zip(op.inputs, body.invars, strict=True))
        carried = sum(self.avals[s].ndim == var.aval.ndim for s, var in zip(op.outputs, body.outvars, strict=True))
        end = len(op.inputs) - scanned
        carries = self._add_carries(op.inputs[end - carried : end])
        inputs = [*op.inputs[: end - carried], *(carry.outputs[0] for carry in carries), *op.inputs[end:]]
        results = self._inline(op, body, inputs)
        self.steps += [Alias((slot,), (carry.next,), None) for carry, slot in zip(carries, results, strict=False)]
        return results

    def _inline_while(self, op: Op) -> list[Slot]:
        """The operands are the condition's constants, the body's, and then the carry."""
        condition, body = (op.equation.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
        first, start = len(op.inputs) - len(body.invars), len(op.inputs) - len(op.outputs)
        carries = self._add_carries(op.inputs[start:])
        current = [carry.outputs[0] for carry in carries]
        (is_running,) = self._inline(op, condition, [*op.inputs[:first], *current])
        results = self._inline(op, body, [*op.inputs[first:start], *current])
        self.steps += [Choice((is_running, slot), (carry.next,)) for carry, slot in zip(carries, results, strict=True)]
        return current

    def _add_carries(self, inits: Sequence[Slot]) -> list[Carry]:
        carries = [
            Carry((init,), (self._add_slot(self.avals[init]),), _LOOP, self._add_slot(self.avals[init]))
            for init in inits
        ]
        self.steps += carries
        return carries

    def _inline(self, parent: Op, jaxpr: Any, inputs: Sequence[Slot]) -> list[Slot]:
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        # JAX caches the trace of a jitted function, so the lines inside one may be those of an earlier call.
        caller = parent.origin or parent.equation
        cached = parent.name == "jit" or caller is not parent.equation

        def read(atom: Any) -> Slot:
            if isinstance(atom, jaxprs.Literal):
                self.constants[slot := self._add_slot(atom.aval)] = atom.val
                return slot
            if atom not in slots:  # a constant of the jaxpr, or an output that is about to be filled
                slots[atom] = self._add_slot(atom.aval)
            return slots[atom]

        for equation in jaxpr.eqns:
            operands, results = (tuple(map(read, atoms)) for atoms in (equation.invars, equation.outvars))
            op = Op(operands, results, equation, origin=caller if cached else equation)
            self.parents[op] = parent
            if not self.open(op):
                self.steps.append(op)
        return [read(atom) for atom in jaxpr.outvars]

    def _add_slot(self, aval: Any) -> Slot:
        self.avals.append(aval)
        return len(self.avals) - 1
