"""Random orders of n items."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.checks import as_key
from gradice.distributions import arrays
from gradice.distributions.structured.selection import Selection


class Ranking(Selection):
    """The Plackett–Luce distribution. A sample holds the indices of the first `size` items, best first.

    Each rank goes to one of the items that are left, with a probability in proportion to exp(logit). So

        log p = Σᵢ (the logit of the item at rank i − logsumexp of the logits of the items not yet ranked)

    It has `sample`, `log_prob` and `mode`. Its mean, entropy and KL divergence have no closed form.

    Args:
        logits: One for each item, `(*batch_shape, n)`. −inf marks padding, for lists of unequal length. Padding takes
            the ranks that are left after all the real items, in the order of its indices.
        size: The number of ranks, from 0 to n. By default it is n.
    """

    def __init__(self, *positional: Any, logits: ArrayLike | None = None, size: int | None = None) -> None:
        super().__init__(positional, logits, size)

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws integers of shape `(*shape, *batch_shape, size)`, by sorting the logits plus Gumbel noise."""
        logits = self._shift_logits()
        noise = arrays.sample_gumbel(as_key(key), (*arrays.as_shape(shape), *logits.shape), logits.dtype)
        return self._select_top(jnp.add(*arrays.promote_ranks(logits, noise)))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-probability of each ranking in `value`. One that repeats an item or misplaces padding has −inf."""
        value = self._as_value(value)
        index = value.astype(int)
        is_item = jnp.equal(*arrays.promote_arrays(index, value)) & (index >= 0) & (index < self._item_count)
        logits = jnp.broadcast_to(self._shift_logits(), (*index.shape[:-1], self._item_count))
        log_prob = _compute_log_prob(logits, jnp.where(is_item, index, 0))
        return jnp.where(is_item.all(-1), log_prob, -jnp.inf)

    @property
    def mode(self) -> jax.Array:
        """The items in the order of their logits, highest first. A tie goes to the earlier item."""
        return self._select_top(self._parameter)

    def _select_top(self, scores: jax.Array) -> jax.Array:
        """The first `size` items by score. Ties, as among padding, stay in the order of their indices."""
        return jax.lax.top_k(jnp.where(scores == 0, 0, scores), self.size)[1].astype(int)  # top_k puts 0 above −0

    def _shift_logits(self) -> jax.Array:
        """The logits less their maximum, so that noise is not lost in rounding."""
        highest = jax.lax.stop_gradient(self.logits).max(-1, keepdims=True)
        return self.logits - jnp.where(highest == -jnp.inf, 0, highest)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch_shape, self.size), jax.dtypes.canonicalize_dtype(int))

    def _count_outcomes(self) -> int:
        return math.perm(self._item_count, self.size)

    def _list_outcomes(self) -> np.ndarray:
        return np.array(list(itertools.permutations(range(self._item_count), self.size)), int)

    def _faults(self) -> dict[str, jax.Array]:
        return super()._faults() | {"its logits hold +inf": (self._parameter == jnp.inf).any()}


@jax.jit
def _compute_log_prob(logits: jax.Array, index: jax.Array) -> jax.Array:
    """The log-probability of the ranking `index`, `(*batch, size)`, given logits `(*batch, n)` that are at most 0."""
    size, padding = index.shape[-1], logits == -jnp.inf
    unranked = jnp.put_along_axis(jnp.ones_like(padding), index, False, -1, inplace=False)
    # A substitute for −inf, whose exponential is zero all the same, and whose differences and derivatives are not NaN.
    min_logit = float(jnp.finfo(logits.dtype).min)
    finite = jnp.where(padding, min_logit, logits)
    ranked = jnp.take_along_axis(finite, index, -1)

    def add_item(rest: jax.Array, logit: jax.Array) -> tuple[jax.Array, jax.Array]:
        rest = _compute_logsumexp(jnp.stack([rest, logit], -1))
        return rest, logit - rest

    last = _compute_logsumexp(jnp.where(unranked, finite, min_logit))
    terms = jnp.moveaxis(jax.lax.scan(add_item, last, jnp.moveaxis(ranked, -1, 0), reverse=True)[1], 0, -1)

    # Each item of padding has one rank that it may take: after the real items and the earlier padding.
    expected_rank = (~padding).sum(-1, keepdims=True) + jnp.cumsum(padding, -1) - 1
    is_padding, expected_rank = (jnp.take_along_axis(x, index, -1) for x in (padding, expected_rank))
    in_order = ~is_padding | (expected_rank == jax.lax.broadcast_to_rank(jnp.arange(size), index.ndim))
    possible = in_order.all(-1) & ((~unranked).sum(-1) == size)
    return jnp.where(possible, jnp.where(is_padding, 0, terms).sum(-1), -jnp.inf)


def _compute_logsumexp(x: jax.Array) -> jax.Array:
    """Over the last axis. `jnp.logaddexp` needs a custom derivative at ties, which JAX 0.11.2 loses in a scan."""
    highest = jax.lax.stop_gradient(x).max(-1)
    return highest + jnp.log(jnp.exp(x - highest[..., None]).sum(-1))
