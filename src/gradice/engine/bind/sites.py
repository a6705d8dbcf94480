"""Emits the steps of one site's binding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float, widen
from gradice.core.checks import as_count
from gradice.core.errors import EstimatorError, PlateError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.pytrees import Treedef
from gradice.core.tracing import jaxprs
from gradice.core.tracing.location import in_program, inner_step
from gradice.core.tracing.markers import get_key_type
from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable
from gradice.engine.bind.plain import emit_substitute, sample_without_estimator
from gradice.engine.bind.protocol import check_context, check_draws, explain_unsupported
from gradice.engine.build.builder import make_duplicate_name_error
from gradice.engine.build.keys import emit_key
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.program import Program, Provenance, RuntimeCheck, Site
from gradice.engine.ir.statements import AbstractScore, AbstractSite, AbstractSolution, Estimated, Sampled, Substituted
from gradice.engine.ir.steps import Alias, Offset, SiteValue
from gradice.engine.passes.analysis import Analysis
from gradice.estimators.base import Estimator
from gradice.estimators.common import log_prob as score_of
from gradice.estimators.draws import Draws

DEFAULT_SAMPLES = 4
IMPOSSIBLE_SAMPLE = "its sample was impossible under the distribution that generated it, or its log-probability is NaN"


class SiteBinder(Rewriter):
    """Rebuilds a program. Each `bind_*` method expands one abstract step, and returns the slots of its outputs."""

    def __init__(
        self, program: Program, list_estimators: Callable[[Distribution], Sequence[str]], inspect: bool
    ) -> None:
        super().__init__(program)
        self.steps, self.inspect = [], inspect
        self.sites: list[Site] = []
        self.parameter_offsets: list[tuple[Slot | None, ...]] = []
        self._list_estimators, self._analysis = list_estimators, Analysis(program)
        self._abstract = [step for step in program.steps if isinstance(step, AbstractSite)]
        self._solved = {step.site for step in program.steps if isinstance(step, AbstractSolution)}
        self._traced: list[tuple[Any, Any]] = []
        self.reserve_orders(max((step.order + 2 for step in self._abstract), default=0))
        self.shared_plates = self._open_shared_plates()

    def bind_site(self, step: AbstractSite) -> list[Slot]:
        site = self.emit_site(step, step.outputs[0])
        outputs = [site.value, *([] if site.log_prob is None else [site.log_prob])]
        return outputs + self.emit_prior(step)

    def emit_site(self, step: AbstractSite, value: Slot) -> Site:
        """Emits the sample into the slot `value`, and adds the site."""
        binding = step.binding if isinstance(step.binding, Estimated) else None
        distribution = self.program.get_distribution(step)
        parameters, offsets = self._add_offsets(step)
        if binding is not None:
            check_context(self.program, step, binding.estimator)
            if not binding.estimator.supports(distribution):
                raise self._reject(step, explain_unsupported(binding.estimator, distribution))
            parameters = self.limit_order(step.name, binding.estimator, parameters)
        is_plain = isinstance(step.binding, Sampled) if binding is None else binding.estimator.draws_plainly
        joint = step.with_log_prob and is_plain and distribution.reparameterised
        settings = binding.settings if binding else ()
        traced, is_read = self._trace_draw(step, joint, parameters, settings)
        size = check_draws(step.name, binding.estimator, traced[1], self.avals[value]) if binding else None

        read_settings = (slot for slot, read in zip(settings, is_read[1 + len(parameters) :], strict=True) if read)
        follows = (*parameters, *read_settings, *([] if step.when is None else [step.when]))
        plate = self.shared_plates.get(step.index)
        count = self.emit_count([*step.within, *filter(None, [plate])], (*follows, *step.drawn))
        with self.use_label(f"{type(binding.estimator).__name__}.draw" if binding else "sample"):
            draws = self._emit_draws(step, traced, count, parameters, settings)
        for cause, flag in (draws.faults or {}).items():
            self.checks.append(RuntimeCheck(f"Site {step.name!r}: {cause}.", self.select_or(flag, False), step.index))
        sample, score = draws.values, self.limit_unjoined(step.name, draws.scores)
        if size is not None:
            plate = self._open_own_plate(step, size, draws)
            sample, score = jax.tree.map(lambda slot: self.split(slot, plate), (sample, score))
        sample, offset = self.add_offset(sample, count) if binding and binding.estimator.needs_slope else (sample, None)
        self.emit_into([value], SiteValue, [sample], step.node, step.index)

        log_prob = None
        if joint:
            (log_prob,) = self.emit_into(step.outputs[1:2], SiteValue, [draws.extras], step.node, step.index)
        elif step.with_log_prob:
            with self.use_label("log_prob"):
                compute = functools.partial(_compute_log_prob, step.distribution, self.avals[step.outputs[1]].dtype)
                log_prob = self.call(compute, step.parameters, value)
        is_external = bool(step.drawn) and score is not None and not step.is_lifted
        reference = step.drawn[1] if is_external and step.drawn[1:] else None
        return self.add_site(
            step,
            offsets,
            parameters=tuple(parameters),
            follows=follows,
            count=count,
            plate=plate,
            draws=dataclasses.replace(draws, scores=None, faults=None),
            value=value,
            score=None if score is None else self.mask_result(score),
            offset=offset,
            log_prob=log_prob,
            provenance=Provenance(is_external, bool(step.drawn) and step.is_lifted, reference),
        )

    def add_site(self, step: AbstractSite, offsets: Sequence[Slot | None], **fields: Any) -> Site:
        binding = step.binding if isinstance(step.binding, Estimated) else None
        defaults: dict[str, Any] = {"distribution": step.distribution, "times": step.times, "when": step.when}
        self.sites.append(Site(step.name, step.origin, binding=binding, **(defaults | fields)))
        self.parameter_offsets.append(tuple(offsets))
        return self.sites[-1]

    def emit_prior(self, step: AbstractSite) -> list[Slot]:
        """For a site in a block, −log p of each outcome."""
        site = self.sites[step.index]
        if step.block is None or site.plate is None:
            return []
        with self.use_label("prior"):
            prior = self.call(
                lambda arrays: -OutcomeTable(site.distribution.fill(arrays)).compute_joint_log_probs(), site.parameters
            )
            return [self.split(self.select_or(prior, math.log(site.plate.size)), site.plate)]

    def bind_score(self, step: AbstractScore) -> list[Slot]:
        site = self.sites[step.site]
        score = None if site.score is None else self.mask_result(step.inputs[0])
        self.sites[step.site] = dataclasses.replace(site, score=score, inner=True)
        return []

    def bind_solution(self, step: AbstractSolution) -> Sequence[Slot]:
        """An estimator that needs gradients gets them by the solution, and finds the solution in its `extras`."""
        site, abstract, (value,) = self.sites[step.site], self._abstract[step.site], step.inputs
        if isinstance(abstract.binding, Substituted):
            value = emit_substitute(self, self._analysis, abstract, abstract.binding.value, self.avals[value])
        elif site.offset is not None:
            draws = dataclasses.replace(site.draws, extras=value) if site.draws.extras is None else site.draws
            value, offset = self.add_offset(value, site.count)
            site = dataclasses.replace(site, draws=draws, offset=offset)
        self.sites[step.site] = dataclasses.replace(site, value=step.outputs[0])
        return self.emit_into(step.outputs, SiteValue, [value], abstract.node, step.site)

    def emit_key(self, name: str, count: Slot) -> Slot:
        return emit_key(self, self.program.seed, name, count)

    def add_offset(self, slot: Slot, count: Slot) -> tuple[Slot, Slot]:
        (offset,) = self.emit(Offset, [], [self.avals[slot]], (slot, count))
        return self.call(jax.lax.add, slot, offset), offset

    def limit_order(self, name: str, estimator: Estimator, slots: list[Slot]) -> list[Slot]:
        if (order := estimator.order) is None:
            return slots
        return self.call(lambda arrays: limit_order(arrays, order, describe_order_limit(name, estimator)), slots)

    def limit_unjoined(self, name: str, score: Any) -> Any:
        if score is None or not inner_step.value or in_program():
            return score
        return self.call(lambda score: limit_order(score, 1, _describe_missing_program(name)), score)

    def _add_offsets(self, step: AbstractSite) -> tuple[list[Slot], list[Slot | None]]:
        """The site's parameters, and for `gd.trace`, an offset in each float among them."""
        parameters, offsets = list(step.parameters), list[Slot | None]([None] * len(step.parameters))
        for position, slot in enumerate(step.parameters):
            if self.inspect and is_float(self.avals[slot]):
                count = self.emit_count(step.within, [] if step.when is None else [step.when])
                parameters[position], offsets[position] = self.add_offset(slot, count)
        return parameters, offsets

    def _emit_draws(self, step: AbstractSite, traced: Any, count: Slot, *operands: Sequence[Slot]) -> Any:
        """The site's `Draws`, of slots."""
        if isinstance(step.binding, Substituted):
            like: Any = jax.core.ShapedArray(traced[1].values.shape, traced[1].values.dtype)
            if step.index in self._solved:  # it is the solution that is replaced
                return Draws(self.call(lambda: jnp.zeros(like.shape, like.dtype)))
            return Draws(emit_substitute(self, self._analysis, step, step.binding.value, like))  # type: ignore[arg-type]
        if not step.drawn:
            return self.replay(traced, self.emit_key(step.name, count), *operands)
        (value,) = self.emit_like(Alias, step.drawn[:1], None)
        if not isinstance(step.binding, Estimated):
            return Draws(value)  # type: ignore[arg-type]
        return self.call(
            functools.partial(_score_lifted if step.is_lifted else _score_external, step.distribution),
            operands[0],
            value,
            *step.drawn[1:],
        )

    def _trace_draw(self, step: AbstractSite, joint: bool, *operands: Sequence[Slot]) -> tuple[Any, list[bool]]:
        """The jaxpr of `draw`, which sites with one signature share, and which of its inputs it reads."""
        binding, avals = step.binding, jax.tree.map(self.avals.__getitem__, operands)
        kind = binding.treedef if isinstance(binding, Estimated) else (type(binding), step.name)
        for signature, known in self._traced:
            if signature == (step.distribution, kind, joint, avals):
                return known

        def draw(key: jax.Array, parameters: list[jax.Array], settings: list[jax.Array]) -> Draws:
            distribution = step.distribution.fill(parameters)
            if joint:
                value, log_prob = distribution.sample_and_log_prob(key)
                draws = Draws(value, extras=widen(log_prob).sum())
            elif isinstance(binding, Estimated):
                draws = binding.treedef.fill(settings).draw(key, distribution)
            else:
                draws = Draws(sample_without_estimator(step, key, distribution))
            if not isinstance(draws, Draws):
                raise EstimatorError(f"An estimator's draw must return gd.Draws, not {type(draws).__name__}.")
            return dataclasses.replace(draws, faults={**distribution._faults(), **(draws.faults or {})})

        try:
            traced = jax.make_jaxpr(draw, return_shape=True)(get_key_type(), *avals)
        except EstimatorError as error:
            raise self._reject(step, str(error)) from error
        except PlateError as error:
            raise PlateError(f"Site {step.name!r}: {error}") from error
        self._traced.append(
            ((step.distribution, kind, joint, avals), (traced, jaxprs.find_used_inputs(traced[0].jaxpr)))
        )
        return self._traced[-1][1]

    def _reject(self, step: AbstractSite, reason: str) -> EstimatorError:
        names = ", ".join(self._list_estimators(self.program.get_distribution(step)))
        return EstimatorError(f"Site {step.name!r}: {reason} These apply here: {names}.")

    def _open_own_plate(self, step: AbstractSite, size: int, draws: Any) -> Axis:
        scale = 1 / size if draws.weights is None else 1.0
        plate = self.add_axis(step.name, "sample", size, step.order, owner=step.index, scale=scale)
        # Where a branch is not taken, its result is the same for all these samples, and must weigh 1 in all.
        weights = jax.tree.map(lambda slot: self.select_or(slot, 1 / size), draws.weights)
        possible = jax.tree.map(lambda slot: self.select_or(slot, True), draws.possible)
        self.axes[plate] = Measure(*jax.tree.map(lambda slot: self.split(slot, plate), (weights, possible)))
        return plate

    def _open_shared_plates(self) -> dict[int, Axis]:
        """The sample plate of each site that has an independent estimator with several samples, by its index."""
        groups: dict[str, list[tuple[AbstractSite, int | None]]] = {}
        for step in self._abstract:
            if isinstance(step.binding, Estimated) and (step.is_lifted or not step.drawn):
                estimator = step.binding.estimator
                if estimator.plate is not None and estimator.k != 1:
                    groups.setdefault(str(estimator.plate), []).append((step, estimator.k))
        plates: dict[int, Axis] = {}
        for name, members in groups.items():
            # Lifting may have opened the plate already, for the keys of ordinary JAX code.
            plate = next((axis for axis in self.axes if axis.name == name and axis.kind == "sample"), None)
            size = _find_plate_size(name, members, plate.size if plate else None)
            if name in self.program.inspection.names:
                with jaxprs.annotate_error(members[0][0].origin):
                    raise make_duplicate_name_error(name, self.program.inspection.names[name], "sample plate")
            # If it has not, that code has one sample, which cannot be its own baseline.
            if sites := [step for step, _ in members if plate is not None or not step.drawn]:
                plate = plate or self.add_axis(name, "sample", size, members[0][0].order, scale=1 / size)
                plates |= {step.index: plate for step in sites}
        return plates


