"""`gd.end_episode`: several episodes in one scan."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import is_float, widen
from gradice.core.checks import as_scalar
from gradice.core.errors import ArgumentError
from gradice.core.tracing.markers import Marker, bind_marker


@dataclass(frozen=True, eq=False)
class EndEpisode(Marker):
    """Its operands are `done` and `remaining`."""

    function = "end_episode"


def end_episode(done: ArrayLike, *, remaining: ArrayLike = 0.0) -> None:
    """Declares, in a `gd.scan`, that where `done` is true this step is the last of its episode.

    Later steps are then not credited to earlier samples, and the scan's discount starts again. Within an episode, each
    sample is credited with every cost of its own step or later, since it may have decided how long the episode lasts.
    The program resets its own carry.

    Args:
        done: A boolean, for one row.
        remaining: An estimate of the cost still to come where an episode is cut short, as at a time limit. It counts
            as a cost of the next step in the gradient and in the baselines. It is no part of the loss's value, and
            gets no gradient.
    """
    done = as_scalar(done, "`done` of gd.end_episode")
    if is_float(done):
        raise ArgumentError("`done` of gd.end_episode must be a boolean, not a float. Write `done > 0`.")
    remaining = widen(as_scalar(remaining, "`remaining` of gd.end_episode"))
    bind_marker(EndEpisode(), [done.astype(jnp.bool_), jax.lax.stop_gradient(remaining)])
