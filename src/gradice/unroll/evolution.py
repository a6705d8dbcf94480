"""Evolution strategies for unrolls.

N particles are N/2 mirrored pairs. Particle i runs at θ + εᵢ with εᵢ ~ N(0, σ²I), and Lᵢ is its loss over the window.
The methods differ in how long a perturbation lasts, and in which perturbations a loss is credited to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from gradice.core.checks import as_count, as_devices, check_positive
from gradice.core.errors import ArgumentError
from gradice.unroll.system import Unroll, UnrollCarry, UnrollMethod, get_window_state, has_finite_square
from gradice.unroll.weights import Weights


@dataclass(frozen=True)
class _ParticleSharding:
    """Shards the leading axis of each array over `devices`, if there are any."""

    devices: tuple[Any, ...]

    def __call__(self, tree: Any) -> Any:
        if not self.devices:
            return tree
        mesh = Mesh(np.array(self.devices), ("particles",), axis_types=(AxisType.Auto,))
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec("particles")))


class _Evolution(UnrollMethod):
    """Particles that each keep a state of their own. A subclass says how they are perturbed."""

    def __init__(self, particles: int, sigma: ArrayLike, devices: Sequence[Any] | None) -> None:
        self.particles = as_count(particles, "particles", minimum=2)
        if self.particles % 2:
            raise ArgumentError(f"Particles come in mirrored pairs, so their number must be even, not {particles}.")
        check_positive(sigma, "sigma")
        if np.ndim(sigma) != 0:
            raise ArgumentError("sigma must be a scalar. To give parts of θ other scales, rescale them in the system.")
        self.sigma: Any = float(sigma) if isinstance(sigma, int) else sigma
        devices = () if devices is None else as_devices(devices)
        if devices and self.particles % (2 * len(devices)):
            raise ArgumentError(
                f"Each of {len(devices)} devices takes the same number of mirrored pairs, so particles must be a "
                f"multiple of {2 * len(devices)}, not {particles}."
            )
        self._spread = _ParticleSharding(devices)

    def _compute_perturbation(
        self, new_noise: jax.Array, sigma: jax.Array, carry: UnrollCarry
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """From new standard normal noise, for the first particle of each pair: ε, ξ/σ², and the noise to store."""
        return sigma * new_noise, new_noise / sigma, None

    def _allocate_carry(self, system: Unroll, weights: Weights, key: jax.Array) -> tuple[Any, jax.Array | None]:
        flat = weights.ravel()
        state = self._init_state(system, weights, jnp.broadcast_to(flat, (self.particles, flat.size)), key)
        if self.window is None:
            return state, None
        return state, self._spread(jnp.zeros((self.particles // 2, flat.size), flat.dtype))

    def _init_state(self, system: Unroll, weights: Weights, points: jax.Array, key: jax.Array) -> Any:
        # A pair shares its key, so that the randomness of the initial state cancels in its difference.
        keys = jnp.repeat(jax.random.split(key, self.particles // 2), 2)
        return self._spread(jax.vmap(lambda point, key: system._init_state(weights.at(point), key))(points, keys))

    def _advance(
        self, system: Unroll, weights: Weights, points: jax.Array, carry: UnrollCarry, key: jax.Array, window: int
    ) -> tuple[Any, jax.Array]:
        """The next state, and each particle's loss."""
        state = get_window_state(carry, lambda: self._init_state(system, weights, points, key))
        run = jax.vmap(lambda point, state: system._run(weights.at(point), state, carry.t, window))
        return self._spread(run(points, state))

    def _run_window(
        self, system: Unroll, weights: Weights, carry: UnrollCarry, key: jax.Array, window: int
    ) -> tuple[jax.Array, list[jax.Array], UnrollCarry]:
        flat = weights.ravel()
        pairs = self.particles // 2
        noise_key, start_key = jax.random.split(key)
        new_noise = self._spread(jax.random.normal(noise_key, (pairs, flat.size), flat.dtype))
        epsilon, score, noise = self._compute_perturbation(new_noise, jnp.asarray(self.sigma, flat.dtype), carry)
        points = flat[None] + jnp.stack([epsilon, -epsilon], axis=1).reshape(self.particles, flat.size)
        state, losses = self._advance(system, weights, points, carry, start_key, window)

        finite = has_finite_square(losses).reshape(pairs, 2)
        active = finite.all(axis=1)
        differences = jnp.where(active, losses[0::2] - losses[1::2], 0)
        total = jnp.dot(differences.astype(score.dtype), score, precision="highest")
        gradient = total / (2 * jnp.maximum(active.sum(), 1)).astype(total.dtype)
        noise = None if noise is None else self._spread(noise.astype(flat.dtype))
        after = UnrollCarry(carry.t, state, (~finite).sum(dtype=jnp.int32), noise)
        return losses.mean(), weights.unravel(gradient), after


