"""A solver on noisy scores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_constrained, as_floats, check_callable
from gradice.core.errors import ArgumentError
from gradice.distributions import arrays
from gradice.distributions.base import Distribution, UndefinedError
from gradice.distributions.normal import Normal

Solver = Callable[[jax.Array], Any]


class Argmax(Distribution):
    """The solution that a solver finds for noisy scores (Berthet et al. 2020).

        z = solver(scores + scale · ε),    ε standard normal

    A solution has no tractable probability, so there is no `log_prob`. At a site, what is drawn and scored is the noisy
    scores, and the solver is applied to them afterwards. So `gd.Score` is unbiased for any solver. `gd.IMLE` is biased,
    and has far less variance.

    Args:
        solver: A function from an array like `scores` to one array, written in JAX or wrapped in `gd.blackbox`. It may
            close over data, such as the ends of a path, but a derivative by what it closes over is an error.
        scores: An array of any shape, which is one problem. An infinite score reaches the solver as it is. The solver
            gets float32 at least.
        scale: The standard deviation of the noise, above zero. It broadcasts to the shape of `scores`.
    """

    def __init__(self, solver: Solver, scores: ArrayLike, scale: ArrayLike = 1.0) -> None:
        check_callable(solver, "gd.Argmax")
        self.solver = solver
        self.scores = as_floats(scores, "Argmax's scores")
        self.scale = as_constrained(scale, "Argmax's scale", "positive and finite", lambda s: (s > 0) & (s < math.inf))
        shape = arrays.find_common_shape("Argmax's scores and scale", self.scores.shape, self.scale.shape)
        if shape != self.scores.shape:
            raise ArgumentError(f"Argmax's scale {self.scale.shape} is larger than its scores {self.scores.shape}.")

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Solves with fresh noise for each index of `shape`."""
        noisy = NoisyScores(self.solver, self.scores, self.scale)
        solve = noisy.solve
        for _ in arrays.as_shape(shape):
            solve = jax.vmap(solve)
        return solve(noisy.sample(key, shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """An error, since the probability of a solution is an integral over the noise."""
        raise UndefinedError(
            "Argmax has no log_prob, since the probability of a solution is an integral over the noise. So it cannot "
            "be observed, given an external sample, or drawn with its log-probability. Draw it with gd.sample. To "
            "learn from a known solution, make its distance from the sample a gd.cost."
        )

    @property
    def mode(self) -> jax.Array:
        """The solution without noise, which `gd.run(greedy=True)` takes. It need not be the likeliest one."""
        return as_solution(self.solver(widen(self.scores)))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Empty, since the solver sees all the scores at once."""
        return ()


class NoisyScores(Normal):
    """The noisy scores of an `Argmax` site: a `Normal` that is not reparameterized, as the solver is discontinuous."""

    reparameterised = False

    def __init__(self, solver: Solver, scores: jax.Array, scale: jax.Array) -> None:
        self.loc = widen(scores)
        self.scale = scale.astype(self.loc.dtype)
        self.solver = solver

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-density, elementwise. An infinite score is drawn as it is, and adds nothing."""
        value, loc, scale = arrays.promote_arrays(jnp.asarray(value), self.loc, self.scale)
        certain = jnp.isinf(loc) & (value == loc)
        noise = jnp.where(certain, 0, value - loc) / scale
        return jnp.where(certain, 0, Normal().log_prob(noise) - jnp.log(scale))

    def solve(self, noisy: jax.Array) -> jax.Array:
        """The solution for a sample."""
        return as_solution(self.solver(noisy))

    def _faults(self) -> dict[str, jax.Array]:
        return {"its scores or its scale hold NaN": jnp.isnan(self.loc).any() | jnp.isnan(self.scale).any()}

    def _parameter_names(self) -> list[str]:
        names = super()._parameter_names()
        return ["scores" if name == "loc" else name for name in names]

    @property
    def _name(self) -> str:
        return "Argmax"

    def __repr__(self) -> str:
        return f"Argmax(scores={self.loc.dtype}{list(self.loc.shape)})"


def as_solution(result: Any) -> jax.Array:
    """What a solver returned, as one array."""
    if not hasattr(result, "dtype"):
        raise ArgumentError(
            f"Argmax's solver must return one array, not a {type(result).__name__}. Stack or concatenate its parts."
        )
    return jnp.asarray(result)
