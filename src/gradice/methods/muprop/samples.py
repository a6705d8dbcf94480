"""Finds the samples that a program's costs depend on, and emits the mean of each, given its past."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical
from gradice.distributions.normal import Normal
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Alias, Op, Step, get_read_slots
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.layout import COMPARISONS
from gradice.lifting.samplers import describe_call, make_bernoulli
from gradice.lifting.sites import ScoreOnly
from gradice.methods.muprop.estimator import MuProp, compute_mean
from gradice.methods.muprop.events import find_joint
from gradice.methods.muprop.relaxation import CONNECTIVES, apply_relaxed, is_linear_in

_NOISE_MEANS = {"normal": 0.0, "uniform": 0.5, "exponential": 1.0}


class RandomValue(NamedTuple):
    """The result of a site or of a sampler.

    Attributes:
        step: The step that fills it.
        mean: Its mean. If `is_index`, that is the probabilities of its classes.
        is_binary: Whether it is 0 or 1.
        has_deviation: Whether its difference from `mean` may be a part of the control variate.
        site: The index of the site whose randomness it has.
    """

    step: Step
    mean: Slot
    is_index: bool = False
    is_binary: bool = False
    has_deviation: bool = False
    site: int | None = None

    @property
    def value(self) -> Slot:
        return self.step.outputs[0]


class SampleFinder(Editor):
    """An editor that adds means.

    Args:
        sites: The indices of the sites that get the control variate.
        get_key_errors: Returns the samplers whose keys are constant or shared, by the `id` of their equation.
    """

    def __init__(
        self, dataflow: Dataflow, sites: Collection[int], get_key_errors: Callable[[], Mapping[int, str]]
    ) -> None:
        super().__init__(dataflow.program)
        self.dataflow, self._sites, self._get_key_errors = dataflow, sites, get_key_errors
        self.samples: dict[Step, RandomValue] = {}

    def find_steps(self, slots: Iterable[Slot]) -> set[Step]:
        """The steps that compute `slots` once each sample is its mean. It adds those samples to `samples`."""
        steps, pending = set[Step](), list(slots)
        while pending:
            if (step := self.producers.get(pending.pop())) is not None and step not in steps:
                steps.add(step)
                with self.use_context_of(step):
                    if step not in self.samples and (sample := self._describe_step(step)) is not None:
                        self.samples[step] = sample
                pending += get_mean_run_inputs(step, self.samples.get(step))
        return steps

    def absorb_masks(self) -> None:
        """Makes `is_susceptible & x` the sample in place of a Bernoulli `x` that nothing else reads.

        Its deviation is then zero for an agent that is not susceptible, which no linear function of that of `x` is.
        """
        random = self.dataflow.find_descendants(sample.value for sample in self.samples.values())
        for sample in [x for x in self.samples.values() if x.is_binary and x.has_deviation]:
            chain, slot = list[tuple[Step, Slot]](), sample.value
            while (step := self._find_linear_reader(slot, all(_keeps_binary(x) for x, _ in chain))) is not None:
                if isinstance(step, Op) and step.when != sample.step.when:
                    break
                chain.append((step, slot))
                slot = step.outputs[0]
            while chain and not random.intersection(chain[-1][0].inputs) - {chain[-1][1]}:
                chain.pop()
            for step, slot in chain:
                with self.use_context_of(sample.step):
                    sample = self._pass_through(sample, step, slot)
            self.samples[sample.step] = sample

    def _find_linear_reader(self, slot: Slot, is_binary: bool) -> Step | None:
        """The only step that reads the slot, if that is linear in each entry and has one result for each."""
        if (
            len(readers := self.dataflow.get_consumers(slot)) != 1
            or (step := readers[0]) is None
            or step in self.samples
        ):
            return None
        is_cast = isinstance(step, Op) and step.name == "convert_element_type" and is_binary
        is_linear = (
            isinstance(step, Alias)
            or is_cast
            or (isinstance(step, Op) and is_linear_in(step, step.inputs.index(slot), self.avals))
        )
        is_correlated = isinstance(step, Op) and step.name in CONNECTIVES and find_joint(self.producers, *step.inputs)
        if not is_linear or is_correlated or len(step.outputs) != 1:
            return None
        before, after = ((self.avals[x].shape, self.dataflow.get_axes(x)) for x in (slot, step.outputs[0]))
        return step if before == after else None

    def _pass_through(self, sample: RandomValue, step: Step, slot: Slot) -> RandomValue:
        if not isinstance(step, Op):
            return sample

        def compute(mean: jax.Array, *others: jax.Array) -> jax.Array:
            operands = [jax.lax.stop_gradient(x).astype(mean.dtype) for x in others]
            operands.insert(step.inputs.index(slot), mean)
            return apply_relaxed(step, *operands)[0].astype(mean.dtype)

        mean = self.call(compute, sample.mean, *(x for x in step.inputs if x != slot))
        return sample._replace(step=step, mean=mean, is_binary=sample.is_binary and _keeps_binary(step))

    def _describe_step(self, step: Step) -> RandomValue | None:
        if isinstance(step, AbstractSite):
            return self._describe_site(step)
        if isinstance(step, KnownCall) and step.function in _NOISE_MEANS:
            like = self.avals[step.outputs[0]]
            mean = self.call(lambda: jnp.full(like.shape, _NOISE_MEANS[step.function], like.dtype))
            return RandomValue(step, mean, has_deviation=step.function == "normal" and self._is_independent(step, step))
        if isinstance(step, KnownCall) and (family := describe_call(self, self.dataflow, step)) is not None:
            return self._emit_mean(step, *family, has_deviation=self._is_independent(step, step))
        return self._describe_comparison(step) if isinstance(step, Op) and step.name in COMPARISONS else None

    def _describe_site(self, site: AbstractSite) -> RandomValue | None:
        distribution = self.program.get_distribution(site)
        if isinstance(distribution, ScoreOnly):  # it is a function of noise that has a mean of its own
            return None
        if MuProp().supports(distribution) or type(distribution) is Normal:
            has_deviation = site.index in self._sites or (type(distribution) is Normal and not site.is_lifted)
            return self._emit_mean(site, lambda *arrays: site.distribution.fill(arrays), site.parameters, has_deviation)
        return RandomValue(
            site, self.call(lambda arrays: _pick_typical(site.distribution.fill(arrays)), site.parameters)
        )

    def _describe_comparison(self, op: Op) -> RandomValue | None:
        """`uniform < p` is a Bernoulli sample, if nothing else reads the noise."""
        shape = self.avals[op.outputs[0]].shape
        for position, (noise, level) in enumerate((op.inputs, op.inputs[::-1])):
            call = self.producers.get(noise)
            is_uniform = isinstance(call, KnownCall) and call.function == "uniform" and self.avals[noise].shape == shape
            if isinstance(call, KnownCall) and is_uniform and self.dataflow.get_consumers(noise) == [op]:
                is_below = (op.name in ("lt", "le")) == (position == 0)
                make_distribution = functools.partial(_make_level_bernoulli, shape, is_below)
                return self._emit_mean(op, make_distribution, [level], self._is_independent(call, op))
        return None

    def _emit_mean(
        self,
        step: Step,
        make_distribution: Callable[..., Distribution],
        parameters: Sequence[Slot],
        has_deviation: bool,
    ) -> RandomValue:
        families = []

        def compute(*arrays: jax.Array) -> jax.Array:
            distribution = make_distribution(*arrays)
            families.append(type(distribution))
            mean = compute_mean(distribution)
            return mean if families == [Categorical] else jnp.broadcast_to(mean, self.avals[step.outputs[0]].shape)

        mean, site = self.call(compute, *parameters), step.index if isinstance(step, AbstractSite) else None
        return RandomValue(step, mean, families == [Categorical], families == [Bernoulli], has_deviation, site)

    def _is_independent(self, call: KnownCall, result: Step) -> bool:
        """Whether `result` has noise of its own in each row, step and sample."""
        key_axes = self.dataflow.get_axes(call.operands[0])
        has_own_keys = key_axes >= self.dataflow.get_axes(*result.outputs) and any(a.kind == "sample" for a in key_axes)
        return has_own_keys and id(call.equation) not in self._get_key_errors()


def get_mean_run_inputs(step: Step, sample: RandomValue | None) -> Sequence[Slot]:
    """The slots that a step reads in the run at the means."""
    predicate = [] if step.when is None else [step.when]
    if sample is not None:
        has_log_prob = isinstance(step, AbstractSite) and step.with_log_prob
        return [sample.mean, *predicate, *(step.parameters if has_log_prob else ())]  # type: ignore[attr-defined]
    if isinstance(step, AbstractSite | KnownCall):
        return [step.drawn[0] if isinstance(step, AbstractSite) else step.inputs[0], *predicate]
    return get_read_slots(step)


def _keeps_binary(step: Step) -> bool:
    return not (isinstance(step, Op) and step.name in ("mul", "select_n"))


def _make_level_bernoulli(shape: tuple[int, ...], is_below: bool, level: jax.Array) -> Bernoulli:
    return make_bernoulli(jnp.broadcast_to(level if is_below else 1 - level, shape))


def _pick_typical(distribution: Distribution) -> jax.Array:
    """The mean of a distribution of floats that defines one, and otherwise a fixed sample."""
    like = distribution._like()
    with contextlib.suppress(NotImplementedError):
        if is_float(like) and jnp.shape(mean := distribution.mean) == like.shape:
            return mean.astype(like.dtype)
    return distribution.sample(jax.random.key(0))
