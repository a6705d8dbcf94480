"""The decoders that `gradice tune` trains."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradice.lm.adapters import LoRA, lora
from gradice.lm.transformer import Transformer
from gradice.variables.objects.children import Borrowed
from gradice.variables.objects.module import Module


class FullPolicy(Module):
    """A trainable float32 copy of every weight. In bfloat16, most updates would be rounded away.

    Args:
        model: The initial weights.
        dtype: The dtype of the matrix products, and of the frozen `base`.
    """

    def __init__(self, model: Transformer, dtype: DTypeLike) -> None:
        self.model = _cast_weights(model, jnp.float32)
        self._base = Borrowed([_cast_weights(model, dtype)])

    @property
    def base(self) -> Transformer:
        return self._base[0]


type TunedPolicy = LoRA | FullPolicy


def build_policy(model: Transformer, rank: int, dtype: DTypeLike, seed: int) -> TunedPolicy:
    """Returns a policy that computes the same function as `model`. With a `rank` of 0 all weights are trainable."""
    return lora(model, rank, key=jax.random.key(seed)) if rank else FullPolicy(model, dtype)


def build_decoder(policy: TunedPolicy) -> Any:
    if isinstance(policy, LoRA):
        return policy
    return policy.model._map_for_training(lambda weight: weight.astype(policy.base.embedding.dtype))


class TruncationMask:
    """A decoder that stops the gradient of each completion that has no stop token before its last token.

    The completion's reward still counts in the baseline of the others, as in TRL. Scoring passes a decoder every token
    but the last, so the caller samples one more token than a completion may have.
    """

    def __init__(self, decoder: Any, stop_tokens: Sequence[int]) -> None:
        self._decoder, self._stop_tokens = decoder, stop_tokens
        self.start, self.extend = decoder.start, decoder.extend

    def features(self, state: Any, tokens: jax.Array, mask: jax.Array) -> tuple[Any, Any]:
        features, state = self._decoder.features(state, tokens, mask)
        is_finished = contains_stop_token(tokens[1:], self._stop_tokens)  # tokens[0] is the prompt's last
        return (features, jnp.broadcast_to(is_finished, tokens.shape)), state

    def head(self, flagged_features: tuple[jax.Array, jax.Array]) -> jax.Array:
        features, is_finished = flagged_features
        logits = self._decoder.head(features)
        return jnp.where(is_finished[:, None], logits, jax.lax.stop_gradient(logits))


def contains_stop_token(tokens: jax.Array, stop_tokens: Sequence[int]) -> jax.Array:
    return (tokens[:, None] == jnp.array(stop_tokens, tokens.dtype)[None]).any()


def _cast_weights(model: Transformer, dtype: DTypeLike) -> Transformer:
    return jax.tree.map(lambda weight: weight.astype(dtype), model)
