"""Runs that are really killed, and runs that really span two processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gradice as gd
from tests.train.models import (
    POINTS,
    WideModel,
    assert_close,
    get_raw_data,
    get_weights,
    make_bernoulli_trainer,
    make_wide_trainer,
)
from tests.train.worker import fit_wide

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

PATIENCE = 300


@pytest.fixture
def launch():
    processes = []

    def launch(*args, devices=1):
        flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [sys.executable, "-m", "tests.train.worker", *map(str, args)]
        environment |= {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
        processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.wait()


def get_latest_step(run_directory):
    return max((int(path.stem.split("-")[1]) for path in run_directory.glob("checkpoint-*.safetensors")), default=0)


def wait_for_progress(process, run_directory):
    goal, deadline = get_latest_step(run_directory) + 20, time.monotonic() + PATIENCE
    while get_latest_step(run_directory) < goal:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_a_run_that_is_killed_again_and_again_resumes_to_the_same_bits(launch, tmp_path):
    assert launch("die_while_saving", tmp_path).wait(PATIENCE) == -signal.SIGKILL
    assert get_latest_step(tmp_path) == 14 and list(tmp_path.glob(".*.tmp"))

    resumed = make_bernoulli_trainer(directory=tmp_path)
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        process = launch("endless", tmp_path)
        wait_for_progress(process, tmp_path)
        with pytest.raises(gd.CheckpointError, match="in use"):
            resumed.fit(POINTS, steps=1, batch_size=5)
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number
        if number != signal.SIGKILL:
            assert get_latest_step(tmp_path) == len((tmp_path / "log.jsonl").read_text().splitlines())

    steps, whole = get_latest_step(tmp_path) + 3, make_bernoulli_trainer()
    assert resumed.fit(POINTS, steps=steps, batch_size=5) == whole.fit(POINTS, steps=steps, batch_size=5)
    assert get_weights(resumed) == get_weights(whole)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_exits_while_a_black_box_blocks(launch, tmp_path, name):
    assert launch("sleep_in_black_box", tmp_path, name).wait(PATIENCE) == -getattr(signal, name)
    assert get_latest_step(tmp_path) == 5


def launch_two_workers(launch, job, run_directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [launch(job, run_directory, port, process, devices=2) for process in (0, 1)]


def test_two_processes_train_as_one_and_end_when_one_is_lost(launch, tmp_path):
    first, second = launch_two_workers(launch, "one_of_two", tmp_path)
    assert second.wait(PATIENCE) == -signal.SIGKILL
    assert first.wait(PATIENCE) != 0
    assert get_latest_step(tmp_path) in (20, 23)

    resumed, whole = make_bernoulli_trainer(directory=tmp_path, devices=jax.devices()[:3]), make_bernoulli_trainer()
    for trainer in (resumed, whole):
        trainer.fit(POINTS, steps=30, batch_size=5)
    np.testing.assert_allclose(resumed.history["loss"], whole.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(resumed.model.logits.value, whole.model.logits.value, atol=1e-5)
    assert get_raw_data(resumed.model.noise.value) == get_raw_data(whole.model.noise.value)


@pytest.mark.slow
def test_two_processes_shard_a_model_and_reuse_samples(launch, tmp_path):
    assert [process.wait(PATIENCE) for process in launch_two_workers(launch, "sharded_in_two", tmp_path)] == [0, 0]
    resumed, whole = (
        fit_wide(make_wide_trainer(directory=run_directory), 8) for run_directory in (tmp_path / "run", None)
    )
    assert_close(resumed, whole)
    resumed.restore_best()
    best = gd.load(tmp_path / "run" / "best.safetensors", WideModel())
    assert get_raw_data(best.hidden.weight.value) == get_raw_data(resumed.model.hidden.weight.value)
