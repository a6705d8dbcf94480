"""Reads and writes models in the format of Hugging Face's transformers."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from gradice.core.errors import ArgumentError
from gradice.core.text import format_names
from gradice.lm.adapters import LoRA
from gradice.lm.configuration import (
    ARCHITECTURES,
    get_context_length,
    import_transformers,
    read_configuration,
    read_stop_tokens,
    reject_custom_code,
)
from gradice.lm.files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    WEIGHTS,
    ModelError,
    ModelSource,
    list_small_files,
    summarize_error,
)
from gradice.lm.transformer import Transformer
from gradice.lm.weights import Weight, WeightReader
from gradice.variables.checkpoints.archive import FilePath


class ModelSizes(NamedTuple):
    context_length: int
    vocabulary_size: int


def load(name_or_folder: FilePath, *, dtype: DTypeLike | None = None, recompute: bool = False) -> Transformer:
    """Reads GPT-2 or a model of the Llama family from safetensors. No code among its files is ever run.

    Args:
        name_or_folder: A local directory, or else the name of a model on the Hugging Face Hub, which is downloaded.
        dtype: The dtype of the weights: `"float32"`, which is the default, or `"bfloat16"`.
        recompute: Whether the backward pass computes each layer again, to save the memory of its activations.

    Raises:
        ModelError: If a file is missing or damaged, or the configuration has a setting that is not implemented.
    """
    dtype, source = _parse_weight_dtype(dtype), ModelSource(name_or_folder)
    files = source.read_small_files()
    config = read_configuration(source, files)
    stop_tokens = read_stop_tokens(source, files, config)
    with WeightReader(source, config, dtype) as reader:
        model = ARCHITECTURES[config.model_type](config, reader)
        reader.check_all_read()
    model.context, model.stop_tokens = get_context_length(config), stop_tokens
    model.recompute, model._files = bool(recompute), files
    return model


def tokenizer(name_or_folder: FilePath) -> Any:
    """Returns the model's tokenizer, as transformers loads it. No code among the model's files is ever run.

    Args:
        name_or_folder: As for `load`.

    Raises:
        ModelError: If the tokenizer's files are missing or damaged.
    """
    source, transformers = ModelSource(name_or_folder), import_transformers()
    files = source.read_small_files()
    if not files.keys() & VOCABULARIES:  # transformers would make an empty tokenizer
        source.check_reachable(VOCABULARIES[0])
        raise source.make_error(f"It has no tokenizer: none of {format_names(VOCABULARIES, str)} is there.")
    reject_custom_code(
        source, TOKENIZER_CONFIG, source.parse_json(TOKENIZER_CONFIG, files.get(TOKENIZER_CONFIG, b"{}"))
    )
    try:
        return transformers.AutoTokenizer.from_pretrained(source.directory, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise source.make_error(f"Its tokenizer cannot be read: {summarize_error(error)}") from error


def save(folder: FilePath, model: Transformer | LoRA) -> None:
    """Writes a directory that `load` and transformers read, with any adapters merged, and with the model's tokenizer.

    The weights are written in float32, since bfloat16 would round away much of a small change. A model that is already
    in the directory is replaced, with its tokenizer and chat templates, and only once all the new files are written.

    Args:
        folder: It is created if it does not exist.
        model: What `load` or `lora` returned.

    Raises:
        ModelError: If the directory cannot be written.
    """
    import safetensors.numpy

    if not isinstance(folder, str | os.PathLike) or not str(folder) or not isinstance(model, Transformer | LoRA):
        raise ArgumentError("lm.save takes the path of a directory, and then a model from lm.load or lm.lora.")
    model = model.merged() if isinstance(model, LoRA) else model
    weights = dict.fromkeys(weight for weight in model.vars().values() if isinstance(weight, Weight))
    tensors = dict(tensor for weight in weights for tensor in weight.export_tensors())
    files, directory = serialize_small_files(model), Path(folder)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # transformers would prefer a leftover chat template or generation config to those of the new model.
        replaces_tokenizer = (directory / CONFIG).exists() or files.keys() & VOCABULARIES
        stale_names = [name for name in list_small_files(directory) if replaces_tokenizer and name not in files]
        for name in [*files, WEIGHTS, *stale_names]:
            if (directory / name).is_dir():
                raise IsADirectoryError(f"{name} is a directory")
        with tempfile.TemporaryDirectory(prefix=".gradice-", dir=directory) as staging:
            for name, content in files.items():
                for parent in (staging, directory):
                    Path(parent, name).parent.mkdir(exist_ok=True)
                Path(staging, name).write_bytes(content)
            safetensors.numpy.save_file(tensors, Path(staging, WEIGHTS), {"format": "pt"})
            Path(staging, WEIGHTS).chmod(Path(staging, CONFIG).stat().st_mode)  # safetensors ignores the umask
            for name in [*files, WEIGHTS]:
                Path(staging, name).replace(directory / name)
        for name in stale_names:
            (directory / name).unlink()
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"Could not write the model to {os.fspath(folder)!r}: {summarize_error(error)}") from error


def read_model_sizes(name_or_directory: FilePath) -> ModelSizes:
    """Checks a model's configuration and returns its sizes, without fetching its weights."""
    source = ModelSource(name_or_directory)
    config = read_configuration(source, source.read_small_files())
    return ModelSizes(get_context_length(config), config.vocab_size)


def serialize_small_files(model: Transformer) -> dict[str, bytes]:
    """Returns the model's small files, updated to describe what `save` writes and to declare every stop token."""
    files = dict(model._files)
    settings = {name: json.loads(files[name]) for name in (CONFIG, GENERATION_CONFIG) if name in files}
    settings[CONFIG] |= {"dtype": "float32", "torch_dtype": "float32"}
    settings[CONFIG].pop("transformers_weights", None)
    stop_filename = GENERATION_CONFIG if GENERATION_CONFIG in files else CONFIG
    declared = settings[stop_filename].get("eos_token_id")
    if not set(model.stop_tokens) <= set(declared if isinstance(declared, list) else [declared]):
        settings[stop_filename]["eos_token_id"] = [int(token) for token in model.stop_tokens]
    return files | {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}


def _parse_weight_dtype(dtype: Any) -> Any:
    with contextlib.suppress(TypeError):
        if (result := jnp.dtype("float32" if dtype is None else dtype)).name in ("float32", "bfloat16"):
            return result
    raise ArgumentError(f"A language model's dtype is float32 or bfloat16, not {dtype!r}.")
