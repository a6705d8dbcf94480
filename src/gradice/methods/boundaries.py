"""Runtime checks for a derivative that moves probability mass where a site's estimator cannot sample it.

`Bernoulli(probs=θ)` at θ = 0 has a derivative that a score omits. `Bernoulli(probs=θ * infected)` with nobody infected
has none. The site's parameter is 0 in both, and reverse mode never computes its tangent. So where a site is on such a
boundary, the steps that lead to its parameters run again, and its boundary terms are differentiated by those inputs of
the program that have a tangent. A program whose sites list no boundary terms gets no extra work.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from gradice.core.arrays import is_float, widen
from gradice.core.tracing import jaxprs
from gradice.distributions.boundaries import BoundaryTerm
from gradice.engine.ir.dataflow import find_required_steps
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import is_effectful
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.schedule import schedule_loops
from gradice.engine.runtime.interpreter import Values
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.downstream import compute_site_mass
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.methods.catalog import omits_boundary_terms


class BoundaryChecks(Method):
    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        distribution = program.get_distribution(site)
        is_omitted = omits_boundary_terms(site.estimator, distribution, has_score=site.score is not None)
        return is_omitted and distribution._has_boundary_terms()

    def run_checks(self, evaluation: Evaluation) -> dict[str, jax.Array]:
        return _check_boundaries(evaluation, _select_sites(evaluation, self.sites))


def _check_boundaries(evaluation: Evaluation, sites: dict[int, Site]) -> dict[str, jax.Array]:
    """A boolean for each boundary term, by message. It can be true only while the loss is being differentiated."""
    plan, program = evaluation.plan, evaluation.plan.program
    if not sites:
        return {}
    messages, weights, is_active = [], [], []
    for index, site in sites.items():
        mass = _compute_mass(evaluation, index)
        for cause, (_, count, tolerance) in _sum_terms(site, evaluation.values):
            total = map_pointwise(jnp.multiply, mass, count).array.sum()
            # In these units, a derivative above 1 is more than the rounding errors of all active entries.
            unit = jnp.maximum(total, 1) * tolerance.array.max()
            messages.append(f"Site {site.name!r}: {cause}.")
            weights.append(Tensor(mass.array / unit, mass.axes))
            is_active.append(total > 0)

    targets = [slot for site in sites.values() for slot in site.parameters]
    upstream = tuple(find_required_steps(program.steps, targets, effects=False))
    analysis = Analysis(dataclasses.replace(program, steps=upstream), plan.analysis)
    steps = schedule_loops(analysis, targets)
    constants = {**program.constants, program.seed: evaluation.values[program.seed].array}
    traced = {slot: x for slot, x in constants.items() if isinstance(x, jax.core.Tracer)}

    def compute_totals(inputs: list[jax.Array], arrays: list[jax.Array]) -> jax.Array:
        values = {slot: Tensor(x) for slot, x in (constants | dict(zip(traced, inputs, strict=True))).items()}
        plan.make_interpreter(analysis, guards=plan.guards).run(steps, values, targets)
        sums = [total for site in sites.values() for _, (total, _, _) in _sum_terms(site, values)]
        factors = [Tensor(array, weight.axes) for array, weight in zip(arrays, weights, strict=True)]
        return jnp.stack([map_pointwise(jnp.multiply, *pair).array.sum() for pair in zip(factors, sums, strict=True)])

    arguments: Any = list(traced.values()), jax.lax.stop_gradient([weight.array for weight in weights])
    flags = _detect_derivatives(jax.make_jaxpr(compute_totals)(*arguments), jnp.stack(is_active), *arguments)
    results: dict[str, jax.Array] = {}
    for message, flag in zip(messages, flags, strict=True):
        results[message] = results.get(message, False) | flag
    return results


def _select_sites(evaluation: Evaluation, indices: Sequence[int]) -> dict[int, Site]:
    """By index, those of the sites that reach a cost, and whose parameters can be computed again."""
    program = evaluation.plan.program
    reached = {dep.site for cost in program.costs for dep in evaluation.reach(cost).deps}
    selected = {index: program.sites[index] for index in indices if index in reached}
    if selected and any(map(is_effectful, program.steps)):  # a stateful black box must run exactly once
        upstream = {
            index: find_required_steps(program.steps, site.parameters, effects=False)
            for index, site in selected.items()
        }
        return {index: site for index, site in selected.items() if not any(map(is_effectful, upstream[index]))}
    return selected


def _compute_mass(evaluation: Evaluation, index: int) -> Tensor:
    """The weight of each sample of a site in the objective, which is zero in a branch that is not taken."""
    mass = compute_site_mass(evaluation, index, evaluation.undiscounted_weights).map(jnp.abs)
    when = evaluation.plan.program.sites[index].when
    return (
        mass if when is None else map_pointwise(lambda taken, x: jnp.where(taken, x, 0), evaluation.values[when], mass)
    )


def _sum_terms(site: Site, values: Values) -> list[tuple[str, tuple[Tensor, Tensor, Tensor]]]:
    """For each boundary term: its message, and the sum, the number and the tolerance of its active entries."""
    messages: list[str] = []

    def reduce_term(term: BoundaryTerm) -> tuple[jax.Array, ...]:
        total = jnp.where(term.active, widen(term.value), 0).sum()
        return total, term.active.sum().astype(total.dtype), jnp.asarray(term.tolerance)

    def reduce_terms(parameters: list[jax.Array]) -> list[tuple[jax.Array, ...]]:
        terms = site.distribution.fill(map(jnp.asarray, parameters))._find_boundary_terms()
        messages.extend(message for message, _ in terms)
        return [reduce_term(term) for _, term in terms]

    sums = lift(reduce_terms, [values[slot] for slot in site.parameters])
    return list(zip(messages, sums, strict=True))


def _detect_derivatives(
    totals: Any, is_active: jax.Array, inputs: list[jax.Array], weights: list[jax.Array]
) -> jax.Array:
    """For each active entry of the jaxpr `totals`, whether it has a derivative above 1 by an input with a tangent."""
    is_read = jaxprs.find_used_inputs(totals.jaxpr)

    @jax.custom_jvp
    def detect(is_active: jax.Array, *arrays: jax.Array) -> jax.Array:
        return jnp.zeros_like(is_active)

    @functools.partial(detect.defjvp, symbolic_zeros=True)
    def detect_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
        is_active, *arrays = jax.lax.stop_gradient(primals)
        variables = {
            index: array
            for index, (array, tangent) in enumerate(zip(arrays, tangents[1:], strict=True))
            if is_read[index] and is_float(array) and not isinstance(tangent, SymbolicZero)
        }

        def compute_totals(variables: dict[int, jax.Array]) -> jax.Array:
            return jaxprs.as_function(totals)(*(variables.get(index, x) for index, x in enumerate(arrays)))[0]

        flags = jnp.zeros_like(is_active)
        if variables:
            search = functools.partial(_search_terms, functools.partial(_has_derivative, compute_totals, variables))
            # XLA would move the program's forward pass out of a loop that never runs, but not out of a branch.
            flags = jax.lax.cond(is_active.any(), search, jnp.zeros_like, is_active)
        return flags, np.zeros(flags.shape, jax.dtypes.float0)

    return detect(is_active, *inputs, *weights)


def _search_terms(has_derivative: Callable[[jax.Array], jax.Array], is_active: jax.Array) -> jax.Array:
    """Tests all active terms together, and each on its own only if that test is true. With none, it tests nothing."""
    count = len(is_active)
    indices = jnp.arange(count)

    def test_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, flags = state
        selected = (indices == index) | (index < 0)
        result = has_derivative(is_active & selected)
        return jnp.where(result | (index >= 0), index + 1, count), jnp.where(selected, is_active & result, flags)

    start = jnp.where(is_active.any(), -1, count), jnp.zeros_like(is_active)
    return jax.lax.while_loop(lambda state: state[0] < count, test_next, start)[1]


def _has_derivative(
    compute_totals: Callable[[dict[int, jax.Array]], jax.Array], variables: dict[int, jax.Array], selected: jax.Array
) -> jax.Array:
    """Whether the sum of the `selected` totals has a derivative above 1, in units of a variable's size up to 1.

    The derivative of a probability that only rounds to 0 or 1 is inversely proportional to that size.
    """

    def compute_sum(variables: dict[int, jax.Array]) -> jax.Array:
        return jnp.where(selected, compute_totals(variables), 0).sum()

    scales = jax.tree.map(lambda x: jnp.where(x == 0, 1, jnp.minimum(jnp.abs(x), 1)), variables)
    try:
        derivatives = jax.tree.map(jnp.multiply, jax.grad(compute_sum)(variables), scales)
    except ValueError:  # a `lax.while_loop` has only forward derivatives
        derivatives = jax.jvp(compute_sum, (variables,), (scales,))[1]
    return jnp.stack([(jnp.abs(x) > 1).any() for x in jax.tree.leaves(derivatives)]).any()
