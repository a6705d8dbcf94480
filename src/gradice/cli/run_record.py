"""The record in `run/tune.json`: the inputs that identify a run of `gradice tune`, and the outputs that it wrote.

The trainer's checkpoints store the settings, and have only a partial checksum of the model and the reward's name.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

from gradice.cli.rewards import RewardFunction
from gradice.core.errors import CheckpointError
from gradice.core.text import format_names
from gradice.core.transfer import to_host
from gradice.lm.rotary import Rotary
from gradice.lm.transformer import Transformer

RECORD_FILENAME = "tune.json"


@dataclass
class RunRecord:
    """What a run must share with the command that resumes it.

    Attributes:
        start_time: The local time at which the run began, in ISO format. Chat templates get it as the current time.
        checkpoint_prompts: The checksum of the prompts in the checkpoints' settings.
        prompts: The checksum of the training prompts.
        model: The result of `describe_model`.
        rewards: For each reward function, its name, and the paths and digest of its file.
        reward_edit_count: How many times the run has resumed with an edited reward file.
        learning_rate: The `--learning-rate` with which the run was last started.
        outputs: For each file that the run wrote in `--out`, the digests that it may have. It is `None` if the run
            began without a record, so that its files are unknown.
    """

    start_time: str
    checkpoint_prompts: str | None = None
    prompts: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    rewards: list[dict[str, str]] = field(default_factory=list)
    reward_edit_count: int = 0
    learning_rate: float | None = None
    outputs: dict[str, list[str]] | None = field(default_factory=dict)

    @classmethod
    def load(cls, run_directory: Path) -> Self:
        """Returns the directory's record, or a new one if there is no checkpoint to resume from."""
        path, has_checkpoint = run_directory / RECORD_FILENAME, any(run_directory.glob("checkpoint-*.safetensors"))
        if os.path.exists(path):
            try:
                record = cls(**json.loads(path.read_bytes()))
                datetime.fromisoformat(record.start_time)
            except (OSError, RecursionError, TypeError, ValueError) as error:
                raise CheckpointError(
                    f"{str(path)!r} is unreadable, damaged or not the record of a run. Restore it, move it away, or "
                    "choose another --out."
                ) from error
            if has_checkpoint:
                return record
        elif has_checkpoint:
            # A run creates its lock file when it begins, and never writes to it.
            lock = run_directory / "lock"
            start_time = datetime.fromtimestamp((lock if lock.exists() else run_directory).stat().st_mtime)
            return cls(start_time.isoformat(), outputs=None)
        return cls(datetime.now().isoformat())

    def save(self, run_directory: Path) -> None:
        temporary_path = run_directory / ".gradice-record.tmp"
        try:
            with temporary_path.open("w") as file:
                json.dump(asdict(self), file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(run_directory / RECORD_FILENAME)
        except OSError as error:
            raise CheckpointError(
                f"Could not write {str(run_directory / RECORD_FILENAME)!r}: {error.strerror}."
            ) from error

    def update_prompts(self, checksum: str) -> None:
        if self.prompts not in (None, checksum):
            raise _make_mismatch_error("the training prompts, their columns or their tokens differ")
        self.prompts = checksum

    def update_model(self, model: Transformer) -> None:
        description = describe_model(model)
        if different := [name for name, value in self.model.items() if description.get(name) != value]:
            raise _make_mismatch_error(f"--model or --dtype differs in its {format_names(different, str)}")
        self.model = description

    def update_rewards(self, functions: Sequence[RewardFunction], run_directory: Path) -> None:
        """Accepts the same functions in the same files, and counts an edit of those files."""
        current = [_describe_reward(function, run_directory) for function in functions]
        if self.rewards:
            unmatched, is_edited = list(self.rewards), False
            for reward in current:
                if match := next((saved for saved in unmatched if _is_same_reward(saved, reward)), None):
                    unmatched.remove(match)
                    is_edited |= match["digest"] != reward["digest"]
            if unmatched or len(current) != len(self.rewards):
                old, new = (
                    format_names([f"{r['path']}:{r['name']}" for r in side]) for side in (self.rewards, current)
                )
                raise _make_mismatch_error(f"its --reward is {old}, not {new}")
            self.reward_edit_count += is_edited
        self.rewards = current


def read_checkpoint_config(run_directory: Path) -> dict[str, Any]:
    """Returns the `config` of the run's trainer, which is empty if there is no readable checkpoint."""
    for path in sorted(run_directory.glob("checkpoint-*.safetensors"), reverse=True):
        # The trainer reports a damaged checkpoint.
        errors = (OSError, safetensors.SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError)
        with contextlib.suppress(*errors), safetensors.safe_open(path, framework="np") as file:
            settings = json.loads(file.metadata()["manifest"])["metadata"]["settings"]
            return {name.removeprefix("config[").removesuffix("]"): value for name, value in settings.items()}
    return {}


def describe_model(model: Transformer) -> dict[str, Any]:
    """Returns JSON values that determine the model's function, whatever its directory or the layout of its files."""
    checksum = 0
    for _, weight in sorted(model.vars().items(), key=lambda item: item[0]):
        checksum = zlib.crc32(to_host(weight.value).ravel().view(np.uint8).data, checksum)
    rotary = getattr(model, "_rotary", None)
    return {
        "weights": f"{checksum:08x}",
        "attention heads": list(model._cache_shape),
        "activation": model.layers.activation,
        "normalisation epsilon": model.norm.epsilon,
        "rotary positions": rotary and _describe_rotary(rotary),
        "rotary positions by layer": [_describe_rotary(rotary) for rotary in getattr(model, "_layer_rotaries", ())],
        "sliding window": [model._window_size, *model._sliding_layers],
        "scales": [
            *(getattr(model, "_embedding_scale", 1.0), getattr(model.layers, "residual_scale", 1.0)),
            *(model._attention_scale, model._logit_scale, model._logit_cap),
        ],
        "stop tokens": sorted(model.stop_tokens),
    }


def compute_partial_checksum(model: Transformer) -> str:
    """Returns the checksum of the model in the checkpoints' settings. Changing it would reject existing runs."""
    checksum = 0
    for weight in model.vars().values():
        checksum = zlib.crc32(to_host(weight.value).ravel()[-4096:].tobytes(), checksum)
    return f"{checksum:08x}"


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe_rotary(rotary: Rotary) -> str:
    """The values are rounded, since the last bits of a power depend on the platform."""
    return " ".join(f"{value:.6g}" for value in (rotary.gain, *rotary.frequencies))


def _describe_reward(function: RewardFunction, run_directory: Path) -> dict[str, str]:
    if function.path is None:  # a module that has no file
        return {"name": function.name, "path": function.source, "relative_path": function.source, "digest": ""}
    path = function.path.resolve()
    relative_path = (
        path.relative_to(base, walk_up=True) if (base := run_directory.resolve()).anchor == path.anchor else path
    )
    digest = compute_file_digest(path)
    return {"name": function.name, "path": str(path), "relative_path": relative_path.as_posix(), "digest": digest}


def _is_same_reward(saved: dict[str, str], current: dict[str, str]) -> bool:
    """The file may have moved together with the run, or on its own if it is unchanged."""
    has_same_path = any(saved[key] == current[key] for key in ("path", "relative_path"))
    is_moved = saved["digest"] == current["digest"] and Path(saved["path"]).name == Path(current["path"]).name
    return saved["name"] == current["name"] and (has_same_path or is_moved)


def _make_mismatch_error(difference: str) -> CheckpointError:
    return CheckpointError(
        f"--out contains a run of another model or settings: {difference}. Repeat that run's arguments, or choose "
        "another --out."
    )
