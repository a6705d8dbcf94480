"""Wrappers for those of NumPyro's and Distrax's distributions that gradice has no family for."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_float
from gradice.core.checks import as_key
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import is_traced
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.boundaries import BoundaryTerm, describe_zero_mass, make_zero_mass_term
from gradice.distributions.foreign import counts
from gradice.distributions.foreign.boundaries import find_distrax_terms, find_numpyro_terms
from gradice.distributions.foreign.corrections import correct_distrax, correct_numpyro, correct_samplers
from gradice.distributions.foreign.libraries import get_exact_family, is_any_family, iter_parts, list_families
from gradice.distributions.foreign.matrix_constraints import find_violations
from gradice.distributions.foreign.supports import (
    find_certain_parts,
    find_distrax_ends,
    find_numpyro_ends,
    get_declared_bounds,
)
from gradice.distributions.reparameterization import is_piecewise_constant


class _Foreign(Distribution):
    """Another library's distribution, which is a pytree already."""

    source: Any
    _library: str
    _certain_parts: tuple[int, ...] = ()  # the default is for pickles of earlier releases

    def _is_reparameterized(self, claim: bool) -> bool:
        """Trusts `claim` for the library's own classes. A user's subclass only inherits it, so that is traced."""
        is_stock = all(get_exact_family(part, self._library) for part in iter_parts(self.source, self._library))
        return claim and (is_stock or not is_piecewise_constant(self))

    def entropy(self) -> jax.Array:
        return self._get_statistic("entropy")

    def kl(self, other: Distribution) -> jax.Array:
        if isinstance(other, type(self)):
            with contextlib.suppress(NotImplementedError):
                return self._compute_kl(other.source)
        self._undefined(f"kl for a {other._name}")

    def _compute_kl(self, other: Any) -> jax.Array:
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.source.batch_shape)

    def _get_statistic(self, name: str) -> jax.Array:
        try:
            value = getattr(self.source, name)
            return value() if callable(value) else value
        except NotImplementedError:
            self._undefined(f"its {name}")

    @property
    def mean(self) -> jax.Array:
        return self._get_statistic("mean")

    @property
    def mode(self) -> jax.Array:
        like = self._like()
        return jnp.broadcast_to(self._get_statistic("mode"), like.shape).astype(like.dtype)

    def _faults(self) -> dict[str, jax.Array]:
        flags = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(self.source) if is_traced(leaf) and is_float(leaf)]
        checks = {"its parameters hold NaN": jnp.stack(flags).any()} if flags and not self.reparameterised else {}
        for part in iter_parts(self.source, self._library):
            for name, value, lower, upper in self._iter_ranges(part):
                cause = f"the {name} of its {type(part).__name__} is outside the range from {lower:g} to {upper:g}"
                checks[cause] = checks.get(cause, False) | jnp.any((value < lower) | (value > upper))
            for cause, flag in find_violations(part, self._library):
                checks[cause] = checks.get(cause, False) | flag
        return checks

    def _get_bounds(self) -> tuple[ArrayLike, ArrayLike] | None:
        return get_declared_bounds(self.source, self._library)

    def _iter_ranges(self, part: Any) -> Iterator[tuple[str, jax.Array, float, float]]:
        """The name, value, and least and greatest valid value of each parameter of `part` that has a range."""
        raise NotImplementedError

    def _label_support_ends(self, ends: list[jax.Array]) -> dict[str, list[jax.Array]]:
        fix = "Use gd.Pathwise at that site" if self.reparameterised else "Draw the bounded part at a site of its own"
        message = (
            f"A derivative reaches an end of the support of {self._name}, which a score cannot see. "
            f"{fix}, or use jax.lax.stop_gradient on the bound."
        )
        return {message: ends}

    @property
    def _name(self) -> str:
        return f"{type(self.source).__module__.partition('.')[0]}.{type(self.source).__name__}"

    def __repr__(self) -> str:
        return f"{self._name}(batch_shape={self.batch_shape})"


