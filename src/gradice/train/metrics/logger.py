"""Sends what a run measures to its history and its logs."""

import contextlib
from collections.abc import Mapping
from typing import Any

from gradice.core.errors import ArgumentError
from gradice.train.metrics.logs import JsonLines, Log, ProgressBar, TensorBoard
from gradice.train.metrics.records import VALIDATION_PREFIX, Records
from gradice.train.setup import Progress, Setup
from gradice.train.storage.saving import Saver


class MetricLogger:
    """The history and the logs, during one call of `fit`."""

    def __init__(self, setup: Setup, progress: Progress, saver: Saver) -> None:
        self._setup, self._progress, self._saver = setup, progress, saver
        self._logs: list[Log] = []
        self._file: JsonLines | None = None
        self._bar: ProgressBar | None = None
        self._logged: set[str] = set()

    def open(self, stack: contextlib.ExitStack, *, bar_until: int | None) -> None:
        """Opens the logs, for `stack` to close. `bar_until` is the last step of the progress bar, if there is one."""
        progress = self._progress
        past = progress.recorder.tables
        if run_directory := self._saver.run_directory:
            size, progress.log_size = progress.log_size, None
            self._file = stack.enter_context(contextlib.closing(JsonLines(run_directory.log, past, size)))
            self._logs.append(self._file)
            progress.log_size = self._file.size
            if self._setup.tensorboard:
                board = TensorBoard(run_directory.tensorboard, past, progress.step)
                self._logs.append(stack.enter_context(contextlib.closing(board)))
        if bar_until is not None:
            self._bar = stack.enter_context(contextlib.closing(ProgressBar(progress.step, bar_until)))

    def record(self, records: Records) -> None:
        """Records the metrics of training or validation."""
        self._write(records)
        if self._bar:
            self._bar.write(records)

    def log(self, scalars: Mapping[str, Any], step: int, source: str) -> dict[str, float]:
        """Records scalars that `source`, which is outside the compiled step, has measured. Returns them as floats."""
        if not scalars:
            return {}
        records = Records.from_scalars(scalars, step, source)
        self._check_names_unreserved(set(records.names), source)
        self._logged.update(records.names)
        self._write(records)
        return records.last()

    def check_logged(self) -> None:
        """Checks the names that were logged before the step had been traced, when its own were not known."""
        self._check_names_unreserved(self._logged, "trainer.log")

    def _check_names_unreserved(self, names: set[str], source: str) -> None:
        taken = {"step", "loss", *(self._setup.update.names or ())}
        for name in sorted(names):
            if name in taken or name.startswith(VALIDATION_PREFIX):
                raise ArgumentError(
                    f"{source} cannot use the name {name!r}, which belongs to the trainer's own steps or validation. "
                    "Choose another."
                )

    def _write(self, records: Records) -> None:
        self._progress.recorder.append(records)
        self._saver.unsaved, self._progress.log_size = True, None
        for log in self._logs:
            log.write(records)
        if self._file:
            self._progress.log_size = self._file.size
