"""Causal attention, and the key-value cache that it reads.

The cache consists of blocks, so that the samples of one prompt share the prompt's block. Several tokens that are
processed at once become an immutable block of their own. Single tokens are written to a buffer. Under `vmap` over
samples only the buffer gets the new axis, where one array for everything would contain k copies of the prompt. The
order of the blocks does not matter, since each token's position is stored with it.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradice.lm.layers import contract

# The fused kernel computes a query for every key. Above this many keys for each real query, a dense mask is cheaper.
_MAX_KEYS_PER_QUERY = 4
_LENGTH_MULTIPLE = 8  # JAX rejects an odd sequence length in the fused kernel's backward pass


class KeyValueBlock(NamedTuple):
    """Keys and values of shape `(layers, heads, tokens, size)`, and each token's position, which is -1 for padding."""

    keys: jax.Array
    values: jax.Array
    positions: jax.Array


class KeyValueCache(NamedTuple):
    """A transformer's state as a decoder. The first `buffer_length` entries of the buffer have been written."""

    blocks: tuple[KeyValueBlock, ...]
    buffer: KeyValueBlock
    buffer_length: jax.Array

    @classmethod
    def allocate(cls, layer_count: int, head_count: int, capacity: int, head_size: int, dtype: Any) -> "KeyValueCache":
        zeros = jnp.zeros((layer_count, head_count, capacity, head_size), dtype)
        return cls((), KeyValueBlock(zeros, zeros, jnp.full(capacity, -1, jnp.int32)), jnp.zeros((), jnp.int32))

    @property
    def buffer_capacity(self) -> int:
        return len(self.buffer.positions)

    @property
    def all_blocks(self) -> tuple[KeyValueBlock, ...]:
        return (*self.blocks, self.buffer) if self.buffer_capacity else self.blocks

    def reserve_capacity(self, token_count: int) -> "KeyValueCache":
        """Shrinks the buffer by `token_count` entries, if that many tokens are to become a block."""
        if token_count == 1:
            return self
        keys, values, positions = self.buffer
        end = self.buffer_capacity - token_count
        return self._replace(buffer=KeyValueBlock(keys[:, :, :end], values[:, :, :end], positions[:end]))

    def append_block(self, block: KeyValueBlock) -> "KeyValueCache":
        if len(block.positions) > 1:
            return self._replace(blocks=(*self.blocks, block))
        buffer = (
            jax.lax.dynamic_update_slice_in_dim(array, update, self.buffer_length, axis)
            for array, update, axis in zip(self.buffer, block, (2, 2, 0), strict=True)
        )
        return KeyValueCache(self.blocks, KeyValueBlock(*buffer), self.buffer_length + 1)


class SlidingWindow(NamedTuple):
    """A token attends to the last `size` positions, including its own, in each layer where `is_active` is true."""

    size: int
    is_active: jax.Array


def compute_attention(
    queries: jax.Array, blocks: Sequence[KeyValueBlock], scale: float | None, window: SlidingWindow | None
) -> jax.Array:
    """Returns one layer's attention, of shape `(tokens, heads × size)`, in float32.

    Args:
        queries: Of shape `(tokens, heads, size)`.
        blocks: Without the layer axis. The last contains the queries' own tokens, and the others earlier tokens.
        scale: The factor on the scores. The default is `size ** -0.5`.
        window: The sliding window, if the model has one.
    """
    query_count, _, head_size = queries.shape
    queries, scale = queries.astype(blocks[-1].keys.dtype), head_size**-0.5 if scale is None else scale
    positions = jnp.concatenate([block.positions for block in blocks])
    kernel = select_fused_kernel(queries.dtype, head_size) if query_count > 1 else None
    if kernel and len(positions) <= _MAX_KEYS_PER_QUERY * query_count:
        keys = jnp.concatenate([block.keys for block in blocks], 1).swapaxes(0, 1)
        values = jnp.concatenate([block.values for block in blocks], 1).swapaxes(0, 1)
        result = _attend_fused(queries, keys, values, positions, scale, window, kernel)
    else:
        result = _attend_blockwise(queries, blocks, _build_mask(positions, query_count, window), scale)
    return result.reshape(query_count, -1).astype(jnp.float32)


@functools.cache
def select_fused_kernel(dtype: Any, head_size: int) -> Literal["cudnn", "xla"] | None:
    """Returns the `implementation` of `jax.nn.dot_product_attention` that is fused on this device, if there is one."""
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return None
    operand = jax.ShapeDtypeStruct((128, 1, head_size), dtype)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    try:
        jax.eval_shape(attend, operand, operand, operand)  # JAX checks the GPU, cuDNN and the head size as it traces
    except (RuntimeError, ValueError):
        return None
    return "cudnn"


def _build_mask(positions: jax.Array, query_count: int, window: SlidingWindow | None) -> jax.Array:
    """Returns which keys each query attends to. The queries are the last `query_count` of `positions`."""
    distances = positions[-query_count:, None] - positions[None]
    mask = (positions[None] >= 0) & (distances >= 0)
    return mask if window is None else mask & (~window.is_active | (distances < window.size))


def _attend_fused(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    scale: float,
    window: SlidingWindow | None,
    kernel: Literal["cudnn", "xla"],
) -> jax.Array:
    """Sorts the tokens by position, with the padding last, so that a causal kernel needs no mask array."""
    key_count, (query_count, head_count, _) = len(keys), queries.shape
    order = jnp.argsort(jnp.where(positions >= 0, positions, key_count))
    # One array gives the three operands the same batch axes under vmap, which the kernel requires.
    operands = jnp.concatenate([jnp.pad(queries, [(key_count - query_count, 0), (0, 0), (0, 0)]), keys, values], 1)

    def attend(operands: jax.Array, window_size: tuple[int, int] | None = None) -> jax.Array:
        query, key, value = jnp.split(operands, [head_count, head_count + keys.shape[1]], 1)
        return jax.nn.dot_product_attention(
            query, key, value, scale=scale, is_causal=True, local_window_size=window_size, implementation=kernel
        )

    operands = operands.at[order].get(unique_indices=True)
    operands = jnp.pad(operands, [(0, -key_count % _LENGTH_MULTIPLE), (0, 0), (0, 0)])
    if window is None or window.size >= key_count:
        result = attend(operands)
    else:
        attend_in_window = functools.partial(attend, window_size=(window.size - 1, 0))
        result = jax.lax.cond(window.is_active, attend_in_window, attend, operands)
    return result.at[jnp.argsort(order)[-query_count:]].get(unique_indices=True)


def _attend_blockwise(queries: jax.Array, blocks: Sequence[KeyValueBlock], mask: jax.Array, scale: float) -> jax.Array:
    """Multiplies by one block at a time. Concatenating them would copy the prompt for each sample and step."""
    head_count, _, head_size = blocks[-1].keys.shape
    groups = queries.reshape(len(queries), head_count, -1, head_size)  # several query heads may share one key head
    scores = jnp.concatenate([contract("qhgd,htd->hqgt", groups, block.keys) for block in blocks], -1) * scale
    weights = jax.nn.softmax(jnp.where(mask[None, :, None], scores, jnp.finfo(scores.dtype).min))
    block_weights = jnp.split(weights, np.cumsum([len(block.positions) for block in blocks[:-1]]), -1)
    terms = (contract("hqgt,htd->hqgd", w, block.values) for w, block in zip(block_weights, blocks, strict=True))
    return functools.reduce(jnp.add, terms).swapaxes(0, 1)
