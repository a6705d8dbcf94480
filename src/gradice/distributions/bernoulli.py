"""The Bernoulli distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_constrained, as_floats, as_key
from gradice.core.text import format_brief
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.boundaries import BoundaryTerm, describe_zero_mass, make_certainty_term


class Bernoulli(Distribution):
    """Independent Bernoulli variables. A sample holds 0.0 and 1.0, in the shape and dtype of the parameter.

    Args:
        logits: The log-odds of a 1, of any shape. ±inf is allowed.
        probs: The probability of a 1, in place of `logits`.
    """

    def __init__(self, *positional: Any, logits: ArrayLike | None = None, probs: ArrayLike | None = None) -> None:
        arrays.check_parameterization("Bernoulli", positional, logits, probs)
        self._from_logits = probs is None
        if probs is None:
            self._parameter = as_floats(logits, "Bernoulli's logits")
        else:
            self._parameter = as_constrained(probs, "Bernoulli's probs", "in [0, 1]", lambda p: (p >= 0) & (p <= 1))

    @property
    def logits(self) -> jax.Array:
        """The log-odds of a 1, of shape `batch_shape`, in float32 at least."""
        x = widen(self._parameter)
        return x if self._from_logits else arrays.compute_safe_log(x) - arrays.compute_safe_log(1 - x)

    @property
    def probs(self) -> jax.Array:
        """The probability of a 1, of shape `batch_shape`, in float32 at least."""
        x = widen(self._parameter)
        return _compute_sigmoid(x) if self._from_logits else x

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws zeros and ones of shape `(*shape, *batch_shape)`."""
        p = self.probs
        u = arrays.sample_uniform(as_key(key), (*arrays.as_shape(shape), *p.shape), p.dtype)
        return jnp.less(*arrays.promote_ranks(u, p)).astype(self._parameter.dtype)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """value · log p + (1 − value) · log(1 − p), elementwise. `value` may lie between 0 and 1."""
        x = widen(self._parameter)
        what = "The value of Bernoulli.log_prob"
        value, penalty = arrays.as_unit_interval(value, what)
        arrays.find_common_shape("The value and the batch of Bernoulli.log_prob", value.shape, x.shape)
        value, x, penalty = arrays.promote_arrays(value, x, penalty)
        if not self._from_logits:
            log_q = jnp.where(x == 1, -jnp.inf, jnp.log1p(-jnp.where(x == 1, 0, x)))
            return (
                arrays.multiply_log(value, arrays.compute_safe_log(x)) + arrays.multiply_log(1 - value, log_q) + penalty
            )
        # Measured from the likelier outcome, nothing cancels in the tails, and the gradient costs one exponential.
        is_one_likelier, odds = _fold_logits(x)
        return arrays.multiply_log(value - is_one_likelier.astype(x.dtype), x) - jnp.log1p(odds) + penalty

    def entropy(self) -> jax.Array:
        """The entropy in nats, of shape `batch_shape`."""
        zero, one = self._compute_outcome_terms()
        return -arrays.multiply_log(*zero) - arrays.multiply_log(*one)

    def kl(self, other: Distribution) -> jax.Array:
        """KL(self ‖ other) in nats for another `Bernoulli`, elementwise."""
        other = arrays.check_same_family(self, other, Bernoulli)
        (zero, one), (other_zero, other_one) = self._compute_outcome_terms(), other._compute_outcome_terms()
        return arrays.compute_relative_entropy(*zero, other_zero[1]) + arrays.compute_relative_entropy(
            *one, other_one[1]
        )

    @property
    def mean(self) -> jax.Array:
        """The probability of a 1, with a sample's shape and dtype."""
        return self.probs.astype(self._parameter.dtype)

    @property
    def mode(self) -> jax.Array:
        """1.0 where a 1 is the likelier, and otherwise 0.0."""
        return (self._parameter > (0 if self._from_logits else 0.5)).astype(self._parameter.dtype)

    @property
    def outcomes(self) -> jax.Array:
        """0.0 and 1.0."""
        return jnp.arange(2, dtype=self._parameter.dtype)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the parameter."""
        return self._parameter.shape

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, self._parameter.dtype)

    def _compute_outcome_terms(self) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
        """The probability and its log, of a 0 and of a 1."""
        x = widen(self._parameter)
        if not self._from_logits:
            return (1 - x, self.log_prob(0)), (x, self.log_prob(1))
        is_one_likelier, odds = _fold_logits(x)
        high, log_high = 1 / (1 + odds), -jnp.log1p(odds)
        low = odds * high
        zero = jnp.where(is_one_likelier, low, high), log_high - jnp.where(is_one_likelier, x, 0)
        one = jnp.where(is_one_likelier, high, low), log_high + jnp.where(is_one_likelier, 0, x)
        return zero, one

    def _outcome_log_probs(self) -> jax.Array:
        return jnp.stack([log_p for _, log_p in self._compute_outcome_terms()], -1)

    def _outcome_probs(self) -> tuple[jax.Array, jax.Array]:
        probs = jnp.stack([p for p, _ in self._compute_outcome_terms()], -1)
        return probs, self._outcome_log_probs() != -jnp.inf if self._from_logits else jnp.ones(probs.shape, bool)

    def _faults(self) -> dict[str, jax.Array]:
        return {f"its {self._parameter_names()[0]} hold NaN": jnp.isnan(self._parameter).any()}

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        if self._from_logits:
            return []
        return [(describe_zero_mass("an entry of its probs is exactly 0 or 1"), make_certainty_term(self._parameter))]

    def _parameter_names(self) -> list[str]:
        return ["logits" if self._from_logits else "probs"]

    def __repr__(self) -> str:
        return f"Bernoulli({self._parameter_names()[0]}={format_brief(self._parameter)})"


def _fold_logits(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether a 1 is the likelier outcome, and the odds exp(−|logits|) of the other.

    Formulas in these two hold on both sides of 0, so their derivatives are right at 0, unlike those through `abs`.
    """
    is_one_likelier = jax.lax.stop_gradient(logits) > 0  # stop_gradient exempts this from discontinuity analysis
    return is_one_likelier, jnp.exp(jnp.where(is_one_likelier, -logits, logits))


def _compute_sigmoid(logits: jax.Array) -> jax.Array:
    """The sigmoid, with derivatives that stay accurate where it rounds to 1."""
    is_one_likelier, odds = _fold_logits(logits)
    return jnp.where(is_one_likelier, 1, odds) / (1 + odds)
