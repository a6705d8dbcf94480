"""The checkpoint file: named arrays in safetensors, with a format version and a checksum.

It is written and read one array at a time. The safetensors library only checks the header, since it can write nothing
but a whole dict at once, and keeps in memory every page that it has read.

docs/checkpoints.md specifies the format. A change to what is written needs a new `VERSION`.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from gradice.core.errors import ArgumentError, CheckpointError
from gradice.core.transfer import gather_from_processes, is_distributed
from gradice.variables.checkpoints.atomic import replace_atomically
from gradice.variables.checkpoints.nesting import MAX_DEPTH, is_nested_too_deeply
from gradice.variables.checkpoints.tensors import TensorSpec, get_tensor_bytes

VERSION = 1

FilePath = str | os.PathLike[str]

_MAX_HEADER_BYTES = 100_000_000  # the longest that safetensors reads
_CHUNK_BYTES = 2**20


def as_file(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"The first argument must be the checkpoint's file name, not this {type(path).__name__}.")
    file = Path(path)
    if str(path).endswith(("/", os.sep)) or (os.path.exists(file) and not file.is_file()):
        raise CheckpointError(f"{str(path)!r} is not a regular file. Give a file name, such as 'model.safetensors'.")
    return file


# Writing


def write_arrays(path: FilePath, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Writes `arrays` and the JSON-serialisable `metadata`. Whatever happens, `path` is the old file or the new one.

    If an array is sharded over processes, all of them must make this call. Process 0 writes, and the others send it
    their parts. All return once the file is there, or all raise.

    Raises:
        CheckpointError: If a value cannot be stored, or the file cannot be written.
    """
    unsent = [name for name in sorted(arrays, reverse=True) if is_distributed(arrays[name])]

    def content(name: str) -> memoryview:
        if unsent and unsent[-1] == name:
            unsent.pop()
        return get_tensor_bytes(arrays[name])

    if not unsent:
        return _write_file(as_file(path), arrays, metadata, content)
    failure = None
    if jax.process_index() == 0:
        try:
            _write_file(as_file(path), arrays, metadata, content)
        except (ArgumentError, CheckpointError) as error:
            failure = error
    while unsent:  # even after a failure, since the others are waiting to send
        content(unsent[-1])
    if gather_from_processes(np.array([failure is not None])).any():
        raise failure or CheckpointError(f"Process 0 could not write {str(path)!r}. Its own output has the cause.")


def _write_file(
    file: Path, arrays: Mapping[str, Any], metadata: Mapping[str, Any], content: Callable[[str], memoryview]
) -> None:
    tensors = {name: TensorSpec.from_value(name, value) for name, value in arrays.items()}
    encodings = {name: tensor.encoding for name, tensor in tensors.items() if tensor.encoding}
    try:
        manifest = json.dumps({"encodings": encodings, "metadata": dict(metadata)})
    except RecursionError:
        raise _make_nesting_error(file) from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The metadata for {str(file)!r} must be JSON: {error}.") from error
    if is_nested_too_deeply(manifest.encode()):
        raise _make_nesting_error(file)
    entries, digest = _build_entries(tensors), hashlib.sha256(manifest.encode())
    start = len(_encode_header(entries, manifest, digest.hexdigest()))  # every checksum is of one length
    if start > _MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{str(file)!r} was not written: its header, which lists its {len(arrays):,} arrays and contains its "
            "metadata, would pass the 100 MB that safetensors can read. Stack small arrays into larger ones, shorten "
            "their names or the metadata, or save to several files."
        )
    try:
        with replace_atomically(file.resolve()) as stream:
            for name in sorted(tensors):
                with content(name) as data:
                    digest.update(tensors[name].encode_label(name))
                    digest.update(data)
                    stream.seek(start + entries[name]["data_offsets"][0])
                    stream.write(data)
            stream.seek(0)
            stream.write(_encode_header(entries, manifest, digest.hexdigest()))
    except OSError as error:
        raise CheckpointError(f"Could not write {str(file)!r}: {error.strerror}.") from error


