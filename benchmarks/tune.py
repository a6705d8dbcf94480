"""A step of `gradice tune` against one of TRL's GRPOTrainer: python -m benchmarks.tune

Both tune a model by GRPO, as benchmarks/tune_task.py specifies. Each runs in a process of its own, one after the
other. A step takes up to a minute, so there are few rounds.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from benchmarks import tune_task
from benchmarks.peers.install import get_python_path
from benchmarks.remote import Remote, Unavailable
from benchmarks.tables import format_duration, print_row, print_table
from gradice import lm
from gradice.cli.data_files import RowLocation
from gradice.cli.prompt_rows import PromptRow
from gradice.cli.prompts import PromptDataset
from gradice.cli.rewards import RewardSet
from gradice.cli.settings import TuningSettings
from gradice.cli.tuner import Tuner

UNFUSED = "bfloat16, no fused attention"


def write_random_model(directory, config):
    """Writes a Qwen2 model in bfloat16, with a tokenizer that has one word for each token."""
    import tokenizers

    width, inner_width, vocabulary_size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    key_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, size in {"q": width, "k": key_width, "v": key_width}.items():
        layer |= {f"self_attn.{name}_proj.weight": (size, width), f"self_attn.{name}_proj.bias": (size,)}
    layer |= {"self_attn.o_proj.weight": (width, width), "mlp.down_proj.weight": (width, inner_width)}
    layer |= dict.fromkeys(["mlp.gate_proj.weight", "mlp.up_proj.weight"], (inner_width, width))
    shapes = {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"embed_tokens.weight": (vocabulary_size, width), "norm.weight": (width,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}": (0.02 * rng.standard_normal(shape, np.float32) + ("norm" in name)).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    settings = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": True}
    (directory / "config.json").write_text(json.dumps(config | settings | {"eos_token_id": 0}))

    # A directory of its own, since AutoTokenizer would impose Qwen2's byte-level tokenizer next to that config.json.
    (directory := directory / "tokenizer").mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(vocabulary_size)}, "<0>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0>", "pad_token": "<0>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(options))


def build_step(dtype, fused_attention=True):
    if not fused_attention:
        mock.patch("gradice.lm.attention.select_fused_kernel", return_value=None).start()
    task, tokenizer = tune_task.get_task(), lm.tokenizer(tune_task.get_tokenizer_name())
    model = lm.load(tune_task.get_model_name(), dtype=dtype, recompute=True)
    rows = [PromptRow(RowLocation("", i), prompt, {}) for i, prompt in enumerate(task.build_prompts(tokenizer))]
    dataset = PromptDataset(rows, [], tokenizer, model.context, task.completion_length)
    settings = TuningSettings(
        method="grpo",
        batch_size=task.prompt_count,
        samples=task.sample_count,
        max_tokens=task.completion_length,
        kl=tune_task.KL,
        learning_rate=tune_task.LEARNING_RATE,
        rank=tune_task.RANK,
        dtype=dtype,
    )
    tuner = Tuner(model, tokenizer, dataset, RewardSet(["benchmarks.tune_task:compute_rewards"], rows), settings)

    def run_step():
        tuner.fit(tuner.trainer.step + 1, progress=False)

    return run_step


WORKLOADS = {
    "float32": functools.partial(build_step, "float32"),
    "bfloat16": functools.partial(build_step, "bfloat16"),
    UNFUSED: functools.partial(build_step, "bfloat16", fused_attention=False),
}


def report(options, rounds=2, trl_python=None, extra_workloads=()):
    task = tune_task.get_task()
    workloads = [*task.dtypes, *extra_workloads]
    contenders = {f"gradice, {name}": (sys.executable, "benchmarks.tune", name) for name in workloads}
    if options.peers:
        trl = trl_python or get_python_path("trl"), "benchmarks.peers.trl", task.dtypes[0]
        contenders = {f"TRL, {task.dtypes[0]}": trl, **contenders}
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ):
        if task.random_config:
            write_random_model(Path(directory), task.random_config)
            os.environ[tune_task.MODEL_VARIABLE] = directory
        measure_contenders(contenders, rounds)


def measure_contenders(contenders, rounds):
    print_table("Tuning a language model", "Contender", "Step", "× the first", "First step", "Peak host memory")
    reference_seconds = None
    for name, arguments in contenders.items():  # together they would need over 8 GB
        try:
            with Remote(*arguments) as remote:
                seconds = statistics.median(remote.seconds_per_call(1) for _ in range(rounds))
                memory, reference_seconds = remote.peak_memory(whole=True), reference_seconds or seconds
        except Unavailable as reason:
            print_row(name, f"skipped: {reason}", "", "", "")
        else:
            ratio = f"{seconds / reference_seconds:.2f}"
            print_row(
                name, format_duration(seconds), ratio, format_duration(remote.first_call), f"{memory / 1e6:,.0f} MB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(tune_task.TASKS), help="the random ones need no download")
    parser.add_argument("--model", default=tune_task.get_model_name(), help="a name on the hub, or a directory")
    parser.add_argument("--rounds", type=int, default=2, help="steps for each contender, after its first")
    parser.add_argument("--trl-python", metavar="PATH", help="an interpreter that has TRL (default: the peers')")
    parser.add_argument("--unfused", action="store_true", help="also measure without the fused attention kernel")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    os.environ[tune_task.MODEL_VARIABLE] = options.model
    if options.task:
        os.environ[tune_task.TASK_VARIABLE] = options.task
    report(options, options.rounds, options.trl_python, [UNFUSED] * options.unfused)


if __name__ == "__main__":
    main()
