"""Synchronizes the processes of a run.

All of them must make the same compiled calls in the same order, or they deadlock. So whatever one
process observes locally (its clock, a signal, an exception) is shared before anyone acts on it.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import unwrap_keys
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.transfer import gather_from_processes, is_distributed, to_host
from gradice.train.devices import Placement

_MESSAGE_LENGTH = 6  # every exchange has one shape, so that a report of failure fits whichever the others are in


class PeerError(GradiceError):
    """Another process of the run failed."""


class Multihost:
    """The processes of a run.

    Attributes:
        share_state: Whether each stores only a shard of the state. Whatever reads a weight, as a save or a callback
            does, then exchanges data, and must be begun by all of them together.
    """

    def __init__(self, devices: Placement) -> None:
        self.is_single_process = devices.processes == 1
        self.is_primary = self.is_single_process or jax.process_index() == 0
        self.share_state = devices.splits_state and not self.is_single_process
        self._is_desynchronized = False
        self._shared_failures: list[BaseException] = []  # the failures that have been broadcast to every process

    def all_max(self, *numbers: int) -> list[int]:
        """The greatest of each number over all processes. It returns only once all of them have called it."""
        if self.is_single_process:
            return list(numbers)
        self._is_desynchronized = True
        table = self._all_gather(0, *numbers)
        self._is_desynchronized = False
        if failed := np.flatnonzero(table[:, 0]).tolist():
            self._shared_failures.append(
                PeerError(f"Process {failed[0]} of this run failed. Its own output has the cause.")
            )
            raise self._shared_failures[-1]
        return table.max(axis=0)[1 : 1 + len(numbers)].tolist()

    def synchronize(self) -> None:
        """If they share the state, waits until all the processes are here."""
        if self.share_state:
            self.all_max()

    def broadcast_decision(self, decision: bool) -> bool:
        """The primary process's decision if they share the state, and otherwise this one's own."""
        return bool(self.all_max(self.is_primary and decision)[0]) if self.share_state else decision

    def require_same(self, tree: Any, message: str) -> None:
        """Raises on every process unless all have the same arrays. Arrays sharded over processes are skipped."""
        if self.is_single_process:
            return
        checksum = 0
        for leaf in jax.tree.leaves(tree):
            if not is_distributed(leaf):
                checksum = zlib.crc32(to_host(unwrap_keys(leaf)).tobytes(), checksum)
        highest, negated_lowest = self.all_max(checksum >> 1, -(checksum >> 1))
        if highest != -negated_lowest:
            raise ArgumentError(message)

    @contextlib.contextmanager
    def mark_compiled_call(self) -> Iterator[None]:
        """Marks a call that all processes make. If it fails here the others may block in it, and cannot be notified."""
        self._is_desynchronized = True
        yield
        self._is_desynchronized = False

    def broadcast_failure(self, error: BaseException) -> bool:
        """Broadcasts `error` at the next exchange, if possible. Returns whether all processes know of a failure."""
        if not any(error is known for known in self._shared_failures):
            # After one of JAX's errors, the devices or the network have failed, so no broadcast is possible.
            if (
                self._is_desynchronized
                or not isinstance(error, Exception)
                or isinstance(error, jax.errors.JaxRuntimeError)
            ):
                return False
            self._all_gather(1)
            self._shared_failures.append(error)
        return True

    @contextlib.contextmanager
    def propagate_failure(self) -> Iterator[None]:
        """Broadcasts an exception to the other processes. It also works if they all fail."""
        try:
            yield
        except Exception as error:
            if not self.is_single_process:
                self.broadcast_failure(error)
            raise

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """If they share the state, a block that fails in all the processes or in none."""
        with self.propagate_failure() if self.share_state else contextlib.nullcontext():
            yield
            self.synchronize()

    @staticmethod
    def _all_gather(*numbers: int) -> np.ndarray:
        return gather_from_processes(np.pad(np.array(numbers, np.int32), (0, _MESSAGE_LENGTH - len(numbers)))[None])
