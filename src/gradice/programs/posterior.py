"""`gd.posterior`: what the sites of a `gd.marginalize` block are likely to be, given its costs.

Each site gets a further factor exp(Σₖ offset[k] · [the site takes outcome k]). At offsets of zero, the derivative of
the block's log-sum by an offset is that outcome's probability. With the other sums of `runtime/scaled.py` in place of
the true one, the same derivative is 1 at the joint mode, or at a joint sample.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, safe_divide
from gradice.core.checks import as_count, as_key
from gradice.core.errors import GradiceError, PlateError
from gradice.core.text import format_type
from gradice.engine.ir.axes import Axis, sort_axes
from gradice.engine.ir.blocks import FactorGraph, Latent, MarginalBlock
from gradice.engine.ir.statements import Sampled
from gradice.engine.ir.steps import Eliminate
from gradice.engine.plan import MAX_SAMPLES
from gradice.engine.runtime.elimination import Elimination
from gradice.engine.runtime.scaled import Scaled, Summation, sum_terms
from gradice.engine.runtime.tensors import Tensor, lift, map_pointwise
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.language import keys
from gradice.methods.compiler import make_plan
from gradice.methods.particles.method import ParticleFilters, list_impossible_steps
from gradice.programs.entry import get_program_name, make_entry_point
from gradice.programs.execution import evaluate
from gradice.programs.particle_posterior import make_particle_posterior
from gradice.programs.plated import to_program_order
from gradice.programs.run import find_fatal_checks, raise_on_failure
from gradice.programs.summations import take_at_random, take_largest
from gradice.programs.unobserved import neutralize_unobserved


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior:
    """The distribution of a program's marginalized sites, given the costs of their blocks. It is a pytree.

    Each array has the site's data plates and scans as leading axes, outermost first. It is zero in a masked row, and
    where the site's branch is not taken. Where `gd.observe` has a value, that value is certain.

    Attributes:
        marginals: By site, the probability of each outcome, `(*plates, *batch_shape, n)`. They are differentiable.
            They are NaN if what was observed is impossible, and then the mode and the samples are zeros.
        mode: By site, its value in the likeliest joint outcome of the block's sites, as Viterbi's algorithm finds it.
            That need not be the likeliest outcome of each site on its own. A sample on which no active cost depends, as
            in padding, does not affect the others: it takes its likeliest value given them.
    """

    marginals: dict[str, jax.Array]
    mode: dict[str, jax.Array]
    _arrays: list[Any] = field(repr=False)
    _model: Any = field(repr=False, metadata={"static": True})

    def sample(self, key: Any = None) -> dict[str, jax.Array]:
        """One exact sample of all the sites together, by site. For several draws, use `jax.vmap` over keys."""
        return self._model.sample(self._arrays, keys.key() if key is None else as_key(key))


def posterior(program: Callable[..., Any], *, max_samples: int = MAX_SAMPLES) -> Callable[..., Any]:
    """Turns a program into a function that returns the `Posterior` of the sites in its `gd.marginalize` blocks.

    Each site outside the blocks makes one true sample, as in `gd.run`, and the posterior is conditional on those
    samples. The program's variables are left as they were.

    Args:
        program: A function that calls `gd.marginalize`.
        max_samples: As for `gd.expectation`.

    Returns:
        `f(*args, key=None, **kwargs)`, which returns a `Posterior`, or if the blocks have particles, a
        `ParticlePosterior`.
    """
    max_samples = as_count(max_samples, "max_samples")

    def infer(args: Any, kwargs: Any, key: jax.Array) -> Any:
        plan = make_plan(
            program,
            args,
            kwargs,
            lambda *_: Sampled(),
            lifts=False,
            key=key,
            guard=False,
            names_values=True,
            max_samples=max_samples,
        )
        for method in plan.methods:
            if isinstance(method, ParticleFilters):
                with evaluate(plan, key) as evaluation:
                    checks = [*find_fatal_checks(evaluation), *list_impossible_steps(evaluation, method.filters)]
                    return make_particle_posterior(evaluation, method.filters), checks
        if not any(block.latents for block in plan.program.blocks):
            raise GradiceError(
                f"The program {get_program_name(program)} has no site in a gd.marginalize block, so it has no "
                "posterior. Put the latent sites, and the observations that depend on them, in `with "
                "gd.marginalize(name):`."
            )
        steps = [step for step in plan.program.steps if isinstance(step, Eliminate)]
        with evaluate(plan, key) as evaluation:
            sums = [_describe_block(evaluation, *pair) for pair in zip(plan.program.blocks, steps, strict=True)]
            mode_sums = [
                dataclasses.replace(own, inputs=neutralize_unobserved(evaluation, block, own.graph, own.inputs))
                for block, own in zip(plan.program.blocks, sums, strict=True)
            ]
        model = _Model(sums, max_samples)
        arrays = [tensor.array for tensor in jax.tree.leaves(sums)]
        mode = _Model(mode_sums, max_samples).choose(take_largest, [x.array for x in jax.tree.leaves(mode_sums)], None)
        result = Posterior(model.marginals(arrays), mode, arrays, model)
        return result, find_fatal_checks(evaluation)

    return raise_on_failure(make_entry_point(program, infer))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Query:
    """One site.

    Attributes:
        hits: Booleans `(*batch_shape, n)`: whether each variable has each outcome, and the site counts.
        outcomes: `(n, *event_shape)`.
        axes: Its plates and scans.
    """

    hits: Tensor
    outcomes: Tensor
    name: str = field(metadata={"static": True})
    axes: tuple[Axis, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Sum:
    """One block."""

    inputs: list[Tensor]
    queries: list[_Query]
    graph: FactorGraph = field(metadata={"static": True})


def _describe_block(evaluation: Evaluation, block: MarginalBlock, step: Eliminate) -> _Sum:
    outer = evaluation.analysis[step.outputs[0]].axes.union(block.within)
    own = [evaluation.analysis.get_site_axes(latent.site) & step.graph.inner for latent in block.latents]
    queries = [
        _make_query(evaluation, latent, sort_axes(outer | axes))
        for latent, axes in zip(block.latents, own, strict=True)
    ]
    return _Sum([evaluation.values[slot] for slot in step.inputs], queries, step.graph)


def _make_query(evaluation: Evaluation, latent: Latent, axes: tuple[Axis, ...]) -> _Query:
    program, values = evaluation.plan.program, evaluation.values
    site = program.sites[latent.site]
    distribution = program.get_distribution(site)
    outcomes = jnp.asarray(distribution.outcomes).astype(program.avals[latent.value].dtype)
    event = tuple(range(1 - outcomes.ndim, 0))

    def hits(value: jax.Array, flags: list[jax.Array]) -> jax.Array:
        equal = jax.vmap(lambda x: (value == jnp.broadcast_to(x, value.shape)).all(event), out_axes=-1)(outcomes)
        return functools.reduce(jnp.logical_and, flags, equal)

    flags = [values[slot] for slot in (latent.when, *(program.axes[axis].mask for axis in axes)) if slot is not None]
    return _Query(lift(hits, values[latent.value], flags), Tensor(outcomes), site.name, axes)


class _Model:
    """The blocks without their arrays. It keeps nothing of the trace, so it can outlive it."""

    def __init__(self, sums: list[_Sum], max_samples: int) -> None:
        tensors, self._treedef = jax.tree.flatten(sums)
        self._axes, self._max_samples = [tensor.axes for tensor in tensors], max_samples
        self.sample = jax.jit(functools.partial(self.choose, take_at_random))

    def marginals(self, arrays: list[Any]) -> dict[str, jax.Array]:
        return _merge_by_name((query.name, result) for query, result in self._derivatives(sum_terms, arrays, None))

    def choose(self, summation: Summation, arrays: list[Any], key: jax.Array | None) -> dict[str, jax.Array]:
        def value(hits: jax.Array, outcomes: jax.Array) -> jax.Array:
            chosen = outcomes[hits.argmax(-1)]
            return jnp.where(expand_to_ndim(hits.max(-1) > 0.5, chosen.ndim), chosen, jnp.zeros_like(chosen))

        result = self._derivatives(summation, jax.lax.stop_gradient(arrays), key)
        return _merge_by_name((query.name, lift(value, hits, query.outcomes)) for query, hits in result)

    def _derivatives(self, summation: Summation, arrays: list[Any], key: Any) -> Iterator[tuple[_Query, Tensor]]:
        for index, block in enumerate(jax.tree.unflatten(self._treedef, map(Tensor, arrays, self._axes))):
            own = None if key is None else jax.random.fold_in(key, index)
            start = functools.partial(Elimination, block.graph, block.inputs, self._max_samples, summation, own)
            yield from zip(block.queries, _differentiate(start, block), strict=True)


def _differentiate(start: Callable[[], Elimination], block: _Sum) -> list[Tensor]:
    """The derivative of the block's log-sum by each site's offsets."""

    def log_sum(offsets: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        elimination = start()
        for query, offset in zip(block.queries, offsets, strict=True):
            scope = block.graph.inner.intersection(query.axes)
            log = lift(lambda hits, offset: jnp.where(hits, offset, 0).sum(), query.hits, Tensor(offset, query.axes))
            for axis in sort_axes(scope):  # a row's factors are raised to its weight, and its marginals must not be
                log = map_pointwise(safe_divide, log, elimination.get_exponent(axis))
            elimination.add(Scaled(log), scope)
        cost = elimination.compute_cost()
        return -cost.array.sum(), [cost.broadcast(query.axes).array for query in block.queries]

    dtype = block.inputs[0].array.dtype
    shapes = [(*(axis.size for axis in q.axes), *q.hits.array.shape[len(q.hits.axes) :]) for q in block.queries]
    gradients, costs = jax.grad(log_sum, has_aux=True)([jnp.zeros(shape, dtype) for shape in shapes])
    return [
        Tensor(jnp.where(expand_to_ndim(jnp.isfinite(cost), gradient.ndim), gradient, jnp.nan), query.axes)
        for query, gradient, cost in zip(block.queries, gradients, costs, strict=True)
    ]


def _merge_by_name(results: Iterator[tuple[str, Tensor]]) -> dict[str, jax.Array]:
    """Sites that share a name lie in different branches. Each is zero where it did not run, so they are added."""
    result: dict[str, jax.Array] = {}
    for name, tensor in results:
        array = to_program_order(tensor)[0]
        if name in result and format_type(result[name]) != format_type(array):
            raise PlateError(
                f"The sites called {name!r} in different branches have the posteriors {format_type(result[name])} and "
                f"{format_type(array)}, which cannot be combined. Give each its own name."
            )
        result[name] = jnp.add(result[name], array) if name in result else array
    return result
