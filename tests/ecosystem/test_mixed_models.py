"""Models that combine gradice's modules with Equinox and Flax layers, and the arrays that Flax does not train."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import gradice as gd
from gradice.variables.checkpoints.archive import open_arrays, write_arrays

KEY = jax.random.key(0)
ROWS = np.float32([[1, -2], [0.5, 0], [2, 1], [-1, 3]])


class GradicePair(gd.Module):
    def __init__(self, a, b):
        self.a, self.b = a, b


class NnxPair(nnx.Module):
    def __init__(self, a, b):
        self.a, self.b = nnx.data(a), nnx.data(b)


class EquinoxPair(eqx.Module):
    a: object
    b: object


def make_dict(a, b):
    return {"a": a, "b": b}


def make_nnx_layer():
    return nnx.Linear(1, 1, rngs=nnx.Rngs(0))


def make_equinox_layer():
    return eqx.nn.Linear(1, 1, key=KEY)


def get_layers(model):
    return (model["a"], model["b"]) if isinstance(model, dict) else (model.a, model.b)


def compute_outputs(model):
    return np.concatenate([layer(jnp.zeros(1)) for layer in get_layers(model)])


def sum_biases(model, batch=None):
    gd.cost("sum", sum(layer(jnp.zeros(1)).sum() for layer in get_layers(model)))


@pytest.mark.parametrize(
    ("make_pair", "make_layer"),
    [
        (make_dict, make_nnx_layer),
        (make_dict, make_equinox_layer),
        (GradicePair, make_nnx_layer),
        (GradicePair, make_equinox_layer),
        (NnxPair, make_nnx_layer),
        (EquinoxPair, make_equinox_layer),
    ],
)
def test_both_kinds_of_layer_are_trained_saved_and_resumed(tmp_path, make_pair, make_layer):
    def make_model():
        return make_pair(make_layer(), gd.nn.Linear(1, 1, key=KEY))

    initial = compute_outputs(make_model())
    for steps in (1, 2):
        trainer = gd.Trainer(sum_biases, make_model(), optax.sgd(1.0), directory=tmp_path)
        trainer.fit([ROWS], steps=steps, validation=[ROWS], best="loss")
        np.testing.assert_allclose(compute_outputs(trainer.model), initial - steps, rtol=1e-6)
    best = gd.load(tmp_path / "best.safetensors", make_model())
    np.testing.assert_allclose(compute_outputs(best), initial - 2, rtol=1e-6)


def test_a_callback_can_modify_a_flax_layer_in_a_module_without_a_retrace():
    traces, model = [], GradicePair(make_nnx_layer(), gd.nn.Linear(1, 1))

    def program(model):
        traces.append(None)
        sum_biases(model)

    def double_bias(*_):
        model.a.bias[...] *= 2

    gd.Trainer(program, model, optax.sgd(1.0)).fit(steps=3, callbacks=double_bias)
    assert compute_outputs(model).tolist() == [-14, -3]
    assert len(traces) == 1


@pytest.mark.parametrize("make_pair", [make_dict, GradicePair, NnxPair])
def test_the_statistics_of_both_kinds_of_batch_norm_are_updated(make_pair):
    def program(model, rows):
        foreign, own = get_layers(model)
        with gd.plate("data", (foreign(rows), rows)) as (normalized, x):
            gd.cost("sum", (normalized + own(x)).sum())

    model = make_pair(nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), gd.nn.BatchNorm(2, momentum=0.5))
    trainer = gd.Trainer(program, model, optax.sgd(0.0))
    history = trainer.fit([ROWS], steps=1, validation=[ROWS])
    foreign, own = get_layers(trainer.model)
    np.testing.assert_allclose([foreign.mean[...], own.running_mean.value], [ROWS.mean(0) / 2] * 2)
    expected = (ROWS.mean(0) / np.sqrt((1 + ROWS.var(0)) / 2)).sum()
    np.testing.assert_allclose(history["validation/loss"], expected, rtol=1e-4)


def test_files_that_lack_the_foreign_layers_still_load_and_resume(tmp_path):
    def make_model():
        return GradicePair(make_nnx_layer(), gd.nn.Linear(1, 1))

    write_arrays(tmp_path / "model", {"b.weight": ROWS[:1, :1], "b.bias": ROWS[0, :1]}, {"types": {}})
    assert compute_outputs(gd.load(tmp_path / "model", make_model())).tolist() == [0, 1]

    optimizer, path = optax.sgd(1.0, momentum=0.0), tmp_path / "checkpoint-000000001.safetensors"
    gd.Trainer(sum_biases, make_model(), optimizer, directory=tmp_path).fit(steps=1)
    with open_arrays(path) as (stored, metadata):
        arrays = {name: array.read() for name, array in stored.items() if ".a." not in name}
    del metadata["earlier_checksums"]
    write_arrays(path, arrays, metadata)
    trainer = gd.Trainer(sum_biases, make_model(), optimizer, directory=tmp_path)
    trainer.fit(steps=2)
    assert compute_outputs(trainer.model).tolist() == [-1, -2]


def test_a_step_of_your_own_rejects_a_foreign_layer_unless_it_is_frozen():
    def compute_loss(model):
        return model.b(model.a(jnp.zeros(1))).sum()

    model = GradicePair(make_nnx_layer(), gd.nn.Linear(1, 1))
    with pytest.raises(gd.ArgumentError, match=r"Linear at 'a'.*gd.Trainer.*wrt="):
        gd.grad(compute_loss)(model)
    grads = gd.grad(compute_loss, wrt="b")(model)
    with pytest.raises(gd.StateError, match=r"'a.bias.value'.*wrt="):
        gd.Optimizer(model, optax.sgd(1.0)).update(grads)
    gd.Optimizer(model, optax.sgd(1.0), wrt="b").update(grads)
    assert compute_outputs(model).tolist() == [0, -1]


def test_an_optimizer_selects_weights_of_an_nnx_model():
    model = NnxPair(make_nnx_layer(), make_nnx_layer())
    trainer = gd.Trainer(sum_biases, model, gd.Optimizer(model, optax.sgd(1.0), wrt="b"))
    trainer.fit(steps=2)
    assert compute_outputs(trainer.model).tolist() == [0, -2]


def train_on_sum(model, optimizer=None):
    trainer = gd.Trainer(lambda m: gd.cost("sum", sum(jax.tree.leaves(m))), model, optimizer or optax.sgd(1.0))
    trainer.fit(steps=1)
    return jax.tree.leaves(trainer.model)


def test_the_constants_of_flax_models_are_not_trained():
    assert train_on_sum(NnxPair(jnp.zeros(()), nnx.Param(jnp.zeros(())))) == [0, -1]
    assert train_on_sum({"constants": {"table": 0.0}, "params": {"kernel": 0.0}}) == [0, -1]
    assert train_on_sum({"log_scale": 0.0, "params": {"kernel": 0.0}}) == [-1, -1]


def test_an_unknown_linen_collection_requires_wrt():
    model = {"buffers": {"table": 0.0}, "params": {"kernel": 0.0}}
    with pytest.raises(gd.ArgumentError, match=r"'buffers'.*wrt="):
        train_on_sum(model)
    assert train_on_sum(model, gd.Optimizer(model, optax.sgd(1.0), wrt="params")) == [0, -1]
    assert train_on_sum(model, gd.Optimizer(model, optax.sgd(1.0), wrt="*")) == [-1, -1]


class Switch(eqx.Module):
    weight: jax.Array
    inference: bool = False

    def __call__(self):
        return self.weight + self.inference


@pytest.mark.parametrize("make_pair", [make_dict, GradicePair])
def test_any_equinox_module_with_an_inference_field_is_switched(make_pair):
    model = make_pair(Switch(jnp.zeros(())), None)
    trainer = gd.Trainer(lambda m, _: gd.cost("mode", get_layers(m)[0]()), model, optax.sgd(0.0))
    trainer.fit([ROWS], steps=1, validation=[ROWS])
    history = trainer.fit([ROWS], steps=2, evaluate=lambda m: {"loss": get_layers(m)[0]()})
    assert (history["loss"].tolist(), history["validation/loss"].tolist()) == ([0, 0], [1, 1])


def test_nnx_dropout_with_its_own_stream_has_a_mask_for_each_row_and_call():
    def program(dropout):
        with gd.plate("data", np.ones((4, 256), np.float32)) as x:
            return jnp.stack([dropout(x), dropout(x)])

    dropout, run = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), gd.run(program)
    masks = np.concatenate([run(dropout, key=key) for key in jax.random.split(KEY)]).reshape(16, 256)
    assert set(masks.ravel()) == {0, 2} and len(np.unique(masks, axis=0)) == 16
    assert type(dropout.rngs) is nnx.RngStream


@pytest.mark.parametrize("make_pair", [NnxPair, GradicePair])
def test_the_trainer_draws_new_nnx_dropout_masks_in_each_step(make_pair):
    def program(model, batch):
        with gd.plate("data", batch) as x:
            gd.cost("kept", model.b(model.a(x) @ np.sqrt(np.arange(64, dtype=np.float32))[:, None]).sum())

    model, ones = make_pair(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), make_nnx_layer()), np.ones((2, 64))
    history = gd.Trainer(program, model, optax.sgd(0.0)).fit([ones], steps=3, validation=[ones], validate_every=1)
    assert len(set(history["loss"])) == 3 and len(set(history["validation/loss"])) == 1


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_flax_batch_norm_in_a_plate_requires_running_statistics(library):
    def program(model, use_running_average):
        with gd.plate("data", ROWS) as x:
            if library == "nnx":
                return nnx.clone(model)(x, use_running_average=use_running_average)
            return linen.BatchNorm(use_running_average).apply(model, x, mutable="batch_stats")[0]

    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0)) if library == "nnx" else linen.BatchNorm(False).init(KEY, ROWS)
    with pytest.raises(gd.PlateError, match=r"inside a plate, 'data'.*gd.nn.BatchNorm"):
        gd.run(program)(model, False, key=KEY)
    np.testing.assert_allclose(gd.run(program)(model, True, key=KEY), ROWS, rtol=1e-4)
