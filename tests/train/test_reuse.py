"""`Trainer(reuse=)`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.train.models import POINTS, BernoulliModel, bernoulli_program, get_weights


def logged_bandit(logit, batch):
    """Its samples are data, so a test can work out every update by hand."""
    with gd.plate("data", batch) as (action, cost):
        drawn = gd.Drawn(action, jnp.log(0.5))
        gd.sample("action", gd.Bernoulli(logits=logit), gd.PPO(k=1, baseline=None), drawn=drawn)
        gd.cost("cost", cost)


LOG = np.float32([1, 0, 1, 1]), np.float32([-1, 2, -0.5, 0.25])


def run_reference_ppo(updates, rate):
    """The logit before each update and after the last, and the estimate of the divergence before each."""
    (actions, costs), logits, divergences = LOG, [0.0], []
    for _ in range(updates):
        p = 1 / (1 + np.exp(-logits[-1]))
        ratios = np.where(actions, p, 1 - p) / 0.5
        pulls = ratios * costs >= np.clip(ratios, 0.8, 1.2) * costs
        divergences.append(np.mean(ratios - 1 - np.log(ratios)))
        logits.append(logits[-1] - rate * np.mean(pulls * ratios * costs * (actions - p)))
    return logits, divergences


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 6), (0.005, 3)])
def test_the_updates_are_those_of_ppo_and_stop_at_the_target(target_kl, updates):
    logits, divergences = run_reference_ppo(6, rate=0.25)
    assert divergences[2] < 0.005 < divergences[3] and logits[6] < logits[5]  # by the last, clipping has set in
    trainer = gd.Trainer(logged_bandit, 0.0, optax.sgd(0.25), reuse=gd.Reuse(6, target_kl=target_kl))
    history = trainer.fit([LOG], steps=1)
    np.testing.assert_allclose(trainer.model, logits[updates], rtol=1e-5)
    np.testing.assert_allclose(history["action/kl"], np.mean(divergences[:updates]), rtol=1e-3)
    assert history["reuse/updates"].tolist() == [updates]
    assert history["loss"].tolist() == history["cost"].tolist() == [LOG[1].mean()]
    if target_kl:  # the policy is now too far from the log before any update, and still gets one
        assert trainer.fit([LOG], steps=2)["reuse/updates"][-1] == 1


def make_gradient_recorder(length):
    """An optax transform that changes no weight, and keeps each gradient in its state."""

    def update(grads, state, params):
        [gradient] = jax.tree.leaves(grads)
        new_state = {"count": state["count"] + 1, "seen": state["seen"].at[state["count"]].set(gradient)}
        return jax.tree.map(jnp.zeros_like, grads), new_state

    return optax.GradientTransformation(lambda _: {"count": np.int32(0), "seen": jnp.zeros((length, 7))}, update)


def test_each_pass_deals_out_every_row_in_a_new_order():
    def program(weight, batch):
        with gd.plate("data", batch) as row:
            gd.cost("own", weight.value[row])

    weight = gd.TrainVar(jnp.zeros(7))
    optimizer = gd.Optimizer(weight, make_gradient_recorder(16))
    trainer = gd.Trainer(program, weight, optimizer, reuse=gd.Reuse(2, 3))
    history = trainer.fit([np.arange(7), np.arange(7), np.arange(2)], steps=3)
    assert history["reuse/updates"].tolist() == [6, 6, 4]
    seen = np.asarray(optimizer.state["seen"].value)
    passes = seen[:12].reshape(4, 3, 7)
    np.testing.assert_allclose(np.sort(passes), np.broadcast_to([0, 0, 0, 0, 1 / 3, 1 / 3, 1 / 3], passes.shape))
    assert passes.any(1).all() and len({one.tobytes() for one in passes}) == 4
    assert seen[12:, :2].reshape(2, 2, 2).sum(1).tolist() == [[1, 1], [1, 1]]


def make_trainer(reuse=gd.Reuse(2, 2), **options):  # noqa: B008 (it is frozen)
    return gd.Trainer(bernoulli_program, BernoulliModel(), optax.adam(0.05), reuse=reuse, **options)


def test_one_pass_is_the_ordinary_trainer():
    plain, reusing = make_trainer(None), make_trainer(gd.Reuse(1))
    for trainer in (plain, reusing):
        trainer.fit(POINTS, steps=6, batch_size=5)
    np.testing.assert_allclose(reusing.history["loss"], plain.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(reusing.model.logits.value, plain.model.logits.value, atol=1e-5)


def test_a_run_resumes_exactly_and_is_the_same_on_several_devices(tmp_path):
    options = {"batch_size": 5, "validation": POINTS[:5], "validate_every": 3}
    unsharded = make_trainer(directory=tmp_path)
    unsharded.fit(POINTS, steps=6, checkpoint_every=3, **options)
    assert unsharded.model.visits.value == 6
    (tmp_path / "checkpoint-000000006.safetensors").unlink()
    resumed = make_trainer(directory=tmp_path)
    assert resumed.fit(POINTS, steps=6, **options) == unsharded.history
    assert get_weights(resumed) == get_weights(unsharded)

    sharded = make_trainer(devices=jax.devices()[:3])
    sharded.fit(POINTS, steps=6, batch_size=5)
    np.testing.assert_allclose(sharded.model.logits.value, unsharded.model.logits.value, atol=1e-5)
    np.testing.assert_allclose(sharded.history["z/kl"], unsharded.history["z/kl"], atol=1e-5)


def test_a_late_update_that_is_not_finite_undoes_the_whole_step():
    def program(model):
        model["runs"] += 1
        gd.cost("root", jnp.sqrt(model["w"].value))

    model = {"w": gd.TrainVar(1.0), "runs": gd.StateVar(0)}
    optimizer = gd.Optimizer(model, optax.sgd(0.25, momentum=0.0))
    trainer = gd.Trainer(program, model, optimizer, reuse=gd.Reuse(4))
    trainer.fit(steps=1)
    before = get_weights(trainer), gd.state(optimizer)
    with pytest.raises(gd.NonFiniteError, match="Step 1 is not finite in the cost 'root'"):
        trainer.fit(steps=2)
    assert (get_weights(trainer), trainer.step) == (before[0], 1)
    assert jax.tree.leaves(gd.state(optimizer)) == jax.tree.leaves(before[1])


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_gradient_that_is_not_finite_is_blamed_on_its_weight(epochs):
    def program(model):
        gd.cost("root", jnp.sqrt(model["a"]) + jnp.sqrt(model["b"]))

    trainer = gd.Trainer(program, {"a": 1.0, "b": 0.0}, optax.sgd(0.1), reuse=gd.Reuse(epochs))
    with pytest.raises(gd.NonFiniteError, match=r"Step 0 is not finite in the new value of 'b'\. "):
        trainer.fit(steps=1)
    assert trainer.model == {"a": 1, "b": 0}


def test_a_foreign_models_statistics_move_once_in_a_step_and_it_gets_the_context():
    def program(model, batch, context):
        norm, state = model
        normalise = jax.vmap(norm, (0, None), (0, None), axis_name="rows")
        features, state = normalise(batch, state)
        with gd.plate("data", features) as x:
            gd.cost("ones", gd.sample("z", gd.Bernoulli(logits=x), gd.Score(k=2)).sum())
        gd.metric("when", context.step)
        return state

    def trained(reuse):
        model = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, axis_name="rows", mode="batch")
        trainer = gd.Trainer(program, model, optax.sgd(0.1), reuse=reuse)
        assert trainer.fit([POINTS[:6]], steps=2)["when"].tolist() == [0, 1]
        assert (trainer.model[0].bias < 0).all()
        return jax.tree.leaves(trainer.model[1])

    for ours, plain in zip(trained(gd.Reuse(2, 2)), trained(None), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5)


@gd.term
def identity(context, x):
    return x


def test_a_term_preserves_its_scale_in_a_minibatch_and_mixed_rows_are_rejected():
    def program(w, batch, context, mixes=False):
        gd.cost("outside", identity(context, x=w * batch))
        with gd.plate("data", batch) as x:
            gd.cost("inside", identity(context, x=(y := 10 * w * x)))
        if mixes:
            gd.cost("mixed", gd.gather(y, "data").max())

    trainer, batches = gd.Trainer(program, 0.0, optax.sgd(1.0), reuse=gd.Reuse(1, 2)), [np.ones(4)]
    trainer.fit(batches, steps=1)
    assert trainer.model == -2 * (1 + 10)
    mixing = gd.Trainer(functools.partial(program, mixes=True), 0.0, optax.sgd(1.0), reuse=gd.Reuse(1, 2))
    with pytest.raises(gd.PlateError, match=r"Try Reuse\(minibatches=1\)"):
        mixing.fit(batches, steps=1)


def square(w):
    gd.cost("square", (w - gd.sample("x", gd.Normal(w, 1.0)) / 2) ** 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": 4}, "must be a gd.Reuse"),
        ({"reuse": gd.Reuse(2), "accumulate": 2}, "accumulate= does not work with reuse="),
        ({"reuse": gd.Reuse(2, 2)}, "outermost data plate, and it has none"),
        ({"reuse": gd.Reuse(2, target_kl=0.1)}, "no such site"),
        ({"reuse": gd.Reuse(2), "optimizer": optax.lbfgs()}, "line search"),
        ({"reuse": gd.Reuse(2), "program": lambda w: gd.cost("c", 1.0)}, "reads nothing"),
    ],
)
def test_what_cannot_be_reused_is_rejected(options, message):
    with pytest.raises(gd.ArgumentError, match=message):
        model = gd.TrainVar(1.0)
        gd.Trainer(**{"program": lambda w: square(w.value), "model": model, "optimizer": optax.sgd(0.1)} | options).fit(
            steps=1
        )


def test_bad_settings_are_rejected():
    for epochs, minibatches, target_kl in [
        (0, 1, None),
        (1.5, 1, None),
        (1, 0, None),
        (1, 1, 0),
        (1, 1, np.nan),
        (1, 1, "1"),
    ]:
        with pytest.raises(gd.ArgumentError, match="Reuse's"):
            gd.Reuse(epochs, minibatches, target_kl=target_kl)