class NumPyro(_Foreign):
    _library = "numpyro"
    _odds: Sequence[jax.Array] = ()  # the default is for pickles of earlier releases

    def __init__(self, source: Any) -> None:
        if any(is_any_family(part, "numpyro", "MaskedDistribution") for part in iter_parts(source, "numpyro")):
            raise ArgumentError(
                "A masked NumPyro distribution samples values that its log_prob leaves out, which would bias the "
                "gradient. Sample without .mask(), and leave rows out with gd.plate(..., mask=...)."
            )
        self.source = source
        self._certain_parts = find_certain_parts(source, "numpyro")
        self._odds = self._get_odds()  # computed now, next to the division that a NegativeBinomial2 has made
        is_discrete = getattr(source.support, "is_discrete", False)
        self.reparameterised = self._is_reparameterized(bool(source.has_rsample) and not is_discrete)
        self._range = _find_integer_range(source)  # read now: the bounds may be traced by the time they are needed

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return correct_samplers(self.source, "numpyro").sample(as_key(key), arrays.as_shape(shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        return correct_numpyro(self.source, self._get_odds()).log_prob(value)

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not is_any_family(self.source, "numpyro", "TransformedDistribution"):
            return super().sample_and_log_prob(key)
        value, intermediates = correct_samplers(self.source, "numpyro").sample_with_intermediates(as_key(key))
        return value, correct_numpyro(self.source, self._get_odds()).log_prob(value, intermediates)

    def _sampled_log_prob(self, value: jax.Array) -> jax.Array:
        return correct_numpyro(self.source, self._get_odds(), sampled=True).log_prob(value)

    def _list_negative_binomials(self) -> list[Any]:
        return [
            p for p in iter_parts(self.source, "numpyro") if get_exact_family(p, "numpyro") in counts.NEGATIVE_BINOMIALS
        ]

    def _get_odds(self) -> Sequence[jax.Array]:
        return self._odds or tuple(map(counts.compute_odds, self._list_negative_binomials()))

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        terms = [term for part in iter_parts(self.source, "numpyro") for term in find_numpyro_terms(part)]
        for part, odds in zip(self._list_negative_binomials(), self._get_odds(), strict=True):
            message = describe_zero_mass(f"the mean of its {type(part).__name__} is 0", "a Poisson with gd.Flip")
            terms.append((message, make_zero_mass_term(counts.compute_zero_surprisal(part, odds))))
        return terms

    def _compute_kl(self, other: Any) -> jax.Array:
        return sys.modules["numpyro.distributions.kl"].kl_divergence(self.source, other)

    @property
    def outcomes(self) -> jax.Array | None:
        return None if self._range is None else jnp.arange(*self._range, dtype=self._like().dtype)

    def _unscored(self) -> dict[str, list[jax.Array]]:
        return self._label_support_ends(find_numpyro_ends(self.source, self._certain_parts))

    def _iter_ranges(self, part: Any) -> Iterator[tuple[str, jax.Array, float, float]]:
        # The ends count as valid, since a positive parameter may underflow to zero and an infinite logit is right.
        for name, constraint in part.arg_constraints.items():
            constraint = getattr(constraint, "base_constraint", constraint)
            least = 0 if is_any_family(constraint, "numpyro", "_Simplex") else -math.inf
            ends = getattr(constraint, "lower_bound", least), getattr(constraint, "upper_bound", math.inf)
            value, are_fixed = vars(part).get(name), all(isinstance(end, int | float) for end in ends)
            if is_traced(value) and are_fixed and ends != (-math.inf, math.inf):
                yield name, jnp.asarray(value if is_float(value) else value.astype(float)), *ends


def _find_integer_range(source: Any) -> tuple[int, int] | None:
    """The start and stop of a finite support that is known, and the same for the whole batch."""
    if not source.has_enumerate_support or source.event_shape:
        return None
    ends = [getattr(source.support, name, end) for name, end in (("lower_bound", 0), ("upper_bound", 1))]
    if any(isinstance(end, jax.core.Tracer) or np.ptp(np.asarray(end)) for end in ends):
        return None
    covered = [int(np.asarray(end).flat[0]) for end in ends]
    if any(is_any_family(part, "numpyro", "ZeroInflatedProbs") for part in iter_parts(source, "numpyro")):
        covered.append(0)  # it lists only its base's support
    return min(covered), max(covered) + 1


# Distrax does not say which of its samplers are differentiable.
_DISTRAX_PATHWISE = {
    *("Beta", "Deterministic", "Dirichlet", "Gamma", "Gumbel"),
    *("Laplace", "Logistic", "Normal", "Uniform", "VonMises"),
}
# Nor does it declare ranges. These are the attributes that have one, with their greatest values. The least is 0.
_DISTRAX_RANGES = dict.fromkeys(("alpha", "beta", "concentration", "rate"), math.inf) | {"prob_a": 1}


class Distrax(_Foreign):
    _library = "distrax"

    def __init__(self, source: Any) -> None:
        self.source = source
        self._certain_parts = find_certain_parts(source, "distrax")
        kinds = [set(list_families(part, "distrax")) for part in iter_parts(source, "distrax")]
        base = next((kind for kind in kinds if kind.isdisjoint({"Transformed", "Independent", "Clipped"})), set())
        self.reparameterised = self._is_reparameterized(not base.isdisjoint(_DISTRAX_PATHWISE))

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        return correct_samplers(self.source, "distrax").sample(seed=as_key(key), sample_shape=arrays.as_shape(shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        return correct_distrax(self.source).log_prob(value)

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not is_any_family(self.source, "distrax", "Transformed"):
            return super().sample_and_log_prob(key)
        return correct_samplers(self.source, "distrax").sample_and_log_prob(seed=as_key(key))

    def _sampled_log_prob(self, value: jax.Array) -> jax.Array:
        return correct_distrax(self.source, sampled=True).log_prob(value)

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        return [term for part in iter_parts(self.source, "distrax") for term in find_distrax_terms(part)]

    def _unscored(self) -> dict[str, list[jax.Array]]:
        unscored = self._label_support_ends(find_distrax_ends(self.source, self._certain_parts))
        for part in iter_parts(self.source, "distrax"):
            if get_exact_family(part, "distrax") == "MixtureOfTwo" and math.prod(part.batch_shape) > 1:
                message = (
                    "Distrax's MixtureOfTwo picks one component for its whole batch, while its log_prob takes the "
                    "members to be independent, so its score is wrong. Draw the choice at a gd.Bernoulli site."
                )
                unscored.setdefault(message, []).extend(jax.tree.leaves(part))
        return unscored

    def _iter_ranges(self, part: Any) -> Iterator[tuple[str, jax.Array, float, float]]:
        for name, greatest in _DISTRAX_RANGES.items():
            if get_exact_family(part, "distrax") and is_traced(value := vars(part).get(f"_{name}")) and is_float(value):
                yield name, jnp.asarray(value), 0, greatest

    def _compute_kl(self, other: Any) -> jax.Array:
        return self.source.kl_divergence(other)
