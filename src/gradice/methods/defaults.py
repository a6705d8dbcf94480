"""Refines the default estimator from the structure of a program. Its samples and its values stay those of `Score`.

A site that is scored by default gets `Flip`'s term, or `MuProp`'s control variate, or neither. The two terms replace
the same part of the gradient, so a program has only one of them.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from gradice.core.tracing.location import in_program, inner_step
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import OneHot
from gradice.distributions.counts import Geometric
from gradice.engine.bind.sites import DEFAULT_SAMPLES
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Abstract, Join, Op, Step, is_effectful
from gradice.engine.lower.tracing import Traced
from gradice.engine.method import Method
from gradice.estimators.base import Estimator
from gradice.lifting.dataflow import Dataflow
from gradice.lifting.key_reuse import find_key_errors
from gradice.methods.flip.difference import ScoreWithFlip
from gradice.methods.muprop.coefficient import GainTracker
from gradice.methods.muprop.estimator import MIN_SAMPLE_COUNT, MuProp, is_count
from gradice.methods.muprop.method import ControlVariate, find_linearization
from gradice.methods.selection import rebind_sites

MIN_VARIABLE_COUNT = 16  # in a row. With fewer, a term adds variance about as often as it removes some.
_MAX_FLIPPED_SITES = 3  # each runs the rest of the program again


def refine_defaults(
    traced: Traced, program: Program, tracker: GainTracker | None, *, explain: bool
) -> tuple[Program, Sequence[Method]]:
    """The abstract program with its refined bindings, and the methods that no binding alone can instantiate.

    With `explain`, it has a note on each selection.
    """
    sites = [step for step in program.steps if isinstance(step, AbstractSite) and isinstance(step.binding, Estimated)]
    defaults = [site for site in sites if _get_binding(site).is_default]
    scored = [site for site in defaults if _get_binding(site).estimator.scores_plainly]
    named = [site for site in sites if isinstance(_get_binding(site).estimator, MuProp)]
    selection = _Selection(traced, program, tracker)
    selection.reasons |= {site: "it is reparameterized" for site in defaults if site not in scored}
    if scored or named:
        selection.select(scored, named, sites)
    program = rebind_sites(selection.program, selection.estimators)
    if explain:
        notes = (*program.inspection.notes, *selection.format_notes())
        program = dataclasses.replace(program, inspection=dataclasses.replace(program.inspection, notes=notes))
    return program, selection.methods


def _get_binding(site: AbstractSite) -> Estimated:
    assert isinstance(site.binding, Estimated)
    return site.binding


class _Selection:
    def __init__(self, traced: Traced, program: Program, tracker: GainTracker | None) -> None:
        self.program, self._tracker = program, tracker
        self._get_key_errors = functools.cache(lambda: find_key_errors(traced.jaxpr, traced.inputs))
        self.estimators: dict[int, Estimator] = {}
        self.reasons: dict[AbstractSite, str] = {}
        self.methods: list[Method] = []
        self._terms: dict[AbstractSite, str] = {}

    def select(
        self, scored: Sequence[AbstractSite], named: Sequence[AbstractSite], sites: Sequence[AbstractSite]
    ) -> None:
        program = self.program
        supported = [site for site in scored if MuProp().supports(program.get_distribution(site))]
        if (obstacle := _find_obstacle(program, sites)) is not None:
            self.reasons |= dict.fromkeys([*scored, *named], obstacle)
        elif not named and _suits_flip(program, scored):
            self._select_term(scored, ScoreWithFlip(), "Flip's term", "a network reads its many variables")
        else:
            self.reasons |= dict.fromkeys(scored, "it is not a discrete distribution with a known mean")
            if named or sum(_count_variables(program, site) for site in supported) >= MIN_VARIABLE_COUNT:
                self._select_control_variate([*supported, *named])
            else:
                self.reasons |= dict.fromkeys(supported, "the program has only a few discrete variables")

    def format_notes(self) -> list[str]:
        notes = []
        for site, reason in sorted(self.reasons.items(), key=lambda item: item[0].index):
            estimator = _get_binding(site).estimator
            term = f" with {self._terms.get(site, 'no control variate')}" if estimator.scores_plainly else ""
            notes.append(f"Site {site.node!r} uses {'Score' if term else 'Pathwise'}{term}, because {reason}.")
        return notes

    def _select_control_variate(self, candidates: Sequence[AbstractSite]) -> None:
        linearization = find_linearization(self.program, [site.index for site in candidates], self._get_key_errors)
        reason = linearization.obstacle and f"a cost depends on {linearization.obstacle}"
        self.reasons |= dict.fromkeys(candidates, reason or "no cost has a derivative by its mean")
        if selected := [site for site in candidates if site.index in linearization.sites]:
            self._select_term(selected, MuProp(), "MuProp's control variate", "a cost has a derivative by its mean")
            self.program = linearization.program
            self.methods.append(ControlVariate([site.index for site in selected], linearization, self._tracker))

    def _select_term(self, sites: Sequence[AbstractSite], estimator: Estimator, term: str, reason: str) -> None:
        self.estimators |= {site.index: estimator for site in sites if _get_binding(site).is_default}
        self.reasons |= dict.fromkeys(sites, reason)
        self._terms |= dict.fromkeys(sites, term)


def _find_obstacle(program: Program, sites: Sequence[AbstractSite]) -> str | None:
    """Why the program can have neither term, if it cannot."""
    estimators = {site: _get_binding(site).estimator for site in sites}
    for site, estimator in estimators.items():
        if not (estimator.scores_plainly or estimator.draws_plainly) or estimator.reparameterises_score:
            return f"site {site.node!r} uses {type(estimator).__name__}"
        if site.drawn and not site.is_lifted:
            return f"site {site.node!r} has an external sample"
    obstacles = {
        "the program is inside another": in_program() or inner_step.value,
        "the program has gd.marginalize": program.blocks or program.filters,
        "the program has gd.end_episode": program.episodes,
        "the program has gd.generate, a solver or an inner expectation": any(
            isinstance(step, Abstract) and type(step) is not AbstractSite for step in program.steps
        ),
        "a plate has a mask": any(measure.mask is not None for measure in program.axes.values()),
        "the function returns arrays": program.returned is not None and not program.returned.is_scalar,
        f"the samples are not {MIN_SAMPLE_COUNT} or more on one plate": _count_samples(program, estimators)
        < MIN_SAMPLE_COUNT,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _count_samples(program: Program, estimators: Mapping[AbstractSite, Estimator]) -> int:
    """The size of the program's one sample plate, or 0 if it has none or several."""
    members = {site: estimator for site, estimator in estimators.items() if estimator.k != 1}
    opened = [axis for axis in program.axes if axis.kind == "sample"]
    if len({*(x.plate for x in members.values()), *(axis.name for axis in opened)}) != 1:
        return 0
    if opened or any(site.drawn for site in members):
        return opened[0].size if opened else 0
    return next((estimator.k for estimator in members.values() if estimator.k is not None), DEFAULT_SAMPLES)


