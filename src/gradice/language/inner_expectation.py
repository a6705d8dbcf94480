"""The markers that an expectation leaves in a program that calls it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import hold
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.distributions.base import Distribution
from gradice.estimators.score_function.score import Score
from gradice.language.sites import Sample, mark_site


@dataclass(frozen=True, eq=False)
class InnerDraws(Sample):
    function = "expectation"


@dataclass(frozen=True, eq=False)
class InnerScore(Marker):
    function = "expectation"
    site: Sample


class InnerSeed(Distribution):
    """Random bits that represent all the samples of an inner program, which reads `inputs`."""

    def __init__(self, inputs: list[Any]) -> None:
        self.inputs = inputs

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.bits(key, (*shape, 2), jnp.uint32)

    def log_prob(self, value: Any) -> jax.Array:
        return jnp.zeros(())  # `mark_inner_score` supplies the real one

    @property
    def mode(self) -> jax.Array:
        return jnp.zeros(2, jnp.uint32)


def mark_inner_seed(inputs: list[Any], *, is_scored: bool) -> tuple[Sample, jax.Array]:
    """Adds the site of an inner program that reads `inputs`. Returns its marker, and the inner program's seed."""
    seed = InnerSeed(hold([array for array in inputs if isinstance(array, jax.core.Tracer)]))
    return mark_site("expectation", seed, Score() if is_scored else Score(k=1), per_row=True, kind=InnerDraws)


def mark_inner_score(site: Sample, score: jax.Array) -> None:
    bind_marker(InnerScore(site), [hold(score)])
