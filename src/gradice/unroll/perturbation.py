"""Weights as a sampling site."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count, as_real, check_positive
from gradice.core.errors import ArgumentError
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.normal import Normal
from gradice.distributions.weight_noise import WeightNoise
from gradice.estimators.antithetic.antithetic import Antithetic
from gradice.language.names import check_name
from gradice.language.sites import sample_shared
from gradice.methods.evolution.estimator import Evolution, get_matrix_shape
from gradice.methods.evolution.sharding import get_population_mesh
from gradice.unroll.weights import Weights
from gradice.variables.objects.variable import TrainVar, Variable
from gradice.variables.trees.filters import Filter


def perturb(
    name: str,
    model: Any,
    sigma: Any = 0.1,
    k: int = 64,
    *,
    wrt: Filter = TrainVar,
    rank: int | None = None,
    chunk: int | None = None,
    shaping: Literal["rank"] | None = None,
) -> Any:
    """Draws weights from N(w, σ²I) around a model's own, w: evolution strategies (Salimans et al. 2017) as a site.

    The objective becomes the cost averaged over that noise, so the cost needs no derivative. The `k` samples are the
    *members* of a *population*, and all rows of a data plate share them. The site's value is the weights as one vector.
    `rank`, `chunk` and `shaping` say only how the gradient is estimated, so `gd.run` ignores them.

    ```python
    def program(model, x, y):
        with gd.use_values(model, gd.perturb("weights", model, sigma=0.1, k=64, rank=1)):
            gd.cost("error", (model(x).argmax(-1) != y).mean())
    ```

    Args:
        name: The site's name, unique in the program.
        model: A module, or any pytree of arrays.
        sigma: The scale of the noise: a positive scalar, or a pytree like the result whose leaves broadcast to its
            leaves. With `rank`, a matrix takes one number. It has a gradient, so it can be learned.
        k: The size of the population, which is k/2 mirrored pairs.
        wrt: A filter for the weights to perturb. The others keep their ordinary derivatives. In a plain pytree it sees
            each float leaf as a `TrainVar` with a dotted path.
        rank: With `rank=r`, a matrix gets the noise σABᵀ/√r, where A and B have r columns. All members then share each
            matrix product, and their weights are never built. The gradient is exact in expectation for a quadratic
            cost, and otherwise has a bias of order σ²/r. By default each member has its own copy of the weights.
        chunk: The most members to run at a time, so that memory does not grow with `k`. It changes the estimate only
            by rounding.
        shaping: With `"rank"`, the gradient uses each member's rank in the population, from −0.5 for the lowest cost
            to 0.5 for the highest, in place of its cost. That resists outliers, and is biased.

    Returns:
        For a module, a `State` of the selected `TrainVar`s, to give to `gd.use_values`. For a plain pytree, one of the
        same structure.
    """
    check_name(name, "perturb")
    caller = f"gd.perturb({name!r})"
    rank = None if rank is None else as_count(rank, f"The rank of {caller}")
    chunk = None if chunk is None else as_count(chunk, f"The chunk of {caller}")
    if not (shaping is None or (isinstance(shaping, str) and shaping == "rank")):
        raise ArgumentError(f'The shaping of {caller} must be "rank" or None, not {shaping!r}.')
    weights = Weights.from_model(model, wrt, caller)
    scales = _parse_scales(sigma, weights, f"The sigma of {caller}")
    if not (rank or chunk or shaping or get_population_mesh()):
        scale = _as_vector(scales, weights) if isinstance(scales, list) else scales
        return weights.at(sample_shared(name, Normal(weights.ravel(), scale), Antithetic(k)))
    if rank and isinstance(scales, list):
        _check_one_scale_for_each_matrix(scales, weights, caller)
    noise = WeightNoise(weights.arrays, scales, weights.names)
    devices = 1 if (mesh := get_population_mesh()) is None else mesh.size
    return weights.at(sample_shared(name, noise, Evolution(k, rank, chunk, shaping, devices)))


def _parse_scales(sigma: Any, weights: Weights, what: str) -> jax.Array | list[jax.Array]:
    """σ as one scalar, or as an array for each weight."""
    leaves, treedef = jax.tree.flatten(sigma.value if isinstance(sigma, Variable) else sigma)
    if len(leaves) == 1 and jax.tree_util.treedef_is_leaf(treedef) and not getattr(leaves[0], "ndim", 0):
        check_positive(leaves[0], what)
        return as_real(leaves[0], what)
    if treedef != weights.treedef:
        raise ArgumentError(f"{what} must be a scalar, or have the structure of the weights, {weights.treedef}.")
    scales = []
    for position, like in zip(weights.positions, weights.arrays, strict=True):
        check_positive(leaves[position], what)
        scale = as_real(leaves[position], what)
        pairs = zip(reversed(scale.shape), reversed(like.shape), strict=False)
        if scale.ndim > like.ndim or any(size not in (1, expected) for size, expected in pairs):
            raise ArgumentError(f"{what} has the shape {scale.shape} for a weight of shape {like.shape}.")
        scales.append(scale)
    return scales


def _as_vector(scales: list[jax.Array], weights: Weights) -> jax.Array:
    pairs = zip(scales, weights.arrays, strict=True)
    return jnp.concatenate(promote_arrays(*(jnp.broadcast_to(scale, like.shape).ravel() for scale, like in pairs)))


def _check_one_scale_for_each_matrix(scales: list[jax.Array], weights: Weights, caller: str) -> None:
    for scale, array, name in zip(scales, weights.arrays, weights.names, strict=True):
        if scale.size > 1 and get_matrix_shape(array.shape):
            raise ArgumentError(
                f"The sigma of {caller} has the shape {scale.shape} for the matrix {name!r}, whose noise would then "
                "not have a low rank. Give that matrix one number, or leave out rank=."
            )
