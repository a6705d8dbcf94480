"""How the members of the Llama family differ, by the `model_type` of their configuration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class FamilyTraits:
    """The differences from Llama, whose traits are the defaults.

    Attributes:
        attention_norms: The tensor names of the normalisations before and after attention, or `None` for none.
        mlp_norms: The same for the MLP.
        norm_offset: What is added to the stored scale of each normalisation.
        query_key_norm: Whether queries and keys are normalised for each head, over the whole projection, or not.
        has_query_key_value_bias: Whether those three projections have a bias.
        has_output_bias: Whether the output projection of attention has one.
        has_mlp_bias: Whether the MLP's projections have one.
        has_fused_projections: Whether one matrix gives the queries, keys and values, and one both inputs of the gate.
        activation_setting: The name of the setting that selects the activation.
        has_sliding_window: Whether the architecture applies `sliding_window`.
        has_partial_rotation: Whether it applies `partial_rotary_factor`.
        ignores_auto_map: Whether its official checkpoints name code that transformers has since incorporated.
        embedding_scale: The factor on the embeddings.
        attention_scale: The factor on the attention scores, or `None` for the inverse square root of the head size.
        residual_scale: The factor on each residual branch.
        logit_scale: The factor on the logits.
        logit_cap: The bound c in c · tanh(logits / c), if there is one.
        rotated_layers: For each layer, whether it has rotary positions. `None` means that all have.
    """

    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    norm_offset: float = 0.0
    query_key_norm: Literal["head", "projection"] | None = None
    has_query_key_value_bias: bool = False
    has_output_bias: bool = False
    has_mlp_bias: bool = False
    has_fused_projections: bool = False
    activation_setting: str = "hidden_act"
    has_sliding_window: bool = False
    has_partial_rotation: bool = False
    ignores_auto_map: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    rotated_layers: list[int] | None = None


def _read_attention_bias(config: Any) -> dict[str, Any]:
    return {"has_query_key_value_bias": config.attention_bias, "has_output_bias": config.attention_bias}


FAMILIES: dict[str, Callable[[Any], FamilyTraits]] = {
    "llama": lambda config: FamilyTraits(**_read_attention_bias(config), has_mlp_bias=config.mlp_bias),
    "qwen2": lambda config: FamilyTraits(has_query_key_value_bias=True, has_sliding_window=True),
    "qwen3": lambda config: FamilyTraits(
        **_read_attention_bias(config), query_key_norm="head", has_sliding_window=True
    ),
    "mistral": lambda config: FamilyTraits(has_sliding_window=True),
    "gemma3_text": lambda config: FamilyTraits(
        **_read_attention_bias(config),
        attention_norms=("input_layernorm", "post_attention_layernorm"),
        mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        query_key_norm="head",
        activation_setting="hidden_activation",
        has_sliding_window=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping,
    ),
    "phi3": lambda config: FamilyTraits(
        has_fused_projections=True, has_sliding_window=True, has_partial_rotation=True, ignores_auto_map=True
    ),
    "smollm3": lambda config: FamilyTraits(
        **_read_attention_bias(config),
        has_mlp_bias=config.mlp_bias,
        has_sliding_window=True,
        rotated_layers=config.no_rope_layers,  # despite the name, 1 means that the layer is rotated
    ),
    "olmo2": lambda config: FamilyTraits(
        **_read_attention_bias(config),
        attention_norms=(None, "post_attention_layernorm"),
        mlp_norms=(None, "post_feedforward_layernorm"),
        query_key_norm="projection",
    ),
    "granite": lambda config: FamilyTraits(
        **_read_attention_bias(config),
        has_mlp_bias=config.mlp_bias,
        embedding_scale=config.embedding_multiplier,
        attention_scale=config.attention_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    ),
}


def get_traits(config: Any) -> FamilyTraits:
    """Returns the traits of `config`, which are the defaults for an architecture outside the family."""
    return FAMILIES[config.model_type](config) if config.model_type in FAMILIES else FamilyTraits()


def list_sliding_layers(config: Any) -> tuple[bool, ...]:
    """Returns, for each layer, whether it has a sliding window."""
    if layer_types := getattr(config, "layer_types", None):
        return tuple(layer_type == "sliding_attention" for layer_type in layer_types)
    return (getattr(config, "sliding_window", None) is not None,) * config.num_hidden_layers


def list_rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Returns the rotary settings of each layer. A configuration has one set, or one for each layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    layer_types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return [parameters.get(layer_type, parameters) for layer_type in layer_types]