def _find_plate_size(name: str, members: Sequence[tuple[AbstractSite, int | None]], given: int | None) -> int:
    sized = [(step, k) for step, k in members if k is not None]
    for step, k in sized:
        with jaxprs.annotate_error(step.origin):
            if given not in (None, k):
                raise PlateError(f"Site {step.name!r} has k={k}, but num_samples is {given}. Give only one of them.")
            if as_count(k, f"k at site {step.name!r}", error=EstimatorError) != sized[0][1]:
                raise PlateError(
                    f"Site {sized[0][0].name!r} gives the plate {name!r} {sized[0][1]} samples, and site {step.name!r} "
                    f'gives it {k}. Use one k, or open a separate plate with plate="inner".'
                )
    return int(sized[0][1]) if sized else given or DEFAULT_SAMPLES


def _score_lifted(treedef: Treedef, parameters: list[jax.Array], value: jax.Array) -> Draws:
    distribution = treedef.fill(parameters)
    return Draws(value, scores=score_of(distribution, value), faults=distribution._faults())


def _score_external(treedef: Treedef, parameters: list[jax.Array], value: jax.Array, reference: Any = None) -> Draws:
    distribution = treedef.fill(parameters)
    score = score_of(distribution, value)
    impossible = ~jnp.isfinite(score if reference is None else reference) | jnp.isnan(score)
    return Draws(value, scores=score, faults={**distribution._faults(), IMPOSSIBLE_SAMPLE: impossible})


def _compute_log_prob(distribution: Treedef, dtype: Any, parameters: list[jax.Array], value: jax.Array) -> jax.Array:
    return widen(distribution.fill(parameters).log_prob(value)).sum().astype(dtype)


def describe_order_limit(name: str, estimator: Estimator) -> str:
    """The error message for a site that is differentiated beyond its estimator's order."""
    return (
        f"Site {name!r} uses {type(estimator).__name__}, which is right only up to derivatives of order "
        f"{estimator.order}. For a higher derivative use Score, Pathwise or Enumerate."
    )


def _describe_missing_program(name: str) -> str:
    return (
        f"gd.adapt was differentiated through the samples of site {name!r} outside a program, where nothing adds their "
        "scores. Call gd.adapt inside a program, make the outer loss a gd.cost, and differentiate its gd.expectation."
    )
