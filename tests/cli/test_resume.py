"""What `gradice tune` accepts as the same run, and which files it may overwrite.

`released/` has the inputs and the output directories of `TUNE` and `DEMO` after one step, written at commit cfe921b.
"""

import contextlib
import json
import os
import shutil
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gradice.cli.main import main
from gradice.cli.rewards import ScoredBatch
from tests.lm import tiny

RELEASED = Path(__file__).parent / "released"
TUNE = "tune --model model --prompts prompts.jsonl --out out --max-tokens 2 --kl 0 --rank 1 --batch-size 2 --samples 2"
DEMO = "demo --data images.npy --out demo"
REWARDS = """
import signal

def reward(completions):
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))  # only the main thread may
    return [0.25] * len(completions)

def bonus(completions):
    return [0.5] * len(completions)

def fail(completions):
    raise ValueError
"""


def run_tune(options="", rewards="r.py:reward r.py:bonus", held_out="held-out.jsonl"):
    reward_flags = [f"--reward={target}" for target in rewards.split()]
    return main([*TUNE.split(), "--steps=1", f"--held-out={held_out}", *reward_flags, *options.split()])


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".pyc"}


def read_log(directory="out/run"):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        tiny.write("model")
        # It prints the time, so the tokens of a prompt would differ in every process.
        template = "{% for digit in strftime_now('%f') %}{{ 'red ' if digit < '5' else 'cat ' }}{% endfor %}"
        tiny.update_json("model/tokenizer_config.json", chat_template=template + tiny.TEMPLATE)
        Path("r.py").write_text(REWARDS)
        lines = [json.dumps({"prompt": [{"role": "user", "content": word}]}) + "\n" for word in ("red", "cat", "dog")]
        Path("prompts.jsonl").write_text("".join(lines))
        Path("held-out.jsonl").write_text(lines[0])
        assert run_tune() == 0
    return directory


@pytest.fixture
def finished_run(original_run, tmp_path):
    """A copy, so each test also checks that a run may move together with its inputs."""
    shutil.copytree(original_run, tmp_path, dirs_exist_ok=True)


def assert_rejected(capsys, message, *args, **kwargs):
    files = read_files()
    capsys.readouterr()
    assert run_tune(*args, **kwargs) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_files() == files


def test_a_run_resumes_later_with_an_edited_reward_and_another_learning_rate_and_logs_both(finished_run, capsys):
    Path("r.py").write_text(REWARDS.replace("0.25", "1.0"))
    Path("out/notes.txt").write_text("mine")
    assert run_tune("--steps 2 --learning-rate 0.5 --no-merge", rewards="r.py:bonus ./r.py:reward") == 0
    printed = capsys.readouterr().out
    assert "left out of training, as they are also in --held-out: 1." in printed
    assert "on 2 prompts, with 1 held out" in printed and "Resuming from step 1." in printed
    log = [(row["step"], row.get("reward"), row.get("reward_edits")) for row in read_log()]
    assert log == [(0, 0.75, None), (1, None, 1), (1, 1.5, None)]
    assert json.loads(Path("out/held-out.jsonl").read_text())["reward_after"] == 1.5
    assert [row["learning_rate"] for row in read_log() if "reward" in row] == pytest.approx([1e-4, 0.5])
    assert {path.name for path in Path("out").iterdir()} == {"adapter", "held-out.jsonl", "notes.txt", "run"}
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("option", ["--reward-weights 1 2", "--mask-truncated", "--warmup-steps 1"])
def test_another_setting_is_rejected(finished_run, option, capsys):
    assert_rejected(capsys, option.split()[0][2:].replace("-", "_"), option)


@pytest.mark.parametrize("rewards", ["r2.py:reward r2.py:bonus", "r.py:reward", "r.py:reward r.py:bonus r.py:bonus"])
def test_another_reward_is_rejected(finished_run, rewards, capsys):
    shutil.copy("r.py", "r2.py")
    assert_rejected(capsys, "its --reward is", rewards=rewards)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"rope_theta": 5.0}, "rotary positions"),
        ({"rms_norm_eps": 0.1}, "epsilon"),
        ({"hidden_act": "relu"}, "activation"),
    ],
)
def test_another_configuration_is_rejected(finished_run, setting, message, capsys):
    tiny.update_json("model/config.json", **setting)
    assert_rejected(capsys, message)


