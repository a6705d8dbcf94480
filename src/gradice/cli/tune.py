"""`gradice tune`: tunes a pretrained language model on rewards that are written in Python."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jax

from gradice.cli.limits import check_memory, check_settings, report_memory_errors
from gradice.cli.monitoring import TuningMonitor, format_results, print_results
from gradice.cli.outputs import (
    ADAPTER_DIRECTORY,
    HELD_OUT_FILENAME,
    RUN_DIRECTORY,
    check_inputs_are_not_outputs,
    check_outputs_are_unmodified,
    write_outputs,
    write_policy,
)
from gradice.cli.prompt_rows import exclude_held_out, read_prompt_rows, split_held_out
from gradice.cli.prompts import PromptDataset
from gradice.cli.rewards import RewardError, RewardSet
from gradice.cli.run_record import RunRecord, compute_partial_checksum, read_checkpoint_config
from gradice.cli.settings import TuningSettings
from gradice.cli.tuner import Tuner
from gradice.core.errors import ArgumentError
from gradice.core.extras import import_extra
from gradice.lm import pretrained
from gradice.train.callbacks import Callback
from gradice.train.trainer import Trainer

_EDIT_COUNT_METRIC = "reward_edits"


def run_tune(
    *,
    model: str,
    prompts: str,
    held_out: str | None,
    prompt_column: str,
    chat_template_kwargs: dict[str, Any] | None,
    reward: Sequence[str],
    reward_weights: Sequence[float] | None,
    reward_timeout: float,
    out: Path,
    dtype: str | None,
    eval_every: int | None,
    merge: bool,
    recompute: bool,
    shard: bool,
    tensorboard: bool,
    **options: Any,
) -> None:
    # The checks run from the quickest to the slowest, and those that can come before the weights are fetched do.
    run_directory = out / RUN_DIRECTORY
    saved_config = read_checkpoint_config(run_directory)
    settings = TuningSettings(dtype=dtype or saved_config.get("dtype") or get_default_dtype(), **options)
    check_settings(settings)
    if not (merge or settings.rank):
        raise ArgumentError("--no-merge would leave no output, since --rank 0 has no adapter. Omit one of them.")
    if tensorboard:
        import_extra("tensorboardX", "tensorboard")
    check_inputs_are_not_outputs(out, {"--model": model, "--prompts": prompts, "--held-out": held_out})
    record = RunRecord.load(run_directory)
    check_outputs_are_unmodified(out, record)
    rows = read_prompt_rows(prompts, prompt_column)
    rows, held_out_rows = (
        split_held_out(rows) if held_out is None else (rows, read_prompt_rows(held_out, prompt_column))
    )
    training_rows = exclude_held_out(rows, held_out_rows)

    with RewardSet(reward, [*rows, *held_out_rows], reward_weights, reward_timeout) as rewards, report_memory_errors():
        record.update_rewards(rewards.functions, run_directory)
        sizes, tokenizer = pretrained.read_model_sizes(model), pretrained.tokenizer(model)
        dataset = PromptDataset(
            training_rows,
            held_out_rows,
            tokenizer,
            sizes.context_length,
            settings.max_tokens,
            datetime.fromisoformat(record.start_time),
            chat_template_kwargs,
        )
        dataset.check_vocabulary(sizes.vocabulary_size)
        record.update_prompts(dataset.compute_checksum())
        if record.checkpoint_prompts is None:
            is_legacy = record.outputs is None
            record.checkpoint_prompts = dataset.compute_legacy_checksum(rows) if is_legacy else record.prompts

        base = pretrained.load(model, dtype=settings.dtype if settings.rank else "float32", recompute=recompute)
        check_memory(base, dataset, settings, shard=shard)
        record.update_model(base)
        initial_learning_rate: float = saved_config.get("learning_rate", settings.learning_rate)
        config = _describe_rewards(rewards) | {
            "model": compute_partial_checksum(base),
            "prompts": record.checkpoint_prompts,
            # The checkpoints keep the initial value, so that the trainer accepts another.
            "learning_rate": initial_learning_rate,
        }
        previous_learning_rate = record.learning_rate or initial_learning_rate
        record.learning_rate = settings.learning_rate
        tuner = Tuner(
            base, tokenizer, dataset, rewards, settings, run_directory, config, shard=shard, tensorboard=tensorboard
        )
        del base  # with --rank 0 the policy has its own copies
        if excluded_count := len(rows) - len(training_rows):
            print(f"Rows of --prompts left out of training, as they are also in --held-out: {excluded_count:,}.")
            if record.checkpoint_prompts != record.prompts:
                print("The first steps of this run did train on them, so its held-out reward is optimistic.")
        print(
            f"Tuning with {settings.method.upper()} on {len(training_rows):,} prompts, with {len(held_out_rows):,} "
            "held out."
        )
        monitor = TuningMonitor(tuner, rewards.names, run_directory, eval_every)
        try:
            tuner.fit(settings.steps, callbacks=[_RecordSaver(record, run_directory, previous_learning_rate), monitor])
            before, after = monitor.collect_results()
        except (KeyboardInterrupt, RewardError) as error:
            if step := tuner.trainer.step:
                error.add_note(f"The same command resumes from step {step:,}.")
            raise

    def write_files(directory: Path) -> None:
        base_model_name = os.path.abspath(model) if os.path.isdir(model) else model
        write_policy(directory, tuner.policy, tuner.stop_tokens, base_model_name, merge=merge)
        (directory / HELD_OUT_FILENAME).write_text(format_results(before, after))

    if backup_directory := write_outputs(out, record, write_files):
        print(f"The run has no record of the files that were in {out}, so they were moved to {backup_directory}.")
    print_results(before, after, tuner.trainer.step)
    if merge:
        print(f"The tuned model is in {out}.")
    if settings.rank:
        print(f"The PEFT adapter is in {out / ADAPTER_DIRECTORY}.")
    print(f"Every held-out completion is in {out / HELD_OUT_FILENAME}.")


def get_default_dtype() -> str:
    """Returns bfloat16 on an accelerator, except on NVIDIA GPUs before Ampere, which do not support it."""
    device = jax.local_devices()[0]
    is_old_gpu = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return "float32" if device.platform == "cpu" or is_old_gpu else "bfloat16"


def _describe_rewards(rewards: RewardSet) -> dict[str, Any]:
    """Returns the rewards' part of the checkpoints' settings, which does not depend on their order."""
    weights = sorted(zip((function.name for function in rewards.functions), rewards.weights, strict=True))
    config: dict[str, Any] = {"reward": "+".join(name for name, _ in weights)}
    return config if set(rewards.weights) == {1} else config | {"reward_weights": weights}


class _RecordSaver(Callback):
    """Saves the record once the trainer has locked and accepted the directory, and reports what has changed."""

    def __init__(self, record: RunRecord, run_directory: Path, previous_learning_rate: float) -> None:
        self._record, self._run_directory, self._previous_learning_rate = record, run_directory, previous_learning_rate

    def on_start(self, trainer: Trainer) -> None:
        self._record.save(self._run_directory)
        # The history decides, since a killed run loses the log lines after its last checkpoint.
        if self._record.reward_edit_count > max(trainer.history.get(_EDIT_COUNT_METRIC, ()), default=0):
            trainer.log(**{_EDIT_COUNT_METRIC: self._record.reward_edit_count})
            print(f"The reward's file was edited. The log records that at step {trainer.step:,}.")
        if self._record.learning_rate != self._previous_learning_rate:
            print(
                f"--learning-rate changes from {self._previous_learning_rate:g} to {self._record.learning_rate:g} at "
                f"step {trainer.step:,}."
            )
