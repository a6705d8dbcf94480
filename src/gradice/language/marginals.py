"""`gd.marginalize`: a block whose sites are summed out of a likelihood, exactly or by a particle filter."""

import contextlib
import numbers
from collections.abc import Iterator
from dataclasses import dataclass

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.language.names import check_name

_MAX_PARTICLE_COUNT = 2**24  # float32 cannot tell more quantiles apart


@dataclass(frozen=True, eq=False)
class OpenBlock(Marker):
    function = "marginalize"
    name: str
    num_particles: int | None = None
    resample_threshold: float = 0.5
    discount: float = 1.0


@dataclass(frozen=True, eq=False)
class CloseBlock(Marker):
    function = "marginalize"


@contextlib.contextmanager
def marginalize(
    name: str, *, num_particles: int | None = None, resample_threshold: float = 0.5, discount: float = 1.0
) -> Iterator[None]:
    """A block whose costs become one: −log E[exp(−their sum)], where the expectation is over the block's sites.

    With `gd.observe`, that is the negative log-likelihood of a mixture or a hidden Markov model. The sites must be
    finite, and are enumerated exactly whatever their estimators. A value that depends on them cannot be used outside
    the block: `gd.posterior` says what they are likely to be. `gd.run` ignores the block, and draws them as usual.

    A data plate around the block gives one cost for each row. In a plate inside the block a row's weight is an
    exponent, so `gd.plate(..., total=n)` gives the joint likelihood of n rows.

    With `num_particles`, a particle filter over the block's scan estimates the expectation, and the sites may be of any
    kind, or ordinary JAX. The cost and its gradient then have a bias that falls as 1/`num_particles`.

    Args:
        name: The name of the one cost.
        num_particles: The size of the filter, up to 2²⁴. `None` sums exactly.
        resample_threshold: The filter resamples when its effective sample size is below this share of the particles.
        discount: Below 1, the derivatives of a particle's weight shrink by this factor at each step. The gradient then
            has less variance, and a bias that more particles do not remove.
    """
    check_name(name, "marginalize")
    options = _as_share(resample_threshold, "resample_threshold"), _as_share(discount, "discount")
    if num_particles is None and options != (OpenBlock.resample_threshold, OpenBlock.discount):
        raise ArgumentError(f"resample_threshold and discount of gd.marginalize({name!r}) need num_particles.")
    if num_particles is not None and (num_particles := as_count(num_particles, "num_particles")) > _MAX_PARTICLE_COUNT:
        raise ArgumentError(f"num_particles is {num_particles:,}, and the limit is {_MAX_PARTICLE_COUNT:,}.")
    bind_marker(OpenBlock(name, num_particles, *options))
    try:
        yield
    finally:
        bind_marker(CloseBlock())


def _as_share(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a Python number from 0 to 1, not {value!r}.")
    return float(value)
