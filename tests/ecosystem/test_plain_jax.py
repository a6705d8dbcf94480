"""Models made of gradice's layers, and programs over them, under the rest of the JAX stack."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest

import gradice as gd
from gradice import nn

KEY = jax.random.key(0)
ROWS = np.float32([[1, -2], [0.5, 0], [2, 1], [-1, 3]])
WEIGHT = np.float32([[0.3], [-0.2]])
STANDARD = (ROWS - ROWS.mean(0)) / ROWS.std(0)


def make_model():
    """It writes state while it trains."""
    return nn.Sequential(nn.BatchNorm(2), nn.Linear(2, 1, use_bias=False, init=lambda *_: WEIGHT, key=KEY))


def bernoulli_program(model, rows):
    with gd.plate("data", rows) as x:
        z = gd.sample("z", gd.Bernoulli(logits=model(x)), gd.Enumerate())
        gd.cost("heads", 3 * z.sum())
        return z


def compute_exact_gradient(inputs):
    p = 1 / (1 + np.exp(-inputs @ WEIGHT))
    return (3 * p * (1 - p) * inputs).mean(0)[:, None]


def test_optax_steps_a_module_through_a_checkpointed_loss():
    sgd, loss = optax.sgd(1.0), jax.checkpoint(gd.expectation(bernoulli_program))

    @jax.jit
    def step(model, key):
        updates, _ = sgd.update(jax.grad(loss)(model, ROWS, key=key), sgd.init(model))
        return optax.apply_updates(model, updates)

    trained = step(make_model().eval(), KEY)
    np.testing.assert_allclose(WEIGHT - trained[1].weight.value, compute_exact_gradient(ROWS), rtol=1e-4)
    np.testing.assert_array_equal(trained[0].running_mean.value, 0)


def test_a_program_that_writes_state_needs_functional_under_plain_jax():
    model, loss = make_model(), gd.expectation(bernoulli_program)
    with pytest.raises(gd.StateError, match="running_mean"):
        jax.grad(loss)(model, ROWS, key=KEY)

    pure = gd.functional(model, lambda key: loss(model, ROWS, key=key))
    grads, updates = jax.jit(jax.grad(jax.checkpoint(pure), has_aux=True))(gd.state(model, gd.TrainVar), KEY)
    np.testing.assert_allclose(grads["layers.1.weight"], compute_exact_gradient(STANDARD), rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(updates["layers.0.running_mean"], 0.1 * ROWS.mean(0), rtol=1e-5)  # written just once
    np.testing.assert_array_equal(model[0].running_mean.value, 0)


def test_orbax_resumes_a_model_with_its_optimizer(tmp_path):
    def start():
        model = make_model()
        return {"model": model, "optimizer": gd.Optimizer(model, optax.adam(0.1))}

    @gd.jit
    def step(run):
        run["optimizer"].update(gd.grad(gd.expectation(bernoulli_program))(run["model"], ROWS, key=KEY))

    first, second = start(), start()
    step(first)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", gd.state(first))
        checkpointer.wait_until_finished()
        gd.update(second, checkpointer.restore(tmp_path / "run", gd.state(second)))
    step(first)
    step(second)
    assert second["optimizer"].state["0.count"].value == 2
    jax.tree.map(np.testing.assert_array_equal, gd.state(first), gd.state(second))


def test_a_trained_model_exports_for_any_batch_size():
    model = make_model()
    gd.Trainer(bernoulli_program, model, optax.sgd(1.0)).fit([ROWS], steps=1)
    model.eval()
    exported = jax.export.export(jax.jit(lambda x: model(x)))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), jnp.float32)
    )
    mean, variance, scale, shift, weight = (
        np.asarray(gd.state(model)[f"layers.{name}"])
        for name in ("0.running_mean", "0.running_var", "0.weight", "0.bias", "1.weight")
    )
    assert mean.any() and shift.any()
    expected = ((ROWS - mean) / np.sqrt(variance + 1e-5) * scale + shift) @ weight
    np.testing.assert_allclose(exported.call(ROWS[:3]), expected[:3], rtol=1e-5)


def test_a_program_exports_with_its_samples():
    model, rows = make_model().eval(), np.tile(ROWS, (16, 1))

    def sample(key):
        return gd.run(bernoulli_program)(model, rows, key=key)

    exported = jax.export.export(jax.jit(sample))(KEY)
    np.testing.assert_array_equal(exported.call(KEY), sample(KEY))
    assert (exported.call(KEY) != exported.call(jax.random.key(1))).any()
