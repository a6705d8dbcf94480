import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradice as gd
from tests.train.models import (
    POINTS,
    ROWS,
    BernoulliModel,
    bernoulli_program,
    get_raw_data,
    get_weights,
    make_bernoulli_trainer,
    make_sum_trainer,
)


class Mean(gd.Module):
    def __init__(self):
        self.mean = gd.TrainVar(0.0)


def squared_error(model, batch):
    with gd.plate("data", batch) as x:
        gd.cost("error", (model.mean - x) ** 2 / 2)


def test_updates_equal_gradient_descent_with_the_reference_and_each_shape_is_traced_once():
    traced = []

    def program(model, batch, context):
        traced.append(len(batch))
        squared_error(model, batch)
        gd.metric("target", batch.mean())
        gd.metric("size", context.global_batch_size)
        gd.metric("step", context.step)

    model = Mean()
    trainer = gd.Trainer(program, model, optax.sgd(0.5))
    early = trainer.fit(ROWS, steps=4, batch_size=4)
    history = trainer.fit(ROWS, steps=9, batch_size=4)
    mean = 0
    for target in history["target"]:
        mean -= 0.5 * (mean - target)
    assert model.mean.value == pytest.approx(mean)
    assert set(history) == {"loss", "error", "metric/step", "size", "target"}
    assert history["size"].tolist() == [4, 4, 2] * 3
    assert history["metric/step"].tolist() == history.steps().tolist() == list(range(9))
    assert len(early["loss"]) == 4
    assert traced == [4, 2]


def test_a_stochastic_program_learns_and_grouping_changes_no_bit():
    grouped, single = make_bernoulli_trainer(), make_bernoulli_trainer()
    data = np.tile(np.float32([0, 1, 0]), (25, 1))
    grouped.fit(data, steps=300, batch_size=5)
    single.fit(data, steps=300, batch_size=5, callbacks=[lambda *_: None])
    assert get_weights(grouped) == get_weights(single)
    assert grouped.history == single.history
    assert (np.float32([-1, 1, -1]) * grouped.model.logits.value > 2).all()
    assert grouped.model.visits.value == 300


def masked(model, batch):
    with gd.plate("data", batch["x"], mask=batch["active"]) as x:
        gd.cost("product", (1 + model.mean) * x)


@pytest.mark.parametrize(("accumulate", "devices"), [(1, None), (2, None), (7, 4), (300, None)])
def test_parts_are_weighted_by_their_active_rows(accumulate, devices):
    active = np.r_[np.arange(100) < 10, np.ones(100, bool), False]
    batch = {"x": np.where(active, np.r_[np.ones(100), np.full(101, 2)], np.nan), "active": active}
    model, devices = Mean(), devices and jax.devices()[:devices]
    trainer = gd.Trainer(masked, model, optax.sgd(1.0), accumulate=accumulate, devices=devices)
    history = trainer.fit([batch, batch | {"active": ~np.ones(201, bool)}], steps=2)
    np.testing.assert_allclose(history["loss"], [210 / 110, 0], rtol=1e-5)
    assert model.mean.value == pytest.approx(-210 / 110, rel=1e-5)


def test_per_example_terms_preserve_their_scale_under_accumulate():
    @gd.term
    def product(context, model, batch):
        return (1 + model.mean) * batch

    def program(model, batch, context):
        gd.cost("loss", product(context, model=model, batch=batch))

    trainer = gd.Trainer(program, Mean(), optax.sgd(1.0), accumulate=2)
    assert dict(trainer.fit([ROWS], steps=1)) == {"loss": pytest.approx([4.5])}
    assert trainer.model.mean.value == pytest.approx(-4.5)


def test_accumulated_parts_sample_independently():
    def program(model):
        noise = gd.sample("noise", gd.Normal(model.mean.value, 1.0))
        gd.cost("noise squared", noise**2)

    history = gd.Trainer(program, Mean(), optax.sgd(0.0), accumulate=4).fit(steps=2000)
    assert history["loss"].var() == pytest.approx(2 / 4, rel=0.2)


def test_four_devices_give_the_weights_of_one():
    one, four = make_bernoulli_trainer(), make_bernoulli_trainer(devices=jax.devices())
    for trainer in (one, four):
        trainer.fit(POINTS, steps=30, batch_size=5)
    np.testing.assert_allclose(four.model.logits.value, one.model.logits.value, atol=1e-5)
    np.testing.assert_allclose(four.history["loss"], one.history["loss"], rtol=1e-5)
    assert get_raw_data(four.model.noise.value) == get_raw_data(one.model.noise.value)
    assert not four.model.logits.value.committed


