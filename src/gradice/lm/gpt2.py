"""GPT-2: learnt positions, layer normalisation, and a bias in every product."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradice.lm.layers import ACTIVATIONS, Dense, PretrainedLayerNorm, gather_vectors
from gradice.lm.transformer import AttentionFunction, LayerArguments, Transformer
from gradice.lm.weights import WeightReader
from gradice.variables.objects.module import Module


class GPT2Layer(Module):
    def __init__(self, config: Any, reader: WeightReader) -> None:
        width, inner_width, name = config.n_embd, config.n_inner or 4 * config.n_embd, "transformer.h.{}"
        read_dense = functools.partial(Dense, reader, bias=True, transposed=False)
        self.attention_norm = PretrainedLayerNorm(reader, f"{name}.ln_1", width, config.layer_norm_epsilon)
        self.query_key_value = read_dense(f"{name}.attn.c_attn", width, 3 * width)
        self.output = read_dense(f"{name}.attn.c_proj", width, width)
        self.mlp_norm = PretrainedLayerNorm(reader, f"{name}.ln_2", width, config.layer_norm_epsilon)
        self.up = read_dense(f"{name}.mlp.c_fc", width, inner_width)
        self.down = read_dense(f"{name}.mlp.c_proj", inner_width, width)
        self.heads, self.activation = config.n_head, config.activation_function

    def __call__(self, x: jax.Array, attend: AttentionFunction) -> jax.Array:
        projected = self.query_key_value(self.attention_norm(x)).reshape(len(x), 3, self.heads, -1)
        x += self.output(attend(*jnp.unstack(projected, axis=1)))
        return x + self.down(ACTIVATIONS[self.activation](self.up(self.mlp_norm(x))))


class GPT2(Transformer):
    _supported_settings: ClassVar = {
        "activation_function": ACTIVATIONS,
        "add_cross_attention": [False],
        "scale_attn_by_inverse_layer_idx": [False],
        "scale_attn_weights": [True],
    }

    def __init__(self, config: Any, reader: WeightReader) -> None:
        super().__init__(config, reader, "transformer.wte.weight", config.n_head, config.n_embd // config.n_head)
        self.positions = reader.read_weight("transformer.wpe.weight", config.n_positions, config.n_embd)
        self.layers = GPT2Layer(config, reader)
        self.norm = PretrainedLayerNorm(reader, "transformer.ln_f", config.n_embd, config.layer_norm_epsilon)

    def _encode_positions(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, LayerArguments]:
        return x + gather_vectors(self.positions.value, positions, axis=0), lambda layer_index: ()
