"""Expands each abstract site by its binding: an estimator's `draw`, a plain sample, the mode, or a given value.

Later passes then know an estimator only by its results and its traits. The samples of a coupled estimator are split
along a sample plate of their own.

    >>> def program(logit):
    ...     gd.cost("c", gd.sample("z", gd.Bernoulli(logits=logit), gd.Enumerate()))
    >>> show(program, jnp.zeros(()), after="bind")
    before:
      %0: f32[] = sample 'z' by Enumerate in0
      ...
    after:
      ...
      %1: f32[2], %2: f32[2], %3: bool[2], %4: bool[] = <Enumerate.draw> in0
      ...
      %7: f32[] = split{z} %1
      %8: f32[] = site_value 'z' %7
      plate z[2]: weights %5
      site 'z' by Enumerate: value %8
      ...
"""

import dataclasses
from collections.abc import Callable, Sequence

from gradice.core.tracing.jaxprs import annotate_error
from gradice.distributions.base import Distribution
from gradice.engine.bind.generation import Generations
from gradice.engine.bind.sites import SiteBinder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import (
    AbstractPenalty,
    AbstractScore,
    AbstractSequence,
    AbstractSite,
    AbstractSolution,
)
from gradice.engine.ir.steps import Abstract


def bind(
    program: Program, list_estimators: Callable[[Distribution], Sequence[str]], *, inspect: bool = False
) -> Program:
    """The program without abstract steps.

    Args:
        program: One in which every site has a binding.
        list_estimators: Names the estimators that support a distribution, for error messages.
        inspect: Whether each site's parameters get an `Offset`, by which `gd.trace` differentiates.
    """
    binder = SiteBinder(program, list_estimators, inspect)
    generations = Generations(binder)
    outputs: Sequence[Slot]
    for step in program.steps:
        if not isinstance(step, Abstract):
            binder.steps.append(step)
            continue
        with binder.use_context_of(step), annotate_error(step.origin):
            match step:
                case AbstractSequence():
                    outputs = generations.bind_sequence(step)
                case AbstractPenalty():
                    outputs = generations.bind_penalty(step)
                case AbstractSite():
                    outputs = binder.bind_site(step)
                case AbstractSolution():
                    outputs = binder.bind_solution(step)
                case AbstractScore():
                    outputs = binder.bind_score(step)
            binder.fill(step.outputs, outputs)
    offsets = tuple(binder.parameter_offsets) if inspect else ()
    inspection = dataclasses.replace(program.inspection, parameter_offsets=offsets)
    return binder.finish(sites=tuple(binder.sites), costs=tuple(generations.costs), inspection=inspection)
