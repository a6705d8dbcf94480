"""The neighbors of a `Subset`'s draw, for `Flip`. The manual's page on Flip derives their rates."""

import jax
import jax.numpy as jnp

from gradice.core.primitives.derivatives import infinitesimal
from gradice.distributions.structured.bernoulli_counts import compute_leave_one_out_count_probs
from gradice.distributions.structured.subset import Subset
from gradice.estimators.neighbors import Neighbours


class Swaps(Neighbours):
    """A selected item i may leave, and an unselected item j replace it.

    Let z′ be a second, independent sample, and m the number of items that it has and z lacks. The rate of the swap is

        ½ E[ (i is not in z′) · (j is in z′) / m ]

    That expectation is computed exactly, in O(nk²) work for k of n items.
    """

    sloped = True

    def __init__(self, distribution: Subset, value: jax.Array) -> None:
        self._size, self._dtype = distribution.size, distribution.logits.dtype
        self._order = jnp.argsort(-value, -1)  # the selected items, and then the others
        self._only_outcome = self._size in (0, value.shape[-1])
        if self._only_outcome:  # it has no swap, and the engine needs one to pick from
            super().__init__(value, jnp.zeros(1, self._dtype), jnp.zeros(1, self._dtype))
        else:
            rates = self._compute_rates(jax.lax.stop_gradient(distribution))
            super().__init__(value, rates, self.along(infinitesimal(distribution.logits)))

    def at(self, picked: jax.Array) -> jax.Array:
        if self._only_outcome:
            return self.value
        *batch, items = self.value.shape
        picked = picked.reshape(*batch, self._size, items - self._size)
        moved = jnp.concatenate([picked.any(-1), picked.any(-2)], -1)
        moved = jnp.put_along_axis(jnp.zeros_like(moved), self._order, moved, -1, inplace=False)
        return jnp.where(moved, 1 - self.value, self.value)

    def along(self, slope: jax.Array) -> jax.Array:
        if self._only_outcome:
            return jnp.zeros(1, self._dtype)
        selected, others = self._split(slope.astype(self._dtype))
        return (others[..., None, :] - selected[..., None]).ravel()

    def _split(self, x: jax.Array) -> list[jax.Array]:
        """The entries of the selected items, and those of the others."""
        return jnp.split(jnp.take_along_axis(x, self._order, -1), [self._size], -1)

    def _compute_rates(self, distribution: Subset) -> jax.Array:
        """`(*batch, k, n − k)`. z′ is independent Bernoulli variables, conditioned on their sum."""
        probs_of_one, probs_of_zero = distribution._compute_probs()
        (stays, enters), (leaves, stays_out) = self._split(probs_of_one), self._split(probs_of_zero)
        most = min(leaves.shape[-1], enters.shape[-1])
        # For m from 1 to `most`, the probability that this item changes sides, and m − 1 more of its kind do too.
        leaving = leaves[..., None] * compute_leave_one_out_count_probs(leaves, stays, most - 1)
        entering = enters[..., None] * compute_leave_one_out_count_probs(enters, stays_out, most - 1)
        shares = 0.5 / jnp.arange(1, most + 1, dtype=self._dtype)
        joint = jnp.einsum("...im,m,...jm->...ij", leaving, shares, entering, precision="highest")
        return joint / distribution._compute_normalizer(probs_of_one, probs_of_zero)[..., None, None]
