"""Replaces the reciprocal of a / b by b / a, whose derivative is finite at b = 0.

NumPyro's `NegativeBinomial2` divides by its mean before gradice sees it, and stores only the quotient. At a mean of
zero, any derivative through that division is NaN. `distributions/foreign/counts.py` takes the reciprocal, and this
rewrite removes the division from the path of the derivative.

    >>> show(lambda a, b: gd.cost("c", jnp.reciprocal(a / b)), jnp.ones(()), jnp.ones(()), after="invert_quotients")
    before:
      %0: f32[] = div in0 in1
      %1: f32[] = integer_pow %0
      cost 'c': value %1
    after:
      %0: f32[] = div in0 in1
      cost 'c': value %0
"""

import dataclasses

import jax

from gradice.core.tracing.jaxprs import Equation
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Op, Step
from gradice.engine.passes.analysis import Analysis


def invert_quotients(program: Program, analysis: Analysis) -> Program:
    ops = [step for step in program.steps if isinstance(step, Op)]
    quotients = {op.outputs[0]: op for op in ops if op.equation.primitive is jax.lax.div_p}
    inverted: dict[Step, Op] = {
        op: dataclasses.replace(op, equation=_swap_operands(quotient.equation), inputs=quotient.inputs[::-1])
        for op in ops
        if op.equation.primitive is jax.lax.integer_pow_p and op.equation.params["y"] == -1
        if (quotient := quotients.get(op.inputs[0])) is not None
    }
    if not inverted:
        return program
    rewriter = Rewriter(program)
    rewriter.steps = [inverted.get(step, step) for step in program.steps]
    return rewriter.finish()


def _swap_operands(equation: Equation) -> Equation:
    return equation.replace(invars=equation.invars[::-1])
