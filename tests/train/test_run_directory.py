import errno
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import optax
import pytest

import gradice as gd
from gradice.train.storage import lock, saving
from gradice.variables.checkpoints.archive import write_arrays
from tests.train.models import POINTS, ROWS, get_weights, make_bernoulli_trainer, make_sum_trainer, read_contents


def list_checkpoints(run_directory):
    return sorted(run_directory.glob("checkpoint-*.safetensors"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    trainer = make_sum_trainer(directory=run_directory)
    trainer.fit(ROWS, steps=6, batch_size=2, checkpoint_every=2)
    return run_directory, trainer


@pytest.fixture
def run_directory(saved, tmp_path):
    return Path(shutil.copytree(saved[0], tmp_path / "run"))


def test_a_run_stopped_within_an_epoch_resumes_to_the_same_bits(tmp_path):
    whole = make_bernoulli_trainer()
    whole.fit(POINTS, steps=12, batch_size=5)
    make_bernoulli_trainer(directory=tmp_path).fit(POINTS, steps=7, batch_size=5)
    resumed = make_bernoulli_trainer(directory=tmp_path)
    assert resumed.fit(POINTS, steps=12, batch_size=5) == whole.history
    assert get_weights(resumed) == get_weights(whole)


def test_a_run_of_format_version_1_still_resumes(saved, tmp_path):
    """From `make_sum_trainer`: fit(ROWS, steps=3, batch_size=2, validation=ROWS, validate_every=2, best="loss")."""
    trainer = make_sum_trainer(directory=shutil.copytree(Path(__file__).parent / "run_v1", tmp_path / "run"))
    history = trainer.fit(ROWS, steps=6, batch_size=2)
    np.testing.assert_array_equal(history["loss"], saved[1].history["loss"])
    assert history["validation/loss"].tolist() == pytest.approx([3.1, 2.7])
    assert (trainer.best.step, trainer.best.value) == (3, pytest.approx(2.7))


def test_two_checkpoints_are_stored_and_a_finished_run_is_not_trained_again(saved, run_directory):
    assert [path.name for path in list_checkpoints(run_directory)] == [
        f"checkpoint-00000000{n}.safetensors" for n in (4, 6)
    ]
    trainer = make_sum_trainer(directory=run_directory)
    assert trainer.fit(ROWS, steps=3, batch_size=2) == saved[1].history
    assert get_weights(trainer) == get_weights(saved[1])


def test_a_run_saves_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "CHECKPOINT_SECONDS", -1)
    make_sum_trainer(directory=tmp_path).fit([ROWS], steps=3)
    assert len(list_checkpoints(tmp_path)) == 2


def test_any_damage_to_the_newest_checkpoint_falls_back(saved, run_directory):
    random, newest = np.random.default_rng(0), list_checkpoints(run_directory)[-1]
    whole = newest.read_bytes()
    for trial in range(30):
        damaged = bytearray(whole)
        if trial % 3:
            damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        else:
            del damaged[random.integers(len(whole)) :]
        newest.write_bytes(damaged)
        trainer = make_sum_trainer(directory=run_directory)
        with pytest.warns(UserWarning, match="Resuming from step 4"):
            trainer.fit(ROWS, steps=0, batch_size=2)
        assert newest.with_suffix(".damaged").read_bytes() == damaged
    assert trainer.fit(ROWS, steps=6, batch_size=2) == saved[1].history


def corrupt_checkpoints(run_directory):
    for path in list_checkpoints(run_directory):
        path.write_bytes(b"")


def write_newer_version(run_directory):
    write_arrays(run_directory / "checkpoint-000000009.safetensors", {}, {"run": 3})


def write_incomplete_checkpoint(run_directory):
    write_arrays(run_directory / "checkpoint-000000009.safetensors", {}, {"run": 2})


def remove_run_files(run_directory):
    for path in [run_directory / "lock", *list_checkpoints(run_directory)]:
        path.unlink()


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (str, {"size": (3,)}, r"'total' is float32\[\] there and float32\[3\] here"),
        (str, {"seed": 1}, "'seed' is 0 there and 1 here"),
        (str, {"config": {"rate": 0.1}}, "absent there and 0.1 here"),
        (corrupt_checkpoints, {}, "no usable checkpoint"),
        (write_newer_version, {}, "format version 3: upgrade"),
        (write_incomplete_checkpoint, {}, "lacks the 'history' of format version 2"),
        (remove_run_files, {}, "would overwrite"),
    ],
)
def test_a_directory_that_does_not_fit_is_rejected_and_left_untouched(run_directory, prepare, options, message):
    prepare(run_directory)
    before, trainer = read_contents(run_directory), make_sum_trainer(directory=run_directory, **options)
    with pytest.raises(gd.CheckpointError, match=message):
        trainer.fit(ROWS, steps=9, batch_size=2)
    assert read_contents(run_directory) == before
    assert trainer.step == 0 and not trainer.model["total"].value.any()


