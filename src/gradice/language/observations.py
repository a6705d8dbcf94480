"""`gd.observe`: a cost where there is data, and a site where there is none."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import expand_to_ndim, widen
from gradice.core.checks import as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_type
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.distributions.adapter import as_distribution
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.language.names import check_name
from gradice.language.sites import Sample, describe_site


@dataclass(frozen=True, eq=False)
class Observe(Marker):
    """Its operands are the cost if the value is `given`, then the value and `where` if it has both, then the site's."""

    function = "observe"
    name: str
    given: bool
    site: Sample | None


def observe(
    name: str,
    distribution: Any,
    value: ArrayLike | None,
    *,
    where: ArrayLike = True,
    estimator: Estimator | None = None,
) -> jax.Array:
    """Adds the cost −log p(value), and returns `value`. Where there is no value, it is a site and returns a sample.

    So one program can train on partly labeled data, and then predict without labels.

    Args:
        name: The name of the cost and of the site, unique in the program.
        distribution: As for `gd.sample`. The cost is summed over a batch of distributions.
        value: The data for one example, or `None` if there is none.
        where: Whether `value` holds data: one boolean, or one for each member of the batch. Where it is false,
            `value` may hold anything, such as −1 or NaN.
        estimator: How derivatives pass the site, as for `gd.sample`.

    Returns:
        `value`, with samples at the indices where it holds no data. If it may hold any samples, it has their dtype.
    """
    check_name(name, "observe")
    distribution = as_distribution(distribution)
    site, operands, like = describe_site(name, distribution, estimator, per_row=True)
    static = isinstance(where, bool | np.bool_)
    if value is None or (static and not where):
        return bind_marker(Observe(name, False, site), operands, [like])[0]
    value = as_real(value, f"The value of gd.observe({name!r})")
    _check_shape(name, value, like, repeats=static)
    if static:
        bind_marker(Observe(name, True, None), [-widen(distribution.log_prob(value)).sum()])
        return value
    where = _as_mask(name, where, distribution)
    cost = (
        _compute_masked_cost(distribution, value, where) if where.shape else -widen(distribution.log_prob(value)).sum()
    )
    return bind_marker(Observe(name, True, site), [cost, value.astype(like.dtype), where, *operands], [like])[0]


def _compute_masked_cost(distribution: Distribution, value: jax.Array, where: jax.Array) -> jax.Array:
    """The cost of the observed members. The others are scored at a possible value, so that no derivative is NaN."""
    possible = jax.lax.stop_gradient(distribution).sample(jax.random.key(0))
    with jax.numpy_dtype_promotion("standard"):
        value = jnp.where(expand_to_ndim(where, value.ndim), value, possible)
    return -jnp.where(where, widen(distribution.log_prob(value)), 0).sum()


def _check_shape(name: str, value: jax.Array, like: Any, *, repeats: bool) -> None:
    """With `repeats`, the value may hold several independent observations of one distribution."""
    pairs = zip(reversed(like.shape), reversed(value.shape), strict=False)
    if value.shape != like.shape and not (repeats and value.ndim >= like.ndim and all(a in (1, b) for a, b in pairs)):
        raise ArgumentError(
            f"The value of gd.observe({name!r}) is {format_type(value)}, but its distribution draws "
            f"{format_type(like)}. Give them one shape, or take one row at a time with gd.plate."
        )


def _as_mask(name: str, where: Any, distribution: Distribution) -> jax.Array:
    what = f"where= of gd.observe({name!r})"
    mask = as_real(where, what)
    if jnp.issubdtype(mask.dtype, jnp.floating):
        raise ArgumentError(f"{what} must be boolean, not {mask.dtype}. Write `mask > 0`.")
    if mask.shape not in ((), distribution.batch_shape):
        raise ArgumentError(
            f"{what} has shape {mask.shape}. It must be one boolean for one example, or have the shape of the "
            f"distribution's batch, {distribution.batch_shape}."
        )
    return mask.astype(bool)
