"""Writes the results of `gradice tune` to `--out`. It overwrites only files that the run wrote, and never an input."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from gradice.cli.policies import TunedPolicy
from gradice.cli.run_record import RECORD_FILENAME, RunRecord, compute_file_digest
from gradice.core.errors import ArgumentError
from gradice.lm import pretrained
from gradice.lm.adapters import LoRA
from gradice.lm.files import WEIGHTS, ModelError, list_small_files
from gradice.lm.peft_format import ADAPTER_CONFIG, ADAPTER_WEIGHTS, write_adapter

RUN_DIRECTORY, HELD_OUT_FILENAME = "run", "held-out.jsonl"
ADAPTER_DIRECTORY, BACKUP_DIRECTORY = "adapter", "previous-output"


def check_inputs_are_not_outputs(output_directory: Path, inputs: Mapping[str, str | None]) -> None:
    """Rejects any of `inputs`, which maps flags to paths, that the run would overwrite."""
    names = [*_list_output_files(output_directory), f"{RUN_DIRECTORY}/log.jsonl", f"{RUN_DIRECTORY}/{RECORD_FILENAME}"]
    output_paths = {os.path.realpath(output_directory / name) for name in names}
    for flag, input_path in inputs.items():
        if input_path is None:
            continue
        paths = [Path(input_path)]
        if os.path.isdir(input_path):
            paths = [Path(input_path, name) for name in _list_output_files(Path(input_path))]
        for path in paths:
            if os.path.exists(path) and os.path.realpath(path) in output_paths:
                raise ArgumentError(f"Tuning would overwrite {str(path)!r}, an input of {flag}. Choose another --out.")


def check_outputs_are_unmodified(output_directory: Path, record: RunRecord) -> None:
    """Rejects a directory that has an output file which the run did not write, or which has changed since."""
    if os.path.exists(output_directory) and not os.path.isdir(output_directory):
        raise ArgumentError(f"--out must be a directory, and {str(output_directory)!r} is a file.")
    if os.path.lexists(path := output_directory / ADAPTER_DIRECTORY) and not os.path.isdir(path):
        raise ArgumentError(f"Tuning writes the directory {str(path)!r}, which is a file. Move it away.")
    if record.outputs is None:  # `write_outputs` then backs up each file
        return
    for name in _list_output_files(output_directory):
        if not _has_digest(path := output_directory / name, record.outputs.get(name, [])):
            raise ArgumentError(
                f"Tuning would overwrite {str(path)!r}, which this run did not write or which has changed since. Move "
                "it away, or choose another --out."
            )


def write_policy(
    directory: Path, policy: TunedPolicy, stop_tokens: tuple[int, ...], base_model_name: str, *, merge: bool
) -> None:
    """Writes the adapter, if there is one, and with `merge` the whole model. Both declare `stop_tokens`."""
    if isinstance(policy, LoRA):
        policy.base.stop_tokens = stop_tokens
        write_adapter(directory / ADAPTER_DIRECTORY, policy, base_model_name)
    else:
        policy.model.stop_tokens = stop_tokens
    if merge:
        pretrained.save(directory, policy if isinstance(policy, LoRA) else policy.model)


def write_outputs(output_directory: Path, record: RunRecord, write_files: Callable[[Path], None]) -> Path | None:
    """Replaces the run's outputs by the files that `write_files` puts in a directory, and records their digests.

    Returns:
        The directory to which files of unknown origin were moved, if there were any.
    """
    run_directory, backup_directory = output_directory / RUN_DIRECTORY, None
    try:
        with tempfile.TemporaryDirectory(prefix=".gradice-", dir=output_directory) as staging:
            write_files(Path(staging))
            digests = {name: compute_file_digest(Path(staging, name)) for name in _list_output_files(Path(staging))}
            check_outputs_are_unmodified(output_directory, record)  # again, since training may have taken days
            if record.outputs is None:
                backup_directory, record.outputs = _back_up_outputs(output_directory, digests), {}
            # Both versions count as the run's own until all are replaced, so a killed process can resume.
            for name, digest in digests.items():
                record.outputs.setdefault(name, []).append(digest)
            record.save(run_directory)
            for name in digests:
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, name).replace(output_directory / name)
        for name in record.outputs.keys() - digests.keys():
            (output_directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"Could not write the results to {str(output_directory)!r}: {error.strerror}.") from error
    record.outputs = {name: [digest] for name, digest in digests.items()}
    record.save(run_directory)
    return backup_directory


def _back_up_outputs(output_directory: Path, new_digests: dict[str, str]) -> Path | None:
    """Moves each existing output that differs from its replacement to a new directory, and returns that."""
    names = _list_output_files(output_directory)
    if not (names := [name for name in names if not _has_digest(output_directory / name, [new_digests.get(name, "")])]):
        return None
    backup_directory = Path(tempfile.mkdtemp(prefix=f"{BACKUP_DIRECTORY}-", dir=output_directory / RUN_DIRECTORY))
    for name in names:
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).rename(backup_directory / name)
    return backup_directory


def _list_output_files(directory: Path) -> list[str]:
    adapter_names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *list_small_files(directory / ADAPTER_DIRECTORY)]
    names = [WEIGHTS, HELD_OUT_FILENAME, *list_small_files(directory)]
    names += [f"{ADAPTER_DIRECTORY}/{name}" for name in adapter_names]
    return [name for name in names if os.path.lexists(directory / name)]


def _has_digest(path: Path, digests: list[str]) -> bool:
    try:
        return bool(digests) and path.is_file() and compute_file_digest(path) in digests
    except OSError:
        return False
