"""Evolution strategies for large models: the estimator behind the options of `gd.perturb`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.primitives.derivatives import infinitesimal
from gradice.core.random.normal_rows import sample_normal_row
from gradice.distributions.arrays import promote_arrays
from gradice.distributions.base import Distribution
from gradice.distributions.weight_noise import WeightNoise
from gradice.engine.ir.program import Site
from gradice.estimators.antithetic.antithetic import Antithetic
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Downstream, Draws

_ROUNDING = 4  # costs that differ by no more units in the last place than this are a tie


class Factors(NamedTuple):
    """The n × m matrix `left.T @ right`, for `left` of shape `(r, n)` and `right` of shape `(r, m)`."""

    left: jax.Array
    right: jax.Array


def get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """A weight's shape as a matrix, whose columns are its last axis. A single row or column is no matrix."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    return (rows, columns) if min(rows, columns) > 1 else None


class Evolution(Antithetic):
    """Mirrored pairs w ± σE, each of which can be drawn by itself (Salimans et al. 2017; Sarkar et al. 2025).

        g = Σ (f(w + σE) − f(w − σE)) · E / (kσ),  summed over the k/2 pairs

    Without `rank`, E is standard normal, and the samples are those of `Antithetic`. With `rank=r` a matrix has
    E = ABᵀ/√r, for standard normal A and B. That E has identity covariance too, so g is exact in expectation for a
    quadratic f. The sum is then one product of all the pairs' A and B.

    `draw` builds the weights of every member, which defines the method. `populations.py` replaces that by `member`,
    whose seed is the sample's `extras`.

    Args:
        k: The number of members, which is even.
        rank: r, or `None`.
        chunk: The most members to hold in memory at once, or `None` for all.
        shaping: With `"rank"`, f is replaced by its centered rank among the members.
        devices: The number of devices over which the members are sharded.
    """

    def __init__(
        self, k: int, rank: int | None = None, chunk: int | None = None, shaping: str | None = None, devices: int = 1
    ) -> None:
        super().__init__(k)
        self.rank, self.chunk, self.shaping, self.devices = rank, chunk, shaping, devices
        self.weighs_costs = shaping is None
        if rank or shaping:
            self.unbiased, self.order = False, 1  # type: ignore[assignment]

    @property
    def members_per_chunk(self) -> int:
        """The most members that one device runs at a time."""
        return min(self.chunk or self.k, -(-self.k // self.devices))

    def supports(self, distribution: Distribution) -> bool:
        return isinstance(distribution, WeightNoise)

    def draw(self, key: jax.Array, distribution: WeightNoise) -> Draws:  # type: ignore[override]
        seed = jax.random.key_data(key)

        def built(index: jax.Array) -> jax.Array:
            parts = self.unpack(self.member(seed, distribution, index), distribution)
            return jnp.concatenate(list(map(_materialize_part, parts, stop_gradient(distribution.weights))))

        # The scores draw the noise again, so the gradient needs nothing from the members but their costs.
        shifts = [infinitesimal(weight.astype(scale.dtype)) for weight, scale in distribution.parts]
        scores, pairs = functools.partial(self._compute_scores, seed, distribution, shifts), jnp.arange(self.k // 2)
        if self.members_per_chunk < self.k:
            even, odd = jax.lax.map(jax.checkpoint(scores), pairs, batch_size=max(self.members_per_chunk // 2, 1))
        else:
            even, odd = jax.vmap(scores)(pairs)
        return Draws(jax.vmap(built)(jnp.arange(self.k)), scores=jnp.concatenate([even + odd, even - odd]), extras=seed)

    def member(self, seed: jax.Array, distribution: WeightNoise, index: jax.Array) -> jax.Array:
        """One member, as a vector that holds the factors of each low-rank step, and the other weights themselves."""
        distribution, pairs = stop_gradient(distribution), self.k // 2
        sign = jnp.where(index < pairs, 1, -1).astype(distribution._like().dtype)
        draw = functools.partial(self._sample_noise, seed, distribution)
        # If all members run at once, a pair's noise is drawn once, for both members and their scores.
        vector = (
            draw(index % pairs) if self.members_per_chunk < self.k else jax.vmap(draw)(jnp.arange(pairs))[index % pairs]
        )
        parts = []
        for noise, (weight, scale) in zip(self.unpack(vector, distribution), distribution.parts, strict=True):
            if isinstance(noise, Factors):
                parts += [noise.left * (sign * scale.reshape(()) / len(noise.left) ** 0.5), noise.right]
            else:
                step = jnp.broadcast_to(scale, weight.shape).ravel() * noise
                parts.append(weight.astype(noise.dtype).ravel() + sign * step)
        return jnp.concatenate([part.ravel() for part in parts])

    def unpack(self, vector: jax.Array, distribution: WeightNoise) -> list[jax.Array | Factors]:
        """Cuts a member or its noise into one part for each of the weights: a flat array, or `Factors`."""
        shapes = self._get_part_shapes(distribution)
        pieces = iter(jax.lax.split(vector, [math.prod(shape) for own in shapes for shape in own]))
        parts = [[next(pieces).reshape(shape) for shape in own] for own in shapes]
        return [Factors(*part) if part[1:] else part[0] for part in parts]

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        if self.shaping is None:
            return super().correction(distribution, draws, costs)
        assert draws.scores is not None
        return jnp.multiply(*promote_arrays(draws.scores, compute_centered_ranks(costs.value)))

    def _get_part_shapes(self, distribution: WeightNoise) -> list[list[tuple[int, ...]]]:
        return [
            [(self.rank, n) for n in sides]
            if self.rank and (sides := get_matrix_shape(weight.shape))
            else [(weight.size,)]
            for weight in distribution.weights
        ]

    def _sample_noise(self, seed: jax.Array, distribution: WeightNoise, pair: jax.Array) -> jax.Array:
        size = sum(math.prod(shape) for own in self._get_part_shapes(distribution) for shape in own)
        return sample_normal_row(seed, (self.k // 2, size), pair, distribution._like().dtype)

    def _compute_scores(
        self, seed: jax.Array, distribution: WeightNoise, shifts: list[jax.Array], pair: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The two terms of a pair's scores, even ± odd. Each of `shifts` is zero, with the derivative of a weight."""
        parts = self.unpack(self._sample_noise(seed, distribution, pair), distribution)
        terms = [
            _compute_low_rank_scores(noise, shift, scale)
            if isinstance(noise, Factors)
            else _compute_gaussian_scores(noise, shift, scale)
            for noise, shift, (_, scale) in zip(parts, shifts, distribution.parts, strict=True)
        ]
        even, odd = (functools.reduce(jnp.add, column) for column in zip(*terms, strict=True))
        return even, odd


def get_population(site: Site) -> Evolution | None:
    """The site's estimator, if its samples are members that can be made one at a time."""
    return site.estimator if site.binding and isinstance(site.estimator, Evolution) else None


def ranks_costs(estimator: Estimator) -> bool:
    """Whether the estimator uses only the order of the costs, so that an infinite cost leaves its gradient finite."""
    return isinstance(estimator, Evolution) and estimator.shaping == "rank"


def compute_centered_ranks(costs: jax.Array) -> jax.Array:
    """Each cost's rank, scaled from −0.5 for the lowest to 0.5. Ties share the mean of their ranks."""
    ordered = jnp.sort(costs)
    tolerance = jnp.where(jnp.isinf(costs), 0, _ROUNDING * jnp.finfo(costs.dtype).eps * jnp.abs(costs))
    first, end = jnp.searchsorted(ordered, costs - tolerance), jnp.searchsorted(ordered, costs + tolerance, "right")
    return (first + end - 1).astype(costs.dtype) / (2 * (len(costs) - 1)) - 0.5


def _materialize_part(part: jax.Array | Factors, weight: jax.Array) -> jax.Array:
    if not isinstance(part, Factors):
        return part
    return weight.astype(part.left.dtype).ravel() + jnp.dot(part.left.T, part.right, precision="highest").ravel()


def _compute_gaussian_scores(noise: jax.Array, shift: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log p(x), expanded for x − w = ±σ·noise − shift."""
    shift, scale = shift.ravel(), jnp.broadcast_to(scale, shift.shape).ravel()
    step, precision = stop_gradient(scale) * noise, scale**-2
    even = -0.5 * (step**2 * precision).sum() - (0.5 * shift**2 * precision + jnp.log(scale)).sum()
    return even, jnp.dot(step, shift * precision, precision="highest")


def _compute_low_rank_scores(noise: Factors, shift: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The derivative by the weight is ±E/σ. That by σ is the score of the factor σA, which is normal."""
    (left, right), scale = noise, scale.reshape(())
    even = -0.5 * (left**2).sum() * (stop_gradient(scale) / scale) ** 2 - left.size * jnp.log(scale)
    product = jnp.dot(left, shift.reshape(left.shape[1], -1), precision="highest")
    return even, (product * right).sum() / (stop_gradient(scale) * len(left) ** 0.5)
