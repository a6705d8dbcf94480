"""The decoder and its adapters. tests/lm/reference checks the function itself against transformers."""

import json
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import gradice as gd
from gradice import lm
from tests.lm import tiny

TOKENS = np.array([2, 9, 11, 0, 3, 4, 6, 7, 10, 5])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(directory):
    return lm.load(directory)


@pytest.fixture(scope="module")
def tuned(model):
    tuned, rng = lm.lora(model, rank=2, key=jax.random.key(0)), np.random.default_rng(0)
    for adapter in tuned.adapters.values():
        adapter.up.assign(rng.normal(0, 0.3, adapter.up.shape).astype("float32"))
    return tuned


def extend_stepwise(model, state, tokens, mask):
    state, logits = jax.lax.scan(
        lambda state, x: model.extend(state, *x)[::-1], state, (tokens[:, None], mask[:, None])
    )
    return logits[:, 0], state


def test_any_way_of_reading_a_padded_sequence_gives_the_same_logits_under_strict_flags(tuned):
    mask = np.array([0, 0, 1, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1], bool)
    padded = np.full(len(mask), -1)
    padded[mask] = TOKENS

    @jax.jit
    def read(tuned):
        first, state = tuned.extend(tuned.start(len(mask)), padded[:4], mask[:4])
        second, state = extend_stepwise(tuned, state, padded[4:8], mask[4:8])
        third, _ = tuned.extend(state, padded[8:], mask[8:])
        return jnp.concatenate([first, second, third]), tuned(TOKENS)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        pieces, whole = jax.device_get(read(tuned))
    assert whole.shape == (10, len(tiny.WORDS)) and whole.dtype == np.float32 and np.isfinite(pieces).all()
    assert_allclose(pieces[mask], whole, atol=1e-5)


def test_an_unknown_token_or_a_full_state_is_an_error_or_nan(model):
    logits, _ = jax.jit(lambda tokens: extend_stepwise(model, model.start(2), tokens, np.ones(3, bool)))(TOKENS[:3])
    assert np.isfinite(logits[:2]).all() and np.isnan(logits[2]).all()
    assert np.isnan(gd.jit(model)(np.array([len(tiny.WORDS)]))).all()
    for call, message in [
        (lambda: model.extend(model.start(2), TOKENS), "capacity for 2"),
        (lambda: model.start(81), "context of 80 tokens"),
        (lambda: model(TOKENS[None]), "one sequence"),
        (lambda: model(TOKENS, [True]), "mask must have"),
        (lambda: lm.lora(lm.lora(model)), "merged"),
        (lambda: lm.lora(model, 0), "rank"),
        (lambda: lm.save(model, "directory"), "path of a directory"),
        (lambda: lm.load("name", dtype="float16"), "float32 or bfloat16"),
    ]:
        with pytest.raises(gd.ArgumentError, match=message):
            call()


def test_samples_share_the_keys_of_their_prompt(model):
    def sample(prompt, answers):
        _, state = model.extend(model.start(69), prompt)
        return jax.vmap(lambda answer: extend_stepwise(model, state, answer, np.ones(2, bool))[0])(answers)

    text = str(jax.make_jaxpr(sample)(np.ones(67, int), np.ones((13, 2), int)))
    shapes = [shape.partition("]")[0].split(",") for shape in text.split("f32[")]
    assert not [shape for shape in shapes if "13" in shape and shape[-2:] in (["67", "4"], ["69", "4"], ["70", "4"])]
    assert any("13" in shape and shape[-2:] == ["2", "4"] for shape in shapes)  # each sample's own keys


def test_only_the_adapters_are_variables_and_get_gradients(model, tuned, tmp_path):
    assert {name.rpartition(".")[2] for name, _ in tuned.vars().items()} == {"down", "up"} and len(tuned.vars()) == 14
    gd.save(tmp_path / "adapters.safetensors", tuned)
    assert len(safetensors.numpy.load_file(tmp_path / "adapters.safetensors")) == 14
    assert tuned.base is model and model.layers.query.adapter is None
    gradient = jax.jit(jax.grad(lambda tuned: tuned(TOKENS)[-1, 0]))(tuned)
    assert all(np.any(variable.value) for variable in gradient.vars().values())
    assert not any(np.any(variable.value) for variable in gradient.base.vars().values())