def test_validation_weighs_rows_runs_in_eval_and_leaves_no_trace():
    def program(model, batch):
        model.visits += 1
        with gd.plate("data", batch) as x:
            z = gd.sample("z", gd.Bernoulli(logits=model.logits.value), gd.GumbelSoftmax(hard=False))
            gd.cost("value", x + 0 * z.sum())
            gd.metric("softness", (z * (1 - z)).sum())
            gd.metric("sample", jax.random.uniform(gd.key()))
            gd.metric("modes", 10 * model.training + model.frozen.training)

    model = BernoulliModel()
    model.frozen = Mean().eval()
    trainer = gd.Trainer(program, model, optax.sgd(0.1))
    history = trainer.fit(ROWS, steps=7, batch_size=2, validation=np.float32([10, 10, 9]), validate_every=3)
    assert history.steps("validation/loss").tolist() == [3, 6, 7]
    np.testing.assert_allclose(history["validation/loss"], 29 / 3, rtol=1e-6)
    assert history["softness"].all() and not history["validation/softness"].any()
    assert (len(set(history["sample"])), len(set(history["validation/sample"]))) == (7, 1)
    assert (set(history["modes"]), set(history["validation/modes"])) == ({10}, {0})
    assert (model.training, model.frozen.training, model.visits.value) == (True, False, 7)


def test_a_model_left_in_eval_is_trained_in_training_mode():
    def program(model):
        gd.cost("loss", model.mean + model.training)

    model = Mean().eval()
    assert gd.Trainer(program, model, optax.sgd(0.0)).fit(steps=1)["loss"] == 1
    assert not model.training


def test_a_cost_that_is_not_finite_stops_the_run_at_the_last_good_state(tmp_path):
    def program(model, batch, context):
        bernoulli_program(model, batch)
        gd.cost("spoilt", jnp.where(context.step == 3, jnp.nan, 0))

    def make(**options):
        return gd.Trainer(program, BernoulliModel(), optax.adam(0.1), **options)

    trainer = make(directory=tmp_path)
    with pytest.raises(gd.NonFiniteError, match=r"Step 3 is not finite in the cost 'spoilt'\."):
        trainer.fit(POINTS, steps=9, batch_size=5)
    good, resumed = make(), make(directory=tmp_path)
    good.fit(POINTS, steps=3, batch_size=5)
    resumed.fit(POINTS, steps=0, batch_size=5)
    assert get_weights(trainer) == get_weights(good) == get_weights(resumed)
    assert trainer.history == good.history == resumed.history


def test_a_gradient_that_is_not_finite_names_its_cost():
    def program(model):
        gd.cost("fine", model.mean.value)
        gd.cost("root", jnp.sqrt(model.mean.value))

    model = Mean()
    with pytest.raises(gd.NonFiniteError, match=r"Step 0 .* the gradient of 'mean', through the cost 'root'\."):
        gd.Trainer(program, model, optax.sgd(1.0)).fit(steps=2)
    assert model.mean.value == 0


def test_buffers_are_donated_but_never_those_that_the_user_references():
    trainer, retained, donated = make_sum_trainer(), [], []
    retained.append(trainer.model["total"].value)
    trainer.fit([ROWS], steps=3, callbacks=[lambda trainer, _: retained.append(trainer.model["total"].value)])
    assert [float(value) for value in retained] == [0, 4.5, 6.75, 7.875]

    def spy(step):
        while True:
            donated.append(trainer.model["total"].value)
            yield ROWS

    trainer.fit(spy, steps=6)
    assert [value.is_deleted() for value in donated] == [True] * 3


def test_plain_pytrees_and_equinox_models_train(tmp_path):
    def program(model):
        gd.cost("sum", model["layer"](jnp.ones(2)).sum() + model["offset"] + model["count"])

    layer = equinox.nn.Linear(2, 1, key=jax.random.key(0))
    model = {"layer": layer, "offset": 0.0, "count": np.int32(2), "dropout": equinox.nn.Dropout(0.25)}
    with pytest.warns(UserWarning, match=r"model\['count'\] is an integer"):
        trainer = gd.Trainer(program, model, optax.chain(optax.add_decayed_weights(1.0), optax.sgd(1.0)))
    trainer.fit(steps=1)
    np.testing.assert_allclose(trainer.model["layer"].weight, [[-1, -1]], rtol=1e-6)
    assert (trainer.model["offset"], trainer.model["count"], trainer.model["dropout"].p) == (-1, 2, 0.25)

    trainer = gd.Trainer(lambda x, _: gd.cost("sum", x.sum()), np.zeros(2), optax.sgd(1.0), directory=tmp_path)
    trainer.fit([ROWS], steps=2, validation=[ROWS], best="loss")
    assert trainer.model.tolist() == gd.load(tmp_path / "best.safetensors", jnp.zeros(2)).tolist() == [-2, -2]


def test_flax_ties_persist_and_flax_state_is_not_trained():
    tied = nnx.Param(np.zeros(()))
    model = {"a": tied, "b": tied, "mean": nnx.BatchStat(np.zeros(())), "batch_stats": {"mean": np.zeros(())}}

    def program(model, factor=3, *, offset=1):
        gd.cost("sum", model["a"][...] + factor * model["b"][...] + model["mean"][...] + model["batch_stats"]["mean"])

    trainer = gd.Trainer(program, model, optax.sgd(1.0))
    trainer.fit(steps=1)
    assert jax.tree.leaves(trainer.model) == [-4, -4, 0, 0]


