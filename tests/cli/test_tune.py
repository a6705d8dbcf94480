import itertools
import json
import re
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from gradice import lm
from gradice.cli.data_files import RowLocation
from gradice.cli.main import main
from gradice.cli.prompt_rows import PromptRow, read_prompt_rows, split_held_out
from gradice.cli.prompts import PromptDataset
from gradice.cli.rewards import Completion, RewardError, RewardSet
from tests.lm import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "tune"
REWARDS = """
import os

def starts_with_word(prompts, completions, word, **others):
    assert [len(set(map(str, prompts[i : i + 8]))) for i in range(0, len(prompts), 8)] == [1] * 4 or len(prompts) < 8
    with open("calls", "a") as calls:
        calls.write(".")
    if os.path.exists("fail") and os.path.getsize("calls") == 4:
        return [1 / 0]
    return [float(completion[0]["content"].startswith(expected)) for completion, expected in zip(completions, word)]

def constant(completions): return [0.25] * len(completions)
async def limited(completions):
    async def grade():
        async with SEMAPHORE:
            await asyncio.sleep(0)
        return 1
    return await asyncio.gather(*(grade() for _ in completions))
import asyncio
SEMAPHORE = asyncio.Semaphore(1)

def needs(completions, solution): ...
async def return_value(prompts, completions, completion_ids, value): return value[0]
def swallows_interrupt(completions):
    try:
        time.sleep(1000)
    except BaseException:
        return [0] * len(completions)
async def hangs(completions): await asyncio.sleep(1000)
def logs_too_few(completions, log_extra): log_extra("column", [1])
import functools, time
several = [constant, functools.partial(return_value, completion_ids=None), constant]
def echo(**arguments): raise SystemExit(sorted(arguments.items()))
"""


def make_chat(text):
    return [{"role": "user", "content": text}]


def nest_column(depth):
    return '{"prompt": "red", "deep": ' + "[" * depth + "]" * depth + "}"


def write_prompts(rows, name="prompts.jsonl"):
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    tiny.write("model")
    Path("rewards.py").write_text(REWARDS)
    Path("broken.py").write_text("import a_module_that_is_missing")
    pairs = itertools.product(["red", "green", "blue", "cat", "dog"], repeat=2)
    write_prompts({"prompt": make_chat(f"{a} {b} ?"), "word": "yes"} for a, b in pairs)


def run_tune(*options):
    defaults = "--model model --prompts prompts.jsonl --out out --max-tokens 2"
    defaults += "" if "--reward" in options else " --reward rewards.py:starts_with_word"
    return main(["tune", *defaults.split(), "--learning-rate", "0.02", *options])


@pytest.mark.slow
def test_it_learns_and_resumes_after_the_reward_fails(capsys):
    Path("fail").touch()
    assert run_tune("--steps", "30") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"raised ZeroDivisionError.*rewards.py, line 9\).*resumes from step 2", line)
    assert not Path("out/model.safetensors").exists()

    assert run_tune("--steps", "30") == 0
    printed = capsys.readouterr().out
    assert "Resuming from step 2." in printed and "0.000 before, 1.000 after 30 steps" in printed
    rewards = re.findall(r"step +\d+  reward +(\S+)  reward_std.* kl +\d.* for '", printed)
    # By chance it is 0.03. The tiny model's frozen head cannot make any completion much likelier than 0.6.
    assert len(rewards) == 28 and np.array(rewards[-10:], float).mean() > 0.4
    completions = [json.loads(line) for line in Path("out/held-out.jsonl").read_text().splitlines()]
    assert [completion["after"].split()[0] for completion in completions] == ["yes"] * 3
    tokens = lm.tokenizer("out").apply_chat_template(completions[0]["prompt"], add_generation_prompt=True)["input_ids"]
    assert tiny.WORDS[int(lm.load("out")(tokens)[-1].argmax())] == "yes"
    saved = safetensors.numpy.load_file(max(Path("out/run").glob("checkpoint-*")))
    assert all("adapters" in name for name in saved if name.startswith("state.model"))

    assert run_tune("--rank", "2") == 1
    assert "another model or settings" in capsys.readouterr().err


