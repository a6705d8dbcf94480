"""Models with many variables, with a frozen base, or with a population."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.train.step.checks import Checks
from gradice.variables.objects.children import Borrowed
from tests.train.models import POINTS, get_compiled_text


def count_step_kernels(count):
    """How many kernels and copies the compiled loop has, by kind."""
    model = [gd.TrainVar(jnp.ones(4)) for _ in range(count)]
    trainer = gd.Trainer(lambda model: gd.cost("c", sum((v.value**2).sum() for v in model)), model, optax.adam(0.01))
    in_loop = (
        part
        for part in get_compiled_text(trainer).split("\n\n")
        if not part.startswith(("ENTRY", "%fused", "%wrapped"))
    )
    return Counter(re.findall(r" (copy|fusion)\(", "".join(in_loop)))


def test_a_small_variable_costs_no_copy_and_no_check_of_its_own():
    added = count_step_kernels(20) - count_step_kernels(10)
    assert added["copy"] == 0
    # One kernel for its cost, one for its gradient, and one each for the weight and Adam's two moments.
    assert 3 * 10 <= added.total() <= 5 * 10


def test_arrays_that_are_checked_together_are_distinguished():
    shapes = {"a": (2,), "b": (), "c": (1, 2), "d": (2000,), "e": (2,), "f": (0,), "g": (2000,), "h": ()}
    check = jax.jit(lambda arrays: Checks.create(arrays, {"runtime check": False}))
    for non_finite in "abcdegh":
        arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        arrays[non_finite].flat[-1] = np.inf
        assert check(arrays).list_non_finite() == [non_finite]


class Adapted(gd.Module):
    def __init__(self, base):
        self.shift, self._base = gd.TrainVar(jnp.zeros(3)), Borrowed([base])


def distance(model, batch):
    with gd.plate("data", batch) as x:
        gd.cost("distance", jnp.sum((x @ model._base[0].weight.value + model.shift.value) ** 2))


@pytest.mark.parametrize("devices", [None, 2])
def test_a_borrowed_base_is_not_trained_saved_or_copied(tmp_path, devices):
    base = gd.nn.Linear(3, 3, key=jax.random.key(0))
    array, in_callbacks, in_steps = base.weight.value, [], []

    def batches():
        while True:
            in_steps.append(base.weight.value)
            yield POINTS

    trainer = gd.Trainer(
        distance, Adapted(base), optax.sgd(0.5), directory=tmp_path, devices=devices and jax.devices()[:devices]
    )
    options = {"evaluate": lambda _: {"loss": 0}, "best": "loss"}
    trainer.fit(batches(), steps=3, callbacks=lambda *_: in_callbacks.append(base.weight.value), **options)
    np.testing.assert_allclose(trainer.model.shift.value, -(POINTS @ array).mean(0), atol=1e-6)
    assert all(seen is array for seen in [*in_callbacks, base.weight.value])
    assert len(set(map(id, in_steps))) == 1
    assert len(in_steps[0].devices()) == devices if devices else in_steps[0] is array
    saved = gd.load(tmp_path / "checkpoint-000000003.safetensors").flat_state().paths
    assert {name for name in saved if not name.startswith(("history", "state.control_variate"))} == {
        "state.model.shift",
        "best.shift",
    }


def evolved(model, batch):
    with gd.use_values(model, gd.perturb("noise", model, k=8)), gd.plate("data", batch) as x:
        gd.cost("size", jnp.sum(model(x) ** 2))


def test_devices_share_out_a_population_and_sum_no_gradient():
    def trainer(devices):
        return gd.Trainer(evolved, gd.nn.Linear(3, 5, key=jax.random.key(0)), optax.sgd(0.1), devices=devices)

    one, four = trainer(None), trainer(jax.devices())
    for each in (one, four):
        each.fit(POINTS[:24], steps=3, batch_size=12, validation=POINTS[:12])
    np.testing.assert_allclose(four.model.weight.value, one.model.weight.value, atol=1e-5)
    np.testing.assert_allclose(four.history["validation/loss"], one.history["validation/loss"], rtol=1e-4)
    text = get_compiled_text(four, POINTS[:12])
    assert "shard_map" in text and "all-reduce" not in text
