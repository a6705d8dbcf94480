"""What `Subset` and `Ranking` share: each selects `size` of n items, and has too many outcomes to list in general."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import widen
from gradice.core.checks import as_count, as_floats, as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_brief
from gradice.distributions import arrays
from gradice.distributions.base import Distribution

MAX_OUTCOME_ENTRIES = 2**25  # the outcomes times the items, beyond which the outcomes are not listed


class Selection(Distribution):
    """A distribution over the ways to select `size` of n items, each of which has a logit."""

    def __init__(self, positional: tuple[Any, ...], logits: Any, size: Any) -> None:
        name = type(self).__name__
        if positional or logits is None:
            raise ArgumentError(f"{name} takes keywords: write {name}(logits=..., size=...).")
        self._parameter = as_floats(logits, f"{name}'s logits")
        if self._parameter.shape[-1:] in ((), (0,)):
            raise ArgumentError(f"{name} needs a last axis of one or more items, not shape {self._parameter.shape}.")
        self.size = self._item_count if size is None else as_count(size, f"{name}'s size", minimum=0)
        if self.size > self._item_count:
            raise ArgumentError(f"{name}'s size is {size}, but its logits have only {self._item_count} items.")

    @property
    def logits(self) -> jax.Array:
        """The logits as they were given, `(*batch_shape, n)`, in float32 at least."""
        return widen(self._parameter)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the logits, less its last axis."""
        return self._parameter.shape[:-1]

    @property
    def outcomes(self) -> jax.Array | None:
        """Every value that one member of the batch can take, or `None` if they are too many to hold in memory."""
        return None if self._listed_outcomes() is None else jnp.asarray(self._list_outcomes(), self._like().dtype)

    @property
    def _item_count(self) -> int:
        return self._parameter.shape[-1]

    def _count_outcomes(self) -> int:
        """The number of outcomes, however large."""
        raise NotImplementedError

    def _list_outcomes(self) -> np.ndarray:
        """All the outcomes, in lexicographic order of the items that they select."""
        raise NotImplementedError

    def _listed_outcomes(self) -> int | None:
        return count if (count := self._count_outcomes()) * self._item_count <= MAX_OUTCOME_ENTRIES else None

    def _has_same_outcomes(self, other: Distribution) -> bool:
        """Whether `other` has the same outcomes."""
        alike = isinstance(other, Selection) and (isinstance(other, type(self)) or isinstance(self, type(other)))
        return alike and (other._item_count, other.size) == (self._item_count, self.size)  # type: ignore[attr-defined]

    def _as_value(self, value: Any) -> jax.Array:
        """The argument of `log_prob`, checked and broadcast against the batch."""
        what, (length,) = f"{type(self).__name__}.log_prob", self.event_shape
        value = as_real(value, f"The value of {what}")
        if value.shape[-1:] != (length,):
            raise ArgumentError(f"{what} needs a last axis of {length}, as a sample has, not shape {value.shape}.")
        batch = arrays.find_common_shape(f"The value and the batch of {what}", value.shape[:-1], self.batch_shape)
        return jnp.broadcast_to(value, (*batch, length))

    def _faults(self) -> dict[str, jax.Array]:
        return {"its logits hold NaN": jnp.isnan(self._parameter).any()}

    def _parameter_names(self) -> list[str]:
        return ["logits"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(logits={format_brief(self._parameter)}, size={self.size})"