@pytest.mark.slow
def test_grpo_with_reused_completions_learns(capsys):
    options = "--method grpo --updates 2 --kl 0 --steps 20 --dtype bfloat16 --recompute"
    assert run_tune(*options.split()) == 0
    assert "0.000 before, 1.000 after" in capsys.readouterr().out
    assert Path("calls").stat().st_size == 22  # once for each step, and once each before and after


@pytest.mark.slow
def test_a_sharded_run_resumes_an_unsharded_one_with_the_same_result():
    assert [
        run_tune("--steps", "3", "--out", "whole"),
        run_tune("--steps", "1"),
        run_tune("--steps", "3", "--shard"),
    ] == [0] * 3
    whole, sharded = (safetensors.numpy.load_file(f"{out}/model.safetensors") for out in ("whole", "out"))
    for name, expected in whole.items():
        np.testing.assert_allclose(sharded[name], expected, atol=1e-3)
    assert Path("out/held-out.jsonl").read_text() == Path("whole/held-out.jsonl").read_text()


@pytest.mark.parametrize(
    ("second_line", "options", "message"),
    [
        ('{"prompt": ', "", "Line 2 of 'prompts.jsonl' is not JSON"),
        ('{"text": "red"}', "", "Line 2 of 'prompts.jsonl' has no column 'prompt'. Its columns are 'text'"),
        ({"prompt": make_chat("red"), "tools": "[{"}, "", "column 'tools' that is not JSON"),
        ({"prompt": make_chat("red"), "chat_template_kwargs": [1]}, "", "must have an object in its column"),
        ({"prompt": "red"}, "--prompt-column question", "has no column 'question'"),
        ({"prompt": "red"}, "--reward-weights 1 2", "one number for each reward function"),
        ({"prompt": "red"}, "--rank 0 --no-merge", "would leave no output"),
        ({"prompt": "red"}, "--gradient-accumulation-steps 65536", "limit of 262,144"),
        ('{"prompt": [{"role": "user"}]}', "", "Line 2 of 'prompts.jsonl' must have some text"),
        ('{"prompt": "red", "completions": 1}', "", "has a column 'completions'"),
        ('{"prompt": " "}', "", "Line 2 of 'prompts.jsonl' has a prompt with no tokens"),
        ({"prompt": "red " * 79}, "", "Line 2 of 'prompts.jsonl' has a prompt of 79 tokens"),
        ("", "", "only one prompt"),
        ({"prompt": [{"role": " User.", "content": "red"}]}, "", "Write it as 'user'"),
        ({"prompt": [{"role": "critic", "content": "red"}]}, "", "Pickled weights"),
        pytest.param({"prompt": "red " * 500_001}, "", "over the limit of 2,000,000", id="long string"),
        pytest.param({"prompt": make_chat("red " * 500_000)}, "", "over the limit of 2,000,000", id="long message"),
        pytest.param(nest_column(600), "", "limit of 100 levels", id="600 levels"),
        pytest.param(nest_column(200_000), "", "limit of 100 levels", id="200,000 levels"),
        pytest.param(nest_column(99), "", "Pickled weights", id="nesting at the limit"),
        ({"prompt": "red"}, "--held-out prompts.jsonl", "none is left to train on"),
        ({"prompt": "red"}, "--batch-size 1024 --samples 1024", "limit of 262,144"),
        (
            {"prompt": "red"},
            "--batch-size 4096 --samples 64 --rank 8192 --updates 1000 --method ppo",
            "Pickled weights",
        ),
        ({"prompt": "red"}, "--held-out absent", "Could not read the prompts 'absent'"),
        ({"prompt": "red"}, "--reward rewards.py:absent", "no function 'absent'"),
        ({"prompt": "red"}, "--reward broken.py:f", "cannot be imported: ModuleNotFoundError"),
        ({"prompt": "red"}, "--reward rewards.py:needs", "'solution'"),
        ({"prompt": "red"}, "--out model", "would overwrite"),
        ({"prompt": "red"}, "--out rewards.py", "is a file"),
        ({"prompt": "red"}, "--updates 2", "--method ppo"),
        ({"prompt": "red"}, "--model .", "no config.json"),
        ({"prompt": "red"}, "", "Pickled weights"),
    ],
)
def test_bad_input_gets_one_line_before_the_weights_are_read(second_line, options, message, capsys):
    Path("model/model.safetensors").rename("model/pytorch_model.bin")
    write_prompts([{"prompt": "cat", "word": "yes"}, second_line])
    assert run_tune(*options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out").exists()


@pytest.mark.parametrize(
    "option",
    [
        *("--kl -1", "--temperature 0", "--temperature 1e-45", "--learning-rate nan", "--samples 1"),
        *(f"--{name} 2000000000" for name in ("batch-size", "samples", "rank", "max-tokens", "updates", "kl")),
        *("--temperature 1e39", "--learning-rate 1e39", "--steps 3000000000", "--seed 3000000000"),
        *("--warmup-steps -1", "--gradient-accumulation-steps 0", "--eval-every 0", "--rank -1"),
        *("--reward-weights nan", "--reward-timeout inf"),
    ],
)
def test_a_number_out_of_range_is_rejected(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_tune(*option.split())
    assert re.search(f"argument {option.split()[0]}: .* to the limit of", capsys.readouterr().err)


def test_a_second_prompt_file_is_not_dropped_silently(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_tune("--prompts", "more.jsonl")
    assert "takes one file" in capsys.readouterr().err


def test_a_line_over_the_limit_is_rejected(capsys, monkeypatch):
    monkeypatch.setattr("gradice.cli.data_files.MAX_LINE_BYTES", 2**20)
    write_prompts([{"prompt": "cat"}, {"prompt": "red", "word": "x" * 2**20}])
    assert run_tune() == 1
    assert "Line 2 of 'prompts.jsonl' is over the limit of 1 MiB" in capsys.readouterr().err


def test_a_step_that_cannot_fit_in_memory_is_rejected(capsys):
    tiny.update_json("model/config.json", max_position_embeddings=2**21)
    assert run_tune("--batch-size", "4096", "--samples", "64", "--max-tokens", "1000000") == 1
    assert re.search("needs at least .* GiB .* Lower --batch-size", capsys.readouterr().err)


def test_a_failed_allocation_names_the_flags_to_lower(capsys, monkeypatch):
    # 256 TiB exceeds the address space, so the allocation fails at once.
    monkeypatch.setattr("gradice.cli.tune.Tuner", lambda *_, **__: jnp.zeros((2**23, 2**23)).block_until_ready())
    assert run_tune() == 1
    assert "ran out of memory. Lower --batch-size" in capsys.readouterr().err


def test_a_token_that_the_model_lacks_is_rejected(capsys):
    tiny.update_json("model/config.json", vocab_size=11)
    assert run_tune() == 1
    assert "the token '?', whose index 11 is outside" in capsys.readouterr().err


def compute_totals(function, weights=None, timeout_seconds=60, **columns):
    rows = [PromptRow(RowLocation("file", 1), "cat", columns), PromptRow(RowLocation("file", 5), make_chat("dog"), {})]
    with RewardSet([f"rewards.py:{name}" for name in function.split()], rows, weights, timeout_seconds) as reward:
        return reward.score_completions([Completion(row, [4, 0], "yes") for row in rows], "state").totals


def test_several_rewards_are_summed():
    assert compute_totals("return_value constant", value=[1, 2]).tolist() == [1.25, 2.25]
    with pytest.raises(RewardError, match="overflows"):
        compute_totals("return_value return_value", value=[3e38, 0])


def test_weights_apply_to_a_list_of_functions_and_none_is_left_out():
    assert compute_totals("several", [4, -1, 8], value=[None, 2]).tolist() == [3, 1]
    np.testing.assert_array_equal(compute_totals("return_value", value=[None, 2]), [np.nan, 2])
    with RewardSet(["rewards.py:several"], [PromptRow(RowLocation("file", 1), "cat", {"value": 1})]) as rewards:
        assert rewards.names == ["constant.1", "return_value", "constant.3"]


@pytest.mark.skipif(sys.platform == "win32", reason="the timeout needs POSIX signals")
@pytest.mark.parametrize("function", ["swallows_interrupt", "hangs"])
def test_a_blocked_reward_times_out(function):
    with pytest.raises(RewardError, match=f"{function}' took more than 0.1 seconds.*--reward-timeout"):
        compute_totals(function, timeout_seconds=0.1)


def test_a_column_of_the_wrong_length_names_the_line_that_logs_it():
    with pytest.raises(RewardError, match=r"each of 2 completions, not 1 \(.*rewards.py, line"):
        compute_totals("logs_too_few")


def test_an_async_reward_always_runs_on_the_same_event_loop():
    rows = [PromptRow(RowLocation("file", 1), "cat", {})]
    with RewardSet(["rewards.py:limited"], rows) as reward:
        assert [reward.score_completions([Completion(rows[0], [4], "yes")] * 3).totals.tolist() for _ in range(2)] == [
            [1, 1, 1]
        ] * 2


def test_the_reward_is_called_as_in_trl():
    assert compute_totals("return_value", value=[True, 2.5]).tolist() == [1, 2.5]
    with pytest.raises(RewardError) as caught:
        compute_totals("echo", extra=3)
    arguments = dict(caught.value.__cause__.code)
    assert callable(arguments.pop("log_metric")) and callable(arguments.pop("log_extra"))
    assert arguments == {
        "trainer_state": "state",
        "prompts": ["cat", make_chat("dog")],
        "completions": ["yes", [{"role": "assistant", "content": "yes"}]],
        "completion_ids": [[4, 0], [4, 0]],
        "extra": [3, None],
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, float("nan")], "returned nan for the completion 'yes' of line 5"),
        (None, "not None"),
        ([1e60, 1], "finite"),
        ([1], "each of 2 completions, not a list of 1"),
        (1.0, "not 1.0"),
        (["good", "bad"], "list of numbers"),
    ],
)
def test_a_bad_reward_is_an_error(value, message):
    with pytest.raises(RewardError, match=message):
        compute_totals("return_value", value=value)


