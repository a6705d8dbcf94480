import functools
import json

import numpy as np
import optax
import pytest
import safetensors.numpy

import gradice as gd
from gradice.variables.checkpoints.archive import open_arrays, write_arrays


def make_nested_list(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_a_deeply_nested_manifest_is_rejected(tmp_path, opening):
    safetensors.numpy.save_file({}, tmp_path / "file", {"gradice": "1", "manifest": opening * 1_000_000})
    with pytest.raises(gd.CheckpointError, match="limit of 200 levels"):
        gd.load(tmp_path / "file")


def test_a_deeply_nested_path_is_rejected(tmp_path):
    write_arrays(tmp_path / "file", {"a." * 10_000 + "a": np.zeros(1)}, {})
    with pytest.raises(gd.CheckpointError, match="more than 200 parts"):
        gd.load(tmp_path / "file")


def test_the_limit_is_the_same_for_writing_and_ignores_strings(tmp_path):
    metadata = {"deep": make_nested_list(198), "text": "\\", "json": json.dumps(['"', make_nested_list(300)])}
    write_arrays(tmp_path / "file", {}, metadata)
    with open_arrays(tmp_path / "file") as (_, loaded):
        assert loaded == metadata
    with pytest.raises(gd.CheckpointError, match="limit of 200 levels"):
        write_arrays(tmp_path / "file", {}, {"deep": make_nested_list(199)})


def test_a_deeply_nested_config_is_rejected():
    with pytest.raises(gd.ArgumentError, match="limit of 200 levels"):
        gd.Trainer(lambda weight: None, 0.0, optax.sgd(0.1), config={"deep": make_nested_list(600)})