def test_saving_merges_the_adapters_and_leaves_the_base(directory, model, tuned, tmp_path):
    run = gd.jit(lambda model: model(TOKENS))
    before = run(model)
    lm.save(tmp_path, pickle.loads(pickle.dumps(tuned)))
    assert_allclose(run(lm.load(tmp_path)), run(tuned), atol=1e-5)
    assert np.abs(run(tuned) - before).max() > 0.1
    assert_allclose(run(lm.lora(model, rank=2)), before, atol=1e-6)
    assert lm.tokenizer(tmp_path)("red cat").input_ids == [6, 9]
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in directory.iterdir()}
    with pytest.raises(lm.ModelError, match="Could not write"):
        lm.save(tmp_path / "config.json", model)


def test_bfloat16_and_recomputing_give_nearly_the_same_gradient_in_float32(directory, tuned):
    bfloat16_model = lm.LoRA(lm.load(directory, dtype=jnp.bfloat16, recompute=True), tuned.adapters)
    assert {variable.dtype.name for variable in bfloat16_model.base.vars().values()} == {"bfloat16"}
    gradient = gd.jit(gd.grad(lambda tuned: jax.nn.log_softmax(tuned(TOKENS))[:, 0].sum()))
    with jax.numpy_dtype_promotion("strict"):
        actual, expected = (np.concatenate(jax.tree.leaves(gradient(model)), None) for model in (bfloat16_model, tuned))
    assert actual.dtype == np.float32
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def get_load_error(directory, read=lm.load):
    with pytest.raises(lm.ModelError) as caught:
        read(directory)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "architecture, 'mamba'"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type to 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "sliding_attention"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window must be positive"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            {
                "model_type": "gemma3_text",
                "rope_scaling": {"rope_type": "dynamic", "factor": 2.0},
                "sliding_window_pattern": 2,
            },
            "'dynamic'",
        ),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"sliding_window": 8}, "sets sliding_window to 8"),
        ({"attention_chunk_size": 8}, "sets attention_chunk_size to 8"),
        ({"model_type": "gpt2", "sliding_window": 8}, "sets sliding_window to 8"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"suppress_tokens": [4]}, "config.json sets suppress_tokens"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"transformers_weights": "absent.safetensors"}, "absent.safetensors is missing"),
        ({"hidden_size": "wide"}, "not valid"),
        ({"intermediate_size": 32}, "has shape (24, 16), and its configuration implies (32, 16)"),
        ({"vocab_size": 10**12}, "has shape (12, 16)"),
        ({"num_hidden_layers": 1}, "no use for the weights 'layers.1."),
        ({"tie_word_embeddings": False}, "lack 'lm_head.weight'"),
    ],
)
def test_a_configuration_that_we_would_misread_is_rejected(settings, message, tmp_path):
    assert message in get_load_error(tiny.write(tmp_path, **settings))


def test_missing_damaged_and_pickled_files_are_rejected(tmp_path):
    weights, index = tiny.write(tmp_path) / "model.safetensors", tmp_path / "model.safetensors.index.json"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors is truncated" in get_load_error(tmp_path)
    assert "not a directory" in get_load_error(weights)
    safetensors.numpy.save_file({name: x.astype("int8") for name, x in tiny.make_weights().items()}, weights)
    assert "quantised" in get_load_error(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "Pickled weights" in get_load_error(tmp_path)
    for shard, message in [("a.safetensors", "a.safetensors is missing"), ("../a.safetensors", "same directory")]:
        index.write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
        assert message in get_load_error(tmp_path)
    (tmp_path / "config.json").write_text('{"model_')
    assert "config.json is truncated" in get_load_error(tmp_path)
    (tmp_path / "config.json").unlink()
    assert "no config.json" in get_load_error(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    assert "tokenizer cannot be read" in get_load_error(tmp_path, lm.tokenizer)
    (tmp_path / "tokenizer.json").unlink()
    assert "no tokenizer" in get_load_error(tmp_path, lm.tokenizer)


def test_a_tokenizer_s_own_code_is_not_run(tmp_path):
    (tiny.write(tmp_path) / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    options = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    assert "auto_map" in get_load_error(tmp_path, lm.tokenizer)
    assert not (tmp_path / "ran").exists()


def test_importing_needs_no_extra():
    check = "import sys, gradice.lm, gradice.cli.main; assert not {'transformers', 'huggingface_hub'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
