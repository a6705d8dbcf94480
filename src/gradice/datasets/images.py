"""A user's images for the demo, from a `.npy`, `.npz` or IDX file.

The magic bytes select the format. Memory is allocated as data is read, and never from the size in a header.
"""

import gzip
import math
import os
import struct
import tempfile
import tokenize
import zipfile
import zlib
from typing import Any

import numpy as np

from gradice.core.errors import GradiceError

MAX_BYTES = 2**32
MIN_IMAGES = 10
MAX_PIXELS = 1024 * 1024

_CHUNK_BYTES = 2**20
_ROUNDING_TOLERANCE = 1e-3  # relative to white; about one unit in the last place of float16

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# What gzip, zipfile and NumPy's header parser raise on damaged input.
_READ_ERRORS = (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError)
_FORMAT_ERRORS = (tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class ImageFileError(GradiceError):
    """A file cannot be read as images."""


def load_images(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads a `.npy`, `.npz` or IDX file, gzipped or not. Of an `.npz` it reads the array with the most images.

    Returns:
        Float32 images of shape (count, height, width), from 0 to 1.
    """
    try:
        with open(path, "rb") as file:
            if file.seekable():
                return _convert_to_images(_read_array(file))
            with tempfile.TemporaryFile() as copy:
                _copy_pipe(file, copy)
                return _convert_to_images(_read_array(copy))
    except ImageFileError as error:
        problem = str(error)
    except (*_READ_ERRORS, *_FORMAT_ERRORS) as error:
        problem = getattr(error, "strerror", None) or "it is damaged or truncated"
    raise ImageFileError(f"Cannot read images from {os.fspath(path)!r}: {problem}.")


def _copy_pipe(pipe: Any, destination: Any) -> None:
    """Format detection and the index of an `.npz` both need a file that can seek."""
    while chunk := pipe.read(_CHUNK_BYTES):
        destination.write(chunk)
        if destination.tell() > MAX_BYTES + _CHUNK_BYTES:
            raise ImageFileError(f"it is longer than the limit of {MAX_BYTES >> 30} GiB")
    destination.seek(0)


def _read_array(file: Any) -> np.ndarray:
    if _peek_magic(file).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    start = _peek_magic(file)
    if not start:
        raise ImageFileError("it is empty")
    if start.startswith(b"PK"):
        return _read_npz(file)
    if start == b"\x93NUM":
        return _read_npy(file)
    if len(start) == 4 and start.startswith(b"\0\0") and start[2] in _IDX_DTYPES:
        return _read_idx(file)
    raise ImageFileError("it is not a .npy, .npz or IDX file")


def _peek_magic(file: Any) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _read_npz(file: Any) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise ImageFileError(f"its index claims more than the limit of {MAX_BYTES >> 30} GiB")
        # A zip's index has no checksum. Damage there could hide an array in a comment, or shrink it.
        if archive.testzip() is not None or any(member.comment for member in members):
            raise ImageFileError("it is damaged")
        members = [member for member in members if member.filename.endswith(".npy")]
        if not members:
            raise ImageFileError("the archive contains no array")
        with archive.open(max(members, key=lambda member: _rank_member(archive, member))) as file:
            return _read_npy(file)


def _rank_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    """Returns a sort key that prefers more images, and then more pixels, so that images beat their one-hot labels."""
    with archive.open(member) as file:
        shape, _, _ = _read_npy_header(file)
    pixel_count = math.prod(shape[1:])
    # Colour images count too: they must be rejected, and not skipped in favour of their labels.
    is_images = pixel_count >= 4 and (len(shape) > 2 or math.isqrt(pixel_count) ** 2 == pixel_count)
    return (shape[0], pixel_count, member.file_size) if is_images else (0, 0, member.file_size)


def _read_npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)


def _read_npy(file: Any) -> np.ndarray:
    shape, fortran_order, dtype = _read_npy_header(file)
    if dtype.kind not in "biuf":
        raise ImageFileError("it contains pickled objects or text, and only numbers are loaded")
    return _read_values(file, shape, dtype).reshape(shape, order="F" if fortran_order else "C")


def _read_idx(file: Any) -> np.ndarray:
    _, _, code, rank = _read_exactly(file, 4)
    shape = struct.unpack(f">{rank}I", _read_exactly(file, 4 * rank))
    return _read_values(file, shape, np.dtype(_IDX_DTYPES[code])).reshape(shape)


def _read_values(file: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if len(shape) < 2 or len(shape) > 4:
        raise ImageFileError(f"it contains an array of rank {len(shape)}, and images need (count, height, width)")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise ImageFileError(f"its header claims the shape {shape}, which is over the limit of {MAX_BYTES >> 30} GiB")
    data = _read_exactly(file, size)
    if file.read(1):  # reaching the end also makes gzip and zip verify their checksums
        raise ImageFileError(f"it is longer than the shape {shape} in its header, so it is damaged")
    return np.frombuffer(data, dtype)


def _read_exactly(file: Any, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := file.read(min(size - len(data), _CHUNK_BYTES))):
            raise ImageFileError("it is truncated")
        data += chunk
    return data


def _convert_to_images(array: np.ndarray) -> np.ndarray:
    shape, white_level = _infer_shape(array.shape), _infer_white_level(array)
    images = array.reshape(shape).astype(np.float32, order="C")
    images /= white_level
    return np.clip(images, 0, 1, out=images)


def _infer_shape(stored_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns `(count, height, width)`."""
    count, *shape = stored_shape
    if len(shape) == 3 and 1 in (shape[0], shape[2]):
        del shape[2 if shape[2] == 1 else 0]
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = [math.isqrt(shape[0])] * 2
    if len(shape) != 2 or min(shape) < 2:
        raise ImageFileError(
            f"its shape is {stored_shape}, and grey images need (count, height, width) or (count, side × side)"
        )
    height, width = shape
    if count < MIN_IMAGES:
        raise ImageFileError(f"it contains {count} images, and at least {MIN_IMAGES} are needed")
    if len(stored_shape) == 3 and height != width:
        may_end_with_count = count == height or width > max(count, 8 * height)
        may_end_with_channels = width in (3, 4) and height > 8 * width
        if may_end_with_count or may_end_with_channels:
            raise ImageFileError(
                f"its shape {stored_shape} is ambiguous, as the last axis may count images or colours. If it counts "
                "images, save np.moveaxis(images, -1, 0)[..., None]. If the first does, save images[..., None]"
            )
    if height * width > MAX_PIXELS:
        raise ImageFileError(f"its images are {height} × {width}, over the limit of {MAX_PIXELS:,} pixels. Resize them")
    return count, height, width


def _infer_white_level(array: np.ndarray) -> float:
    """Returns the value of a white pixel: 1, 255, or the maximum of data that uses under half the range of a byte."""
    low, high = float(array.min()), float(array.max())
    if math.isnan(high):
        raise ImageFileError("it contains NaN")
    white_level = 1 if high <= 1 + _ROUNDING_TOLERANCE else high if high < 128 else 255
    if low < -_ROUNDING_TOLERANCE * white_level or high > (1 + _ROUNDING_TOLERANCE) * white_level:
        raise ImageFileError(f"its values range from {low:g} to {high:g}. Scale them to range from 0 to 1, or to 255")
    return white_level
