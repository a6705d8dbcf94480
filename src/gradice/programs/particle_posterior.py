"""What `gd.posterior` returns for blocks that have particles."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim, is_key, widen
from gradice.core.checks import as_key
from gradice.core.primitives.derivatives import limit_order
from gradice.engine.ir.axes import Slot
from gradice.engine.runtime.masking import apply_mask
from gradice.engine.runtime.tensors import Tensor, lift
from gradice.engine.surrogate.evaluation import Evaluation
from gradice.language import keys
from gradice.lifting.dataflow import depend_on
from gradice.methods.particles.filtering import trace_lineage
from gradice.methods.particles.method import Filter
from gradice.programs.plated import to_program_order


class _Genealogy(NamedTuple):
    """One filter's `ancestors`, `(*plates, steps, n)`, its final `weights`, and its named particles."""

    ancestors: jax.Array
    weights: jax.Array
    in_steps: dict[str, jax.Array]
    outside: dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ParticlePosterior:
    """The particles of each `gd.sample` and `gd.deterministic` in a program's filters, by name. It is a pytree.

    Each array has the plates and scans around the block as leading axes, outermost first. A value in the filter's scan
    then has the axis of steps, and is conditional on the observations up to its step. Any other value is conditional on
    them all. A value is zero where its branch is not taken.

    Attributes:
        particles: `(*plates, [steps,] num_particles, *shape)`.
        weights: `(*plates, [steps,] num_particles)`. They sum to 1 over the particles.
    """

    particles: dict[str, jax.Array]
    weights: dict[str, jax.Array]
    _genealogies: list[_Genealogy] = field(repr=False)

    @property
    def means(self) -> dict[str, jax.Array]:
        """The filtering means, `(*plates, [steps,] *shape)`."""
        return {name: _compute_mean(x, self.weights[name]) for name, x in self.particles.items()}

    def sample(self, key: Any = None) -> dict[str, jax.Array]:
        """One path, given all the observations: a final particle and its ancestors. For several, use `jax.vmap`."""
        key, paths = keys.key() if key is None else as_key(key), dict[str, jax.Array]()
        for index, genealogy in enumerate(self._genealogies):
            last = jax.random.categorical(jax.random.fold_in(key, index), jnp.log(genealogy.weights))
            paths |= functools.reduce(lambda f, _: jax.vmap(f), last.shape, _select_path)(genealogy, last)
        return paths


def _compute_mean(particles: jax.Array, weights: jax.Array) -> jax.Array:
    shares = expand_to_ndim(weights, particles.ndim)
    return jnp.where(shares > 0, shares * widen(particles).astype(shares.dtype), 0).sum(weights.ndim - 1)


def _select_path(genealogy: _Genealogy, last: jax.Array) -> dict[str, jax.Array]:
    indices = trace_lineage(genealogy.ancestors, last.astype(jnp.int32))[1]
    in_steps = {name: jax.vmap(lambda x, i: x[i])(x, indices) for name, x in genealogy.in_steps.items()}
    return in_steps | {name: x[last] for name, x in genealogy.outside.items()}


def make_particle_posterior(evaluation: Evaluation, filters: Sequence[Filter]) -> ParticlePosterior:
    particles, weights, genealogies = dict[str, jax.Array](), dict[str, jax.Array](), []
    for own in filters:
        genealogy, step_weights = _read_filter(evaluation, own)
        genealogies.append(genealogy)
        particles |= genealogy.in_steps | genealogy.outside
        weights |= dict.fromkeys(genealogy.in_steps, step_weights) | dict.fromkeys(genealogy.outside, genealogy.weights)
    message = "The posterior of a particle filter has no derivative. Apply jax.lax.stop_gradient to its arguments."
    inputs = [x for x in evaluation.plan.program.constants.values() if isinstance(x, jax.core.Tracer)]
    guards = limit_order(inputs, 0, message)
    return jax.tree.map(lambda x: depend_on(x, guards), ParticlePosterior(particles, weights, genealogies))


def _read_filter(evaluation: Evaluation, own: Filter) -> tuple[_Genealogy, jax.Array]:
    """Its genealogy, and the weights at each step."""
    values, time, particles = evaluation.values, own.time, own.block.particles
    _, during, after = own.results.stages
    final = values[after.log_weights].map(jnp.exp)
    outer = {*own.block.within, *final.axes}
    ancestors, step_weights = Tensor(jnp.zeros((0, particles.size), jnp.int32)), final
    if time is not None and own.results.ancestors is not None:
        ancestors, step_weights = (
            values[own.results.ancestors].join(time),
            values[during.log_weights].map(jnp.exp).join(time),
        )
    origins = lift(lambda x: trace_lineage(x, jnp.arange(particles.size, dtype=jnp.int32))[0], ancestors)
    in_steps, outside = {}, {}
    for name, slot, tensor in _iter_named(evaluation):
        if particles in tensor.axes:
            for axis in sorted(set(tensor.axes) - outer - {time, particles}, key=lambda axis: -axis.order):
                tensor = tensor.join(axis)
            if time is not None and time in tensor.axes:
                in_steps[name] = tensor.join(particles).join(time)
            else:
                tensor = tensor.join(particles)
                outside[name] = tensor if slot in own.late else lift(lambda x, i: x[i], tensor, origins)
    tensors: Any = _Genealogy(ancestors, final, in_steps, outside), step_weights  # type: ignore[arg-type]
    return jax.tree.map(lambda tensor: to_program_order(tensor.broadcast(outer))[0], tensors)


def _iter_named(evaluation: Evaluation) -> Iterator[tuple[str, Slot, Tensor]]:
    program = evaluation.plan.program
    named = [(site.name, site.value, site.when) for site in program.sites]
    for node in program.inspection.named:
        if node.kind == "deterministic":
            paths = jax.tree.leaves_with_path(node.treedef.fill(node.slots))
            named += [(node.name + jax.tree_util.keystr(path), slot, node.when) for path, slot in paths]
    for name, slot, when in named:
        if not is_key(program.avals[slot]):
            tensor = evaluation.values[slot]
            yield name, slot, tensor if when is None else apply_mask(evaluation.values[when], tensor)
