"""Replaces a file so that, whatever happens, its name contains the whole old one or the whole new one."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replace_atomically(file: Path) -> Iterator[BinaryIO]:
    """Writes beside `file` and renames, which is atomic. `tempfile` is not used because it ignores the umask."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".gradice-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb", opener=lambda path, flags: _create_like(file, path, flags)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, file)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the rename survives a power cut only once the directory is on disk too
        directory = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _create_like(old: Path, path: str, flags: int) -> int:
    """Creates `path` with the mode, group and owner of the file `old`, or by the umask if there is no such file."""
    if os.name != "posix" or not old.exists():
        return os.open(path, flags, 0o666)
    status = old.stat()
    descriptor = os.open(path, flags, 0o600)  # private at first, since a reader that opens it now could read it later
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):  # only root may give a file away
        os.fchown(descriptor, status.st_uid, -1)
    try:
        if os.fstat(descriptor).st_gid != status.st_gid:
            os.fchown(descriptor, -1, status.st_gid)
    except OSError:  # another group must not get the old one's rights, so it gets those that everyone has
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, mode)
    return descriptor
