"""A population that is sharded over two processes. Run as a module, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import gradice as gd

K, STEPS, PATIENCE = 8, 2, 300


def train():
    """The weights after a few steps, and the number of members that this process has judged."""
    evaluated = []
    judge = gd.blackbox(lambda ys: evaluated.append(len(ys)) or np.abs(ys - 1).sum((1, 2)), batched=True)

    def program(model, xs):
        with gd.use_values(model, gd.perturb("weights", model, k=K, rank=1)):
            gd.cost("error", judge(model(xs)))

    model = gd.nn.Linear(3, 2, key=jax.random.key(0))
    gd.Trainer(program, model, optax.sgd(0.1)).fit([np.eye(4, 3, dtype=np.float32)], steps=STEPS)
    return np.asarray(model.weight.value), sum(evaluated)


@pytest.mark.slow
def test_two_hosts_each_run_half_of_the_members_and_get_the_result_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["XLA_FLAGS"] += " --xla_force_host_platform_device_count=2"
    command = [sys.executable, "-m", "tests.unroll.test_hosts", address, str(tmp_path)]
    options = {"cwd": Path(__file__).parents[2], "env": environment | {"JAX_PLATFORMS": "cpu"}}
    processes = [subprocess.Popen([*command, str(process)], **options) for process in range(2)]
    try:
        expected, evaluated = train()
        assert [process.wait(PATIENCE) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert evaluated == K * STEPS
    for process in range(2):
        with np.load(tmp_path / f"{process}.npz") as results:
            np.testing.assert_allclose(results["weight"], expected, atol=1e-5)
            assert results["judged"] == evaluated // 2


if __name__ == "__main__":
    address, directory, process = sys.argv[1:]
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    weight, judged = train()
    np.savez(f"{directory}/{process}.npz", weight=weight, judged=judged)