def test_another_first_layer_is_rejected(finished_run, capsys):
    weights = tiny.make_weights()
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    safetensors.numpy.save_file(weights, "model/model.safetensors")
    assert_rejected(capsys, "differs in its weights")


def test_holding_out_a_prompt_that_was_trained_on_is_rejected(finished_run, capsys):
    Path("held-out.jsonl").write_text(Path("prompts.jsonl").read_text().splitlines()[1])
    assert_rejected(capsys, "the training prompts")


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "held-out.jsonl", "config.json", "chat_template.jinja", "adapter/adapter_model.safetensors"],
)
def test_a_changed_or_added_output_is_not_overwritten(finished_run, name, capsys):
    with open(f"out/{name}", "ab") as file:
        file.write(b" ")
    assert_rejected(capsys, f"would overwrite 'out/{name}'")


def test_a_file_that_appears_during_training_is_not_overwritten(finished_run, capsys, monkeypatch):
    empty_batch = ScoredBatch([], np.empty((0, 2)), np.empty(0))
    monkeypatch.setattr("gradice.cli.monitoring.TuningMonitor.collect_results", lambda _: (empty_batch, empty_batch))
    monkeypatch.setattr("gradice.cli.tuner.Tuner.fit", lambda *_, **__: Path("out/held-out.jsonl").write_text("mine"))
    assert run_tune() == 1
    assert "would overwrite" in capsys.readouterr().err
    assert Path("out/held-out.jsonl").read_text() == "mine"


def test_an_output_of_the_run_is_not_overwritten_if_it_is_an_input(finished_run, capsys):
    assert_rejected(capsys, "an input of --held-out", held_out="out/held-out.jsonl")
    assert_rejected(capsys, "an input of --model", "--model out")
    os.symlink("out", "link")
    assert_rejected(capsys, "an input of --model", "--model link")


def test_a_run_that_failed_before_its_first_step_owns_no_files(finished_run, capsys):
    assert run_tune("--out b", rewards="r.py:fail") == 1
    assert Path("b/run/lock").exists()
    shutil.copy("held-out.jsonl", "b")
    assert_rejected(capsys, "an input of --held-out", "--out b", held_out="b/held-out.jsonl")
    assert_rejected(capsys, "this run did not write", "--out b")
    shutil.copytree("model", "b", dirs_exist_ok=True)
    assert_rejected(capsys, "an input of --model", "--out b --model b")


def test_a_damaged_record_is_an_error(finished_run, capsys):
    Path("out/run/tune.json").write_text('{"start')
    assert_rejected(capsys, "tune.json' is unreadable, damaged")


@pytest.mark.slow
def test_a_released_tuning_run_resumes_and_loses_no_file(tmp_path, capsys):
    """Its chat template prints the year, and it trained on its held-out prompt."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    Path("r.py").write_text(REWARDS)
    os.utime("out/run/lock", (datetime(2027, 1, 10).timestamp(),) * 2)
    old_completions = Path("out/held-out.jsonl").read_text()
    assert [run_tune(f"--steps {steps} --learning-rate 0.00{steps}", rewards="r.py:reward") for steps in (2, 3)] == [
        0,
        0,
    ]
    printed = capsys.readouterr().out
    assert "Resuming from step 1." in printed and "Resuming from step 2." in printed and "optimistic" in printed
    assert [row["step"] for row in read_log()] == [0, 1, 2]
    assert [path.read_text() for path in Path("out/run").glob("previous-output-*/held-out.jsonl")] == [old_completions]


def test_a_released_demo_run_resumes(tmp_path, capsys, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main([*DEMO.split(), "--steps", "2"]) == 0
    assert "Resuming from step 1." in capsys.readouterr().out
    assert read_log("demo")[-1]["step"] == 2
