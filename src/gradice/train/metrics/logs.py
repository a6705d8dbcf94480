"""Destinations for records: a JSON Lines file, TensorBoard, and a progress bar."""

import contextlib
import heapq
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from gradice.core.errors import CheckpointError
from gradice.core.extras import import_extra
from gradice.core.text import escape_unprintable
from gradice.train.metrics.records import VALIDATION_PREFIX, Records


class Log(Protocol):
    def write(self, records: Records) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """One object for each row of the history. JSON has no NaN or infinity, so those are `null`.

    Args:
        path: The file.
        past: The history so far, with which the file is made to begin.
        size: The length that the file had when it contained exactly that, if known. Lines that a killed run left
            beyond its last checkpoint are truncated. If the file does not match the history, it is rewritten.
    """

    def __init__(self, path: Path, past: Sequence[Records], size: int | None) -> None:
        self._path = path
        with _report_write_errors(path):
            intact = size is not None and _has_last_history_line(path, size, past)
            with path.open("ab") as file:
                file.truncate(size if intact else 0)
                if not intact:
                    file.writelines(line for *_, line in heapq.merge(*map(_format_lines, past)))
            self._file = path.open("ab")

    @property
    def size(self) -> int:
        return self._file.tell()

    def write(self, records: Records) -> None:
        with _report_write_errors(self._path):
            self._file.writelines(line for *_, line in _format_lines(records))
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # all is flushed, except after a failure that `write` has reported
            self._file.close()


@contextlib.contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Could not write the log {str(path)!r}: {error.strerror}. Once it can be written, call fit again, which "
            "restores the lines that are missing."
        ) from error


def _has_last_history_line(path: Path, size: int, past: Sequence[Records]) -> bool:
    """Whether the file's first `size` bytes end with a line of the history's last step."""
    ends = [entry for table in past for entry in _format_lines(table[-1:])]
    if not (ends and path.is_file()):
        return False
    latest = max(step for step, _, _ in ends)
    lines = tuple(line for step, _, line in ends if step == latest)
    length = min(max(map(len, lines)), size)
    with path.open("rb") as file:
        file.seek(size - length)
        tail = file.read(length)
    return len(tail) == length and tail.endswith(lines)


def _format_lines(records: Records) -> Iterator[tuple[int, bool, bytes]]:
    """The lines, each preceded by its sort key: a validation at step t comes before the update that starts there."""
    keys = [json.dumps(name) for name in records.names]
    trained = not records.validation
    for step, row in zip(records.steps, records.values, strict=True):
        fields = (f", {key}: {x if math.isfinite(x) else 'null'!s}" for key, x in zip(keys, row, strict=True))
        yield step, trained, f'{{"step": {step}{"".join(fields)}}}\n'.encode()


class TensorBoard:
    def __init__(self, directory: Path, past: Sequence[Records], step: int) -> None:
        # purge_step hides what a killed run wrote from this step on, a validation still in the history included.
        with _report_write_errors(directory):
            self._writer = import_extra("tensorboardX", "tensorboard").SummaryWriter(str(directory), purge_step=step)
        for table in past:
            self.write(table[table.steps >= step])

    def write(self, records: Records) -> None:
        for step, row in zip(records.steps.tolist(), records.values.tolist(), strict=True):
            for name, value in zip(records.names, row, strict=True):
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def is_terminal() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


class ProgressBar:
    """A bar on standard error, with the first value of training and of validation."""

    def __init__(self, step: int, steps: int) -> None:
        from rich import console, progress

        self._latest: dict[bool, str] = {}
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),  # else what a callback prints would leave the user's pipe
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._bar.start()

    def write(self, records: Records) -> None:
        if records.names:
            name = records.names[0].replace(VALIDATION_PREFIX + "loss", "validation")
            self._latest[records.validation] = f"{escape_unprintable(name)} {records.values[:, 0].mean():.4g}"
        completed = int(records.steps[-1]) + (not records.validation)
        self._bar.update(self._task, completed=completed, description="  ".join(self._latest.values()))

    def close(self) -> None:
        self._bar.stop()
