"""Checks against transformers with PyTorch. `make test-lm` installs that and runs these."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

import gradice as gd
from gradice import lm
from gradice.lm.peft_format import write_adapter
from tests.lm import tiny

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "max_position_embeddings": 256}
LLAMA = {"model_type": "llama", "intermediate_size": 48, "num_key_value_heads": 2}
WINDOWED = LLAMA | {"sliding_window": 5}


def make_rope_config(kind, **settings):
    return LLAMA | {"head_dim": 16, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
TINY_CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2, untied": {"model_type": "gpt2", "tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"},
    "llama, tied": LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 4, "hidden_act": "relu"},
    "llama, biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    "linear": make_rope_config("linear", factor=3.0),
    "llama3": make_rope_config("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED),
    "yarn": make_rope_config("yarn", **SCALED),
    "yarn, tuned": make_rope_config("yarn", beta_fast=4, truncate=False, mscale=2.0, mscale_all_dim=0.5, **SCALED),
    "qwen2": LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16, "attention_bias": True},
    "qwen2, window": WINDOWED | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    "mistral": WINDOWED | {"model_type": "mistral", "head_dim": 16},
    "gemma3_text": WINDOWED
    | {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 5,
        "final_logit_softcapping": 3.0,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": WINDOWED | {"model_type": "phi3", "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}},
    "phi3, longrope": LLAMA
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
        "rope_scaling": {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]},
    },
    "smollm3": WINDOWED | {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True},
    "olmo2": LLAMA | {"model_type": "olmo2"},
    "granite": LLAMA
    | {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}
TOKENS = np.random.default_rng(0).integers(50, size=24)
forward = gd.jit(lambda model, tokens: model(tokens))


def load_reference(directory):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def compute_reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens))[None]).logits[0].numpy()


def write_reference_model(directory, settings, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SIZES | settings))
    for weight in model.parameters():  # a new model's biases are 0 and its scales 1, which would hide a mistake
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory, **options)
    return model.eval()


def add_random_adapters(model, scale):
    tuned, rng = lm.lora(model, rank=2), np.random.default_rng(0)
    for adapter in tuned.adapters.values():
        adapter.up.assign(rng.normal(0, scale, adapter.up.shape).astype("float32"))
    return tuned


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_a_tiny_model_in_shards_gives_the_same_logits(name, tmp_path):
    reference = write_reference_model(tmp_path, TINY_CONFIGS[name], max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    np.testing.assert_allclose(
        forward(lm.load(tmp_path), TOKENS), compute_reference_logits(reference, TOKENS), atol=1e-4
    )


@pytest.mark.parametrize("name", ["yarn", "llama3"])
def test_a_top_level_original_length_gives_the_same_logits(name, tmp_path):
    write_reference_model(tmp_path, TINY_CONFIGS[name])
    tiny.update_json(tmp_path / "config.json", original_max_position_embeddings=16)
    np.testing.assert_allclose(
        forward(lm.load(tmp_path), TOKENS), compute_reference_logits(load_reference(tmp_path), TOKENS), atol=1e-4
    )


def test_yarn_gives_the_same_logits_beyond_max_position_embeddings(tmp_path):
    reference = write_reference_model(tmp_path, make_rope_config("yarn", factor=4.0) | {"max_position_embeddings": 8})
    np.testing.assert_allclose(
        forward(lm.load(tmp_path), TOKENS), compute_reference_logits(reference, TOKENS), atol=1e-4
    )


@pytest.mark.parametrize("name", ["gpt2, untied", "qwen3"])
def test_a_saved_tiny_model_loads_there_with_its_adapters_merged(name, tmp_path):
    reference = write_reference_model(tmp_path / "base", TINY_CONFIGS[name])
    tuned = add_random_adapters(lm.load(tmp_path / "base"), 0.3)
    lm.save(tmp_path / "tuned", tuned)
    actual = forward(tuned, TOKENS)
    np.testing.assert_allclose(actual, compute_reference_logits(load_reference(tmp_path / "tuned"), TOKENS), atol=1e-4)
    assert np.abs(actual - compute_reference_logits(reference, TOKENS)).max() > 0.1


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gemma3_text"])
def test_peft_loads_an_adapter_with_the_same_logits(name, tmp_path):
    reference = write_reference_model(tmp_path / "base", TINY_CONFIGS[name])
    tuned = add_random_adapters(lm.load(tmp_path / "base"), 0.3)
    write_adapter(tmp_path / "adapter", tuned, str(tmp_path / "base"))
    actual = forward(tuned, TOKENS)
    assert np.abs(actual - compute_reference_logits(reference, TOKENS)).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter")
    np.testing.assert_allclose(actual, compute_reference_logits(adapted, TOKENS), atol=1e-4)


def test_the_gradient_through_the_cache_is_the_same(tmp_path):
    reference = write_reference_model(tmp_path, TINY_CONFIGS["qwen2"])
    reference(torch.tensor(TOKENS)[None]).logits[0, -1, 7].backward()

    def logit(model):
        _, state = model.extend(model.start(len(TOKENS)), TOKENS[:-1])
        return model.extend(state, TOKENS[-1:])[0][0, 7]

    gradient = jax.jit(jax.grad(logit))(lm.load(tmp_path, recompute=True))
    expected = dict(reference.named_parameters())
    for weight in gradient.vars().values():
        for name, tensor in weight.export_tensors():
            np.testing.assert_allclose(tensor, expected[name].grad.numpy(), atol=1e-4, err_msg=name)


@gd.jit
def decode_greedily(model, prompt):
    def step(carry, _):
        logits, state = carry
        token = logits.argmax(-1)
        return model.extend(state, token), token[0]

    logits, state = model.extend(model.start(len(prompt) + 12), prompt)
    return logits, jax.lax.scan(step, (logits[-1:], state), length=12)[1]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model(name, tmp_path):
    try:
        model, tokenizer = lm.load(name), lm.tokenizer(name)
    except lm.ModelError as error:
        if not re.search("not in the cache|hub does not serve", str(error)):
            raise
        pytest.skip(str(error))
    prompt = tokenizer("A gradient is a vector that points in the direction of").input_ids
    reference = load_reference(name)
    logits, tokens = decode_greedily(model, jnp.array(prompt))
    np.testing.assert_allclose(logits, compute_reference_logits(reference, prompt), atol=1e-3, rtol=0)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    assert tokenizer.decode(tokens.tolist()) == tokenizer.decode(expected)

    bfloat16_model = forward(lm.load(name, dtype="bfloat16"), jnp.array(prompt))
    assert np.abs(jax.nn.softmax(bfloat16_model) - jax.nn.softmax(logits)).sum(-1).max() < 0.3

    tuned = add_random_adapters(model, 0.01)
    lm.save(tmp_path, tuned)
    np.testing.assert_allclose(
        forward(tuned, jnp.array(prompt)), compute_reference_logits(load_reference(tmp_path), prompt), atol=1e-3, rtol=0
    )
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert saved.get_vocab() == tokenizer.get_vocab() and saved.chat_template == tokenizer.chat_template
