"""An exclusive lock on a file, which the system releases when the process ends, however it ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

_locked_files: set[BinaryIO] = set()

if sys.platform == "win32":
    import msvcrt

    def _set_lock(file: BinaryIO, on: bool) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set_lock(file: BinaryIO, on: bool) -> None:
        # flock belongs to this open file. A lock from lockf belongs to the process, which loses it as soon as any of
        # its code opens and closes the same file, as shutil.copytree does.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if on else fcntl.LOCK_UN)

    def _close_inherited_files() -> None:
        """A loader's forked worker would share the lock, and could keep it after the run has been killed."""
        while _locked_files:
            _locked_files.pop().close()

    os.register_at_fork(after_in_child=_close_inherited_files)


@contextlib.contextmanager
def lock_file(file: BinaryIO) -> Iterator[None]:
    """Locks an open file for the block, or raises `OSError` at once."""
    _set_lock(file, True)
    _locked_files.add(file)
    try:
        yield
    finally:
        if file in _locked_files:  # in a forked child it is not
            _locked_files.remove(file)
            _set_lock(file, False)
