"""Finds the continuous noise in a program, and the values that vary continuously with it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradice.core.arrays import is_float
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import CONTINUOUS_SAMPLERS, iter_equations
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.primitives import get_traits
from gradice.engine.ir.statements import AbstractSite, AbstractSolution, Estimated
from gradice.engine.ir.steps import Alias, Op, Split, Step
from gradice.lifting.continuous.laws import LAWS
from gradice.lifting.dataflow import Dataflow, KnownCall, is_continuous_site, is_pathwise_site
from gradice.lifting.layout import is_permutation

_NEGLIGIBLE = 1e-6  # a constant that keeps a logarithm finite


class Noise(NamedTuple):
    """An array of independent samples from one of `LAWS`, which the program reads only through `slot`."""

    slot: Slot
    law: str
    call: KnownCall


def find_noises(dataflow: Dataflow) -> dict[Slot, Noise]:
    """By slot. A sampler's result is followed through reshapes, disjoint slices and the inputs of scans."""
    steps = dataflow.program.steps
    calls = (x for x in steps if isinstance(x, KnownCall) and x.function in LAWS and not dataflow.is_pathwise(x))
    return {
        noise.slot: noise for call in calls for noise in _follow(dataflow, Noise(call.outputs[0], call.function, call))
    }


def _follow(dataflow: Dataflow, noise: Noise) -> Iterator[Noise]:
    consumers = dataflow.get_consumers(noise.slot)
    if noise.law == "uniform" and (slot := _match_gumbel(dataflow, noise.slot)) is not None:
        yield from _follow(dataflow, noise._replace(slot=slot, law="gumbel"))
    elif noise.law != "gamma" and _partitions(dataflow, consumers):  # a gamma's parameter has the sampler's layout
        for step in filter(None, consumers):
            outputs = [step.outputs[step.inputs.index(noise.slot)]] if isinstance(step, Alias) else step.outputs
            for slot in outputs:
                yield from _follow(dataflow, noise._replace(slot=slot))
    elif consumers:
        yield noise


def _partitions(dataflow: Dataflow, consumers: Sequence[Step | None]) -> bool:
    """Whether the steps only pass on entries of their input, and no entry twice."""
    if len(consumers) == 1 and (step := consumers[0]) is not None:
        is_cut = isinstance(step, Op) and step.name in ("unstack", "split", "slice")
        return is_cut or isinstance(step, Split | Alias) or is_permutation(step, dataflow.avals)
    params = [step.equation.params for step in consumers if isinstance(step, Op) and step.name == "slice"]
    boxes = [list(zip(p["start_indices"], p["limit_indices"], strict=True)) for p in params]
    return 0 < len(boxes) == len(consumers) and not any(
        all(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=True))
        for first, second in itertools.combinations(boxes, 2)
    )


def _match_gumbel(dataflow: Dataflow, slot: Slot) -> Slot | None:
    """The slot of `-log(-log(slot))`, if nothing else reads the steps in between."""
    remaining = ["log", "neg", "log", "neg"]
    while remaining and len(consumers := dataflow.get_consumers(slot)) == 1 and isinstance(op := consumers[0], Op):
        shifts = [dataflow.get_literal(other) for other in op.inputs if other != slot] if op.name == "add" else [None]
        if op.name == remaining[0]:
            remaining.pop(0)
        elif not all(shift is not None and abs(shift) < _NEGLIGIBLE for shift in shifts):
            return None
        slot = op.outputs[0]
    return None if remaining else slot


def is_noise_source(step: Step) -> bool:
    """Whether the step's result is continuous noise, or random bits that may become that."""
    if isinstance(step, KnownCall):
        return step.function.startswith(CONTINUOUS_SAMPLERS)
    if not isinstance(step, Op) or step.traits.control in ("scan", "cond"):  # those that matter have been opened
        return False
    inner = (equation for body in jaxprs.get_bodies(step.equation) for equation in iter_equations(body))
    return any(get_traits(equation.primitive.name).random for equation in (step.equation, *inner))


def is_continuous_in_inputs(dataflow: Dataflow, step: Step, slot: Slot) -> bool:
    """Whether the output `slot` can vary continuously with the step's inputs. Random bits count as a number."""
    if isinstance(step, KnownCall) and step.function == "shuffle":
        return is_float(dataflow.avals[slot])
    if isinstance(step, KnownCall | AbstractSite):
        return is_noise_source(step) or (
            isinstance(step, AbstractSite)
            and is_continuous_site(dataflow.program, step)
            and is_pathwise_site(dataflow.program, step)
        )
    aval = dataflow.avals[slot]
    if isinstance(step, Op) and not is_float(aval):
        return aval.dtype.kind == "u" and not any(is_float(dataflow.avals[x]) for x in step.inputs)
    is_step = isinstance(step, Op) and step.traits.piecewise_constant and is_float(dataflow.avals[step.inputs[0]])
    return not is_step


def find_continuous_sites(dataflow: Dataflow) -> list[AbstractSite]:
    """Those whose estimator sees the sample. That of a site with a solver sees only the solution."""
    program = dataflow.program
    solved = {step.site for step in program.steps if isinstance(step, AbstractSolution)}
    sites = (step for step in program.steps if isinstance(step, AbstractSite) and step.index not in solved)
    return [x for x in sites if isinstance(x.binding, Estimated | None) and is_continuous_site(program, x)]


def is_named_pathwise(dataflow: Dataflow, source: Step) -> bool:
    """Whether the user has chosen a pathwise estimator for a source of noise, and so vouches for continuity."""
    if isinstance(source, AbstractSite):
        return source.binding is not None and is_pathwise_site(dataflow.program, source)
    return isinstance(source, KnownCall) and dataflow.is_pathwise(source)


def find_noisy_slots(dataflow: Dataflow, *, pathwise: bool = True) -> set[Slot]:
    """The slots that vary continuously with noise. Without `pathwise`, noise that the user has so named is left out."""
    steps = [*filter(is_noise_source, dataflow.program.steps), *find_continuous_sites(dataflow)]
    if not pathwise:
        steps = [step for step in steps if not is_named_pathwise(dataflow, step)]
    sources = [slot for step in steps for slot in step.outputs]
    sources = [
        slot
        for slot in sources
        if is_float(dataflow.avals[slot]) or getattr(dataflow.avals[slot].dtype, "kind", "") == "u"
    ]
    return dataflow.find_descendants(
        sources, lambda step, slot: _is_numeric(dataflow, slot) and is_continuous_in_inputs(dataflow, step, slot)
    )


def _is_numeric(dataflow: Dataflow, slot: Slot) -> bool:
    return hasattr(dataflow.avals[slot].dtype, "kind")  # the dtype of a key has none
