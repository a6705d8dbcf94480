"""What `gradice tune` prints, and what it logs beyond the metrics of its program."""

import json
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradice.cli.rewards import ScoredBatch
from gradice.cli.tuner import Tuner
from gradice.core.errors import CheckpointError
from gradice.train.callbacks import Callback
from gradice.train.trainer import Trainer

COMPLETIONS_DIRECTORY = "completions"
_HELD_OUT_PREFIX = "held_out/"
_PRINTED_COMPLETION_COUNT = 3
# The fields of the log that the console also shows, with their formats.
_PRINTED_FIELDS = {"reward": "6.3f", "reward_std": "5.3f", "kl": "6.3f", "entropy": "5.2f", "truncated": "4.2f"}


class TuningMonitor(Callback):
    """Prints a line for each step, evaluates the held-out prompts, and logs what the reward functions report.

    Args:
        reward_names: The names of the reward functions.
        eval_every: The steps between evaluations, or `None` for only the first and the last.
    """

    def __init__(self, tuner: Tuner, reward_names: Sequence[str], run_directory: Path, eval_every: int | None) -> None:
        self._tuner, self._reward_names, self._eval_every = tuner, reward_names, eval_every
        self._completions_directory = run_directory / COMPLETIONS_DIRECTORY
        self._evaluations: dict[int, ScoredBatch] = {}  # those of step 0 and of the latest step
        self._step_start_time, self._has_warned = 0.0, False

    def on_start(self, trainer: Trainer) -> None:
        history = trainer.history
        entries: dict[int, dict[str, float]] = defaultdict(dict)
        for name in history:
            for step, value in zip(history.steps(name).tolist(), history[name].tolist(), strict=True):
                entries[step] |= {"step": step, name: value}
        self._tuner.log_history = [entries[step] for step in range(trainer.step)]
        if trainer.step:
            print(f"Resuming from step {trainer.step:,}.", flush=True)
        else:
            print("Scoring the untuned model.", flush=True)
        self._evaluate_if_due(trainer)
        self._step_start_time = time.monotonic()

    def on_step(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        step, batches = trainer.step - 1, self._tuner.latest_batches  # the log's number for the finished step
        custom_metrics = _average_custom_metrics(batches)
        trainer.log(step, **custom_metrics)
        self._write_extra_columns(f"step-{step:09d}.jsonl", batches)
        self._tuner.log_history.append({"step": step, **metrics, **custom_metrics})
        self._warn_if_unscored(batches)
        fields = "  ".join(
            f"{name} {metrics[name]:{spec}}" for name, spec in _PRINTED_FIELDS.items() if name in metrics
        )
        (row, _, text), total = batches[0].completions[0], batches[0].totals[0]
        print(
            f"step {step:4}  {fields}  {time.monotonic() - self._step_start_time:5.1f} s  "
            f"{row.location.unit} {row.location.number} got {total:.3g} for {_quote_text(text, 32)}",
            flush=True,
        )
        self._evaluate_if_due(trainer)
        self._step_start_time = time.monotonic()

    def collect_results(self) -> tuple[ScoredBatch, ScoredBatch]:
        """Returns the held-out completions before and after. A resumed run computes the former only now."""
        after = self._evaluations.get(self._tuner.trainer.step) or self._tuner.evaluate_policy()
        return self._evaluations.get(0) or self._tuner.evaluate_base(), after

    def _evaluate_if_due(self, trainer: Trainer) -> None:
        step, history, name = trainer.step, trainer.history, _HELD_OUT_PREFIX + "reward"
        is_due = self._eval_every is not None and (step % self._eval_every == 0 or step == self._tuner.settings.steps)
        is_due = is_due and not (name in history and step in history.steps(name))
        if step and not is_due:
            return
        batch = self._tuner.evaluate_policy()
        self._evaluations = {0: self._evaluations[0]} if 0 in self._evaluations else {}
        self._evaluations[step] = batch
        print(f"Held-out reward at step {step:,}: {_average_defined(batch.totals):.3f}", flush=True)
        if is_due:
            means = zip(self._reward_names, map(_average_defined, batch.rewards.T), strict=True)
            scalars = {"reward": _average_defined(batch.totals), **{f"rewards/{n}/mean": mean for n, mean in means}}
            trainer.log(**{_HELD_OUT_PREFIX + n: x for n, x in (scalars | _average_custom_metrics([batch])).items()})
            self._write_extra_columns(f"held-out-{step:09d}.jsonl", [batch])

    def _warn_if_unscored(self, batches: Sequence[ScoredBatch]) -> None:
        unscored = (batch.completions[int(i)] for batch in batches for i in np.flatnonzero(np.isnan(batch.totals)))
        if not self._has_warned and (completion := next(unscored, None)):
            self._has_warned = True
            print(
                f"gradice: Every reward function returned None for a completion of {completion.row.location}. Such a "
                "completion gets the mean reward of its group. This warning appears once.",
                file=sys.stderr,
            )

    def _write_extra_columns(self, filename: str, batches: Sequence[ScoredBatch]) -> None:
        if not any(batch.extra_columns for batch in batches):
            return
        rows = (
            {"prompt": completion.row.prompt, "completion": completion.text, "reward": _to_json(batch.totals[index])}
            | {column: values[index] for column, values in batch.extra_columns.items()}
            for batch in batches
            for index, completion in enumerate(batch.completions)
        )
        path = self._completions_directory / filename
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(json.dumps(row, skipkeys=True, default=_serialize_value) + "\n" for row in rows))
        except OSError as error:
            raise CheckpointError(f"Could not write {str(path)!r}: {error.strerror}.") from error


def print_results(before: ScoredBatch, after: ScoredBatch, step: int) -> None:
    print(
        f"Held-out reward: {_average_defined(before.totals):.3f} before, {_average_defined(after.totals):.3f} after "
        f"{step:,} steps."
    )
    for old, new in zip(before.completions[:_PRINTED_COMPLETION_COUNT], after.completions, strict=False):
        print(f"  {_quote_text(old.row.text, 100)}")
        print(f"    before: {_quote_text(old.text)}\n    after:  {_quote_text(new.text)}")


def format_results(before: ScoredBatch, after: ScoredBatch) -> str:
    """Returns the contents of held-out.jsonl."""
    rows = (
        {"prompt": old.row.prompt, "before": old.text, "reward_before": _to_json(before.totals[index])}
        | {"after": new.text, "reward_after": _to_json(after.totals[index])}
        for index, (old, new) in enumerate(zip(before.completions, after.completions, strict=True))
    )
    return "".join(json.dumps(row, default=_serialize_value) + "\n" for row in rows)


def _average_custom_metrics(batches: Sequence[ScoredBatch]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for batch in batches:
        for name, batch_values in batch.metrics.items():
            values[f"custom/{name}"] += batch_values
    return {name: _average_defined(np.array(values[name])) for name in sorted(values)}


def _average_defined(values: np.ndarray) -> float:
    """Returns the mean of the finite values, or NaN if there are none."""
    defined = values[np.isfinite(values)].tolist()
    return statistics.fmean(defined) if defined else math.nan


def _to_json(reward: float) -> float | None:
    return None if math.isnan(reward) else float(reward)


def _serialize_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _quote_text(text: str, max_length: int = 80) -> str:
    return repr(text) if len(text) <= max_length else f"{text[:max_length]!r}..."
