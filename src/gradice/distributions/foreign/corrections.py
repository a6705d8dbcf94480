"""Corrects the log-probabilities of those of NumPyro's and Distrax's distributions that disagree with their samples.

Each correction is made on a copy, and reaches a distribution at any depth, such as a component of a mixture.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from gradice.core.checks import as_floats
from gradice.distributions import arrays
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.foreign import counts, small_concentrations
from gradice.distributions.foreign.libraries import get_exact_family, is_any_family, iter_parts


def correct_numpyro(source: Any, odds: Sequence[jax.Array], *, sampled: bool = False) -> Any:
    """A copy of `source` with a correct `log_prob`. If `sampled`, that is the log-probability of its own samples.

    `odds` has the result of `counts.compute_odds` for each negative binomial in `source`, in the order of `iter_parts`.
    """
    remaining_odds = iter(odds)

    def correct(part: Any) -> None:
        match get_exact_family(part, "numpyro"):
            case "Poisson":
                part.log_prob = functools.partial(counts.compute_poisson_log_prob, part)
            case family if family in counts.NEGATIVE_BINOMIALS:
                part.log_prob = functools.partial(counts.compute_negative_binomial_log_prob, part, next(remaining_odds))
            case "MultinomialProbs":
                part.log_prob = functools.partial(counts.compute_multinomial_log_prob, part)
            case "Gamma" | "Chi2" | "Dirichlet" if sampled:
                _correct_tails(part, part.concentration)
            case "Beta" | "BetaProportion" if sampled:
                vars(part._dirichlet).pop("log_prob", None)  # or the tail at 0 would be corrected twice
                _correct_tails(part, part.concentration1, part.concentration0)
            case "BernoulliLogits" | "BinomialLogits":
                # NumPyro 0.22's have a wrong derivative at logit 0, and are NaN at infinite logits.
                part.log_prob = functools.partial(
                    _compute_binomial_log_prob, getattr(part, "total_count", 1), part.logits
                )
            case None if is_any_family(part, "numpyro", "BernoulliLogits", "BinomialLogits"):
                # A subclass keeps its own formula, which is smooth at the least float above 0.
                logits = as_floats(part.logits, "logits")
                part.logits = logits + jnp.where(logits == 0, jnp.finfo(logits.dtype).tiny, 0)
            case "ZeroInflatedProbs" | "ZeroInflatedLogits" if not _starts_at_zero(part.base_dist.support):
                part.log_prob = functools.partial(_compute_zero_inflated_log_prob, part.base_dist, part.gate)
            case "HurdleProbs" | "HurdleLogits":
                part._validate_args = False  # it would rule out the zeros, which the base's support may lack
            case "MixtureGeneral":
                atomic = [_is_atomic(component) for component in part.component_distributions]
                if any(atomic) and not all(atomic):
                    part.component_log_probs = functools.partial(_prioritize_atoms, part.component_log_probs, atomic)
            case "LeftCensoredDistribution" | "RightCensoredDistribution" | "IntervalCensoredDistribution" if sampled:
                part.log_prob = part.base_dist.log_prob  # its samples are not censored

    return _apply_correction(source, "numpyro", correct)


def correct_distrax(source: Any, *, sampled: bool = False) -> Any:
    """A copy of `source` with a correct `log_prob`. If `sampled`, that is the log-probability of its own samples."""

    def correct(part: Any) -> None:
        family = get_exact_family(part, "distrax")
        if sampled and family in ("Gamma", "Dirichlet"):
            _correct_tails(part, part.concentration)
        elif sampled and family == "Beta":
            _correct_tails(part, part.alpha, part.beta)
        elif family == "MixtureOfTwo":
            atomic = [is_any_family(c, "distrax", "Deterministic") for c in (part._component_a, part._component_b)]
            if any(atomic) and not all(atomic):
                part.log_prob = functools.partial(_compute_spike_and_slab_log_prob, part, atomic)

    return _apply_correction(source, "distrax", correct)


def correct_samplers(source: Any, library: str) -> Any:
    """A copy of `source` whose samples are the same, and have correct derivatives at small concentrations."""

    def correct(part: Any) -> None:
        match library, get_exact_family(part, library):
            case "numpyro", "Dirichlet":  # which a Beta holds too
                part.sample = functools.partial(small_concentrations.sample_numpyro_dirichlet, part)
            case "distrax", "Dirichlet":
                part._sample_n = functools.partial(small_concentrations.sample_distrax_dirichlet, part)
            case "distrax", "Beta":
                part._sample_n = functools.partial(small_concentrations.sample_distrax_beta, part)

    is_affected = any(get_exact_family(part, library) in ("Beta", "Dirichlet") for part in iter_parts(source, library))
    return _apply_correction(source, library, correct) if is_affected else source


def _correct_tails(part: Any, lower: jax.Array, upper: jax.Array | None = None) -> None:
    part.log_prob = functools.partial(small_concentrations.compute_rounded_log_prob, part.log_prob, lower, upper)


def _apply_correction(obj: Any, library: str, correct: Callable[[Any], None]) -> Any:
    """A copy of `obj` in which `correct` has changed each distribution, the innermost first."""
    if type(obj) in (list, tuple):
        return type(obj)(_apply_correction(child, library, correct) for child in obj)
    if is_any_family(obj, library, "Distribution"):
        obj = copy.copy(obj)
        vars(obj).update(
            {name: _apply_correction(child, library, correct) for name, child in sorted(vars(obj).items())}
        )
        correct(obj)
    return obj


def _compute_binomial_log_prob(n: Any, logits: ArrayLike, value: ArrayLike) -> jax.Array:
    bernoulli, k = Bernoulli(logits=logits), as_floats(value, "The value of log_prob")
    n, k, _ = arrays.promote_arrays(jnp.asarray(n), k, bernoulli.logits)
    log_coefficient = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    return (
        log_coefficient
        + arrays.multiply_log(k, bernoulli.log_prob(1))
        + arrays.multiply_log(n - k, bernoulli.log_prob(0))
    )


def _starts_at_zero(support: Any) -> bool:
    lower = getattr(support, "lower_bound", 0)
    return isinstance(lower, int) and lower == 0


def _compute_zero_inflated_log_prob(base: Any, gate: jax.Array, value: ArrayLike) -> jax.Array:
    """NumPyro's own formula takes the support to be the base's, and so assumes that the base can draw a zero."""
    inside = base.support(value)
    log_base = jnp.log1p(-gate) + base.log_prob(jnp.where(inside, value, base.support.feasible_like(value)))
    log_base = jnp.where(inside, log_base, -jnp.inf)
    return jnp.where(value == 0, arrays.compute_safe_log(gate + jnp.exp(log_base)), log_base)


def _is_atomic(component: Any) -> bool:
    """Whether a NumPyro distribution's `log_prob` is the log of a probability, and not of a density."""
    return is_any_family(component, "numpyro", "Delta") or bool(getattr(component.support, "is_discrete", False))


def _prioritize_atoms(log_terms: Callable[[Any], jax.Array], atomic: Sequence[bool], value: ArrayLike) -> jax.Array:
    """The log of each component's term in a mixture, along the last axis, with no density added to a probability.

    A value that a discrete component can draw came from one, since a continuous component never hits a given point.
    """
    terms, is_atom = arrays.promote_ranks(log_terms(value), jnp.asarray(atomic))
    on_an_atom = (is_atom & (terms > -jnp.inf)).any(-1, keepdims=True)
    return jnp.where(on_an_atom & ~is_atom, -jnp.inf, terms)


def _compute_spike_and_slab_log_prob(mixture: Any, atomic: Sequence[bool], value: ArrayLike) -> jax.Array:
    def log_terms(value: ArrayLike) -> jax.Array:
        a = jnp.log(mixture._prob_a) + mixture._component_a.log_prob(value)
        b = jnp.log1p(-mixture._prob_a) + mixture._component_b.log_prob(value)
        return jnp.stack([a, b], -1)

    return jax.nn.logsumexp(_prioritize_atoms(log_terms, atomic, value), -1)