def _count_variables(program: Program, site: AbstractSite) -> float:
    distribution = program.get_distribution(site)
    size = math.prod(distribution.batch_shape) * math.prod(a.size for a in site.within if _is_in_row(a, site))
    is_sum = is_count(distribution) and not isinstance(distribution, Geometric)  # of many variables
    return math.inf if is_sum and size else size


def _is_in_row(axis: Axis, site: AbstractSite) -> bool:
    """The rows of a lifted site are a dimension that has become an axis."""
    return axis.kind == "time" or (axis.kind == "data" and site.is_lifted)


def _suits_flip(program: Program, sites: Sequence[AbstractSite]) -> bool:
    """Whether each site has many variables outside any loop, whose floats a matrix product reads, in separate rows."""
    if len(sites) > _MAX_FLIPPED_SITES or any(site.is_lifted or site.times for site in sites):
        return False
    for site in sites:
        is_float_family = type(program.get_distribution(site)) in (Bernoulli, OneHot)
        if not is_float_family or _count_variables(program, site) < MIN_VARIABLE_COUNT:
            return False
    dataflow = Dataflow(program)
    below = dataflow.find_descendants(site.outputs[0] for site in sites)
    for step in program.steps:
        is_mixing = isinstance(step, Join) and step.axis.kind == "data"
        is_black_box = is_effectful(step) or (isinstance(step, Op) and step.name == "pure_callback")
        if (is_mixing or is_black_box) and not below.isdisjoint(step.inputs):
            return False
    return all(_reaches_product(dataflow, site) for site in sites)


def _reaches_product(dataflow: Dataflow, site: AbstractSite) -> bool:
    def passes(step: Step, slot: Slot) -> bool:
        return not isinstance(step, AbstractSite) and passes_derivative(step, dataflow.avals[slot])

    steps = map(dataflow.producers.get, dataflow.find_descendants(site.outputs[:1], passes))
    return any(isinstance(step, Op) and step.traits.product for step in steps)
