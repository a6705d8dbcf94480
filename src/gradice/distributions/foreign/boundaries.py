"""The boundary terms of NumPyro's and Distrax's distributions. `boundaries.py` says what they are for."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.distributions.boundaries import BoundaryTerm, describe_zero_mass, make_certainty_term, make_zero_mass_term
from gradice.distributions.foreign.libraries import get_exact_family, is_any_family
from gradice.distributions.foreign.supports import find_positive_density_ends, get_base, get_transforms

type NamedTerms = Iterator[tuple[str, BoundaryTerm]]

_TOLERANCE = 1e-3  # for terms that pass through transforms, which amplify rounding errors
_MAX_SATURATED_MASS = 0.01
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

_MOVING_SUPPORT = (
    "a derivative moves an end of the support of its transformed distribution, where the density is not zero. A score "
    "omits the mass that crosses that end. Use gd.Pathwise at this site, or jax.lax.stop_gradient on the transform"
)
_SATURATED = (
    f"over {_MAX_SATURATED_MASS:.0%} of its samples round to an end of the range of its sigmoid or tanh, where "
    "log_prob is wrong. Use gd.Pathwise at this site, or sample the base distribution and apply the transform in the "
    "program"
)


def find_numpyro_terms(part: Any) -> NamedTerms:
    """The terms of one distribution, without those of the distributions in it, each with its message."""
    family = type(part).__name__
    if is_any_family(part, "numpyro", "Poisson"):
        yield describe_zero_mass("the rate of its Poisson is 0", "gd.Flip"), make_zero_mass_term(part.rate)
    elif is_any_family(part, "numpyro", "BernoulliProbs", "BinomialProbs"):
        term = make_certainty_term(part.probs, getattr(part, "total_count", 1) > 0)
        yield describe_zero_mass(f"a probability of its {family} is 0 or 1"), term
    elif is_any_family(part, "numpyro", "CategoricalProbs", "MultinomialProbs"):
        term = make_zero_mass_term(part.probs, jnp.expand_dims(getattr(part, "total_count", 1) > 0, -1))
        yield describe_zero_mass(f"a probability of its {family} is 0", "gd.Categorical with gd.Enumerate"), term
    elif is_any_family(part, "numpyro", "GeometricProbs"):
        message = describe_zero_mass(f"the probability of its {family} is 1", "gd.Bernoulli with gd.Enumerate")
        yield message, make_zero_mass_term(1 - part.probs)
    elif is_any_family(part, "numpyro", "ZeroInflatedProbs", "HurdleProbs") and "gate" in vars(part):
        # Under zero inflation a gate of 0 rules nothing out if the base can sample a zero.
        has_zero = is_any_family(part, "numpyro", "ZeroInflatedProbs") and part.base_dist.support(0)
        message = describe_zero_mass(f"the gate of its {family} is 0 or 1", "gd.Bernoulli with gd.Enumerate")
        yield message, make_certainty_term(part.gate, (part.gate > 0.5) | jnp.logical_not(has_zero))
    elif is_any_family(part, "numpyro", "TransformedDistribution"):
        # The library's own subclasses declare their supports, so `find_numpyro_ends` covers them.
        if get_exact_family(part, "numpyro") in (None, "TransformedDistribution"):
            yield from _find_support_terms(part, "numpyro")
        yield from _find_saturation_terms(part, "numpyro")


def find_distrax_terms(part: Any) -> NamedTerms:
    """As `find_numpyro_terms`."""
    family, probs = type(part).__name__, vars(part).get("_probs", vars(part).get("_prob_a"))
    if probs is not None:
        make_term = (
            make_certainty_term if is_any_family(part, "distrax", "Bernoulli", "MixtureOfTwo") else make_zero_mass_term
        )
        message = describe_zero_mass(f"a probability of its {family} is 0", "gd.Categorical with gd.Enumerate")
        yield message, make_term(probs)
    elif is_any_family(part, "distrax", "Transformed"):
        yield from _find_support_terms(part, "distrax")
        yield from _find_saturation_terms(part, "distrax")


def _find_support_terms(part: Any, library: str) -> NamedTerms:
    """The images under the transforms of those ends of the base's support at which its density is positive."""
    inner = part.base_dist if library == "numpyro" else part.distribution
    shape = (*inner.batch_shape, *inner.event_shape)
    for index, (end, is_positive) in enumerate(find_positive_density_ends(get_base(part, library), library)):
        point = jnp.broadcast_to(widen(end), shape)
        for transform in part.transforms if library == "numpyro" else [part.bijector.forward]:
            point = transform(point)
        # With unequal factors, ends that move in opposite directions do not cancel in the sum.
        factors = 1 + (_GOLDEN_RATIO * jnp.arange(index * point.size, (index + 1) * point.size)) % 1
        is_positive = jnp.broadcast_to(is_positive, shape) if point.shape == shape else jnp.any(is_positive)
        value = point * factors.reshape(point.shape).astype(point.dtype)
        yield _MOVING_SUPPORT, BoundaryTerm(value, jnp.isfinite(point) & is_positive, _TOLERANCE)


def _find_saturation_terms(part: Any, library: str) -> NamedTerms:
    """The mass that a sigmoid or tanh rounds to an end of its range, if it is applied directly to the base."""
    first, base = get_transforms(part, library)[0], get_base(part, library)
    if not is_any_family(first, library, "SigmoidTransform", "Sigmoid", "Tanh") or base.event_shape:
        return
    dtype = jax.dtypes.canonicalize_dtype(float)
    precision = jnp.finfo(dtype)
    lower, upper = math.log(precision.tiny), -math.log(precision.eps)
    if is_any_family(first, library, "Tanh"):
        lower, upper = -(upper + math.log(2)) / 2, (upper + math.log(2)) / 2
    with contextlib.suppress(NotImplementedError):  # the base has no cdf
        mass = base.cdf(jnp.asarray(lower, dtype)) + 1 - base.cdf(jnp.asarray(upper, dtype))
        # The logit keeps a derivative where nearly all samples saturate.
        log_odds = jax.scipy.special.logit(jnp.clip(mass, _MAX_SATURATED_MASS, 1 - precision.eps))
        yield _SATURATED, BoundaryTerm(log_odds, mass > _MAX_SATURATED_MASS, _TOLERANCE)
