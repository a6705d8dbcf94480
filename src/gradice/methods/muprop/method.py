"""Adds MuProp's control variate to the surrogate.

With c the linearized cost, c̄ its mean in the other samples, and G its gradient by a site's deviation, the term is

    −w · [ Σ_costs box(scores) · stop(c − c̄)  −  Σ_sites box(upstream scores) · stop(G) · (μ − stop(μ)) ]

The expectation of the first sum changes with the parameters only by the change in each μ, which the second sum takes
back. So all derivatives have mean zero, and none passes through the mean run.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradice.core.primitives.derivatives import infinitesimal
from gradice.engine.ir import verifier
from gradice.engine.ir.axes import Slot, sort_axes
from gradice.engine.ir.dataflow import sort_topologically
from gradice.engine.ir.program import Program
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis, Reach
from gradice.engine.passes.schedule import schedule_loops
from gradice.engine.runtime.interpreter import Interpreter
from gradice.engine.runtime.masking import apply_mask
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.downstream import average_others
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.lifting.dataflow import Dataflow
from gradice.methods.muprop.coefficient import GainTracker, compute_coefficients, compute_gain
from gradice.methods.muprop.mean_run import derive_mean_run
from gradice.methods.muprop.paths import MeanPaths
from gradice.methods.muprop.samples import RandomValue, SampleFinder


class Linearization(NamedTuple):
    """What can be linearized in an abstract program.

    Attributes:
        program: The program, which now also computes the means of `samples`.
        costs: The indices of the costs that have a control variate.
        samples: Those whose deviations they are linear in.
        obstacle: Why the first cost that cannot be computed at the means cannot.
    """

    program: Program
    paths: MeanPaths
    costs: Sequence[int]
    samples: Sequence[RandomValue]
    obstacle: str | None

    @property
    def sites(self) -> list[int]:
        return [sample.site for sample in self.samples if sample.site is not None]


def find_linearization(
    program: Program, sites: Sequence[int], get_key_errors: Callable[[], Mapping[int, str]]
) -> Linearization:
    """The control variate for those `sites` of an abstract program."""
    finder = SampleFinder(Dataflow(program), sites, get_key_errors)
    weights = [measure.weights for measure in program.axes.values() if measure.weights is not None]
    results = [*(slot for cost in program.costs for slot in cost.slots), *weights]
    finder.find_steps(results)
    finder.absorb_masks()
    required = finder.find_steps(results)
    steps = tuple(step for step in sort_topologically(_order_means_first(finder)) if step in required)
    paths = MeanPaths(dataclasses.replace(program, steps=steps, **finder.get_program_fields()), finder.samples)
    obstacles = list(map(paths.find_obstacle, program.costs))
    costs = [i for i, cost in enumerate(program.costs) if not (obstacles[i] or paths.relaxed.isdisjoint(cost.slots))]
    reached = paths.find_steps([slot for index in costs for slot in program.costs[index].slots], relaxed=True)
    samples = [x for step in steps if (x := finder.samples.get(step)) and x.has_deviation and step in reached]
    retained = jax.tree.leaves([(sample.value, sample.mean, sample.step.when) for sample in samples])
    return Linearization(
        finder.finish(retained=tuple(retained)), paths, costs, samples, next(filter(None, obstacles), None)
    )


def _order_means_first(finder: SampleFinder) -> list[Any]:
    """The steps, with each mean before its sample. Sorting them then moves the steps that compute it there too."""
    means = {step: [finder.producers[x.mean]] for step, x in finder.samples.items() if x.mean in finder.producers}
    return list(dict.fromkeys(x for step in finder.steps for x in (*means.get(step, ()), step)))


class ControlVariate(Method):
    """The control variate of `sites`. With a `tracker`, it is computed only while it helps."""

    def __init__(self, sites: Sequence[int], linearization: Linearization, tracker: GainTracker | None) -> None:
        super().__init__(sites)
        self._linearization, self._tracker = linearization, tracker

    def amend_loss(self, evaluation: Evaluation, loss: jax.Array) -> jax.Array:
        return loss - infinitesimal(_SurrogateTerm(evaluation, self.sites, self._linearization).compute(self._tracker))


class _SurrogateTerm:
    """The term in this file's docstring, for one execution."""

    def __init__(self, evaluation: Evaluation, sites: Sequence[int], linearization: Linearization) -> None:
        program, analysis = evaluation.plan.program, evaluation.analysis
        self._evaluation, self._sites, self._paths = evaluation, sites, linearization.paths
        self._plate: Any = program.sites[sites[0]].plate
        self._indices = [i for i in linearization.costs if self._plate in evaluation.reach(program.costs[i]).axes]
        self._reaches = [evaluation.reach(program.costs[index]) for index in self._indices]
        # Noise that all samples share would make a coefficient depend on the sample that it weights.
        self._samples = [sample for sample in linearization.samples if self._plate in analysis[sample.value].axes]
        self._axes = {x: sort_axes(analysis[x.value].axes - {self._plate}) for x in self._samples}
        self._cost_axes = [sort_axes(reach.axes - {self._plate}) for reach in self._reaches]

    def compute(self, tracker: GainTracker | None) -> jax.Array:
        evaluation, plate, program = self._evaluation, self._plate, self._evaluation.plan.program
        coefficients, controls, gradients, _ = self._compute_constants(tracker)
        credit = evaluation.make_credit_without(set(range(len(program.sites))).difference(self._sites))
        weights, terms = Tensor(coefficients, (plate,)), []
        for array, reach, axes in zip(controls, self._reaches, self._cost_axes, strict=True):
            control = Tensor(jnp.moveaxis(array, 0, -1), axes).split(plate)
            centered = map_pointwise(
                _scale, weights, map_pointwise(jnp.subtract, control, average_others(control, plate))
            )
            terms.append(evaluation.contract([*credit.factors(reach.deps, reach.axes), centered]).array)
        for sample, gradient in zip(self._samples, gradients, strict=True):
            if sample.site is not None and sample.site in self._sites:
                mean = self._mask(sample, evaluation.values[sample.mean].map(infinitesimal))
                change = lift(lambda g, x: (g * x).sum(), Tensor(gradient, self._axes[sample]), mean)
                reach = evaluation.analysis.reach([sample.mean, *program.sites[sample.site].follows], [plate])
                terms.append(-evaluation.contract([*credit.factors(reach.deps, reach.axes), weights, change]).array)
        return plate.scale * sum(terms)

    def _compute_constants(self, tracker: GainTracker | None) -> Any:
        evaluation = self._evaluation
        costs = [
            evaluation.costs[evaluation.plan.program.costs[index]].map(jax.lax.stop_gradient) for index in self._indices
        ]
        weighted = [self._put_samples_first(x) for x in self._weigh(costs, with_plate=True)]
        deviations = [self._put_samples_first(self._compute_deviation(sample)) for sample in self._samples]
        seed = evaluation.values[evaluation.plan.program.seed].array
        compute = functools.partial(self._linearize, seed, weighted, deviations)
        if tracker is None:
            return compute()
        coefficients = jnp.zeros(self._plate.size, jnp.float32)
        zeros = jax.tree.map(jnp.zeros_like, (coefficients, weighted, [x[0] for x in deviations], coefficients[0]))
        constants = jax.lax.cond(tracker.is_due(), lambda: optax.tree.cast_like(compute(), zeros), lambda: zeros)
        tracker.update(constants[-1])
        return constants

    def _linearize(self, seed: jax.Array, costs: list[jax.Array], deviations: list[jax.Array]) -> Any:
        """The coefficients w, c for each cost, G for each sample, and the gain."""
        zeros = [jnp.zeros(x.shape[1:], x.dtype) for x in deviations]
        linear = jax.linearize(self._make_mean_run(seed), zeros)[1]
        gradients = jax.grad(lambda offsets: sum(x.sum() for x in linear(offsets)))(zeros)
        controls = jax.vmap(linear)(deviations)
        flat_costs, flat_controls = (jnp.hstack([x.reshape(len(x), -1) for x in xs]) for xs in (costs, controls))
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in gradients]).all()
        coefficients = jnp.where(is_finite, compute_coefficients(flat_costs, flat_controls), 0)
        gain = compute_gain(flat_costs, jax.vmap(_scale)(coefficients, flat_controls))
        return coefficients, controls, [jnp.where(is_finite, x, 0) for x in gradients], gain

    def _make_mean_run(self, seed: jax.Array) -> Callable[[list[jax.Array]], list[jax.Array]]:
        """A function from the deviations to the weighted costs."""
        costs = [self._paths.program.costs[index] for index in self._indices]
        program, slots = derive_mean_run(self._paths, costs, self._axes)
        analysis = Analysis(program)
        verifier.verify_pass("derive_mean_run", dataclasses.replace(program, varies=analysis.varies()))
        steps = schedule_loops(analysis, program.outputs)
        constants = {slot: Tensor(jax.lax.stop_gradient(x)) for slot, x in program.constants.items()}

        def run(deviations: list[jax.Array]) -> list[jax.Array]:
            offsets: dict[Slot, Tensor] = dict(zip(slots, map(Tensor, deviations, self._axes.values()), strict=True))
            values = constants | {program.seed: Tensor(seed)}
            Interpreter(analysis, offsets=offsets, any_order=True).run(steps, values, program.outputs)
            return [x.array for x in self._weigh([values[slot] for slot in program.outputs], with_plate=False)]

        return run

    def _weigh(self, costs: Sequence[Tensor], *, with_plate: bool) -> list[Tensor]:
        """Each cost, times the weights of its rows and steps."""
        evaluation, plates = self._evaluation, [self._plate] if with_plate else []
        return [
            evaluation.expect(
                cost.broadcast([*axes, *plates]),
                Reach(frozenset(axes), ()),
                evaluation.stopped_weights,
                None,
                [*axes, *plates],
            )
            for cost, axes in zip(costs, self._cost_axes, strict=True)
        ]

    def _compute_deviation(self, sample: RandomValue) -> Tensor:
        def subtract(value: jax.Array, mean: jax.Array) -> jax.Array:
            value = jax.nn.one_hot(value, mean.shape[-1], dtype=mean.dtype) if sample.is_index else value
            return jax.lax.stop_gradient(jnp.where(jnp.isfinite(mean), value.astype(mean.dtype) - mean, 0))

        values = self._evaluation.values
        return self._mask(sample, lift(subtract, values[sample.value], values[sample.mean]))

    def _mask(self, sample: RandomValue, tensor: Tensor) -> Tensor:
        when = sample.step.when
        return tensor if when is None else apply_mask(self._evaluation.values[when], tensor)

    def _put_samples_first(self, tensor: Tensor) -> jax.Array:
        return jnp.moveaxis(tensor.array, tensor.axes.index(self._plate), 0)


def _scale(coefficient: jax.Array, control: jax.Array) -> jax.Array:
    """The product, which is zero where the coefficient is, even if the control is NaN."""
    return jnp.where(coefficient > 0, coefficient * control, 0)
