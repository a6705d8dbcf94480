"""Masks a site's runtime checks in the batch elements where `jnp.where` discards its sample.

A terminal state may have no legal action, so that every logit is −inf. That is no error if the program ignores the
action there. This applies to a site whose value reaches nothing but the cases of `select_n` steps.

    >>> def program(logits, done):
    ...     gd.cost("c", jnp.where(done, 0, gd.sample("a", gd.Categorical(logits=logits), gd.Score(k=1))))
    >>> show(program, jnp.zeros(2), jnp.array(True), after="mask_discarded_checks")
    before:
      ...
      %7: i32[] = select_n in1 %5 %6
      ...
      check "Site 'a': its logits hold NaN.": flag %3
    after:
      ...
      %7: i32[] = select_n in1 %5 %6
      %8: bool[], %9: bool[] = <selected> in1 %4 %3
      ...
      check "Site 'a': its logits hold NaN.": flag %9
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Op, Step, get_sources
from gradice.engine.passes.analysis import Analysis

Selection = tuple[Slot, int]  # the predicate of a `select_n`, and the case that holds the sample


def mask_discarded_checks(program: Program, analysis: Analysis) -> Program:
    readers: dict[Slot, list[Step]] = defaultdict(list)
    for step in program.steps:
        for slot in get_sources(step):
            readers[slot].append(step)
    ends = {slot for cost in program.costs for slot in cost.slots}
    ends.update(program.outputs if not program.costs else ())
    ends.update(measure.weights for measure in program.axes.values() if measure.weights is not None)
    ends.update(slot for site in program.sites for slot in site.follows)
    sites = {check.site for check in program.checks if check.site is not None}
    choices = {
        i: selections for i in sorted(sites) if (selections := _find_selections(program.sites[i].value, readers, ends))
    }
    if not choices:
        return program
    rewriter, checks = Rewriter(program), []
    for check in program.checks:
        if check.site in choices:
            predicates, cases = zip(*choices[check.site], strict=True)
            with rewriter.use_label("selected"):
                flag = rewriter.call(functools.partial(_mask_unselected, cases), check.flag, predicates)
            check = dataclasses.replace(check, flag=flag)
        checks.append(check)
    return rewriter.finish(checks=tuple(checks))


def _find_selections(value: Slot, readers: Mapping[Slot, list[Step]], ends: Collection[Slot]) -> list[Selection]:
    """The selections that cut every dependency path from `value` to `ends`, or none if some path avoids them."""
    reached, pending, selections = {value}, [value], []
    while pending:
        if (slot := pending.pop()) in ends:
            return []
        for step in readers[slot]:
            if not isinstance(step, Op | Alias):
                return []
            selects = isinstance(step, Op) and step.name == "select_n" and slot != step.inputs[0]
            if selects and not reached.issuperset(step.inputs[1:]):
                selections += [(step.inputs[0], case) for case, other in enumerate(step.inputs[1:]) if other == slot]
                continue
            pending += set(step.outputs) - reached
            reached.update(step.outputs)
    return selections if reached.isdisjoint(predicate for predicate, _ in selections) else []


def _mask_unselected(cases: tuple[int, ...], flag: jax.Array, predicates: tuple[jax.Array, ...]) -> jax.Array:
    return flag & jnp.stack([(p.astype(int) == case).any() for p, case in zip(predicates, cases, strict=True)]).any()
