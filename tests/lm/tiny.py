"""Writes a tiny random chat model, with no download and no PyTorch: python tests/lm/tiny.py DIRECTORY"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["<end>", "<unknown>", "user", "assistant", "yes", "no", "red", "green", "blue", "cat", "dog", "?"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 80,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def make_weights():
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    layer |= {f"self_attn.{name}_proj": (size, 16) for name, size in {"q": 16, "k": 8, "v": 8, "o": 16}.items()}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(WORDS), 16), "norm": (16,)}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.25, shape).astype("float32")
        for name, shape in shapes.items()
    }


def update_json(path, **settings):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def write(directory, **settings):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(CONFIG | settings))
    safetensors.numpy.save_file(make_weights(), directory / "model.safetensors", {"format": "pt"})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(options))
    return directory


if __name__ == "__main__":
    write(sys.argv[1])
