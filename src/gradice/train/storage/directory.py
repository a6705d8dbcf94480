"""The run directory: its lock, and the checkpoints from which a run resumes.

docs/training.md specifies the format. A change that an older reader would misread needs a new `VERSION`.
"""

import contextlib
import errno
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gradice.core.errors import ArgumentError, CheckpointError
from gradice.core.text import format_names, format_type
from gradice.train.callback_states import SavedState
from gradice.train.data.batches import Position
from gradice.train.metrics.records import Records
from gradice.train.storage.best import Best
from gradice.train.storage.lock import lock_file
from gradice.variables.checkpoints.archive import StoredArray, open_arrays, write_arrays

VERSION = 2
MAX_CHECKPOINTS = 2

# The directories that this process is using. Some file systems have no locks, or let a process take one twice.
_locked_directories: set[str] = set()


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to resume. Random keys derive from the seed in `settings` and the step.

    In one that is being read, the arrays of `state` and `best` are still in the file, each as a `StoredArray`.
    The last four fields are as in `Progress`. A file need not have them, as the run resumes exactly without them.
    """

    state: dict[str, Any]
    position: Position
    settings: dict[str, Any]
    history: tuple[Records, ...]
    best: Best | None
    callbacks: dict[str, SavedState]
    data: dict[str, int]
    hyperparameters: dict[str, Any]
    log_size: int | None
    earlier_checksums: list[int] | None

    def write(self, path: Path) -> None:
        arrays = {f"state.{name}": value for name, value in self.state.items()}
        for i, table in enumerate(self.history):
            arrays |= {f"history.{i}.steps": table.steps, f"history.{i}.values": table.values}
        best = None
        if self.best:
            arrays |= {f"best.{name}": value for name, value in self.best._arrays.items()}
            best = {name: value for name, value in vars(self.best).items() if name != "_arrays"}
        for i, saved in enumerate(self.callbacks.values()):
            arrays |= {f"callbacks.{i}.{j}": array for j, array in enumerate(saved.arrays)}
        names = [table.names for table in self.history]
        run = {"position": asdict(self.position), "settings": self.settings, "history": names, "best": best}
        run["callbacks"] = [(name, saved.structure) for name, saved in self.callbacks.items()]
        optional = {"data": self.data, "hyperparameters": self.hyperparameters, "log_size": self.log_size}
        write_arrays(path, arrays, {"run": VERSION, **run, **optional, "earlier_checksums": self.earlier_checksums})

    @classmethod
    def parse(cls, arrays: Mapping[str, StoredArray], metadata: Mapping[str, Any]) -> "Checkpoint":
        def group(prefix: str) -> dict[str, Any]:
            return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}

        def read(prefix: str) -> dict[str, Any]:
            return {name: stored.read() for name, stored in group(prefix).items()}

        history = tuple(Records(tuple(names), **read(f"history.{i}.")) for i, names in enumerate(metadata["history"]))
        best = metadata["best"] and Best(**metadata["best"], _arrays=group("best."))
        position = Position(**metadata["position"])
        callbacks = {}
        for i, (name, structure) in enumerate(metadata["callbacks"]):
            callback_arrays = read(f"callbacks.{i}.")
            callbacks[name] = SavedState(structure, [callback_arrays[str(j)] for j in range(len(callback_arrays))])
        data = metadata.get("data", {"examples": position.length} if position.length else {})
        optional = (
            data,
            metadata.get("hyperparameters", {}),
            metadata.get("log_size"),
            metadata.get("earlier_checksums"),
        )
        return cls(group("state."), position, metadata["settings"], history, best, callbacks, *optional)


def _migrate_metadata(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metadata of an earlier version, as this one would have written it."""
    if metadata.get("run") == 1:  # it could not save a callback's state
        return {**metadata, "run": 2, "callbacks": []}
    return metadata


