"""A TRL user's data and reward functions, from a Parquet file to an adapter that PEFT loads."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from gradice import lm
from gradice.cli.main import main
from tests.lm import tiny

# The conventions of TRL's manual: a format reward on chat completions, and a reward for one task of a mixed data set.
REWARDS = """
import os, re, signal

def format_reward(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 3 and "KILL_AT_STEP_3" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return [1.0 if re.match(r"yes|no", completion[0]["content"]) else 0.0 for completion in completions]

def colour_reward(prompts, completions, task, ground_truth, log_extra=None, log_metric=None, **kwargs):
    log_extra("task", task)
    log_metric("colour_share", task.count("colour") / len(task))
    return [
        float(truth in completion[0]["content"]) if name == "colour" else None
        for completion, name, truth in zip(completions, task, ground_truth)
    ]

reward_funcs = [format_reward, colour_reward]
"""
# A run saves once a minute, which this one would not reach.
SAVE_EVERY_TWO_STEPS = """
import functools, runpy, gradice
gradice.Trainer.fit = functools.partialmethod(gradice.Trainer.fit, checkpoint_every=2)
runpy.run_module("gradice")
"""
COMMAND = (
    "tune --model model --prompts train.parquet --reward rewards.py:reward_funcs --reward-weights 0.5 2 --out out "
    "--method grpo --kl 0 --max-tokens 2 --steps 6 --eval-every 2 --tensorboard --learning-rate"
)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_killed_run_resumes_and_ends_with_an_adapter_that_peft_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    tiny.write("model")
    Path("rewards.py").write_text(REWARDS)
    rows = [
        {"prompt": [{"role": "user", "content": f"{a} {b}"}], "task": task, "ground_truth": truth}
        for a, b in itertools.product(["red", "green", "blue"], ["cat", "dog", "?"])
        for task, truth in [("colour", a) if b != "?" else ("chat", None)]
    ]
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")

    environment = os.environ | {"KILL_AT_STEP_3": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    killed = subprocess.run([sys.executable, "-c", SAVE_EVERY_TWO_STEPS, *COMMAND.split(), "0.02"], env=environment)
    assert killed.returncode == -signal.SIGKILL and not Path("out/adapter").exists()
    assert list(Path("cache/gradice/jax").iterdir())
    assert main([*COMMAND.split(), "0.01"]) == 0
    printed = capsys.readouterr().out
    assert "Resuming from step 2." in printed and "from 0.02 to 0.01 at step 2" in printed

    log = [json.loads(line) for line in Path("out/run/log.jsonl").read_text().splitlines()]
    steps, shares = ([row for row in log if name in row] for name in ("reward", "custom/colour_share"))
    assert [row["step"] for row in steps] == [row["step"] for row in shares] == list(range(6))
    assert re.findall(r"step +(\d)  reward +(\S+)", printed) == [
        (str(r["step"]), f"{r['reward']:.3f}") for r in steps[2:]
    ]
    assert [row["learning_rate"] for row in steps] == pytest.approx([0.02] * 2 + [0.01] * 4)
    assert [row["step"] for row in log if "held_out/reward" in row] == [0, 2, 4, 6]
    for row, share in zip(steps, shares, strict=True):
        coverage = row["rewards/colour_reward/coverage"]
        assert coverage == share["custom/colour_share"]
        expected = 0.5 * row["rewards/format_reward/mean"] + 2 * coverage * row["rewards/colour_reward/mean"]
        assert row["reward"] == pytest.approx(expected)
    assert any(0 < row["rewards/colour_reward/coverage"] < 1 for row in steps)
    table = [json.loads(line) for line in Path("out/run/completions/step-000000005.jsonl").read_text().splitlines()]
    assert [row["task"] == "chat" for row in table] == ["?" in row["prompt"][0]["content"] for row in table]
    assert np.std(np.reshape([row["reward"] for row in table], (4, 8)), 1, ddof=1).mean() == pytest.approx(
        steps[5]["reward_std"]
    )
    assert list(Path("out/run/tensorboard").iterdir())

    tokens = torch.tensor([[2, 6, 9, 0, 3]])
    with torch.no_grad():
        base = transformers.AutoModelForCausalLM.from_pretrained("model")
        untuned = base(tokens).logits[0].numpy()
        actual = peft.PeftModel.from_pretrained(base, "out/adapter")(tokens).logits[0].numpy()
    np.testing.assert_allclose(actual, lm.load("out")(tokens[0].numpy()), atol=1e-4)
    assert np.abs(actual - untuned).max() > 0.1
