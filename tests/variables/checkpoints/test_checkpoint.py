import hashlib
import json
import os
import signal
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import gradice as gd
from gradice.core.transfer import to_sharding
from gradice.variables.checkpoints import checkpoint
from gradice.variables.checkpoints.archive import open_arrays, write_arrays

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


class Model(gd.Module):
    def __init__(self, fill, tie=True):
        self.weight = gd.TrainVar(np.full((2, 3), fill, np.float32))
        self.counts = [gd.StateVar(np.int32(fill))]
        self.rng = gd.RandomState(fill)
        self.head = self.weight if tie else gd.TrainVar(np.full((2, 3), -fill, np.float32))


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert type(x) is type(y) and np.shape(x) == np.shape(y)
        assert getattr(x, "dtype", None) == getattr(y, "dtype", None)
        assert np.all(x == y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_modules_and_collections_load_in_place(path):
    gd.save(path, Model(1))
    assert sorted(safetensors.numpy.load_file(path)) == ["counts.0", "rng", "weight"]
    for view in (lambda model: model, Model.vars):
        model = Model(2)
        target = view(model)
        assert gd.load(str(path), target) is target
        assert_identical(gd.state(model), gd.state(Model(1)))


@pytest.mark.parametrize("form", [gd.State, gd.FlatState])
def test_a_state_is_a_template_and_shares_its_module_s_names(path, form):
    gd.save(path, form(gd.state(Model(1))))
    template = form(gd.state(Model(2)))
    assert_identical(gd.load(path, template), form(gd.state(Model(1))))
    assert template["counts.0"] == 2
    assert gd.load(path, Model(3)).counts[0].value == 1
    assert gd.load(path).flat_state().types == gd.FlatState(template).types


def test_a_pytree_of_modules_arrays_and_numbers(path):
    def bundle(fill):
        model = Model(fill)
        moments = jax.tree.map(lambda x: x + fill, optax.adam(1e-3).init(gd.state(model, gd.TrainVar)))
        return {"model": model, "moments": moments, "plain": (fill, fill / 3, fill > 1, None, "text", jax.nn.relu)}

    gd.save(path, bundle(1))
    template = bundle(2)
    loaded, expected = gd.load(path, template), bundle(1)
    assert loaded["model"] is template["model"]
    assert_identical(gd.state(loaded.pop("model")), gd.state(expected.pop("model")))
    assert_identical(loaded, expected)


GRID = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GRID.T,
        lambda: GRID[::-1, ::2],
        lambda: np.broadcast_to(GRID[0], (3, 4)),
        lambda: np.array(2.5),
        lambda: np.int64(2**40),
        lambda: np.zeros((0, 3), np.complex64),
        lambda: GRID > 4,
        lambda: np.array(1 + 2j),
        lambda: jnp.asarray(GRID.astype(jnp.bfloat16)),
        lambda: GRID.astype(jnp.float8_e4m3fn),
        lambda: np.arange(-3, 3).astype(jnp.int4),
        lambda: jax.random.key(3),
        lambda: jax.random.split(jax.random.key(3, impl="rbg")),
        lambda: {"../a b'\"[é]": 1.0},
        dict,
        gd.Module,
    ],
)
def test_round_trips(path, make):
    gd.save(path, make())
    assert_identical(gd.load(path, make()), make())
    assert list(path.parent.iterdir()) == [path]


def test_big_endian_arrays_preserve_their_values(path):
    gd.save(path, {"x": GRID.astype(">f8")})
    np.testing.assert_array_equal(gd.load(path).x, GRID)


def test_arrays_take_the_template_s_sharding(path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    values = np.arange(8, dtype=np.float32)
    gd.save(path, [jax.device_put(values, sharding)] * 3)
    variable = gd.TrainVar(jax.device_put(0 * values, sharding))
    template = [variable, jax.ShapeDtypeStruct((8,), np.float32, sharding=sharding), jnp.asarray(0 * values)]
    _, placed, free = gd.load(path, template)
    assert variable.value.sharding == placed.sharding == sharding and not free.committed
    np.testing.assert_array_equal([variable.value, placed, free], [values] * 3)


def test_the_safetensors_library_reads_every_tensor_and_each_is_aligned(path):
    arrays = {"a": np.uint8([1, 2, 3]), "b": GRID, "c": np.float16([1.5]), "d": np.int32(7), "é": np.zeros((0, 2))}
    gd.save(path, arrays)
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays)
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    assert all((8 + length + header[name]["data_offsets"][0]) % x.itemsize == 0 for name, x in arrays.items())


