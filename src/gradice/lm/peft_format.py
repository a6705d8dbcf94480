"""Writes adapters in the format that PEFT's `PeftModel.from_pretrained` reads."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from gradice.core.transfer import to_host
from gradice.lm.adapters import LoRA
from gradice.lm.files import CONFIG
from gradice.lm.pretrained import serialize_small_files

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write_adapter(directory: Path, model: LoRA, base_model_name: str) -> None:
    """Creates `directory`, with the adapters of `model` in float32 and its tokenizer."""
    tensors, target_modules = {}, set()
    for name, adapter in model.adapters.items():
        weight = getattr(model.base.layers, name).weight
        module_path = weight.stored_as.removesuffix(".weight")
        target_modules.add(module_path.rpartition(".")[2])
        for factor_name, factor in (("lora_A", adapter.down), ("lora_B", adapter.up)):
            for index, matrix in enumerate(to_host(factor.value)):
                tensor_name = f"base_model.model.{module_path.format(index)}.{factor_name}.weight"
                tensors[tensor_name] = np.ascontiguousarray(matrix.T)
    rank = adapter.down.shape[-1]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model_name,
        "r": rank,
        "lora_alpha": rank,  # PEFT multiplies the update by lora_alpha / r
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": not weight.transposed,
        "target_modules": sorted(target_modules),
        "inference_mode": True,
    }
    files = serialize_small_files(model.base) | {ADAPTER_CONFIG: json.dumps(config, indent=2).encode()}
    del files[CONFIG]  # with it, transformers would take the directory for a whole model
    files[ADAPTER_WEIGHTS] = safetensors.numpy.save(tensors, {"format": "pt"})
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