def test_an_optimizer_for_some_weights_leaves_the_rest():
    model = {"a": Mean(), "b": Mean()}
    optimizer = gd.Optimizer(model, optax.sgd(1.0), wrt="a")
    gd.Trainer(lambda m: gd.cost("sum", m["a"].mean + m["b"].mean), model, optimizer).fit(steps=2)
    assert (model["a"].mean.value, model["b"].mean.value) == (-2, 0)


def test_a_step_draws_from_the_seed_and_leaves_the_default_stream():
    def collect_samples(seed, *stops):
        trainer = gd.Trainer.from_step(lambda *_: jax.random.uniform(gd.key()), Mean(), seed=seed)
        return [trainer.fit(steps=stop) for stop in stops][-1]["loss"].tolist()

    gd.seed(5)
    expected = get_raw_data(gd.key())
    gd.seed(5)
    first = collect_samples(0, 4)
    assert get_raw_data(gd.key()) == expected
    assert first == collect_samples(0, 1, 4)
    assert len({*first, *collect_samples(1, 4)}) == 8


def test_a_step_that_makes_a_variable_non_finite_is_reverted():
    state = {"weight": gd.StateVar(2.0), "mask": gd.StateVar(-np.inf)}

    def step(batch, context):
        state["mask"] += 1
        state["weight"].assign(jnp.log(state["weight"].value))

    with pytest.raises(gd.NonFiniteError, match=r"Step 2 is not finite in the new value of 'weight'\."):
        gd.Trainer.from_step(step, state).fit(steps=9)
    assert state["weight"].value == pytest.approx(np.log(np.log(2)))


def test_state_that_no_checkpoint_would_store_is_rejected():
    stray = gd.StateVar(0)
    with pytest.raises(gd.StateError, match="does not track it"):
        gd.Trainer.from_step(lambda *_: stray.assign(stray + 1), Mean()).fit(steps=1)
    assert stray.value == 0


SGD, OTHER = optax.sgd(1.0), Mean()


def weighted(model, batch):
    with gd.plate("data", batch, weights=batch) as x:
        gd.cost("product", model.mean * x)


def test_pixels_as_probabilities_stop_the_first_step():
    def program(model, batch):
        with gd.plate("data", batch) as pixel:
            gd.cost("error", (model.mean - gd.sample("x", gd.Bernoulli(probs=pixel))) ** 2)

    with pytest.raises(gd.NonFiniteError, match=r"Step 0 .* probabilities or labels outside \[0, 1\]"):
        gd.Trainer(program, Mean(), SGD).fit([np.uint8([0, 255])], steps=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gd.Trainer(Mean(), squared_error, SGD), "not a function"),
        (lambda: gd.Trainer(squared_error, SGD, Mean()), "second argument"),
        (lambda: gd.Trainer(squared_error, {"mean": 0}, SGD), "write 1.0 for 1"),
        (lambda: gd.Trainer(lambda _, x: squared_error(OTHER, x), Mean(), SGD).fit([ROWS], steps=1), "train nothing"),
        (lambda: gd.Trainer(lambda _, x: squared_error(OTHER, x), 0.0, SGD).fit([ROWS], steps=1), "train nothing"),
        (lambda: gd.Trainer(weighted, Mean(), SGD, accumulate=2).fit([ROWS], steps=1), "weights=.*accumulate="),
        (lambda: gd.Trainer.from_step(lambda *_: {1: 1.0}, Mean()).fit(steps=1), "1 is not a string"),
        (lambda: gd.Trainer(squared_error, Mean(), optax.sgd), "optax transform"),
        (lambda: gd.Trainer(squared_error, Mean(), gd.Optimizer(Mean(), SGD)), "another model"),
        (lambda: gd.Trainer(squared_error, Mean(), SGD, estimators={"z": gd.REBAR()}), "never be trained"),
        (lambda: gd.Trainer(squared_error, Mean(), SGD, accumulate=0), "accumulate"),
        (lambda: gd.Trainer.from_step(Mean(), print), "from_step takes"),
        (lambda: gd.Trainer.from_step(lambda batch, _: {"x": batch}, Mean()).fit([ROWS], steps=1), "'x' has shape"),
        (lambda: gd.Trainer.from_step(print, Mean()).fit(steps=1, validation=ROWS), "evaluate="),
        (lambda: make_sum_trainer(devices=2), "list of different JAX devices"),
        (lambda: make_sum_trainer(devices=jax.devices()[:1] * 2), "list of different JAX devices"),
        (lambda: make_sum_trainer(seed=jax.random.key(0)), "seed"),
        (lambda: make_sum_trainer(config={"f": print}), "JSON"),
        (lambda: make_sum_trainer(tensorboard=True), "directory"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1e3), "steps"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1, best="loss"), "need validation"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1, validation=iter([ROWS])), "only once"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1, validation=[]), "no examples"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1, checkpoint_every=1), "directory"),
        (lambda: make_sum_trainer().fit([ROWS], steps=1, callbacks=[gd.EarlyStopping]), "A callback is"),
        (lambda: make_sum_trainer().history.plot(["loss"]), "each name as an argument"),
        (lambda: make_sum_trainer().history.plot(points=0), "points"),
        (lambda: make_sum_trainer().restore_best(), "no best model"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gd.GradiceError, match=message):
        mistake()
