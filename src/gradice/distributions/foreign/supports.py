"""Finds the parameters that move the support of one of NumPyro's or Distrax's distributions.

A score sees how the density changes inside the support. It misses the mass that crosses an end when that end moves.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import is_float
from gradice.distributions.foreign.libraries import is_any_family, iter_parts, list_families

# The densities of these are positive at 0, where their supports start. So a shift moves mass, and a scaling does not.
_NUMPYRO_FROM_ZERO = ("Exponential", "Gompertz", "HalfCauchy", "HalfNormal", "FoldedDistribution")
# The densities of these are positive at their attributes `low` and `high`.
_BOUNDED = ("Uniform", "LeftTruncatedDistribution", "RightTruncatedDistribution", "TwoSidedTruncatedDistribution")
# The densities of these vanish at 0, and at 1, only if the attribute for that end is above 1.
_CONCENTRATIONS = {
    "numpyro": {
        "Gamma": ("concentration",),
        "Weibull": ("concentration",),
        "Beta": ("concentration1", "concentration0"),
        "Kumaraswamy": ("concentration1", "concentration0"),
    },
    "distrax": {"Gamma": ("concentration",), "Beta": ("alpha", "beta")},
}
# The attributes of each affine transform: its shift, and then its scale.
_AFFINE = {"AffineTransform": ("loc", "scale"), "ScalarAffine": ("shift", "scale"), "Shift": ("shift",)}
# These map a finite end to a finite end.
_MONOTONE = ("ExpTransform", "SigmoidTransform", "SoftplusTransform", "Sigmoid", "Tanh")

# Distrax does not describe supports. These are the attributes that end one.
_DISTRAX_ENDS = {
    "Uniform": ("low", "high"),
    "CategoricalUniform": ("low", "high"),
    "Clipped": ("minimum", "maximum"),
    "Deterministic": ("loc",),
}


def find_numpyro_ends(source: Any, certain_parts: tuple[int, ...]) -> list[jax.Array]:
    """The float arrays that determine an end of the support of `source`, or of any distribution in it."""
    ends = [end for part in iter_parts(source, "numpyro") for end in _iter_own_numpyro_ends(part)]
    return [x for x in jax.tree.leaves([ends, _find_affine_ends(source, "numpyro", certain_parts)]) if is_float(x)]


def _iter_own_numpyro_ends(part: Any) -> Iterator[Any]:
    if is_any_family(part, "numpyro", "Delta"):
        yield part.v
    # A Lévy density falls to zero at its end, so no mass crosses it.
    elif not getattr(part.support, "is_discrete", True) and not is_any_family(part, "numpyro", "Levy"):
        yield part.support


def find_distrax_ends(source: Any, certain_parts: tuple[int, ...]) -> list[jax.Array]:
    """The arrays that determine an end of the support of `source`, or of any distribution in it."""
    ends = _find_affine_ends(source, "distrax", certain_parts)
    for part in iter_parts(source, "distrax"):
        ends += [
            getattr(part, end) for family in list_families(part, "distrax") for end in _DISTRAX_ENDS.get(family, ())
        ]
    return ends


def find_certain_parts(source: Any, library: str) -> tuple[int, ...]:
    """The indices of the transformed distributions in `source` whose base is known to have mass at an end.

    Call it before the parameters are traced. The other cases are left to `boundaries.py`, at run time.
    """

    def is_certain(part: Any) -> bool:
        flags = [flag for _, flag in find_positive_density_ends(get_base(part, library), library)]
        return any(not isinstance(flag, jax.core.Tracer) and np.all(flag) for flag in flags)

    return tuple(index for index, part in enumerate(_list_transformed_parts(source, library)) if is_certain(part))


def find_positive_density_ends(base: Any, library: str) -> list[tuple[Any, Any]]:
    """Each end of the support of `base` at which its density may be positive, with booleans that say where it is."""
    if is_any_family(base, library, *_NUMPYRO_FROM_ZERO):
        return [(0.0, True)]
    if is_any_family(base, library, *_BOUNDED):
        return [(getattr(base, name), True) for name in ("low", "high") if hasattr(base, name)]
    names = [name for family in list_families(base, library) for name in _CONCENTRATIONS[library].get(family, ())]
    return [(float(end), _to_host(getattr(base, name)) <= 1) for end, name in enumerate(names)]


def get_base(transformed: Any, library: str) -> Any:
    """The distribution that `transformed` transforms, without wrappers that only change its shape."""
    inner = transformed.base_dist if library == "numpyro" else transformed.distribution
    if is_any_family(inner, library, "ExpandedDistribution", "Independent"):
        return get_base(inner, library)
    return inner


def get_transforms(transformed: Any, library: str) -> list[Any]:
    """The transforms of `transformed` in the order of application, with compositions flattened."""

    def flatten(transform: Any) -> list[Any]:
        if is_any_family(transform, library, "ComposeTransform", "Chain"):
            children = transform.parts if library == "numpyro" else transform.bijectors[::-1]
            return [leaf for child in children for leaf in flatten(child)]
        if is_any_family(transform, library, "IndependentTransform", "Block"):
            return flatten(transform.base_transform if library == "numpyro" else transform.bijector)
        return [transform]

    transforms = transformed.transforms if library == "numpyro" else [transformed.bijector]
    return [leaf for transform in transforms for leaf in flatten(transform)]


def get_declared_bounds(source: Any, library: str) -> tuple[Any, Any] | None:
    """The least and greatest value that `source` can sample, or `None` if its library does not state them exactly."""
    if library == "distrax":
        return (source.low, source.high) if is_any_family(source, library, "Uniform") else None
    for part in iter_parts(source, library):  # these declare a superset of their support
        if list_families(part, library)[0] in ("TransformedDistribution", "MixtureGeneral", "Delta"):
            return None
    support = getattr(source.support, "base_constraint", source.support)
    if not (is_any_family(support, library, "_Real", "_LessThan") or hasattr(support, "lower_bound")):
        return None
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def _find_affine_ends(source: Any, library: str, certain_parts: tuple[int, ...]) -> list[Any]:
    """The parameters of affine transforms that move an end at which the density is positive, whatever their values."""
    ends = []
    for index, part in enumerate(_list_transformed_parts(source, library)):
        if index not in certain_parts:
            continue
        # A scale leaves an end at 0 in place, but it cannot leave two ends in place.
        has_two_ends = is_any_family(get_base(part, library), library, "Uniform", "TwoSidedTruncatedDistribution")
        transforms = get_transforms(part, library)
        for transform in itertools.takewhile(lambda t: is_any_family(t, library, *_AFFINE, *_MONOTONE), transforms):
            names = next((_AFFINE[family] for family in list_families(transform, library) if family in _AFFINE), ())
            ends += [getattr(transform, name) for name in names[: 2 if has_two_ends else 1]]
    return ends


def _list_transformed_parts(source: Any, library: str) -> list[Any]:
    return [
        part
        for part in iter_parts(source, library)
        if is_any_family(part, library, "TransformedDistribution", "Transformed")
    ]


def _to_host(value: Any) -> Any:
    """`value` as a NumPy array unless it is traced, so that a comparison with it is not staged out."""
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)