def test_a_directory_in_use_by_this_process_or_a_file_is_rejected(run_directory):
    def intrude(*_):
        make_sum_trainer(directory=run_directory).fit(ROWS, steps=9, batch_size=2)

    with pytest.raises(gd.CheckpointError, match="in use"):
        make_sum_trainer(directory=run_directory).fit(ROWS, steps=9, batch_size=2, callbacks=intrude)
    with pytest.raises(gd.CheckpointError, match="cannot be used"):
        make_sum_trainer(directory=run_directory / "lock").fit(ROWS, steps=9, batch_size=2)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_first_and_loses_no_validation(tmp_path, presses):
    def press(*_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    options = {"steps": 5, "validation": ROWS, "validate_every": 3}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            make_sum_trainer(directory=tmp_path).fit([ROWS], callbacks=gd.Every(3, press), **options)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [path.name for path in list_checkpoints(tmp_path)] == ["checkpoint-000000003.safetensors"]
    assert make_sum_trainer(directory=tmp_path).fit([ROWS], **options).steps("validation/loss").tolist() == [3, 5]


def is_locked(run_directory):
    """Whether another process fails to acquire the directory's lock."""
    script = "import runpy, sys\nwith runpy.run_path(sys.argv[1])['lock_file'](open(sys.argv[2], 'ab')): pass"
    command = [sys.executable, "-I", "-c", script, lock.__file__, run_directory / "lock"]
    return b"BlockingIOError" in subprocess.run(command, capture_output=True, check=False).stderr


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot copy a locked file")
def test_the_lock_persists_through_a_copy_of_the_directory_and_ends_with_the_run(run_directory, tmp_path):
    results = []

    def back_up(*_):
        shutil.copytree(run_directory, tmp_path / "copy")
        results.extend([is_locked(run_directory), is_locked(tmp_path / "copy")])

    make_sum_trainer(directory=run_directory).fit(ROWS, steps=7, batch_size=2, callbacks=back_up)
    assert [*results, is_locked(run_directory)] == [True, False, False]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    script = """
import os, runpy, sys
with runpy.run_path(sys.argv[1])["lock_file"](open(sys.argv[2], "ab")):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""
    command = [sys.executable, "-I", "-c", script, lock.__file__, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() and run.wait() == 0
        assert not is_locked(tmp_path)


@pytest.mark.parametrize("denied", ["checkpoint", "listing"])
def test_what_may_not_be_read_is_an_error_and_no_damage(run_directory, monkeypatch, denied):
    owner, name, path = (
        (Path, "open", list_checkpoints(run_directory)[-1])
        if denied == "checkpoint"
        else (os, "listdir", run_directory)
    )
    allowed, before, trainer = (
        getattr(owner, name),
        read_contents(run_directory),
        make_sum_trainer(directory=run_directory),
    )

    def deny(target, *args, **kwargs):
        if target == path:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return allowed(target, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(gd.CheckpointError, match="Permission denied"):
        patch.setattr(owner, name, deny)
        trainer.fit(ROWS, steps=0, batch_size=2)
    assert read_contents(run_directory) == before
    assert len(trainer.fit(ROWS, steps=0, batch_size=2)["loss"]) == 6


@pytest.mark.parametrize(
    ("data", "batch_size", "steps", "message"),
    [
        (ROWS[:8], 2, 7, "examples was 10 and is now 8"),
        (ROWS, 4, 7, "batch_size was 2 and is now 4"),
        ([ROWS], None, 7, "examples was 10 and is now not set"),
        (ROWS + 1, 2, 7, "different contents"),
        (ROWS + 1, 2, 6, "different contents"),
    ],
)
def test_a_resume_on_other_data_requires_new_data(run_directory, data, batch_size, steps, message):
    before, trainer = read_contents(run_directory), make_sum_trainer(directory=run_directory)
    with pytest.raises(gd.CheckpointError, match=f"step 6 on other data: .*{message}.*new_data=True"):
        trainer.fit(data, steps=steps, batch_size=batch_size)
    assert read_contents(run_directory) == before and trainer.step == 0
    trainer.fit(data, steps=7, batch_size=batch_size, new_data=True)
    assert trainer.history["rows"][-1] == (batch_size or 10)
    assert len(make_sum_trainer(directory=run_directory).fit(data, steps=8, batch_size=batch_size)["loss"]) == 8


@pytest.mark.parametrize("interrupted_at", [2, 3, 4])
def test_a_script_with_two_datasets_resumes(tmp_path, interrupted_at):
    def run_script(last_step):
        trainer = make_sum_trainer(directory=tmp_path)
        trainer.fit(ROWS, steps=2, batch_size=10)
        return trainer.fit(ROWS + 1, steps=last_step, batch_size=10) if last_step > 2 else None

    run_script(interrupted_at)
    assert run_script(4)["loss"].tolist() == [4.5, 6.75, 8.875, 9.9375]
    assert len(make_sum_trainer(directory=tmp_path).fit(steps=0)["loss"]) == 4


def test_a_released_directory_knows_its_data_length(tmp_path):
    trainer = make_sum_trainer(directory=shutil.copytree(Path(__file__).parent / "run_v1", tmp_path / "run"))
    with pytest.raises(gd.CheckpointError, match="examples was 10 and is now 8"):
        trainer.fit(ROWS[:8], steps=4, batch_size=2)


def descend(run_directory, rate, steps, callbacks=()):
    """Minimises a weight that starts at 0, so each step lowers it by the rate."""
    transform = optax.inject_hyperparams(optax.sgd)(rate)
    model = {"hyperparams": {"w": 0.0}}
    trainer = gd.Trainer(lambda m: gd.cost("w", m["hyperparams"]["w"]), model, transform, directory=run_directory)
    trainer.fit(steps=steps, callbacks=callbacks)
    return trainer.model["hyperparams"]["w"]


def test_a_resume_uses_a_changed_injected_rate(tmp_path):
    assert [descend(tmp_path, rate, steps) for steps, rate in enumerate([0.5, 0.25, 0.25], 1)] == [-0.5, -0.75, -1]


def test_a_rate_that_a_schedule_or_a_callback_moves_is_no_change(tmp_path):
    def halve(trainer, _):
        rate = trainer._setup.state["optimizer.state.hyperparams.learning_rate"]
        rate.assign(rate / 2)

    with warnings.catch_warnings(action="error"):
        assert [descend(tmp_path / "a", 1.0, steps, halve) for steps in (1, 2)] == [-1, -1.5]
        assert [descend(tmp_path / "b", lambda step: 1.0 + step, steps) for steps in (2, 3)] == [-3, -6]
