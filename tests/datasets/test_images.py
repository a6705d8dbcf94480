import gzip
import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from gradice.datasets.digits import digits
from gradice.datasets.images import ImageFileError, load_images

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 4, 4), dtype=np.uint8)


def encode_idx(array=PIXELS, shape=None, code=0x08):
    shape = shape or array.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, code, len(shape), *shape) + array.tobytes()


def encode_npy(array=PIXELS):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def encode_npz(save=np.savez, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def encode_npy_header(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue() + bytes(100)


def encode_zip(content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", content)
    return stream.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "images").write_bytes(content)
        return load_images(tmp_path / "images")

    return load


def test_the_digits():
    images, labels = digits()
    assert (images.shape, images.dtype, images.min(), images.max()) == ((1797, 64), np.float32, 0, 1)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


GOOD = {
    "idx": encode_idx(),
    "idx of floats": encode_idx((PIXELS / 255).astype(">f4"), code=0x0D),
    "npy": encode_npy(),
    "flat": encode_npy(PIXELS.reshape(12, 16)),
    "floats": encode_npy(PIXELS / 255),
    "floats to 255": encode_npy(PIXELS.astype(float)),
    "npz with fewer but wider images": encode_npz(few=np.zeros((10, 4, 4)), many=PIXELS),
    "npz with labels and a table": encode_npz(one_hot=np.eye(9)[np.arange(12) % 9], table=np.ones((99, 5)), x=PIXELS),
    "wide ints": encode_npy(PIXELS.astype(np.int64)),
    "channel last": encode_npy(PIXELS[..., None]),
    "channel first": encode_npy(PIXELS[:, None]),
    "fortran": encode_npy(np.asfortranarray(PIXELS)),
    "npz": encode_npz(y_train=np.arange(12), x_test=PIXELS[:10], x_train=PIXELS),
    "compressed npz": encode_npz(np.savez_compressed, images=PIXELS),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", GOOD)
def test_each_format_gives_the_same_images(load, kind, pack):
    images = load(pack(GOOD[kind]))
    assert images.dtype == np.float32
    np.testing.assert_allclose(images, PIXELS / 255, rtol=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_binary_pixels_stay_binary(load, dtype):
    np.testing.assert_array_equal(load(encode_npy((PIXELS > 127).astype(dtype))), PIXELS > 127)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
def test_grey_levels_up_to_16_are_scaled_to_1(load, dtype):
    images = digits()[0].reshape(-1, 8, 8)
    np.testing.assert_array_equal(load(encode_npy((16 * images).astype(dtype))), images)


def test_bytes_that_never_reach_255_keep_their_scale(load):
    np.testing.assert_allclose(load(encode_npy(np.minimum(PIXELS, 200))), np.minimum(PIXELS, 200) / 255, rtol=1e-6)


def test_rounding_errors_at_either_end_are_clipped(load):
    images = np.full((12, 4, 4), 0.5)
    images[0, 0, :2] = -1e-7, 1.0000001
    assert load(encode_npy(images))[0, 0].tolist() == [0, 1, 0.5, 0.5]


@pytest.mark.parametrize("shape", [(28, 28, 28), (100, 28, 28), (12, 28, 100), (500, 16, 256), (28, 28, 100, 1)])
def test_an_unambiguous_shape_is_accepted(load, shape):
    assert load(encode_npy(np.zeros(shape, np.uint8))).shape == shape[:3]


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
@pytest.mark.parametrize(
    "content", [encode_npy(), gzip.compress(encode_idx()), GOOD["npz"]], ids=["npy", "gzipped idx", "npz"]
)
def test_a_pipe_is_read(content):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as stream:
            stream.write(content)
        np.testing.assert_allclose(load_images(f"/dev/fd/{reader}"), PIXELS / 255, rtol=1e-6)


BAD = [
    (b"", "empty"),
    (gzip.compress(b""), "empty"),
    (b"1,2,3\n", "not a .npy"),
    (pickle.dumps(PIXELS), "not a .npy"),
    (encode_npy(np.array([{}] * 12)), "pickled"),
    (encode_npz(x=np.array([{}] * 12)), "pickled"),
    (encode_npz(), "no array"),
    (encode_idx()[:-1], "truncated"),
    (encode_idx() + b"\0", "longer"),
    (encode_idx(PIXELS[:, 0, 0]), "rank 1"),
    (encode_npy(PIXELS[:0]), "0 images"),
    (encode_npy(PIXELS.reshape(12, 16)[:, :15]), "shape"),
    (encode_npy(np.zeros((12, 4, 4, 3))), "grey"),
    (encode_npy(np.where(PIXELS > 200, np.nan, 0.5)), "NaN"),
    (encode_npy(np.where(PIXELS > 200, np.inf, 0.5)), "from 0 to 1"),
    (encode_npy(PIXELS * 257.0), "from 0 to 1"),
    (encode_npy(PIXELS / 127.5 - 1), "from 0 to 1"),
    (encode_npy(np.zeros((28, 28, 100), np.uint8)), "ambiguous"),
    (encode_npy(np.zeros((20, 16, 1000), np.uint8)), "ambiguous"),
    (encode_npy(np.zeros((48, 64, 3), np.uint8)), "ambiguous"),
    (encode_npz(images=np.zeros((12, 4, 4, 3)), one_hot=np.eye(16)[:12]), "grey"),
    (encode_npz(np.savez_compressed, images=np.zeros((10, 1025, 1025), bool)), "limit of 1,048,576 pixels"),
    (encode_npy(PIXELS.astype(int) - 1000), "from 0 to 1"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_file_gets_one_line(load, content, message):
    with pytest.raises(ImageFileError, match=message) as error:
        load(content)
    assert "\n" not in str(error.value)


def test_a_missing_file_and_a_directory(tmp_path):
    with pytest.raises(ImageFileError, match="No such file"):
        load_images(tmp_path / "absent")
    with pytest.raises(ImageFileError, match="directory"):
        load_images(tmp_path)


@pytest.mark.parametrize("shape", [(2**32 - 1,) * 3, (2**20, 32, 32)])
def test_a_claimed_size_is_never_allocated(load, shape):
    for content in (
        encode_idx(shape=shape),
        gzip.compress(encode_idx(shape=shape)),
        encode_npy_header(shape),
        encode_zip(encode_npy_header(shape)),
    ):
        tracemalloc.start()
        with pytest.raises(ImageFileError, match=r"claims|truncated"):
            load(content)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 2**23


@pytest.mark.parametrize(
    "content", [encode_idx(), gzip.compress(encode_idx()), encode_npy(), GOOD["compressed npz"]], ids=range(4)
)
def test_every_truncation_is_rejected(load, content):
    for length in range(len(content)):
        with pytest.raises(ImageFileError):
            load(content[:length])


@pytest.mark.parametrize(
    ("content", "guarded"),
    [
        (encode_idx(), 16),
        (gzip.compress(encode_idx(), mtime=0), None),
        (GOOD["npz"], None),
        (GOOD["compressed npz"], None),
    ],
    ids=["idx header", "gzip", "npz", "compressed npz"],
)
def test_damage_is_rejected_or_harmless(load, content, guarded):
    """A bare IDX file has no checksum, so only its header can be guarded."""
    random = np.random.default_rng(1)
    refused = 0
    for _ in range(300):
        damaged = bytearray(content)
        for place in random.choice(guarded or len(content), random.integers(1, 3), replace=False):
            damaged[place] ^= 1 << random.integers(8)
        try:
            images = load(damaged)
        except ImageFileError:
            refused += 1
        else:
            np.testing.assert_allclose(images, PIXELS / 255, rtol=1e-6)
    assert refused > 100
