"""The base class of every architecture: the embeddings, the loop over layers, and the output projection."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_count, as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_type
from gradice.lm.attention import KeyValueBlock, KeyValueCache, SlidingWindow, compute_attention
from gradice.lm.files import SmallFiles
from gradice.lm.layers import RMSNorm, contract, gather_vectors
from gradice.lm.weights import WeightReader
from gradice.variables.objects.module import Module

# From queries, keys and values of shape (tokens, heads, size) to the result, (tokens, heads × size).
AttentionFunction = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
# From a layer's index to its additional arguments.
LayerArguments = Callable[[jax.Array], tuple[Any, ...]]


class Transformer(Module):
    """A pretrained language model, as `lm.load` returns it. It is a decoder for `gd.generate`, and has no dropout.

    Attributes:
        layers: One module whose weights have a leading axis of layers. The model loops over that axis, so compiling
            takes no longer for a deep model than for a shallow one.
        context: The maximum sequence length.
        stop_tokens: The tokens with which the model ends a text, for the `stop` of `gd.generate`.
        recompute: Whether the backward pass computes each layer again, to save the memory of its activations.
    """

    # For each setting of the configuration that changes the function, the values that are implemented.
    _supported_settings: ClassVar[Mapping[str, Collection[Any]]]

    layers: Any
    norm: RMSNorm
    context: int
    stop_tokens: tuple[int, ...]
    recompute: bool
    _files: SmallFiles
    _attention_scale: float | None = None
    _is_backpropagated = False  # whether this is a policy's copy, whose head needs a bfloat16 backward pass
    _logit_scale = 1.0
    _logit_cap: float | None = None
    _window_size: int | None = None
    _sliding_layers: tuple[bool, ...] = ()

    def __init__(self, config: Any, reader: WeightReader, embedding: str, head_count: int, head_size: int) -> None:
        # A token's vector is a column, because XLA's CPU backend multiplies by the transpose five times slower.
        shape = config.hidden_size, config.vocab_size
        if config.tie_word_embeddings and embedding not in reader and "lm_head.weight" in reader:
            reader.rename_tensor("lm_head.weight", embedding)  # a file may store a tied matrix under either name
        self.embedding = self.unembedding = reader.read_weight(embedding, *shape, transposed=True)
        if not config.tie_word_embeddings or "lm_head.weight" in reader:
            head = reader.read_weight("lm_head.weight", *shape, transposed=True)
            # Some files store a tied matrix twice. Like transformers, we keep both if they differ.
            if not (config.tie_word_embeddings and jnp.array_equal(head.value, self.embedding.value)):
                self.unembedding = head
        self._cache_shape = config.num_hidden_layers, head_count, head_size

    def __call__(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """Returns the float32 logits of the token after each of `tokens`, from shape `(n,)` to `(n, vocabulary)`."""
        tokens, mask = _validate_tokens(tokens, mask)
        return self.extend(self.start(len(tokens)), tokens, mask)[0]

    def start(self, capacity: int) -> Any:
        """Returns an empty state, with capacity for `capacity` tokens, padding included."""
        if as_count(capacity, "capacity") > self.context:
            raise ArgumentError(
                f"A capacity of {capacity:,} exceeds the model's context of {self.context:,} tokens. Shorten the "
                "prompt, its padding or the completion."
            )
        layer_count, head_count, head_size = self._cache_shape
        return KeyValueCache.allocate(layer_count, head_count, capacity, head_size, self.embedding.dtype)

    def extend(self, state: Any, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, Any]:
        """Reads `tokens`, except those where `mask` is false, and returns their logits and the new state.

        The state keeps its structure when it reads one token, so it can be the carry of a loop that does so.
        """
        features, state = self.features(state, tokens, mask)
        return self.head(features), state

    def features(self, state: Any, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, Any]:
        """As `extend`, but it stops before `head`, and returns vectors of the model's width."""
        tokens, mask = _validate_tokens(tokens, mask)
        if len(tokens) > state.buffer_capacity:
            raise ArgumentError(
                f"The state has capacity for {state.buffer_capacity} more tokens, not {len(tokens)}. Pass a larger "
                "capacity to `start`."
            )
        cache = state.reserve_capacity(len(tokens))
        cached_count = sum((block.positions >= 0).sum(dtype=jnp.int32) for block in cache.all_blocks)
        positions = jnp.where(mask, cached_count + jnp.cumsum(mask, dtype=jnp.int32) - 1, -1)
        embeddings = gather_vectors(self.embedding.value, jnp.where(mask, tokens, 0), axis=1)
        x, get_layer_arguments = self._encode_positions(embeddings, jnp.maximum(positions, 0))
        dtype = self.embedding.dtype

        def apply_layer(x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            index, layer, cached_entries = inputs
            entries: list[jax.Array] = []

            def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
                entries.extend(array.swapaxes(0, 1).astype(dtype) for array in (keys, values))
                pairs = zip(cached_entries, cache.all_blocks, strict=True)
                blocks = [KeyValueBlock(k, v, block.positions) for (k, v), block in pairs]
                blocks.append(KeyValueBlock(entries[0], entries[1], positions))
                return compute_attention(queries, blocks, self._attention_scale, self._get_window(index))

            return layer(x, attend, *get_layer_arguments(index)), entries

        body = jax.checkpoint(apply_layer, prevent_cse=False) if self.recompute else apply_layer
        cached_entries = [(block.keys, block.values) for block in cache.all_blocks]
        x, (keys, values) = jax.lax.scan(body, x, (jnp.arange(self._cache_shape[0]), self.layers, cached_entries))
        cache = cache.append_block(KeyValueBlock(keys, values, positions))
        has_overflowed = cache.buffer_length > cache.buffer_capacity  # JAX would silently overwrite the last entry
        return jnp.where(has_overflowed, jnp.nan, self.norm(x)), cache

    def head(self, features: jax.Array) -> jax.Array:
        """Returns the logits for `features`, from shape `(n, width)` to `(n, vocabulary)`, in float32."""
        matrix = self.unembedding.value  # the result is float32, since bfloat16 would round a logit of 20 by 0.06
        if self._is_backpropagated:
            logits = contract("...i,io->...o", features, matrix)
        else:  # the low-rank rewrite of `gd.perturb` does not enter the custom derivative of `contract`
            logits = jnp.matmul(features.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)
        logits *= self._logit_scale
        return logits if self._logit_cap is None else self._logit_cap * jnp.tanh(logits / self._logit_cap)

    def _map_for_training(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """Returns a copy to backpropagate through, with `function` applied to each weight."""
        model = jax.tree.map(function, self)
        model._is_backpropagated = True
        return model

    def _get_window(self, layer_index: jax.Array) -> SlidingWindow | None:
        if self._window_size is None:
            return None
        return SlidingWindow(self._window_size, jnp.array(self._sliding_layers)[layer_index])

    def _encode_positions(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, LayerArguments]:
        """Returns the first layer's input for the embeddings `x`, and each layer's additional arguments."""
        raise NotImplementedError


def _validate_tokens(tokens: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    tokens = as_real(tokens, "tokens")
    if tokens.ndim != 1 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ArgumentError(
            f"A language model reads one sequence of integers, of shape (n,), not {format_type(tokens)}. For a batch, "
            "use gd.plate or gd.vmap."
        )
    mask = jnp.ones(tokens.shape, bool) if mask is None else as_real(mask, "mask").astype(bool)
    if mask.shape != tokens.shape:
        raise ArgumentError(f"mask must have the shape of the tokens, {tokens.shape}, not {mask.shape}.")
    return tokens, mask
