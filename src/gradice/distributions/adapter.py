"""Converts NumPyro's and Distrax's distributions to gradice's. Neither library is imported."""

from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.errors import ArgumentError
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.foreign.libraries import get_exact_family, list_families
from gradice.distributions.foreign.wrappers import Distrax, NumPyro
from gradice.distributions.normal import Normal


def as_distribution(obj: Any) -> Distribution:
    """`obj` as a `Distribution`. A foreign one of a family that gradice has becomes gradice's own."""
    if isinstance(obj, Distribution):
        return obj
    if "Distribution" in list_families(obj, "numpyro"):
        return _convert_numpyro(obj)
    if "Distribution" in list_families(obj, "distrax"):
        return _convert_distrax(obj)
    description = f"the class {obj.__name__} itself" if isinstance(obj, type) else f"a {type(obj).__name__}"
    raise ArgumentError(
        f"Expected a distribution, such as gd.Bernoulli(logits=...), but got {description}. "
        "Use one of gradice's, NumPyro's or Distrax's, or subclass gd.Distribution."
    )


def _convert_numpyro(source: Any) -> Distribution:
    match get_exact_family(source, "numpyro"):
        case "BernoulliLogits":
            return Bernoulli(logits=source.logits)
        case "BernoulliProbs":
            return Bernoulli(probs=source.probs)
        case "CategoricalLogits":
            return Categorical(logits=source.logits)
        case "CategoricalProbs":
            return Categorical(probs=source.probs)
        case "Normal":
            return Normal(source.loc, source.scale)
        case "Independent":  # a site's log-probability is the sum over its batch in any case
            return _convert_numpyro(source.base_dist)
        case "ExpandedDistribution":
            base = _convert_numpyro(source.base_dist)
            shape = (*source.shape(), base._class_count) if isinstance(base, Categorical) else source.shape()
            if not isinstance(base, NumPyro):
                return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), base)
    return NumPyro(source)


def _convert_distrax(source: Any) -> Distribution:
    native_families = {"Bernoulli": Bernoulli, "Categorical": Categorical, "OneHotCategorical": OneHot}
    match get_exact_family(source, "distrax"):
        case family if family in native_families:
            # Distrax derives either parameter from the other. Only the given one is exact at 0 and 1.
            given = "logits" if source._probs is None else "probs"
            return native_families[family](**{given: getattr(source, given)})
        case "Softmax":
            return Categorical(logits=source.logits)
        case "Normal" | "LogStddevNormal":
            return Normal(source.loc, source.scale)
        case "Independent":
            return _convert_distrax(source.distribution)
    return Distrax(source)
