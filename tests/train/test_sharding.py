"""`Trainer(shard=True)` in one process. test_processes.py runs it in two."""

import re
import shutil
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.train.data import transfer
from tests.train.models import (
    POINTS,
    ROWS,
    WideModel,
    assert_close,
    get_compiled_text,
    get_weights,
    graded,
    make_sum_trainer,
    make_wide_trainer,
    wide_program,
)

DATA = POINTS[:24]


def get_shard_fractions(arrays):
    """The share of the arrays' bytes that each device contains."""
    held = Counter()
    for shard in (shard for array in arrays for shard in array.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return [size / sum(array.nbytes for array in arrays) for size in held.values()]


def collect_arrays(trainer):
    variables = [*trainer._setup.state.values(), *trainer.model.frozen[0].vars().values()]
    return [variable.value for variable in variables]


def test_each_device_stores_a_quarter_before_during_and_after_and_the_results_match(tmp_path):
    whole, split, seen, retained = make_wide_trainer(), make_wide_trainer(shard=True, directory=tmp_path), [], []

    def batches():
        while True:
            seen.append(get_shard_fractions(collect_arrays(split)))
            yield DATA

    def look(trainer, _):
        seen.append(get_shard_fractions(collect_arrays(trainer)))
        retained.append(trainer.model.hidden.weight.value)

    look(split, {})
    options = {"steps": 4, "validation": DATA[:7], "validate_every": 2, "best": "loss"}
    whole.fit([DATA], **options)
    split.fit(batches(), callbacks=look, **options)
    seen += [get_shard_fractions(collect_arrays(split)), get_shard_fractions(list(split.best._arrays.values())[:1])]
    np.testing.assert_allclose(seen, np.full((len(seen), 4), 0.25), atol=0.02)
    assert_close(split, whole)
    np.testing.assert_array_equal(retained[0], WideModel().hidden.weight.value)  # no donation has deleted it

    for trainer in (whole, split):
        trainer.restore_best()
    assert_close(split, whole)
    best = gd.load(tmp_path / "best.safetensors", WideModel())
    assert get_weights(split)["hidden.weight"] == best.hidden.weight.value.tobytes()


def evolved(model, batch):
    with gd.use_values(model, gd.perturb("noise", model, k=8)), gd.plate("data", batch) as x:
        gd.cost("size", jnp.sum(model(x) ** 2))


def fitted(model, batch):
    gd.cost("error", jnp.mean((model(batch) - batch) ** 2))


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3},
        {"reuse": gd.Reuse(2, 2), "estimators": {"z": gd.PPO(k=2)}},
        {"program": graded, "optimizer": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.9))},
        pytest.param({"program": evolved, "optimizer": optax.sgd(0.01)}, marks=pytest.mark.slow),
        pytest.param({"program": fitted, "optimizer": optax.lbfgs(memory_size=4)}, marks=pytest.mark.slow),
    ],
    ids=["accumulate", "reuse", "black box", "population", "line search"],
)
def test_it_works_with_each_other_feature(options):
    whole, split = make_wide_trainer(**options), make_wide_trainer(shard=True, **options)
    for trainer in (whole, split):
        trainer.fit([DATA[:22]], steps=3, evaluate=lambda model: {"size": jnp.sum(model(DATA) ** 2)})
    assert_close(split, whole)
    np.testing.assert_allclose(get_shard_fractions(collect_arrays(split)), [0.25] * 4, atol=0.02)


def test_the_compiled_loop_takes_and_carries_only_parts():
    trainer = make_wide_trainer(shard=True)
    carries = re.findall(r"= (\(.*\)) while\(", get_compiled_text(trainer, DATA))
    assert "f32[64,16]" in "".join(carries) and "f32[64,64]" not in "".join(carries)


def test_a_run_resumes_to_the_same_bits_and_on_any_number_of_devices(tmp_path):
    options = {"batch_size": 12, "checkpoint_every": 2}
    unbroken = make_wide_trainer(shard=True, directory=tmp_path / "unbroken")
    unbroken.fit(DATA, steps=4, **options)
    (tmp_path / "unbroken" / "checkpoint-000000004.safetensors").unlink()
    for count in (4, 2, 1):
        run_directory = shutil.copytree(tmp_path / "unbroken", tmp_path / str(count))
        resumed = make_wide_trainer(shard=True, devices=jax.devices()[:count], directory=run_directory)
        resumed.fit(DATA, steps=0, **options)
        assert resumed.step == 2
        np.testing.assert_allclose(get_shard_fractions(collect_arrays(resumed)), [1 / count] * count, atol=0.02)
        resumed.fit(DATA, steps=4, **options)
        assert_close(resumed, unbroken)
        assert count != 4 or (get_weights(resumed), resumed.history) == (get_weights(unbroken), unbroken.history)


@pytest.mark.parametrize("run_directory", ["run_v1", "run_v2"])
def test_a_released_run_opens(run_directory, tmp_path):
    trainers = [
        make_sum_trainer(
            shard=shard, directory=shutil.copytree(Path(__file__).parent / run_directory, tmp_path / str(shard))
        )
        for shard in (False, True)
    ]
    for trainer in trainers:
        trainer.fit(ROWS, steps=0, batch_size=2)
    assert trainers[1].step and trainers[1].history == trainers[0].history
    assert get_weights(trainers[1]) == get_weights(trainers[0])


def test_a_step_of_your_own_is_undone_in_parts_and_takes_what_a_callback_assigns():
    trainer = make_sum_trainer((2, 8), shard=True)
    total = trainer.model["total"]
    with pytest.raises(gd.NonFiniteError, match="Step 2"):
        trainer.fit(
            [ROWS, ROWS, ROWS * np.nan], steps=3, callbacks=lambda *_: total.assign(np.asarray(total.value) + 1)
        )
    assert get_shard_fractions([total.value]) == [0.25] * 4
    np.testing.assert_array_equal(total.value, np.full((2, 8), 5.5 / 2 + 5.5))


def test_a_plain_pytree_is_split_and_the_user_s_arrays_are_left_alone():
    given = {"w": jnp.ones((3, 8))}
    trainer = gd.Trainer(lambda model: gd.cost("c", model["w"].sum()), given, optax.sgd(0.25), shard=True)
    trainer.fit(steps=2)
    assert get_shard_fractions([trainer.model["w"]]) == [0.25] * 4
    assert (trainer.model["w"] == 0.5).all() and (given["w"] == 1).all()


def test_what_cannot_be_split_is_named(monkeypatch):
    monkeypatch.setattr(transfer, "_LARGE_BYTES", 64 * 64 * 4)
    with pytest.warns(UserWarning, match=r"cannot split 'hidden.weight' \(float32\[64, 64\]\).*multiple of 3"):
        make_wide_trainer(shard=True, devices=jax.devices()[:3])
    with pytest.raises(gd.ArgumentError, match="shard must be True or False"):
        gd.Trainer(wide_program, WideModel(), optax.sgd(0.1), shard=4)
