"""Keeps a run's directory up to date with its progress, and resumes from it."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradice.core.transfer import is_distributed
from gradice.train.callback_states import CallbackStates
from gradice.train.metrics.records import Recorder
from gradice.train.multihost import Multihost
from gradice.train.options import find_changed_hyperparameters, find_hyperparameters
from gradice.train.setup import Progress, Setup
from gradice.train.signals import DeferredSignals
from gradice.train.storage.best import Best
from gradice.train.storage.directory import Checkpoint, RunDirectory
from gradice.variables.checkpoints.archive import StoredArray
from gradice.variables.checkpoints.checkpoint import load_variables
from gradice.variables.foreign.boxing import is_boxed
from gradice.variables.objects.variable import TrainVar

CHECKPOINT_SECONDS = 60
TRACKER_NAME = "control_variate"  # the prefix of the variables of a `GainTracker`

type DataCheck = Callable[[Mapping[str, int], Collection[int], int], None]


class Saver:
    """Every process reads the directory, and only the primary one writes in it. The others send it their parts.

    Attributes:
        directory: The directory, if this process is to write in one.
        unsaved: Whether anything has happened since the last checkpoint.
    """

    def __init__(self, setup: Setup, progress: Progress, hosts: Multihost, signals: DeferredSignals) -> None:
        self._setup, self._progress, self._hosts, self._signals = setup, progress, hosts, signals
        self.run_directory = setup.run_directory if hosts.is_primary else None
        self.unsaved = False
        self._saved_at = time.monotonic()
        self._exported: Best | None = None
        self._final: dict[str, Any] | None = None

    def resume(self, check_data: DataCheck, *, is_finished: bool) -> None:
        """Restores the directory's newest checkpoint, unless the trainer is there already.

        Before anything changes, `check_data` gets the run's data options, its earlier checksums and its step.
        """
        setup, progress, run_directory = self._setup, self._progress, self._setup.run_directory
        if run_directory is None:
            return
        if progress.hyperparameters is None:
            progress.hyperparameters = find_hyperparameters(setup.state)
        with contextlib.ExitStack() as files:
            if checkpoint := self._find_checkpoint(run_directory, files):
                check_data(checkpoint.data, checkpoint.earlier_checksums or (), checkpoint.position.step)
                self._restore_checkpoint(checkpoint)
            elif progress.restored or is_finished:
                check_data(progress.data, progress.earlier_checksums, progress.step)
        if self.run_directory:
            run_directory.clean_up(progress.step)
        self._export_best(run_directory)

    def _find_checkpoint(self, run_directory: RunDirectory, files: contextlib.ExitStack) -> Checkpoint | None:
        setup, progress, checkpoint = self._setup, self._progress, None
        if self._hosts.is_primary and run_directory.steps()[:1] != [progress.saved_step]:
            checkpoint = run_directory.open_newest(files)
        (step,) = self._hosts.all_max(checkpoint.position.step if checkpoint else -1)
        if step >= 0:
            checkpoint = checkpoint or run_directory.read(step, files)
            if checkpoint.earlier_checksums is None:
                checkpoint = self._migrate_variables(checkpoint)
            run_directory.check(checkpoint, setup.state, setup.settings)
        self._hosts.all_max()  # nothing changes unless every process can resume
        return checkpoint

    def _migrate_variables(self, checkpoint: Checkpoint) -> Checkpoint:
        """Adapts a checkpoint of an earlier release, which trained a different subset of a model's plain arrays.

        It lacks those that are beside or inside gradice's modules, and the tracker's, which keep their current values.
        It has optimiser state for the constants of a Flax model, which is dropped.
        """
        state, model = dict(checkpoint.state), self._setup.model
        boxed = [name for name, variable in model.variables.items() if is_boxed(variable)]
        missing = [name for name in boxed if f"model.{name}" not in state and model.has_own_variables]
        constants = [name for name in boxed if not isinstance(model.variables[name], TrainVar)]
        for name, variable in self._setup.state.items():
            is_added = name.startswith(f"{TRACKER_NAME}.") or name.endswith(tuple(f".{suffix}" for suffix in missing))
            if name not in state and is_added:
                state[name] = StoredArray(variable.shape, variable.dtype, functools.partial(getattr, variable, "value"))
        for name in state.keys() - self._setup.state.keys():
            if name.startswith("optimizer.") and name.endswith(tuple(f".{suffix}" for suffix in constants)):
                del state[name]
        best = checkpoint.best
        if best:
            best = replace(best, _arrays={name: state[f"model.{name}"] for name in missing} | best._arrays)
        return replace(checkpoint, state=state, best=best)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        setup, progress, step = self._setup, self._progress, checkpoint.position.step
        progress.saved_step = None  # so that the next fit starts again, if this is interrupted
        pairs = [(variable, checkpoint.state[name]) for name, variable in setup.state.items()]
        load_variables(pairs, lambda _, array: setup.devices.convert_for_user(array))
        if best := checkpoint.best:
            best = replace(best, _arrays={name: setup.devices.snapshot(x.read()) for name, x in best._arrays.items()})
        progress.position, progress.best = checkpoint.position, best
        progress.recorder, progress.saved_step, progress.feed = Recorder(checkpoint.history), step, None
        progress.data, progress.restored, progress.log_size = checkpoint.data, True, checkpoint.log_size
        progress.callbacks, progress.resumed = CallbackStates(checkpoint.callbacks), step > 0
        progress.earlier_checksums = checkpoint.earlier_checksums or []
        given = progress.hyperparameters or {}
        for name, value in find_changed_hyperparameters(given, checkpoint.hyperparameters, checkpoint.state).items():
            setup.state[name].assign(setup.devices.convert_for_user(np.asarray(value, setup.state[name].dtype)))

    def save_if_due(self, every: int | None) -> None:
        """Saves after `every` steps, or without that by the clock."""
        due = self._progress.step % every == 0 if every else time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if self._setup.run_directory and self._hosts.broadcast_decision(due):
            self.save()

    def save_final(self) -> None:
        """Saves the variables as training left them. Later saves add to the history, and keep these values."""
        self._final = self._read_values()
        self.save()

    def save(self) -> None:
        run_directory, hosts = self._setup.run_directory, self._hosts
        if run_directory and hosts.broadcast_decision(self.unsaved) and (hosts.is_primary or hosts.share_state):
            with self._signals.uninterruptible(), hosts.fail_together():
                checkpoint = self._build_checkpoint()
                hosts.synchronize()
                if self._is_participant(checkpoint.state):
                    run_directory.write(checkpoint)
                self._progress.saved_step, self.unsaved = self._progress.step, False
                self._export_best(run_directory)
                if hosts.is_primary:
                    run_directory.prune()
        self._saved_at = time.monotonic()

    def _build_checkpoint(self) -> Checkpoint:
        progress = self._progress
        return Checkpoint(
            state=self._final or self._read_values(),
            position=progress.position,
            settings=self._setup.settings,
            history=progress.recorder.tables,
            best=progress.best,
            callbacks=progress.callbacks.collect(),
            data=progress.data,
            hyperparameters=progress.hyperparameters or {},
            log_size=progress.log_size,
            earlier_checksums=progress.earlier_checksums,
        )

    def _read_values(self) -> dict[str, Any]:
        return {name: variable.value for name, variable in self._setup.state.items()}

    def _is_participant(self, arrays: Mapping[str, Any]) -> bool:
        """Whether this process is needed to write `arrays`."""
        return self._hosts.is_primary or any(map(is_distributed, arrays.values()))

    def _export_best(self, run_directory: RunDirectory) -> None:
        best = self._progress.best
        self._hosts.synchronize()
        if best and best is not self._exported and self._is_participant(best._arrays):
            self._setup.model.export(run_directory.best, best._arrays)
            self._exported = best
