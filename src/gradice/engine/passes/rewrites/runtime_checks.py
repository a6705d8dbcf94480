"""Finds the flags of `report_check` in a program, and makes each a result that `aux.faults` reports.

>>> def program(scale):
...     gd.cost("c", gd.sample("z", gd.Normal(0.0, scale)))
>>> show(program, -1.0, after="collect_runtime_checks")
before:
  ...
  %2: bool[] = gradice_check %1
  ...
after:
  ...
  %2: bool[] = gradice_check %1
  ...
  check "Site 'z': Normal's scale must be positive.": flag %2
"""

import jax.numpy as jnp

from gradice.core.primitives.runtime_checks import check_p
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program, RuntimeCheck
from gradice.engine.ir.steps import Op, get_sources
from gradice.engine.passes.analysis import Analysis


def collect_runtime_checks(program: Program, analysis: Analysis) -> Program:
    tests = [step for step in program.steps if isinstance(step, Op) and step.equation.primitive is check_p]
    if not tests:
        return program
    rewriter, readers, checks = Rewriter(program), _find_first_readers(program), []
    for op in tests:
        if (flag := op.outputs[0]) in readers:
            message = readers[flag] + op.equation.params["message"]
            with rewriter.use_predicate(op.when, op.checkpoints):
                flag = rewriter.call(jnp.any, flag) if program.avals[flag].shape else flag
            if op.when is not None:
                flag = rewriter.call(jnp.logical_and, flag, op.when)
            checks.append(RuntimeCheck(message, flag, explains_nan=True))
    return rewriter.finish(checks=(*program.checks, *checks))


def _find_first_readers(program: Program) -> dict[Slot, str]:
    """For each slot that can reach the loss, the first site or cost that reads it, as the start of a message."""
    rank = {name: i for i, name in enumerate(program.inspection.names)}
    roots = [(-1, "", [m.weights]) for axis, m in program.axes.items() if axis.owner is None and m.weights is not None]
    roots += [(rank[cost.name], f"Cost {cost.name!r}: ", list(cost.slots)) for cost in program.costs]
    roots += [(rank[s.name], f"Site {s.name!r}: ", [*s.parameters, *s.settings]) for s in program.sites]
    producers = {slot: step for step in program.steps for slot in step.outputs}
    readers: dict[Slot, str] = {}
    for _, reader, pending in sorted(roots):
        while pending:
            if (slot := pending.pop()) not in readers:
                readers[slot] = reader
                pending += get_sources(producers[slot]) if slot in producers else ()
    return readers
