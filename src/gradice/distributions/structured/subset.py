"""Exactly k of n items."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_count, as_key
from gradice.core.errors import ArgumentError
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.structured.bernoulli_counts import center_logits, compute_count_probs, sample_given_count
from gradice.distributions.structured.selection import Selection


class Subset(Selection):
    """Exactly `size` of n items. A sample holds 1.0 for those and 0.0 for the rest, in the logits' shape and dtype.

        p(z) ∝ exp(logits · z)

    This is the distribution of independent Bernoulli variables with these logits, given that they sum to `size`. Every
    method is exact, and takes O(n · size) work. Taking the top k of logits + Gumbel noise draws from another
    distribution, which is that of `gd.Ranking`.

    Args:
        logits: One for each item, `(*batch_shape, n)`. −inf forbids an item, and +inf makes it certain.
        size: The number of items to select, from 0 to n.
    """

    def __init__(self, *positional: Any, logits: ArrayLike | None = None, size: int | None = None) -> None:
        super().__init__(positional, logits, size)
        as_count(size, "Subset's size", minimum=0)  # it has no default

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws zeros and ones of shape `(*shape, *batch_shape, n)`."""
        p_one, p_zero = self._compute_probs()
        noise = arrays.sample_uniform(as_key(key), (*arrays.as_shape(shape), *p_one.shape), p_one.dtype)
        return sample_given_count(p_one, p_zero, self.size, noise).astype(self._parameter.dtype)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-probability of each subset in `value`. Anything but `size` ones among zeros has −inf."""
        value, bernoulli = widen(self._as_value(value)), self._make_bernoulli()
        binary = (value == 0) | (value == 1)
        is_subset = binary.all(-1) & (value.sum(-1) == self.size)
        unnormalized = bernoulli.log_prob(jnp.where(binary, value, 0)).sum(-1)
        log_prob = jnp.subtract(*arrays.promote_arrays(unnormalized, self._compute_log_normalizer()))
        return jnp.where(is_subset, log_prob, jnp.where(jnp.isnan(value).any(-1), jnp.nan, -jnp.inf))

    def entropy(self) -> jax.Array:
        """The entropy in nats, of shape `batch_shape`."""
        return -self._compute_expected_log_prob(*self._compute_marginals())

    def kl(self, other: Distribution) -> jax.Array:
        """KL(self ‖ other) in nats for another `Subset` of the same size and items, of shape `batch_shape`."""
        other = arrays.check_same_family(self, other, Subset)
        if not self._has_same_outcomes(other):
            raise ArgumentError(
                f"kl needs the same subsets on both sides, not {self.size} of {self._item_count} items and "
                f"{other.size} of {other._item_count}."
            )
        marginals = self._compute_marginals()
        return jnp.subtract(
            *arrays.promote_arrays(
                self._compute_expected_log_prob(*marginals), other._compute_expected_log_prob(*marginals)
            )
        )

    @property
    def mean(self) -> jax.Array:
        """The probability that each item is selected, with a sample's shape and dtype. It sums to `size`."""
        return self._compute_marginals()[0].astype(self._parameter.dtype)

    @property
    def mode(self) -> jax.Array:
        """1.0 for the `size` items with the highest logits. A tie goes to the earlier item."""
        ranks = jnp.argsort(jnp.argsort(-self._parameter, -1), -1)
        return (ranks < self.size).astype(self._parameter.dtype)

    def _make_bernoulli(self) -> Bernoulli:
        """Bernoulli variables that have this distribution given that they sum to `size`, which is a likely sum."""
        return Bernoulli(logits=center_logits(self.logits, self.size))

    def _compute_probs(self) -> tuple[jax.Array, jax.Array]:
        """Each Bernoulli variable's probabilities of 1 and of 0."""
        (p_zero, _), (p_one, _) = self._make_bernoulli()._compute_outcome_terms()
        return p_one, p_zero

    def _compute_normalizer(self, p_one: jax.Array, p_zero: jax.Array) -> jax.Array:
        """The probability that the Bernoulli variables sum to `size`."""
        return compute_count_probs(p_one, p_zero, self.size)[0][..., -1]

    def _compute_log_normalizer(self) -> jax.Array:
        return arrays.compute_safe_log(self._compute_normalizer(*self._compute_probs()))

    def _compute_marginals(self) -> tuple[jax.Array, jax.Array]:
        """The probabilities that each item is selected, and that it is left out."""
        p_one, p_zero = self._compute_probs()
        # The normalizer is linear in each variable's two probabilities, so its gradient splits it by outcome.
        gradient_one, gradient_zero = jax.grad(lambda *probs: self._compute_normalizer(*probs).sum(), (0, 1))(
            p_one, p_zero
        )
        selected, left_out = p_one * gradient_one, p_zero * gradient_zero
        return selected / (selected + left_out), left_out / (selected + left_out)

    def _compute_expected_log_prob(self, selected: jax.Array, left_out: jax.Array) -> jax.Array:
        """E[log p(z)] for random subsets z with these marginals. They are enough, since log p is linear in z."""
        (_, log_zero), (_, log_one) = self._make_bernoulli()._compute_outcome_terms()
        unnormalized = (arrays.multiply_log(selected, log_one) + arrays.multiply_log(left_out, log_zero)).sum(-1)
        return jnp.subtract(*arrays.promote_arrays(unnormalized, self._compute_log_normalizer()))

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._parameter.shape, self._parameter.dtype)

    def _count_outcomes(self) -> int:
        return math.comb(self._item_count, self.size)

    def _list_outcomes(self) -> np.ndarray:
        members = np.array(list(itertools.combinations(range(self._item_count), self.size)), int)
        table = np.zeros((len(members), self._item_count), bool)
        np.put_along_axis(table, members, True, -1)
        return table

    def _faults(self) -> dict[str, jax.Array]:
        allowed, certain = (self._parameter != -jnp.inf).sum(-1), (self._parameter == jnp.inf).sum(-1)
        return super()._faults() | {
            "fewer of its logits are above -inf than its size, so no subset is possible": (allowed < self.size).any(),
            "more of its logits are +inf than its size, so no subset is possible": (certain > self.size).any(),
        }