def test_batches_have_few_lengths_cover_each_epoch_and_resume():
    rows = [PromptRow(RowLocation("file", n), "cat " * n, {}) for n in range(1, 200, 10)]
    prompts = PromptDataset(
        rows, [PromptRow(RowLocation("file", 1), make_chat("red"), {})], lm.tokenizer("model"), 1000, 8
    )
    assert prompts.tokens[-1] == [2, 6, 0, 3]  # the template: user red <end> assistant
    batches = list(itertools.islice(prompts.iterate_batches(0, size=2, seed=1), 40))
    assert {batch["tokens"].shape[1] for batch in batches} == {47, 95, 191}
    rows = np.concatenate([batch["row"] for batch in batches])
    assert sorted(rows[:20]) == sorted(rows[20:40]) == list(range(20)) and list(rows[:20]) != list(rows[20:40])
    assert all((batch["mask"].sum(1) == 10 * batch["row"] + 1).all() for batch in batches)
    np.testing.assert_equal(next(prompts.iterate_batches(13, size=2, seed=1)), batches[13])


def test_a_repeated_prompt_is_never_on_both_sides():
    training, held_out = split_held_out(read_prompt_rows("prompts.jsonl") * 2)
    assert (len(training), len(held_out)) == (44, 6)
    assert not {line.text for line in training} & {line.text for line in held_out}


def test_the_example_s_reward_grades_its_prompts():
    training, held_out = (read_prompt_rows(str(EXAMPLE / name)) for name in ("prompts.jsonl", "held-out.jsonl"))
    assert not {line.columns["city"] for line in training} & {line.columns["city"] for line in held_out}
    line = held_out[0]
    completions = [Completion(line, [], text) for text in (line.columns["city"], line.text)]
    with RewardSet([f"{EXAMPLE / 'reward.py'}:only_the_city"], training) as reward:
        assert reward.score_completions(completions).totals.tolist() == [1, 0]
