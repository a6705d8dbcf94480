"""Decoders for `gd.generate`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.nn.linear import Embed, Linear
from gradice.nn.parameters import as_features, split_key
from gradice.nn.recurrent import GRUCell
from gradice.variables.objects.module import Module


class GRUDecoder(Module):
    """A small recurrent decoder, which may be conditioned on a vector. Its methods see one example.

        speaker = gd.nn.GRUDecoder(vocabulary=10, features=32, condition_features=4)
        y = gd.generate("message", speaker.given(x), start, 6, stop=0)

    Args:
        vocabulary: The number of different tokens.
        features: The length of a token's embedding, and of the hidden state.
        condition_features: The length of the vector that `given` takes. With 0, the module is itself a decoder.
        dtype: The dtype of the variables.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        embed: The `Embed` of the tokens.
        cell: The `GRUCell`. At each step it reads a token's embedding, followed by the condition.
        head: The `Linear` from the hidden state to the logits.
    """

    def __init__(
        self,
        vocabulary: int,
        features: int,
        condition_features: int = 0,
        *,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        vocabulary, features = as_count(vocabulary, "vocabulary"), as_count(features, "features")
        self.condition_features = as_count(condition_features, "condition_features", minimum=0)
        keys = split_key(key, 3)
        self.embed = Embed(vocabulary, features, dtype=dtype, key=keys[0])
        self.cell = GRUCell(features + self.condition_features, features, dtype=dtype, key=keys[1])
        self.head = Linear(features, vocabulary, dtype=dtype, key=keys[2])

    def given(self, condition: ArrayLike) -> "_ConditionedDecoder":
        """The decoder that sees `condition`, a vector of `condition_features` numbers, at every step."""
        condition = as_features(self, condition, self.condition_features, what="a condition")
        if condition.ndim != 1:
            raise ArgumentError(f"GRUDecoder.given takes one example's vector, not the shape {condition.shape}.")
        return _ConditionedDecoder(self, condition.astype(self.embed.weight.dtype))

    def start(self, capacity: int) -> jax.Array:
        """The hidden state before any token, which is zeros."""
        return self._bind_empty_condition().start(capacity)

    def extend(self, state: jax.Array, tokens: ArrayLike, mask: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Reads `tokens`, `(n,)`, where `mask` is true. Returns logits `(n, vocabulary)`, and the new hidden state."""
        return self._bind_empty_condition().extend(state, tokens, mask)

    def features(self, state: jax.Array, tokens: ArrayLike, mask: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """As `extend`, with the hidden state after each token in place of the logits."""
        return self._bind_empty_condition().features(state, tokens, mask)

    def _bind_empty_condition(self) -> "_ConditionedDecoder":
        if self.condition_features:
            raise ArgumentError(
                f"This GRUDecoder is conditioned on {self.condition_features} numbers. Use its given(vector)."
            )
        return self.given(jnp.zeros(0))


class _ConditionedDecoder:
    """A `GRUDecoder` and its condition, as a decoder."""

    def __init__(self, layers: GRUDecoder, condition: jax.Array) -> None:
        self._layers, self._condition, self.head = layers, condition, layers.head

    def start(self, capacity: int) -> jax.Array:
        return jnp.zeros(self._layers.cell.hidden_features, self._condition.dtype)

    def extend(self, state: jax.Array, tokens: ArrayLike, mask: ArrayLike) -> tuple[jax.Array, jax.Array]:
        features, state = self.features(state, tokens, mask)
        return self.head(features), state

    def features(self, state: jax.Array, tokens: ArrayLike, mask: ArrayLike) -> tuple[jax.Array, jax.Array]:
        def step(hidden: jax.Array, column: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            embedding, is_active = column
            hidden = jnp.where(
                is_active, self._layers.cell(jnp.concatenate([embedding, self._condition]), hidden), hidden
            )
            return hidden, hidden

        mask = jnp.asarray(mask, bool)
        state, features = jax.lax.scan(step, state, (self._layers.embed(jnp.where(mask, tokens, 0)), mask))
        return features, state
