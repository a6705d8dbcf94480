"""The devices over which the members of a population are sharded.

Whoever owns the devices, as `Trainer` does, traces the program inside `sharding_populations(mesh)`. Each device then
runs its own members on the whole batch, and computes the whole gradient from the costs of all of them.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradice.engine.ir.program import Program
from gradice.methods.evolution.estimator import get_population

_mesh = jax.make_user_context(None)  # jax.jit keys its cache on it


def shard_populations(mesh: jax.sharding.Mesh | None) -> contextlib.AbstractContextManager[None]:
    """A block in which programs are traced so as to shard their populations over all the devices of `mesh`."""
    return _mesh(mesh if mesh is not None and mesh.size > 1 else None)


def get_population_mesh() -> jax.sharding.Mesh | None:
    return _mesh.value


def has_population(program: Program) -> bool:
    """Whether a program that was traced in `shard_populations` shards one. Its batch is then best left whole."""
    return any(get_population(site) for site in program.sites)


def map_shards(function: Callable[[Any], Any], mesh: jax.sharding.Mesh, members: Any) -> Any:
    """Calls `function` on each device with an equal share of the leading axis of `members`, and joins the results.

    If the shares would not be equal, the last member is repeated.
    """

    def padded(array: jax.Array) -> jax.Array:
        extra = -len(array) % mesh.size
        return jnp.concatenate([array, jnp.repeat(array[-1:], extra, axis=0)]) if extra else array

    def whole(tree: Any) -> Any:  # so that XLA shards nothing else, and in particular not the gradient
        return jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))

    shares = jax.P(mesh.axis_names)
    run = jax.shard_map(function, mesh=mesh, in_specs=shares, out_specs=shares, check_vma=False)
    return whole(run(whole(jax.tree.map(padded, members))))
