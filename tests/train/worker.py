"""What tests/train/test_processes.py runs in processes of their own: `python -m tests.train.worker JOB ...`."""

import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.core.transfer import to_host
from gradice.train import signals
from gradice.train.storage import saving
from gradice.variables.checkpoints import archive
from gradice.variables.checkpoints.atomic import replace_atomically
from tests.train.models import (
    POINTS,
    ROWS,
    WideModel,
    assert_close,
    discontinuous_program,
    graded,
    make_bernoulli_trainer,
    make_sum_trainer,
    make_wide_trainer,
    wide_program,
)

LAST_STEP_TOGETHER = 23


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def sleep_in_black_box(run_directory, on_signal):
    """Its black box signals the process at step 5, and then blocks."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it

    def compute_reward(z, step):
        if step == 5:
            os.kill(os.getpid(), getattr(signal, on_signal))
            time.sleep(1000)
        return z.sum()

    def program(weights, context):
        z = gd.sample("z", gd.Bernoulli(logits=(weights @ weights).sum(0)), gd.Score(k=2))
        gd.cost("reward", gd.blackbox(compute_reward)(z, context.step))

    signals.GRACE_SECONDS = 0.1
    gd.Trainer(program, np.zeros((200, 200), np.float32), optax.adam(0.1), directory=run_directory).fit(steps=9)


def endless(run_directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    make_bernoulli_trainer(directory=run_directory).fit(POINTS, steps=10**9, batch_size=5, checkpoint_every=7)


def die_while_saving(run_directory):
    """The third checkpoint is half written."""
    sync = os.fsync

    def fatal_sync(descriptor):
        if os.path.exists(f"{run_directory}/checkpoint-000000014.safetensors") and os.path.isfile(descriptor):
            os.truncate(descriptor, 100)
            die()
        sync(descriptor)

    os.fsync = fatal_sync
    endless(run_directory)


def join(port, process):
    address, process = f"127.0.0.1:{port}", int(process)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=2,
    )
    assert (jax.local_device_count(), jax.device_count()) == (2, 4)
    return process


def one_of_two(run_directory, port, process):
    process = join(port, process)

    def on_second(step, action):
        return gd.Every(step, lambda trainer, _: process and action(trainer))

    trainer = make_sum_trainer()
    with pytest.raises(gd.GradiceError, match="different data"):
        trainer.fit([ROWS + process], steps=9)
    trainer.fit([ROWS], steps=9, callbacks=on_second(2, gd.Trainer.stop))
    with pytest.raises(ZeroDivisionError) if process else pytest.raises(gd.GradiceError, match="Process 1"):
        trainer.fit([ROWS], steps=9, callbacks=on_second(3, lambda _: 1 / 0))
    assert trainer.step == 3

    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows"))
    own_rows = jax.make_array_from_process_local_data(rows, np.full(2, 10 * process, np.float32))
    history = trainer.fit([own_rows], steps=4, validation=ROWS[:3])
    assert history["loss"].tolist() == [4.5, 6.75, 7.875, 7.875 / 2 + 5]
    assert history["validation/loss"][-1] == pytest.approx(3)

    total, reciprocal = gd.StateVar(0.0), gd.blackbox(lambda step: 1 / (2 - int(step)))
    trainer = gd.Trainer.from_step(lambda batch, c: total.assign(total + batch.mean() * reciprocal(c.step)), total)
    with pytest.raises(gd.PeerError) if process else pytest.raises(ZeroDivisionError):
        trainer.fit([ROWS], steps=9)
    assert (trainer.step, total.value) == (2, 4.5 * 1.5)

    gd.Trainer(discontinuous_program, {"mean": 0.0}, optax.sgd(0.1)).fit([own_rows / 100], steps=1)

    make_bernoulli_trainer(directory=run_directory).fit(POINTS, steps=8, batch_size=5)
    make_bernoulli_trainer(directory=run_directory).fit(
        POINTS, steps=99, batch_size=5, checkpoint_every=10, callbacks=on_second(LAST_STEP_TOGETHER, die)
    )


class StatefulCallback(gd.Callback):
    """Reads a sharded weight in its hook and in its state, and can fail in one process."""

    def __init__(self, fails_at=None):
        self.weight, self.fails_at = np.zeros(()), fails_at

    def on_step(self, trainer, metrics):
        self.weight = trainer.model.hidden.weight.value
        trainer.log(size=abs(self.weight).sum())

    def on_validation(self, trainer, metrics):
        if trainer.step == self.fails_at:
            raise ZeroDivisionError

    def state(self):
        return self.weight

    def restore(self, state):
        self.weight = state


def fit_wide(trainer, steps, fails_at=None):
    options = {"batch_size": 12, "validation": POINTS[:12], "validate_every": 2, "best": "loss"}
    trainer.fit(POINTS[:24], steps=steps, callbacks=StatefulCallback(fails_at), **options)
    return trainer


def sharded_in_two(run_directory, port, process):
    process, run, file = join(port, process), Path(run_directory, "run"), Path(run_directory, "model.safetensors")
    alone = {"devices": jax.local_devices()[:1]}

    with pytest.raises(gd.ArgumentError, match="different weights"):
        gd.Trainer(wide_program, WideModel(seed=process), optax.sgd(0.1), shard=True)
    trainer = make_wide_trainer(shard=True, directory=run)
    with pytest.raises(gd.ArgumentError, match="same callbacks"):
        trainer.fit([POINTS], steps=1, callbacks=[print] * process)

    # Both save when one fails, or when the clock of process 0 says so, and both hear that the disk is full.
    with pytest.raises(ZeroDivisionError if process else gd.PeerError):
        fit_wide(trainer, 9, fails_at=2 * process)
    assert (run / "checkpoint-000000002.safetensors").exists()
    with mock.patch.object(saving, "CHECKPOINT_SECONDS", 10**6 if process else -1):
        fit_wide(trainer, 4)
    assert [path.stem[-1] for path in sorted(run.glob("checkpoint-*"))] == ["3", "4"]
    # The first file is best.safetensors, which each fit begins by writing.
    writes = [replace_atomically(run / "best.safetensors"), *[OSError(28, "No space")] * 2]
    full = mock.patch.object(archive, "replace_atomically", side_effect=writes)
    with full, pytest.raises(gd.CheckpointError, match="Process 0 could not" if process else "No space"):
        fit_wide(trainer, 6)

    resumed = fit_wide(make_wide_trainer(shard=True, directory=run), 6)
    assert_close(resumed, fit_wide(make_wide_trainer(**alone), 6))
    assert resumed.history == trainer.history
    weight = resumed.model.hidden.weight.value
    assert [shard.data.shape for shard in weight.addressable_shards] == [(64, 16)] * 2
    gd.save(file, resumed.model)
    loaded = gd.load(file, make_wide_trainer(shard=True).model).hidden.weight.value
    assert loaded.sharding == weight.sharding and to_host(loaded).tobytes() == to_host(weight).tobytes()

    def size(model):
        return {"size": abs(model(POINTS)).sum()}

    options = {"program": graded, "reuse": gd.Reuse(2, 2), "estimators": {"z": gd.PPO(k=2)}}
    trainers = [make_wide_trainer(**options, **place) for place in (alone, {}, {"shard": True})]
    for trainer in trainers:
        trainer.fit([POINTS[:22]], steps=3, evaluate=size)
        assert_close(trainer, trainers[0])

    def jumping(model):
        with gd.plate("entries", model["mean"]) as mean:
            x = gd.sample("x", gd.Normal(mean, 1.0))
            gd.cost("step", jax.numpy.where(x > 0, x + 1, x))

    gd.Trainer(jumping, {"mean": np.zeros(8, np.float32)}, optax.sgd(0.1), shard=True).fit(steps=1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