class FullES(_Evolution):
    """Evolution strategies on a whole episode in each `step` (Salimans et al. 2017): g = Σ εᵢLᵢ/(Nσ²).

    It is unbiased for the total loss smoothed by N(0, σ²I), and needs no derivative of the system.

    Args:
        particles: N, an even number.
        sigma: The scale of the perturbations, a positive scalar.
        devices: JAX devices to shard the particles over. The results do not depend on them.
    """

    def __init__(self, particles: int, sigma: ArrayLike, *, devices: Sequence[Any] | None = None) -> None:
        super().__init__(particles, sigma, devices)


class _WindowedEvolution(_Evolution):
    def __init__(self, particles: int, sigma: ArrayLike, window: int, *, devices: Sequence[Any] | None = None) -> None:
        super().__init__(particles, sigma, devices)
        self.window = as_count(window, "window")


class TruncatedES(_WindowedEvolution):
    """Evolution strategies on one window: g = Σ εᵢLᵢ/(Nσ²), with all particles starting from one unperturbed state.

    It is biased as `TruncatedBackprop` is, and needs no derivative of the system.

    Args:
        particles: N, an even number.
        sigma: The scale of the perturbations, a positive scalar.
        window: The number of steps in one call of `step`.
        devices: JAX devices to shard the particles over. The results do not depend on them.
    """

    def _allocate_carry(self, system: Unroll, weights: Weights, key: jax.Array) -> tuple[Any, jax.Array | None]:
        return UnrollMethod._allocate_carry(self, system, weights, key)

    def _advance(
        self, system: Unroll, weights: Weights, points: jax.Array, carry: UnrollCarry, key: jax.Array, window: int
    ) -> tuple[Any, jax.Array]:
        def run(point: jax.Array) -> tuple[Any, jax.Array]:
            theta = weights.at(point)
            return system._run(theta, get_window_state(carry, lambda: system._init_state(theta, key)), carry.t, window)

        return run(weights.ravel())[0], self._spread(jax.vmap(run)(points)[1])


class PES(_WindowedEvolution):
    """Persistent evolution strategies (Vicol et al. 2021): a new ε for each window, ξ += ε, and g = Σ ξᵢLᵢ/(Nσ²).

    With θ fixed, the gradients of an episode's windows sum in expectation to the gradient of the smoothed total loss.
    Their variance grows with the number of windows in an episode.

    Args:
        particles: N, an even number.
        sigma: The scale of the perturbations, a positive scalar.
        window: The number of steps in one call of `step`.
        devices: JAX devices to shard the particles over. The results do not depend on them.
    """

    def _compute_perturbation(
        self, new_noise: jax.Array, sigma: jax.Array, carry: UnrollCarry
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        # Accumulating ε/σ² and not ε keeps it right when σ changes within an episode.
        score = jnp.where(carry.t == 0, 0, _get_stored_noise(carry, new_noise)) + new_noise / sigma
        return sigma * new_noise, score, score


class ESSingle(_WindowedEvolution):
    """ES-Single (Vicol 2023; Li et al. 2023): one ε for each episode, and g = Σ εᵢLᵢ/(Nσ²) in each window.

    With θ fixed, an episode's gradients sum to that of `FullES` with the key of its first window. So the variance
    does not grow as the window shrinks.

    Args:
        particles: N, an even number.
        sigma: The scale of the perturbations, a positive scalar.
        window: The number of steps in one call of `step`.
        devices: JAX devices to shard the particles over. The results do not depend on them.
    """

    def _compute_perturbation(
        self, new_noise: jax.Array, sigma: jax.Array, carry: UnrollCarry
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        noise = jnp.where(carry.t == 0, new_noise, _get_stored_noise(carry, new_noise))
        return sigma * noise, noise / sigma, noise


def _get_stored_noise(carry: UnrollCarry, like: jax.Array) -> jax.Array:
    if carry.noise is None or carry.noise.shape != like.shape:
        raise ArgumentError("This carry is from another method or another θ. Make a new one with method.init.")
    return carry.noise
