"""Equinox, Flax NNX and Flax Linen models in programs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import gradice as gd

KEY = jax.random.key(0)
ROWS = np.float32([[1, -2], [0.5, 0], [2, 1], [-1, 3]])
WEIGHT = np.float32([[0.3], [-0.2]])

# One Bernoulli variable per row, with logit x·w and cost 3z: the expected cost is the mean of 3σ(x·w).
P = 1 / (1 + np.exp(-ROWS @ WEIGHT))
GRADIENT = (3 * P * (1 - P) * ROWS).mean(0)


def bernoulli_program(model, rows):
    with gd.plate("data", rows) as x:
        gd.cost("heads", 3 * gd.sample("z", gd.Bernoulli(logits=model(x)), gd.Enumerate()).sum())


def make_nnx_layer():
    return nnx.Linear(2, 1, use_bias=False, kernel_init=lambda *_: jnp.asarray(WEIGHT), rngs=nnx.Rngs(0))


def linen_program(variables, rows):
    bernoulli_program(lambda x: linen.Dense(1, use_bias=False).apply(variables, x), rows)


def get_arrays(output):
    return jax.tree.map(lambda x: x.array, output, is_leaf=lambda x: isinstance(x, gd.Plated))


def test_equinox_with_its_own_transforms():
    layer = eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(2, 1, use_bias=False, key=KEY), jnp.asarray(WEIGHT.T))
    model = eqx.nn.Sequential([layer, eqx.nn.Lambda(lambda x: x)])  # a function is a leaf, and stays static
    grads = eqx.filter_jit(eqx.filter_grad(gd.expectation(bernoulli_program)))(model, ROWS, key=KEY)
    np.testing.assert_allclose(grads.layers[0].weight[0], GRADIENT, rtol=1e-5)


def test_nnx_with_its_own_transforms_and_optimizer():
    model, loss = make_nnx_layer(), gd.expectation(bernoulli_program)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, key):
        optimizer.update(model, nnx.grad(lambda model: loss(model, ROWS, key=key))(model))

    step(model, optimizer, KEY)
    np.testing.assert_allclose((WEIGHT - model.kernel[...]).ravel(), GRADIENT, rtol=1e-5)


def test_a_weight_that_nnx_ties_has_one_gradient():
    model = nnx.Dict(first=make_nnx_layer(), second=make_nnx_layer())
    model["second"].kernel = model["first"].kernel
    loss = gd.expectation(lambda m: bernoulli_program(lambda x: 0.25 * m["first"](x) + 0.75 * m["second"](x), ROWS))
    (grad,) = jax.tree.leaves(nnx.jit(nnx.grad(lambda m: loss(m, key=KEY)))(model))
    np.testing.assert_allclose(grad.ravel(), GRADIENT, rtol=1e-5)


@pytest.mark.parametrize(
    ("program", "make"),
    [(bernoulli_program, make_nnx_layer), (linen_program, lambda: {"params": {"kernel": jnp.asarray(WEIGHT)}})],
    ids=["nnx", "linen"],
)
def test_the_trainer_trains_a_copy_of_a_flax_model(program, make):
    model = make()
    trainer = gd.Trainer(program, model, optax.sgd(1.0))
    trainer.fit([ROWS], steps=1)
    assert type(trainer.model) is type(model)
    np.testing.assert_allclose((WEIGHT - jax.tree.leaves(trainer.model)[0]).ravel(), GRADIENT, rtol=1e-5)
    np.testing.assert_array_equal(jax.tree.leaves(model)[0], WEIGHT)


@pytest.mark.parametrize("entry", [gd.expectation, gd.run, gd.trace])
@pytest.mark.parametrize(
    ("make", "change", "name"),
    [
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda m: nnx.reseed(m, default=1), "count"),
        (lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0)), lambda m: m(ROWS), "mean"),
        (make_nnx_layer, lambda m: setattr(m, "seen", nnx.Intermediate(jnp.ones(2))), r"args\[0\]"),
        (lambda: nnx.Dropout(0.5), lambda m: m.eval(), r"args\[0\]"),
        (lambda: {"batch_stats": {"mean": jnp.zeros(2)}}, lambda v: v["batch_stats"].update(mean=ROWS[0]), "mean"),
    ],
    ids=["nnx-reseed", "nnx-batch-norm", "nnx-new-variable", "nnx-mode", "linen-variables"],
)
def test_a_change_in_place_is_rejected_and_leaves_the_model(entry, make, change, name):
    def program(model):
        change(model)
        gd.cost("nothing", 0.0)

    model = make()
    before = jax.tree.leaves(model)
    with pytest.raises(gd.StateError, match=name):
        entry(program)(model, key=KEY)
    assert all(old is new for old, new in zip(before, jax.tree.leaves(model), strict=True))


def test_dropout_from_gd_key_has_a_mask_for_each_row():
    def program(equinox_dropout, nnx_dropout):
        with gd.plate("data", np.ones((4, 256), np.float32)) as x:
            return jnp.stack(
                [
                    equinox_dropout(x, key=gd.key()),
                    nnx_dropout(x, rngs=gd.key()),
                    linen.Dropout(0.5, deterministic=False).apply({}, x, rngs={"dropout": gd.key()}),
                ]
            )

    masks = np.asarray(gd.run(program)(eqx.nn.Dropout(0.5), nnx.Dropout(0.5), key=KEY)).reshape(12, 256)
    assert set(masks.ravel()) == {0, 2}
    assert len(np.unique(masks, axis=0)) == 12


def make_nnx_norm():
    def normalise(norm, rows):
        norm = nnx.clone(norm)
        return norm(rows), nnx.state(norm, nnx.BatchStat)

    norm = nnx.BatchNorm(2, momentum=0.9, rngs=nnx.Rngs(0))
    return normalise, norm, lambda statistics: statistics["mean"][...] / 0.1


def make_linen_norm():
    norm = linen.BatchNorm(use_running_average=False, momentum=0.9)

    def normalise(variables, rows):
        return norm.apply(variables, rows, mutable="batch_stats")

    return normalise, norm.init(KEY, ROWS), lambda statistics: statistics["batch_stats"]["mean"] / 0.1


def make_equinox_norm():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")

    def normalise(state, rows):
        return jax.vmap(norm, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(rows, state)

    return normalise, state, lambda state: state.get(norm.ema_state_index)[0]


@pytest.mark.parametrize("make", [make_nnx_norm, make_linen_norm, make_equinox_norm])
def test_batch_statistics_from_before_the_plate_come_back_as_output(make):
    normalise, model, batch_mean = make()

    def program(model, rows):
        normalised, statistics = normalise(model, rows)
        with gd.plate("data", normalised) as x:
            gd.cost("cube", (x**3).sum())
        return statistics

    value, aux = gd.expectation(program, has_aux=True)(model, ROWS, key=KEY)
    standard = (ROWS - ROWS.mean(0)) / ROWS.std(0)
    np.testing.assert_allclose(value, (standard**3).sum(1).mean(), rtol=1e-3)
    np.testing.assert_allclose(batch_mean(get_arrays(aux.output)), ROWS.mean(0), rtol=1e-5)


DROPOUTS = {
    "equinox": (lambda: eqx.nn.Sequential([eqx.nn.Dropout(0.5)]), lambda layer, x, _: layer(x, key=gd.key())),
    "nnx": (lambda: nnx.Sequential(nnx.Dropout(0.5)), lambda layer, x, _: layer(x, rngs=nnx.Rngs(gd.key()))),
    "linen": (
        dict,
        lambda variables, x, context: linen.Dropout(0.5).apply(
            variables, x, deterministic=not context.training, rngs={"dropout": gd.key()}
        ),
    ),
}


@pytest.mark.parametrize(("make", "call"), DROPOUTS.values(), ids=DROPOUTS)
def test_the_trainer_validates_without_dropout(make, call):
    def program(model, batch, context):
        with gd.plate("data", batch) as x:
            gd.cost("dropped", model["weight"] * (call(model["layer"], x, context) == 0).mean())

    ones, trainer = np.ones((4, 64)), gd.Trainer(program, {"weight": 1.0, "layer": make()}, optax.sgd(0.0))
    history = trainer.fit([ones], steps=2, validation=ones, validate_every=1)
    assert history["loss"].all() and not history["validation/loss"].any()


def test_the_trainer_leaves_equinox_state_alone():
    _, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    before = jax.tree.leaves(state)
    trainer = gd.Trainer(lambda m: gd.cost("c", m[0]), (1.0, state), optax.add_decayed_weights(1.0))
    trainer.fit(steps=1)
    assert any(np.any(leaf == 1) for leaf in before)
    assert all(map(np.array_equal, before, jax.tree.leaves(trainer.model[1])))


def nnx_model():
    return nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))


def nnx_copy(norm, rows, _):
    norm = nnx.clone(norm)
    return norm(rows), nnx.state(norm, nnx.BatchStat)


def linen_apply(variables, rows, training):
    return linen.BatchNorm(not training, momentum=0.5).apply(variables, rows, mutable="batch_stats")


def linen_in_place(variables, rows, training):
    rows, updates = linen_apply(variables, rows, training)
    return rows, variables.update(updates)


def linen_model():
    return linen.BatchNorm(False).init(KEY, ROWS)


def equinox_apply(model, rows, _):
    return jax.vmap(model[0], (0, None), (0, None), axis_name="batch")(rows, model[1])


# A model, its call, and its running mean after two batches as a multiple of their mean.
NORMS = {
    "nnx-in-place": (nnx_model, lambda norm, rows, _: (norm(rows), None), lambda norm: norm.mean[...], 0.75),
    "nnx-returned": (nnx_model, nnx_copy, lambda norm: norm.mean[...], 0.75),
    "linen-in-place": (linen_model, linen_in_place, lambda v: v["batch_stats"]["mean"], 0.75),
    "linen-returned": (linen_model, linen_apply, lambda v: v["batch_stats"]["mean"], 0.75),
    "equinox": (
        lambda: eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema", momentum=0.5),
        equinox_apply,
        lambda model: model[1].get(model[0].ema_state_index)[0],
        1.0,
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("make", "call", "running_mean", "share"), NORMS.values(), ids=NORMS)
def test_the_trainer_updates_saves_and_validates_with_batch_statistics(tmp_path, make, call, running_mean, share):
    def program(model, rows, context):
        normalised, statistics = call(model["norm"], rows, context.training)
        with gd.plate("data", normalised) as x:
            gd.cost("first", x[0] + 0 * gd.sample("z", gd.Bernoulli(logits=x[1])))
        return statistics

    def fit():
        trainer = gd.Trainer(program, {"norm": make()}, optax.sgd(0.0), directory=tmp_path)
        return trainer.fit([ROWS], steps=2, validation=ROWS + 10), trainer.model["norm"]

    for history, model in (fit(), fit()):
        np.testing.assert_allclose(running_mean(model), share * ROWS.mean(0), rtol=1e-5)
        variance = share * ROWS[:, 0].var() + 1 - share
        expected = (10 + (1 - share) * ROWS[:, 0].mean()) / np.sqrt(variance)
        np.testing.assert_allclose(history["validation/loss"][-1], expected, rtol=1e-4)


def test_an_equinox_state_that_is_used_without_vmap_is_updated_in_each_part():
    class Counter(eqx.Module):
        index: eqx.nn.StateIndex = eqx.field(default_factory=lambda: eqx.nn.StateIndex(jnp.array(0)))

    def program(model):
        weight, counter, state = model
        gd.cost("weight", weight)
        return state.set(counter.index, state.get(counter.index) + 1)

    trainer = gd.Trainer(program, (0.0, *eqx.nn.make_with_state(Counter)()), optax.sgd(1.0), accumulate=2)
    trainer.fit(steps=3)
    assert jax.tree.leaves(trainer.model) == [-3, 6]


def test_statistics_of_twin_networks_must_be_returned_under_their_keys():
    def fit(arrange):
        def program(model):
            (a, first), (b, second) = (linen_apply(model[name], n * ROWS, True) for n, name in enumerate("ab", 1))
            gd.cost("sum", (a + b).sum())
            return arrange(first, second)

        trainer = gd.Trainer(program, {"a": linen_model(), "b": linen_model()}, optax.sgd(0.0))
        trainer.fit(steps=1)
        return [trainer.model[name]["batch_stats"]["mean"] for name in "ab"]

    np.testing.assert_allclose(fit(lambda a, b: {"a": a, "b": b}), [ROWS.mean(0) / 2, ROWS.mean(0)])
    with pytest.raises(gd.StateError, match="several parts of the model: 'a', 'b'"):
        fit(lambda a, b: (a, b))


def test_statistics_that_are_dropped_get_a_warning_and_are_not_used_in_validation():
    def program(model, rows):
        gd.cost("mean", nnx_copy(model, rows, True)[0].mean())

    with pytest.warns(UserWarning, match="'mean.value', that training will never update"):
        history = gd.Trainer(program, nnx_model(), optax.sgd(0.0)).fit([ROWS], steps=1, validation=ROWS + 10)
    np.testing.assert_allclose(history["validation/loss"], 0, atol=1e-4)


def program_in_plate(model):
    with gd.plate("data", ROWS) as x:
        model["norm"](x[None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (program_in_plate, "inside a plate"),
        (lambda model: nnx.reseed(model["dropout"], default=1), "dropout.*in place"),
        (lambda model: model["norm"].scale.set_value(ROWS[0]), "scale.*in place"),
        (lambda model: model["norm"].eval(), "in place"),
    ],
    ids=["plate", "dropout", "weight", "mode"],
)
def test_the_trainer_rejects_other_changes_in_place(change, message):
    def program(model):
        change(model)
        gd.cost("scale", model["norm"].scale.sum())

    model = {"norm": nnx_model(), "dropout": nnx.Dropout(0.5, rngs=nnx.Rngs(0))}
    with pytest.raises(gd.GradiceError, match=message):
        gd.Trainer(program, model, optax.sgd(1.0)).fit(steps=1)
