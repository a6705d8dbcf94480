"""The schedule, the groups' statistics, truncation, accumulation and training all weights."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from gradice import lm
from gradice.cli.main import main
from gradice.cli.policies import TruncationMask
from gradice.cli.settings import TuningSettings
from gradice.cli.tuner import summarize_groups
from tests.lm import tiny

REWARDS = """
def count_yes(completion_ids, trainer_state):
    with open("calls", "a") as file:
        print(trainer_state.global_step, len(completion_ids), max(map(len, completion_ids)), file=file)
    return [float(tokens.count(4)) for tokens in completion_ids]
"""


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 2 / 3, 1 / 3, 0]),
        ("cosine", [0, 0.5, 1, 0.75, 0.25, 0]),
    ],
)
def test_the_optimizer_follows_the_schedule_in_steps(schedule, expected):
    settings = TuningSettings(
        "ppo", 2, learning_rate=1.0, steps=5, warmup_steps=2, schedule=schedule, gradient_accumulation_steps=3
    )
    optimizer, gradient = settings.build_optimizer(), jnp.ones(())
    _, updates = jax.lax.scan(
        lambda state, _: optimizer.update(gradient, state)[::-1], optimizer.init(gradient), length=6 * 2 * 3
    )
    # For a constant gradient, Adam's update is the learning rate. Only the last part of an update applies it.
    np.testing.assert_allclose(-updates.reshape(6, 2, 3), np.multiply.outer(expected, [[0, 0, 1]] * 2), atol=1e-4)


def test_a_completion_without_a_reward_gets_the_mean_of_its_group():
    totals = np.float32([1, np.nan, 3, np.nan, np.nan, 5, np.nan])
    imputed, unchanged, deviation = summarize_groups(totals, np.array([2, 2, 2, 0, 0, 1, 1])).T
    assert imputed.tolist() == [1, 2, 3, 0, 0, 5, 5]
    np.testing.assert_array_equal(unchanged, totals)
    np.testing.assert_allclose(deviation, [2**0.5] * 3 + [np.nan] * 4)


def test_only_a_truncated_completion_loses_its_gradient(tmp_path):
    @jax.jit
    @jax.grad
    def compute_gradient(model, tokens):
        decoder = TruncationMask(model, [0])
        return decoder.head(decoder.features(decoder.start(3), tokens, np.ones(3, bool))[0])[:, 4].sum()

    model = lm.load(tiny.write(tmp_path))
    # The first token belongs to the prompt.
    gradients = [compute_gradient(model, np.array(tokens)) for tokens in ([2, 5, 0], [2, 5, 6], [0, 5, 6])]
    assert [any(map(np.any, jax.tree.leaves(gradient))) for gradient in gradients] == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "call_sizes"),
    [("--rank 0 --dtype bfloat16 --schedule linear", [8, 8]), ("--method ppo --updates 2 --warmup-steps 2", [16])],
)
def test_training_with_accumulation_and_masking(options, call_sizes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    tiny.write("model")
    Path("r.py").write_text(REWARDS)
    Path("p.csv").write_text("prompt\nred\ncat\ndog\n")
    command = "tune --model model --prompts p.csv --reward r.py:count_yes --out out --max-tokens 6 --steps 3"
    command += " --batch-size 1 --gradient-accumulation-steps 2 --mask-truncated --learning-rate 0.01 "
    assert main((command + options).split()) == 0

    calls = np.loadtxt("calls", int)[1:-1]  # without those for the held-out prompt
    assert calls[:, :2].tolist() == [[step, size] for step in range(3) for size in call_sizes]
    assert calls[:, 2].max() == 6
    log = [json.loads(line) for line in Path("out/run/log.jsonl").read_text().splitlines()]
    assert all(0 < row["truncated"] < 1 and 0 < row["entropy"] < np.log(len(tiny.WORDS)) for row in log)
    trains_all_weights = "--rank 0" in options
    expected_rates = [0.01, 0.02 / 3, 0.01 / 3] if trains_all_weights else [0, 0.005, 0.01]
    assert [row["learning_rate"] for row in log] == pytest.approx(expected_rates)
    tuned = safetensors.numpy.load_file("out/model.safetensors")
    changed = {name for name, weight in tiny.make_weights().items() if not np.array_equal(tuned[name], weight)}
    assert changed == {name for name in tiny.make_weights() if trains_all_weights or "_proj" in name}
    assert Path("out/adapter").exists() != trains_all_weights