@pytest.mark.parametrize("devices", [1, 4])
def test_saving_and_loading_buffer_few_arrays_at_a_time(path, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], ("x",)), jax.P("x"))
    model = [gd.TrainVar(jax.device_put(np.full(2**17, i, np.float32), sharding)) for i in range(32)]
    size, old = model[0].value.nbytes, [weakref.ref(variable.value) for variable in model]
    tracemalloc.start()
    try:
        gd.save(path, model)
        assert tracemalloc.get_traced_memory()[1] < 4 * size
    finally:
        tracemalloc.stop()
    alive = []

    def place(*args):
        alive.append(sum(array() is not None for array in old))
        return to_sharding(*args)

    with mock.patch.object(checkpoint, "to_sharding", place):
        gd.load(path, model)
    assert alive == list(range(32, 0, -1))
    assert [variable.value[-1] for variable in model] == list(range(32))


def test_a_load_that_is_interrupted_reports_its_progress(path):
    gd.save(path, Model(1))
    failing = mock.patch.object(checkpoint, "_convert_like", side_effect=[jnp.ones((2, 3)), KeyboardInterrupt])
    with failing, pytest.raises(KeyboardInterrupt, match="1 of the 3 variables"):
        gd.load(path, Model(2))


def test_a_misfit_names_every_path_and_changes_nothing_unless_partial(path):
    gd.save(path, {"same": np.float32(1), "shape": np.ones(3, np.float32), "dtype": np.int32(1), "extra": 1})
    variables = gd.VarCollection({name: gd.TrainVar(np.float32(0)) for name in ("same", "shape", "dtype", "new")})
    with pytest.raises(gd.CheckpointError) as caught:
        gd.load(path, variables)
    for part in ("file lacks 'new'", "object lacks 'extra'", "'shape' is float32[3]", "'dtype' is int32[]"):
        assert part in str(caught.value)
    assert variables.tensors() == [0, 0, 0, 0]
    _, report = gd.load(path, variables, partial=True)
    assert report == gd.LoadReport(missing=("new",), unexpected=("extra",), mismatched=("shape", "dtype"))
    assert variables.tensors() == [1, 0, 0, 0]


def test_ties_load_by_any_path_but_never_from_two_values(path):
    gd.save(path, Model(1).vars().subset(gd.TrainVar).rename({"weight": "head"}))
    assert gd.load(path, Model(2).vars().subset(gd.TrainVar))["weight"].value[0, 0] == 1
    gd.save(path, Model(1, tie=False))
    with pytest.raises(gd.CheckpointError, match="tied to 'head'"):
        gd.load(path, Model(2))
    gd.save(path, Model(0, tie=False))
    assert gd.load(path, Model(2)).weight.value[0, 0] == 0


def test_a_flipped_bit_in_any_byte_is_detected(path):
    content, rng = VERSION_1.read_bytes(), np.random.default_rng(0)
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with pytest.raises(gd.CheckpointError):
            gd.load(path)


def test_truncated_extended_and_overwritten_files_are_rejected_and_change_nothing(path):
    gd.save(path, Model(1))
    content, rng, model = path.read_bytes(), np.random.default_rng(1), Model(2)
    cuts = [content[:length] for length in range(len(content))]
    blots = [content[:at] + rng.bytes(8) + content[at + 8 :] for at in rng.integers(len(content), size=200)]
    for damaged in [*cuts, *blots, content + b"\0", content * 2]:
        path.write_bytes(damaged)
        with pytest.raises(gd.CheckpointError, match="damaged"):
            gd.load(path, model)
    assert_identical(gd.state(model), gd.state(Model(2)))


def with_header(shape, end):
    metadata = {"gradice": "1", "manifest": "{}", "sha256": ""}
    header = json.dumps({"__metadata__": metadata, "x": {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}})
    return len(header).to_bytes(8, "little") + header.encode()


@pytest.mark.parametrize(
    "content",
    [
        (2**62).to_bytes(8, "little") + b"{}",
        (90_000_000).to_bytes(8, "little") + b"{}",
        with_header([2**40], 2**40),
        with_header([2**28], 2**28),
        with_header([2**28], 1) + b"\0",
        with_header([2**40, 2**40], 0),
        with_header([0, 2**63], 0),
    ],
    ids=range(7),
)
def test_a_header_that_claims_a_huge_size_is_rejected_without_allocating(path, content):
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(gd.CheckpointError, match="damaged"):
            gd.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_foreign_and_later_files_report_the_fix(path):
    safetensors.numpy.save_file({"x": GRID}, path)
    with pytest.raises(gd.CheckpointError, match=r"gd\.update"):
        gd.load(path)
    safetensors.numpy.save_file({"x": GRID}, path, {"gradice": "2"})
    with pytest.raises(gd.CheckpointError, match="Upgrade"):
        gd.load(path)


def test_version_1_still_loads():
    state = gd.load(VERSION_1)
    np.testing.assert_array_equal(state.model.weight, np.full((2, 3), 7, np.float32), strict=True)
    assert state.model.rng == jax.random.key(7) and state.model.counts[0] == 7
    assert state.half.dtype == jnp.bfloat16 and state.half == 1.5 and state.complex == 1 + 2j and state.step == 3
    assert gd.FlatState(state.filter(gd.TrainVar)).paths == ("model.weight",)


