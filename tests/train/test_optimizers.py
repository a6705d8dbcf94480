"""optax transforms that need more from the trainer than gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.train.models import ROWS


def quartic(w, rows):
    return ((w - rows) ** 4).mean() / 100


def program(w, batch):
    with gd.plate("data", batch) as x:
        gd.cost("error", quartic(w, x))


def run_reference(transform, steps):
    """The weight after plain optax has minimised `quartic`."""

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(quartic)(w, ROWS)
        updates, state = transform.update(grad, state, w, value=value, grad=grad, value_fn=lambda w: quartic(w, ROWS))
        return w + updates, state

    w = jnp.float32(0)
    state = transform.init(w)
    for _ in range(steps):
        w, state = step(w, state)
    return w


@pytest.mark.parametrize(
    ("transform", "accumulate"),
    [
        (optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5)), 1),
        (optax.polyak_sgd(), 1),
        (optax.lbfgs(), 1),
        (optax.chain(optax.sgd(10.0), optax.scale_by_backtracking_linesearch(20)), 3),
    ],
    ids=["plateau", "polyak", "lbfgs", "backtracking"],
)
def test_a_transform_gets_the_extra_arguments_that_it_needs(transform, accumulate):
    trainer = gd.Trainer(program, 0.0, transform, accumulate=accumulate)
    trainer.fit([ROWS], steps=3)
    assert trainer.model == pytest.approx(float(run_reference(transform, 3)), rel=1e-4)


def test_a_line_search_sees_the_samples_and_the_state_of_its_step():
    def search(updates, state, params, *, value, value_fn):
        return jax.tree.map(lambda u: u * 0 + value_fn(params) - value, updates), state

    def noisy(model):
        model["visits"] += 1
        x = gd.sample("x", gd.Normal(model["w"].value, 1.0))
        gd.cost("sum", x + model["visits"] + jax.random.uniform(model["noise"].next_key()))

    model = {"w": gd.TrainVar(0.0), "visits": gd.StateVar(0.0), "noise": gd.RandomState(0)}
    gd.Trainer(noisy, model, optax.GradientTransformationExtraArgs(lambda _: (), search)).fit(steps=3)
    assert (model["w"].value, model["visits"].value) == (pytest.approx(0, abs=1e-5), 3)


def test_a_line_search_is_rejected_where_the_gradient_is_not_the_derivative_of_the_loss():
    def trainer(estimator):
        def bernoulli_program(w):
            gd.cost("error", w**2 - gd.sample("z", gd.Bernoulli(logits=w), estimator))

        return gd.Trainer(bernoulli_program, 0.0, optax.lbfgs())

    with pytest.raises(gd.ArgumentError, match=r"line search.* site 'z'"):
        trainer(gd.Score()).fit(steps=1)
    (exact := trainer(gd.Enumerate())).fit(steps=5)
    p = jax.nn.sigmoid(exact.model)
    assert 2 * exact.model == pytest.approx(float(p * (1 - p)), abs=1e-4)


@pytest.mark.parametrize(
    ("transform", "accumulate"),
    [(optax.sgd(0.25), 1), (optax.sgd(0.25), 2), (optax.lbfgs(), 1)],
    ids=["sgd", "parts", "lbfgs"],
)
def test_a_complex_weight_converges(transform, accumulate):
    def distance(w):
        gd.cost("distance", ((w - (1 + 3j)) * jnp.conj(w - (1 + 3j))).real)

    trainer = gd.Trainer(distance, jnp.zeros((), jnp.complex64), transform, accumulate=accumulate)
    trainer.fit(steps=20)
    assert complex(trainer.model) == pytest.approx(1 + 3j, abs=1e-4)


def total(model):
    gd.cost("sum", sum(x.sum() for x in jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))))


def nested(a, b, c):
    return {"w": a, "layers": [{"b": b}, {"b": c}]}


RATES = {"fast": optax.sgd(2.0), "frozen": optax.set_to_zero()}


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (optax.masked(optax.scale(-2.0), nested(True, False, True)), nested(-2, 1, -2)),
        (optax.masked(optax.scale(-2.0), lambda _: {"w": False, "layers": True}), nested(1, -2, -2)),
        (optax.multi_transform(RATES, nested("frozen", "fast", "frozen")), nested(0, -2, 0)),
        (optax.masked(optax.scale(-2.0), lambda state: state.map(lambda path, _: "1" in path)), nested(1, 1, -2)),
    ],
    ids=["mask", "prefix", "labels", "state"],
)
def test_a_mask_may_have_the_structure_of_the_model(transform, expected):
    trainer = gd.Trainer(total, nested(*np.zeros(3)), transform)
    trainer.fit(steps=1)
    assert trainer.model == expected


def test_an_equinox_model_takes_a_mask_of_its_own_class_and_resumes(tmp_path):
    model = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    mask = jax.tree.map(lambda x: x.ndim == 2, eqx.filter(model, eqx.is_array))
    for steps in (1, 2):
        transform = optax.chain(optax.set_to_zero(), optax.adamw(0.5, weight_decay=1.0, mask=mask))
        trainer = gd.Trainer(total, model, transform, directory=tmp_path)
        trainer.fit(steps=steps)
    assert trainer.model.layers[1].weight == model.layers[1].weight / 4
    assert trainer.model.layers[1].bias == model.layers[1].bias
