"""Reads a model's configuration, and rejects each setting that changes the model and is not implemented."""

import itertools
import logging
from types import ModuleType
from typing import Any

from gradice.core.extras import import_extra
from gradice.core.text import format_names
from gradice.lm.families import FAMILIES, get_traits, list_rope_parameters, list_sliding_layers
from gradice.lm.files import CONFIG, GENERATION_CONFIG, ModelSource, SmallFiles, summarize_error
from gradice.lm.gpt2 import GPT2
from gradice.lm.llama import Llama

ARCHITECTURES: dict[str, type[GPT2 | Llama]] = {"gpt2": GPT2, **dict.fromkeys(FAMILIES, Llama)}

# transformers applies these to every architecture. Each has the values that are implemented.
_COMMON_SETTINGS: dict[str, list[Any]] = {
    "is_causal": [True],
    "layer_types": ["full_attention"],
    "num_kv_shared_layers": [0],
}
# Without `layer_types`, either of these makes the cache of transformers drop earlier tokens.
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")
# Generation settings that ban or force tokens. Sampling defaults, such as top_p, are the caller's choice.
_TOKEN_CONSTRAINTS = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "stop_strings"),
)


def read_configuration(source: ModelSource, files: SmallFiles) -> Any:
    """Returns the configuration, with the defaults of transformers filled in."""
    raw_config = source.parse_json(CONFIG, files.get(CONFIG))
    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise source.make_error(f"Its architecture, {model_type!r}, is not one of {format_names(ARCHITECTURES, str)}.")
    if raw_config.get("quantization_config"):
        raise source.make_error(
            f"Its {CONFIG} has a quantization_config. Use a copy of the model that is not quantised."
        )
    if raw_config.get("per_layer_config"):
        raise source.make_error(f"Its {CONFIG} has a per_layer_config, and gradice implements only identical layers.")
    config_classes = import_transformers().CONFIG_MAPPING
    try:
        config = config_classes[model_type].from_dict(raw_config)
        if getattr(config, "rope_parameters", None):
            # transformers repeats this when it builds the model, and only then reads the top-level settings.
            config.standardize_rope_params()
        traits = get_traits(config)
    except Exception as error:  # its checks raise errors of many types
        raise source.make_error(f"Its {CONFIG} is not valid: {summarize_error(error)}") from error
    if not traits.ignores_auto_map:
        reject_custom_code(source, CONFIG, raw_config)
    _check_architecture_settings(source, config)
    _check_windows(source, config)
    _check_generation_settings(source, files)
    return config


def get_context_length(config: Any) -> int:
    """Returns the maximum number of tokens, which `linear` and `yarn` scaling extend beyond the trained length."""
    rope_parameters, length = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope_parameters.get("rope_type") == "longrope":
        # Beyond this, transformers switches the frequencies of all earlier tokens, so the model is no longer causal.
        return min(length, rope_parameters["original_max_position_embeddings"])
    if rope_parameters.get("rope_type") not in ("linear", "yarn"):
        return length
    original_length = rope_parameters.get("original_max_position_embeddings") or length
    return max(length, int(original_length * (rope_parameters.get("factor") or 1)))


def read_stop_tokens(source: ModelSource, files: SmallFiles, config: Any) -> tuple[int, ...]:
    """Returns the declared EOS tokens, without those outside the vocabulary, which are never generated."""
    declared = source.parse_json(GENERATION_CONFIG, files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id")
    declared = config.eos_token_id if declared is None else declared
    tokens = [token for token in (declared if isinstance(declared, list) else [declared]) if token is not None]
    if not all(isinstance(token, int) for token in tokens):
        raise source.make_error(f"Its eos_token_id is {declared!r}, and must be an integer or a list of integers.")
    return tuple(token for token in tokens if 0 <= token < config.vocab_size)


def reject_custom_code(source: ModelSource, filename: str, settings: dict[str, Any]) -> None:
    """Loading without that code might give a different function."""
    if settings.get("auto_map"):
        raise source.make_error(f"The auto_map in its {filename} requires custom code, which is never run.")


def import_transformers() -> ModuleType:
    """Imports transformers, without its warning that models are unavailable, which is not true of ours."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        return import_extra("transformers", "lm")
    finally:
        logger.removeFilter(is_relevant)


def _check_architecture_settings(source: ModelSource, config: Any) -> None:
    traits = get_traits(config)
    supported_settings = {**_COMMON_SETTINGS, **ARCHITECTURES[config.model_type]._supported_settings}
    if traits.has_sliding_window:
        supported_settings["layer_types"] = ["full_attention", "sliding_attention"]
    if traits.has_partial_rotation:
        del supported_settings["partial_rotary_factor"]
    common_settings = config.to_dict()
    for rope_parameters, (name, supported) in itertools.product(
        list_rope_parameters(config), supported_settings.items()
    ):
        setting = rope_parameters.get(name, common_settings.get(name))
        for value in setting if isinstance(setting, list) else [setting]:
            if value is not None and value not in list(supported):
                raise source.make_error(
                    f"Its {CONFIG} sets {name} to {value!r}, and gradice implements only {format_names(supported)}."
                )


def _check_windows(source: ModelSource, config: Any) -> None:
    settings, has_sliding_window = config.to_dict(), get_traits(config).has_sliding_window
    if has_sliding_window and any(list_sliding_layers(config)):
        if not (isinstance(config.sliding_window, int) and config.sliding_window > 0):
            raise source.make_error(
                f"Its {CONFIG} has sliding layers, so sliding_window must be positive, not {config.sliding_window!r}."
            )
        return
    for name in () if settings.get("layer_types") else _WINDOW_SETTINGS:
        window = settings.get(name)
        if window is not None and not (isinstance(window, int) and window >= get_context_length(config)):
            raise source.make_error(
                f"Its {CONFIG} sets {name} to {window!r}, which gradice does not implement for {config.model_type}. "
                f"In a local copy, lower max_position_embeddings to the window, or remove {name}."
            )


def _check_generation_settings(source: ModelSource, files: SmallFiles) -> None:
    filename = GENERATION_CONFIG if GENERATION_CONFIG in files else CONFIG
    settings = source.parse_json(filename, files[filename])
    for name in _TOKEN_CONSTRAINTS:
        if settings.get(name) not in (None, [], {}):
            raise source.make_error(
                f"Its {filename} sets {name}, which gradice does not apply when it generates. To use the model "
                f"without it, remove {name} from a local copy."
            )