class RunDirectory:
    def __init__(self, directory: Any) -> None:
        if not isinstance(directory, str | os.PathLike) or "\0" in str(directory) or directory == "":
            raise ArgumentError(f"directory must be the path of a directory, not {directory!r}.")
        self.path = Path(directory).absolute()
        self.log = self.path / "log.jsonl"
        self.best = self.path / "best.safetensors"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path / "lock"

    def __str__(self) -> str:
        return f"The directory {str(self.path)!r}"

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory. The system releases the lock when the process ends, however it ends."""
        in_use = CheckpointError(f"{self} is in use by another run. Wait for it, or choose another directory.")
        identity = os.path.realpath(self.path)
        if identity in _locked_directories:
            raise in_use
        with self._report_errors():
            if not self._lock.exists() and not self.steps() and (self.log.exists() or self.best.exists()):
                raise CheckpointError(f"{self} has files that a run would overwrite. Choose another directory.")
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.open("ab", buffering=0)
        with file, contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_file(file))
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise in_use from None
                warnings.warn(f"{self} cannot be locked, so see that no other run uses it: {error}", stacklevel=2)
            _locked_directories.add(identity)
            stack.callback(_locked_directories.remove, identity)
            yield

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"{self} cannot be used for a run: {error.strerror}.") from error

    def steps(self) -> list[int]:
        """The step of each checkpoint, newest first."""
        with self._report_errors():  # Path.glob would find nothing in a directory that it may not list
            names = os.listdir(self.path) if self.path.exists() else []
        matches = (re.fullmatch(r"checkpoint-([0-9]{9,})\.safetensors", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def open_newest(self, files: contextlib.ExitStack) -> Checkpoint | None:
        """The newest checkpoint that is intact, whose file is left for `files` to close.

        One that the system will not read may be intact, so that is an error.
        """
        corruption_errors: list[CheckpointError] = []
        for step in self.steps():
            try:
                contents = files.enter_context(open_arrays(self._get_checkpoint_path(step)))
            except CheckpointError as error:
                if isinstance(error.__cause__, OSError):
                    raise CheckpointError(
                        f"{self} cannot be resumed, and was left as it is. {error} Make that file readable, or move it "
                        "away to resume from an earlier checkpoint."
                    ) from error.__cause__
                corruption_errors.append(error)
                continue
            if corruption_errors:
                warnings.warn(
                    f"Resuming from step {step}, as a later checkpoint is unusable: {corruption_errors[0]}",
                    stacklevel=2,
                )
            return self._parse(step, *contents)
        if corruption_errors:
            raise CheckpointError(f"{self} has no usable checkpoint, and was left as it is. {corruption_errors[0]}")
        return None

    def read(self, step: int, files: contextlib.ExitStack) -> Checkpoint:
        return self._parse(step, *files.enter_context(open_arrays(self._get_checkpoint_path(step))))

    def check(self, checkpoint: Checkpoint, state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Refuses a checkpoint of other variables or settings."""
        saved, current = _describe_run(checkpoint.state, checkpoint.settings), _describe_run(state, settings)
        if different := [name for name in current | saved if saved.get(name) != current.get(name)]:
            details = format_names(
                different[:3], lambda n: f"{n!r} is {saved.get(n, 'absent')} there and {current.get(n, 'absent')} here"
            )
            raise CheckpointError(
                f"{self} contains a run of another model or settings: {details}. Choose another directory."
            )

    def clean_up(self, step: int) -> None:
        """Deletes a killed run's temporary files, and renames the damaged checkpoints beyond `step`."""
        with self._report_errors():
            for temporary_file in self.path.glob(".gradice-*.tmp"):
                temporary_file.unlink()
            for later in self.steps():
                if later > step:
                    self._get_checkpoint_path(later).replace(self._get_checkpoint_path(later).with_suffix(".damaged"))

    def write(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self._get_checkpoint_path(checkpoint.position.step))

    def prune(self) -> None:
        with self._report_errors():
            for old in self.steps()[MAX_CHECKPOINTS:]:
                self._get_checkpoint_path(old).unlink()

    def _get_checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:09d}.safetensors"

    def _parse(self, step: int, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> Checkpoint:
        current = _migrate_metadata(metadata)
        version = current.get("run")
        if version != VERSION:
            problem = "is not a trainer's" if version is None else f"has format version {version!r}: upgrade gradice"
            raise CheckpointError(f"{self} cannot be resumed, as {self._get_checkpoint_path(step).name} {problem}.")
        try:
            checkpoint = Checkpoint.parse(arrays, current)
        except KeyError as error:
            raise CheckpointError(
                f"{self} cannot be resumed, as {self._get_checkpoint_path(step).name} lacks the {error} of format "
                f"version {metadata['run']}. Move it away to resume from an earlier checkpoint."
            ) from error
        if checkpoint.position.step != step:
            raise CheckpointError(
                f"{self} has step {checkpoint.position.step} in {self._get_checkpoint_path(step).name}. Rename it."
            )
        return checkpoint


def _describe_run(state: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    shapes = {name: format_type(value) for name, value in state.items()}
    return {name: repr(value) for name, value in settings.items()} | shapes
