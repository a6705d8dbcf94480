"""Settings and file layouts that `lm.load` and `lm.save` must handle as transformers does."""

import json

import numpy as np
import pytest
import safetensors.numpy

import gradice as gd
from gradice import lm
from tests.lm import tiny

YARN = {"rope_type": "yarn", "factor": 4.0}


def read_tensors(model):
    return dict(tensor for weight in model.vars().values() for tensor in weight.export_tensors())


def test_a_top_level_original_length_overrides_that_of_the_scaling(tmp_path):
    settings = {
        "top": {"rope_scaling": dict(YARN), "original_max_position_embeddings": 8},
        "nested": {"rope_scaling": YARN | {"original_max_position_embeddings": 8}},
        "absent": {"rope_scaling": dict(YARN)},
    }
    top, nested, absent = (
        lm.load(tiny.write(tmp_path / name, rope_theta=10.0, **config))._rotary for name, config in settings.items()
    )
    assert top == nested != absent


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (YARN, 320),
        (YARN | {"original_max_position_embeddings": 20}, 80),
        ({"rope_type": "linear", "factor": 2.0}, 160),
        (None, 80),
    ],
)
def test_scaling_extends_the_context(scaling, expected, tmp_path):
    assert lm.load(tiny.write(tmp_path, rope_scaling=scaling)).context == expected


def test_yarn_runs_beyond_the_original_context(tmp_path):
    model = lm.load(tiny.write(tmp_path, rope_scaling=YARN))
    assert np.isfinite(gd.jit(model)(np.arange(100) % 12)).all()


@pytest.mark.parametrize(("declared", "expected"), [(50256, ()), (-1, ()), ([5, 12], (5,))])
def test_stop_tokens_outside_the_vocabulary_are_dropped(declared, expected, tmp_path):
    assert lm.load(tiny.write(tmp_path, eos_token_id=declared)).stop_tokens == expected


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    weights = tiny.make_weights()
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(weights, tiny.write(tmp_path) / "model.safetensors")
    model = lm.load(tmp_path)
    assert model.unembedding is model.embedding
    np.testing.assert_equal(read_tensors(model), tiny.make_weights())


def test_transformers_weights_names_the_file_and_is_not_saved(tmp_path):
    directory = tiny.write(tmp_path / "base", transformers_weights="other.safetensors")
    expected = {name: 2 * weight for name, weight in tiny.make_weights().items()}
    safetensors.numpy.save_file(expected, directory / "other.safetensors")
    lm.save(tmp_path / "saved", lm.load(directory))
    np.testing.assert_equal(read_tensors(lm.load(tmp_path / "saved")), expected)


@pytest.mark.parametrize("setting", [{"suppress_tokens": [4]}, {"bad_words_ids": [[4]]}, {"forced_bos_token_id": 0}])
def test_a_token_constraint_is_rejected(setting, tmp_path):
    tiny.update_json(tiny.write(tmp_path) / "generation_config.json", **setting)
    with pytest.raises(lm.ModelError, match=f"generation_config.json sets {next(iter(setting))}"):
        lm.load(tmp_path)


@pytest.mark.parametrize("window", [None, 80])
def test_inactive_settings_and_sampling_defaults_are_accepted(window, tmp_path):
    tiny.write(tmp_path, sliding_window=window, suppress_tokens=None)
    tiny.update_json(tmp_path / "generation_config.json", suppress_tokens=[], top_p=0.8, repetition_penalty=1.1)
    assert lm.load(tmp_path).context == 80


def test_a_disabled_qwen_window_is_accepted(tmp_path):
    tiny.write(tmp_path, model_type="qwen2", sliding_window=8, use_sliding_window=False)
    assert lm.pretrained.read_model_sizes(tmp_path) == (80, 12)


def test_saving_keeps_named_templates_and_replaces_the_previous_model(tmp_path):
    first, second, output = tiny.write(tmp_path / "a"), tiny.write(tmp_path / "b"), tmp_path / "output"
    tiny.update_json(first / "generation_config.json", eos_token_id=5)
    (first / "chat_template.jinja").write_text("dog")
    (first / "additional_chat_templates").mkdir()
    (first / "additional_chat_templates/tool_use.jinja").write_text("cat")
    lm.save(output, lm.load(first))
    assert lm.tokenizer(output).chat_template == {"default": "dog", "tool_use": "cat"}
    assert lm.load(output).stop_tokens == (5,)

    (output / "notes.txt").write_text("mine")
    lm.save(output, lm.load(second))
    assert (lm.tokenizer(output).chat_template, lm.load(output).stop_tokens) == (tiny.TEMPLATE, (0,))
    assert (output / "notes.txt").read_text() == "mine"


def test_saving_declares_an_added_stop_token(tmp_path):
    model = lm.load(tiny.write(tmp_path / "base"))
    model.stop_tokens = (0, 5)
    lm.save(tmp_path / "saved", model)
    assert json.loads((tmp_path / "saved/config.json").read_text())["eos_token_id"] == [0, 5]
