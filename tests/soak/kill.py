"""Kills training runs at random moments, and checks that each ends with the weights and the log of an unbroken one."""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax

import gradice as gd
from tests.train.models import POINTS, make_wide_trainer

KINDS = {
    "plain": dict,
    "reusing": lambda: {"reuse": gd.Reuse(2, 2), "estimators": {"z": gd.PPO(k=2)}},
    "sharded": lambda: {"shard": True},
}
SIGNALS = {signal.SIGKILL: 8, signal.SIGTERM: 1, signal.SIGINT: 1}  # and their shares
KILLS_IN_A_RUN = 17
PATIENCE = 300  # seconds

# Each process is a fork of one that has imported everything, and has not started JAX.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.train.models"])


def train(kind, run_directory, steps):
    jax.config.update("jax_num_cpu_devices", 4)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    options = {"batch_size": 12, "checkpoint_every": 7, "validation": POINTS[:12], "validate_every": 5, "best": "loss"}
    try:
        make_wide_trainer(directory=run_directory, **KINDS[kind]()).fit(
            POINTS[:24], steps=steps, progress=False, **options
        )
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def start_process(*arguments):
    process = processes.Process(target=train, args=arguments, daemon=True)
    process.start()
    return process


def get_latest_step(run_directory):
    return max((int(file.stem.partition("-")[2]) for file in run_directory.glob("checkpoint-*.safetensors")), default=0)


def kill_once(kind, run_directory, rng):
    """Returns the signal's name, and what the run was doing."""
    before, process, doing = get_latest_step(run_directory), start_process(kind, run_directory, 10**9), "starting"
    if rng.random() < 0.8:
        deadline, doing = time.monotonic() + PATIENCE, "training"
        while get_latest_step(run_directory) == before:
            assert process.is_alive() and time.monotonic() < deadline, f"The run in {run_directory} makes no progress."
            time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.1 if doing == "training" else 1))
    (number,) = rng.choices([*SIGNALS], [*SIGNALS.values()]) if doing == "training" else [signal.SIGKILL]
    os.kill(process.pid, number)
    process.join(PATIENCE)
    assert process.exitcode in (-number, 128 + number), f"After {number.name} it ended with {process.exitcode}."
    return number.name, "writing a file" if any(run_directory.glob(".*.tmp")) and doing == "training" else doing


def collect_results(kind, run_directory, steps):
    """Finishes the run. Returns its last checkpoint, its best model and its log, as bytes."""
    process = start_process(kind, run_directory, steps)
    process.join(PATIENCE)
    assert process.exitcode == 0 and not [*run_directory.glob(".*"), *run_directory.glob("*.damaged")]
    names = f"checkpoint-{steps:09}.safetensors", "best.safetensors", "log.jsonl"
    return {name: (run_directory / name).read_bytes() for name in names}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.kill", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="how many in all (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="decides the delays and the signals (default: 0)")
    options = parser.parse_args()

    rng, counts, failures = random.Random(options.seed), Counter(), 0
    for kind, done in zip(itertools.cycle(KINDS), range(0, options.kills, KILLS_IN_A_RUN)):
        kills = min(KILLS_IN_A_RUN, options.kills - done)
        with tempfile.TemporaryDirectory() as scratch:
            broken, whole = Path(scratch, "broken"), Path(scratch, "whole")
            for _ in range(kills):
                counts.update([kind, *kill_once(kind, broken, rng)])
            steps = get_latest_step(broken) + 3
            found, expected = collect_results(kind, broken, steps), collect_results(kind, whole, steps)
        different = [name for name in expected if found[name] != expected[name]]
        failures += bool(different)
        print(f"A {kind} run of {steps} steps, killed {kills} times, differs in {different or 'nothing'}", flush=True)
    print(f"{options.kills} kills:", dict(counts))
    return f"{failures} runs differ from an unbroken one" if failures else None


if __name__ == "__main__":
    sys.exit(main())