def _build_entries(tensors: Mapping[str, TensorSpec]) -> dict[str, dict[str, Any]]:
    """Assigns each tensor its offset. The widest dtypes come first, which aligns them all for memory mapping."""
    entries, offset = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        entries[name] = tensors[name].make_entry(offset)
        offset += tensors[name].size
    return entries


def _encode_header(entries: Mapping[str, Any], manifest: str, checksum: str) -> bytes:
    own = {"gradice": str(VERSION), "manifest": manifest, "sha256": checksum}
    text = json.dumps({"__metadata__": own, **entries}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


# Reading


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file. `read()` returns it: random keys as a JAX array, and anything else as NumPy's."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Any]


@contextlib.contextmanager
def open_arrays(path: FilePath) -> Iterator[tuple[dict[str, StoredArray], dict[str, Any]]]:
    """The arrays and metadata that `write_arrays` wrote. The whole file is checked first, and none of it is stored.

    Raises:
        CheckpointError: If the file is missing, damaged, not gradice's, or from a later version.
    """
    file = as_file(path)
    with _report_corruption(file):
        stream = file.open("rb")
    with stream:
        with _report_corruption(file):
            contents = _verify_contents(file, stream)
        yield contents


def _verify_contents(file: Path, stream: BinaryIO) -> tuple[dict[str, StoredArray], dict[str, Any]]:
    import safetensors

    with safetensors.safe_open(file, framework="np") as reader:  # it checks each size against the file's length
        _check_version(file, reader.metadata() or {})
    entries = _parse_json(file, stream.read(int.from_bytes(stream.read(8), "little")))
    header, start = entries.pop("__metadata__"), stream.tell()
    manifest, digest = _parse_json(file, header["manifest"].encode()), hashlib.sha256(header["manifest"].encode())
    arrays = {}
    for name, entry in sorted(entries.items()):
        tensor = TensorSpec.from_entry(entry, manifest["encodings"].get(name, {}))
        offset = stream.seek(start + entry["data_offsets"][0])
        digest.update(tensor.encode_label(name))
        for remaining_bytes in range(tensor.size, 0, -_CHUNK_BYTES):
            digest.update(stream.read(min(remaining_bytes, _CHUNK_BYTES)))
        like = tensor.get_decoded_type()
        arrays[name] = StoredArray(like.shape, like.dtype, partial(_read_tensor, file, stream, offset, tensor))
    if header.get("sha256") != digest.hexdigest():
        raise CheckpointError(f"{str(file)!r} is damaged: its checksum does not match. Use another copy.")
    return arrays, manifest["metadata"]


def _parse_json(file: Path, text: bytes) -> Any:
    if is_nested_too_deeply(text):
        raise _make_nesting_error(file)
    return json.loads(text)


def _make_nesting_error(file: Path) -> CheckpointError:
    return CheckpointError(f"The metadata of {str(file)!r} exceeds the limit of {MAX_DEPTH} levels of nesting.")


def _read_tensor(file: Path, stream: Any, offset: int, tensor: TensorSpec) -> Any:
    content = np.empty(tensor.size, np.uint8)
    with _report_corruption(file):
        stream.seek(offset)
        if stream.readinto(content) != tensor.size:
            raise CheckpointError(f"{str(file)!r} was truncated while it was being read.")
        return tensor.decode(content)


@contextlib.contextmanager
def _report_corruption(file: Path) -> Iterator[None]:
    import safetensors

    name = repr(str(file))
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not read {name}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise CheckpointError(f"{name} is damaged, or is not a checkpoint ({error!r}). Use another copy.") from error


def _check_version(file: Path, header: Mapping[str, str]) -> None:
    if "gradice" not in header:
        raise CheckpointError(
            f"{str(file)!r} is damaged, or was not written by gradice. For another library's safetensors file, use "
            "gd.update(model, safetensors.numpy.load_file(path))."
        )
    if header["gradice"] != str(VERSION):
        raise CheckpointError(
            f"{str(file)!r} has format version {header['gradice']!r}, and this gradice reads version {VERSION}. "
            "Upgrade gradice; if that does not help, the file is damaged."
        )