def test_the_checksum_is_as_documented_and_covers_the_metadata(path):
    write_arrays(path, {"b": np.uint8([1, 2]), "a": np.array(True)}, {"step": 10, "note": "é"})
    with open_arrays(path) as (_, metadata):
        assert metadata == {"step": 10, "note": "é"}
    with safetensors.safe_open(path, "np") as reader:
        header = reader.metadata()
    hashed = header["manifest"].encode() + b'["a", "bool", []]\1["b", "uint8", [2]]\1\2'
    assert header["sha256"] == hashlib.sha256(hashed).hexdigest()
    path.write_bytes(path.read_bytes().replace(b": 10", b": 11"))
    with pytest.raises(gd.CheckpointError, match="checksum"):
        gd.load(path)


def test_a_header_too_long_to_read_is_rejected_and_the_old_file_stays(path):
    gd.save(path, {"x": 1})
    with pytest.raises(gd.CheckpointError, match=r"was not written.*100 MB"):
        write_arrays(path, {"x" * 100_000_000: 2}, {})
    assert gd.load(path).x == 1 and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs file modes, links and signals")
class TestOnPosix:
    @pytest.mark.parametrize("umask", [0o022, 0o007])
    def test_the_mode_follows_the_umask(self, path, umask):
        old = os.umask(umask)
        try:
            gd.save(path, {"x": 1})
        finally:
            os.umask(old)
        assert path.stat().st_mode & 0o777 == 0o666 & ~umask

    @pytest.mark.parametrize("mode", [0o600, 0o664, 0o440], ids=oct)
    def test_saving_over_a_file_keeps_its_mode(self, path, mode):
        gd.save(path, {"x": 1})
        path.chmod(mode)
        gd.save(path, {"x": 2})
        assert (path.stat().st_mode & 0o777, gd.load(path).x) == (mode, 2)

    def test_the_group_is_kept_or_its_rights_are_not_passed_on(self, path, monkeypatch):
        gd.save(path, {"x": 1})
        others = {1} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
        if not others:
            pytest.skip("needs a second group")
        os.chown(path, -1, group := others.pop())
        path.chmod(0o640)
        gd.save(path, {"x": 2})
        assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (group, 0o640)
        monkeypatch.setattr(os, "fchown", mock.Mock(side_effect=PermissionError))
        gd.save(path, {"x": 3})
        assert path.stat().st_mode & 0o777 == 0o600

    def test_a_link_is_written_through(self, path):
        link = path.with_name("latest")
        link.symlink_to(path)
        gd.save(link, {"x": 1})
        assert link.is_symlink() and gd.load(path).x == 1

    def test_a_process_killed_while_writing_leaves_the_old_file(self, path):
        gd.save(path, {"x": 1})
        # The kernel kills the process when its write passes the size limit, part of the way through the file.
        script = """
import resource, signal, sys, numpy, gradice, safetensors.numpy
save = gradice.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
save(sys.argv[1], {"x": numpy.ones(10_000)})
"""
        assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGXFSZ
        assert 4096 in [file.stat().st_size for file in path.parent.iterdir()]
        assert gd.load(path).x == 1


def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch):
    gd.save(path, {"x": 1})

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gd.CheckpointError, match="No space"):
        gd.save(path, {"x": 2})
    assert gd.load(path).x == 1 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "obj",
    [
        None,
        "model",
        {"x": object()},
        {"x": np.array(["a"])},
        {"x": 10**30},
        {"a.b": 1, "a": {"b": 2}},
        {"__metadata__": 1},
    ],
)
def test_what_cannot_be_saved_is_rejected_before_writing(path, obj):
    with pytest.raises(gd.GradiceError):
        gd.save(path, obj)
    assert not list(path.parent.iterdir())


def test_bad_paths_and_traced_values(path):
    for function in (gd.save, gd.load):
        with pytest.raises(gd.ArgumentError, match="file name"):
            function(Model(1), path)
        with pytest.raises(gd.CheckpointError, match="not a regular file"):
            function(path.parent, Model(1))
    with pytest.raises(gd.CheckpointError, match="No such file"):
        gd.load(path)
    with pytest.raises(gd.CheckpointError, match="outside jit"):
        jax.eval_shape(lambda x: gd.save(path, x), GRID)
    gd.save(path / "new" / "folders", {"x": 1})
    assert gd.load(path / "new" / "folders", {"x": 0}) == {"x": 1}


def test_a_directory_name_is_no_file_name(tmp_path):
    with pytest.raises(gd.CheckpointError, match="Give a file name"):
        gd.save(f"{tmp_path}/new/", {"x": np.zeros(2)})
    assert not any(tmp_path.iterdir())
