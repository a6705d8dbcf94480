"""The Llama family: rotary positions, RMS normalisation, grouped queries and a gated MLP.

families.py lists how its members differ. The class attributes here are Llama's values, which earlier pickles lack.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradice.lm.families import FamilyTraits, get_traits, list_rope_parameters, list_sliding_layers
from gradice.lm.layers import ACTIVATIONS, Dense, RMSNorm
from gradice.lm.rotary import SCALINGS, Rotary, Rotation
from gradice.lm.transformer import AttentionFunction, LayerArguments, Transformer
from gradice.lm.weights import WeightReader
from gradice.variables.objects.module import Module


class LlamaLayer(Module):
    query_key_value: Dense | None = None
    gate_up: Dense | None = None
    attention_output_norm: RMSNorm | None = None
    mlp_output_norm: RMSNorm | None = None
    residual_scale = 1.0

    def __init__(self, config: Any, reader: WeightReader, traits: FamilyTraits) -> None:
        width, inner_width, head_size = config.hidden_size, config.intermediate_size, _get_head_size(config)
        query_width, key_width = config.num_attention_heads * head_size, config.num_key_value_heads * head_size

        def read_dense(name: str, input_size: int, output_size: int, has_bias: bool) -> Dense:
            return Dense(reader, "model.layers.{}." + name, input_size, output_size, bias=has_bias, transposed=True)

        def read_norm(name: str | None, size: int = width) -> RMSNorm | None:
            if name is None:
                return None
            return RMSNorm(reader, "model.layers.{}." + name, size, config.rms_norm_eps, traits.norm_offset)

        read_projection = functools.partial(read_dense, input_size=width, has_bias=traits.has_query_key_value_bias)
        self.attention_norm = read_norm(traits.attention_norms[0])
        if traits.has_fused_projections:
            self.query_key_value = read_projection("self_attn.qkv_proj", output_size=query_width + 2 * key_width)
            self.query_key_widths = query_width, key_width
        else:
            self.query = read_projection("self_attn.q_proj", output_size=query_width)
            self.key = read_projection("self_attn.k_proj", output_size=key_width)
            self.value = read_projection("self_attn.v_proj", output_size=key_width)
        query_size, key_size = (head_size, head_size) if traits.query_key_norm == "head" else (query_width, key_width)
        self.query_norm = read_norm("self_attn.q_norm", query_size) if traits.query_key_norm else None
        self.key_norm = read_norm("self_attn.k_norm", key_size) if traits.query_key_norm else None
        self.output = read_dense("self_attn.o_proj", query_width, width, traits.has_output_bias)
        self.attention_output_norm = read_norm(traits.attention_norms[1])
        self.mlp_norm = read_norm(traits.mlp_norms[0])
        if traits.has_fused_projections:
            self.gate_up = read_dense("mlp.gate_up_proj", width, 2 * inner_width, traits.has_mlp_bias)
        else:
            self.gate = read_dense("mlp.gate_proj", width, inner_width, traits.has_mlp_bias)
            self.up = read_dense("mlp.up_proj", width, inner_width, traits.has_mlp_bias)
        self.down = read_dense("mlp.down_proj", inner_width, width, traits.has_mlp_bias)
        self.mlp_output_norm = read_norm(traits.mlp_norms[1])
        self.head_size, self.activation = head_size, getattr(config, traits.activation_setting)
        self.residual_scale = traits.residual_scale

    def __call__(self, x: jax.Array, attend: AttentionFunction, rotate: Rotation) -> jax.Array:
        queries, keys, values = self._project_heads(_normalize(self.attention_norm, x))
        branch = self.output(attend(rotate(queries), rotate(keys), values))
        x += self.residual_scale * _normalize(self.attention_output_norm, branch)
        branch = self._apply_mlp(_normalize(self.mlp_norm, x))
        return x + self.residual_scale * _normalize(self.mlp_output_norm, branch)

    def _project_heads(self, x: jax.Array) -> list[jax.Array]:
        """Returns the queries, keys and values, each of shape `(tokens, heads, size)`."""
        if self.query_key_value is None:
            queries, keys, values = self.query(x), self.key(x), self.value(x)
        else:
            queries, keys, values = jnp.split(self.query_key_value(x), np.cumsum(self.query_key_widths), -1)
        projections = _normalize(self.query_norm, queries), _normalize(self.key_norm, keys), values
        return [projection.reshape(len(x), -1, self.head_size) for projection in projections]

    def _apply_mlp(self, x: jax.Array) -> jax.Array:
        gate, up = (self.gate(x), self.up(x)) if self.gate_up is None else jnp.split(self.gate_up(x), 2, -1)
        return self.down(ACTIVATIONS[self.activation](gate) * up)


class Llama(Transformer):
    _supported_settings: ClassVar = {
        "hidden_act": ACTIVATIONS,
        "hidden_activation": ACTIVATIONS,
        "attn_logit_softcapping": [None],
        "partial_rotary_factor": [1],
        "rope_interleaved": [False],
        "rope_type": SCALINGS,
        "use_bidirectional_attention": [False],
    }

    _embedding_scale = 1.0
    _layer_rotaries: tuple[Rotary, ...] = ()  # empty if every layer uses `_rotary`

    def __init__(self, config: Any, reader: WeightReader) -> None:
        traits, head_size = get_traits(config), _get_head_size(config)
        super().__init__(config, reader, "model.embed_tokens.weight", config.num_key_value_heads, head_size)
        self.layers = LlamaLayer(config, reader, traits)
        self.norm = RMSNorm(reader, "model.norm", config.hidden_size, config.rms_norm_eps, traits.norm_offset)
        self._embedding_scale, self._attention_scale = traits.embedding_scale, traits.attention_scale
        self._logit_scale, self._logit_cap = traits.logit_scale, traits.logit_cap
        if traits.has_sliding_window and any(sliding_layers := list_sliding_layers(config)):
            self._window_size, self._sliding_layers = config.sliding_window, sliding_layers

        rotaries = [
            Rotary.from_settings(settings, head_size, config.max_position_embeddings)
            for settings in list_rope_parameters(config)
        ]
        self._rotary = rotaries[0]
        if traits.rotated_layers:
            identity = Rotary((0.0,) * len(self._rotary.frequencies), 1.0)
            rotaries = [rotary if traits.rotated_layers[i] else identity for i, rotary in enumerate(rotaries)]
        if set(rotaries) != {self._rotary}:
            self._layer_rotaries = tuple(rotaries)

    def _encode_positions(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, LayerArguments]:
        distinct = list(dict.fromkeys(self._layer_rotaries or [self._rotary]))
        rotations = [rotary.compute_rotation(positions) for rotary in distinct]

        def select_rotation(layer_index: jax.Array) -> tuple[Rotation]:
            if len(rotations) == 1:
                return (rotations[0],)
            index = jnp.array([distinct.index(rotary) for rotary in self._layer_rotaries])[layer_index]
            return (jax.tree.map(lambda *tables: jnp.stack(tables)[index], *rotations),)

        return x * self._embedding_scale, select_rotation


def _get_head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _normalize(norm: RMSNorm | None, x: jax.Array) -> jax.Array:
    """Applies `norm`, if there is one, to each group of as many features as it has scales."""
    return x if norm is None else norm(x.reshape(-1, norm.scale.shape[-1])).reshape(x.shape)
