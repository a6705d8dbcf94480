"""The code paths that matter on an accelerator, as far as a CPU can check them."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice import lm
from gradice.cli.tune import get_default_dtype
from gradice.distributions import sequences
from tests.lm import tiny

TOKENS = np.array([2, 9, 11, 0, 3, 4, 6, 7, 10, 5])


def test_every_lowered_product_is_in_bfloat16_and_the_logits_in_float32(tmp_path):
    tuned = lm.lora(lm.load(tiny.write(tmp_path), dtype="bfloat16", recompute=True), rank=2)

    def program(tuned):
        completion = gd.generate("completion", tuned, TOKENS, 6, gd.Score(k=3))
        gd.cost("cost", completion.tokens.sum(dtype=float))
        gd.kl_penalty("kl", completion, tuned.base)

    text = jax.jit(jax.grad(gd.expectation(program))).lower(tuned, key=jax.random.key(0)).as_text()
    products = re.findall(r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>", text)
    assert len(products) == text.count("stablehlo.dot_general") > 0
    assert all(lhs.endswith("bf16") and rhs.endswith("bf16") for lhs, rhs, _ in products)
    projections = [result for lhs, rhs, result in products if (lhs[-7:], rhs) == ("16xbf16", "16x12xbf16")]
    assert projections and all(result.endswith("12xf32") for result in projections)


@pytest.mark.parametrize("kernel", [None, "xla"])
def test_a_sliding_window_skips_padding_in_every_attention_path(kernel, tmp_path, monkeypatch):
    settings = {"model_type": "mistral", "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    model = lm.load(tiny.write(tmp_path, **settings))
    expected = jax.jit(lambda model: model(TOKENS))(model)
    monkeypatch.setattr("gradice.lm.attention.select_fused_kernel", lambda *_: kernel)
    mask = np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 1], bool)
    padded = np.full(len(mask), -1)
    padded[mask] = TOKENS

    @jax.jit
    def extend_in_chunks(model):
        state, chunks = model.start(len(mask)), []
        for start, end in [(0, 7), (7, 8), (8, 14)]:
            logits, state = model.extend(state, padded[start:end], mask[start:end])
            chunks.append(logits)
        return jnp.concatenate(chunks)

    np.testing.assert_allclose(np.asarray(extend_in_chunks(model))[mask], expected, atol=1e-5)


@pytest.mark.parametrize(("statistics", "position_count"), [(None, 3), ({"bytes_limit": 60 * 2**30}, 52)])
def test_the_chunks_of_logits_grow_with_the_device_memory(statistics, position_count, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: statistics)])
    assert sequences._get_max_chunk_logits() // 150_000 == position_count


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("cpu", "", "float32"), ("gpu", "9.0", "bfloat16"), ("gpu", "7.5", "float32"), ("tpu", "", "bfloat16")],
)
def test_the_default_dtype_depends_on_the_device(platform, capability, expected, monkeypatch):
    monkeypatch.setattr(
        jax, "local_devices", lambda: [SimpleNamespace(platform=platform, compute_capability=capability)]
    )
    assert get_default_dtype() == expected


def test_a_low_rank_perturbation_builds_no_bfloat16_head_for_each_member(tmp_path):
    def program(model):
        with gd.use_values(model, gd.perturb("noise", model, 1e-3, k=14, rank=1)):
            gd.cost("logit", model(TOKENS)[-1, 0])

    model = lm.load(tiny.write(tmp_path), dtype="bfloat16")
    text = str(jax.make_jaxpr(gd.expectation(program))(model, key=jax.random.key(0)))
    assert "[14,10,12]" in text and "[14,16,12]" not in text
