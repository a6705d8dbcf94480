import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.estimators.families import BERNOULLI, NORMAL, ONE_HOT, compute_cost
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
THETA = np.array([0.5, -1.0, 0.0], np.float32)


class Control(gd.Module):
    def __init__(self, inputs):
        first, second = jax.random.split(KEY)
        self.hidden, self.output = gd.nn.Linear(inputs, 16, key=first), gd.nn.Linear(16, 1, key=second)

    def __call__(self, z):
        return self.output(jnp.tanh(self.hidden(z.ravel())))


class Model(gd.Module):
    def __init__(self, estimator):
        self.theta = gd.TrainVar(THETA)
        self.gain = gd.TrainVar(1.0)
        self.estimator = estimator


def make_program(family):
    def program(model):
        with gd.plate("rows", 16):
            gd.cost(
                "cost", model.gain.value * (3 + compute_cost(family.sample("z", model.theta.value, model.estimator)))
            )

    return program


@pytest.mark.parametrize(
    ("family", "make"),
    [
        (BERNOULLI, lambda: gd.RELAX(Control(3))),
        (ONE_HOT, lambda: gd.RELAX(Control(6))),
        (NORMAL, lambda: gd.LAX(eqx.nn.MLP(2, "scalar", 16, 1, jnp.tanh, key=KEY))),
        (BERNOULLI, lambda: gd.REBAR(temperature=0.1, eta=0.3)),
    ],
    ids=["RELAX-Bernoulli", "RELAX-OneHot", "LAX-Equinox", "REBAR"],
)
def test_the_variance_falls(family, make):
    model = Model(make())
    optimizer = gd.Optimizer(model, optax.adam(0.03), wrt="estimator.*")
    gradient = gd.grad(gd.expectation(make_program(family)))

    @gd.jit
    def step(key):
        grads = gradient(model, key=key)
        optimizer.update(grads)
        return grads["theta"]

    start = gd.state(model)
    keys = jax.random.split(KEY, 600)
    before = []
    for key in keys[:100]:
        before.append(step(key))
        gd.update(model, start)
    after = [step(key) for key in keys][-100:]
    assert np.var(after, 0).sum() < np.var(before, 0).sum() / 4


@pytest.mark.parametrize(
    ("family", "make"),
    [(BERNOULLI, lambda: gd.RELAX(Control(3))), (NORMAL, lambda: gd.LAX(Control(2))), (ONE_HOT, gd.REBAR)],
    ids=["RELAX", "LAX", "REBAR"],
)
def test_the_fit_and_the_objective_do_not_reach_each_others_parameters(family, make):
    model = Model(make())

    def both(model):
        losses = (gd.expectation(make_program(family), fit=fit) for fit in (True, False))
        return [jax.value_and_grad(loss)(model, key=KEY) for loss in losses]

    (value, fitted), (plain_value, plain) = jax.jit(both)(model)
    np.testing.assert_allclose(value, plain_value, rtol=1e-6)
    np.testing.assert_allclose(fitted.theta.value, plain.theta.value, rtol=1e-5)
    np.testing.assert_allclose(fitted.gain.value, plain.gain.value, rtol=1e-5)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(fitted.estimator))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(plain.estimator))


def test_rebars_fit_is_the_squared_gradient_with_its_true_derivative(x64):
    loss = gd.expectation(
        lambda p: gd.cost("c", compute_cost(BERNOULLI.sample("z", p[0], gd.REBAR(*p[1])))), has_aux=True
    )

    @jax.jit
    def estimate(settings):
        (g, gradient), aux = jax.grad(loss, has_aux=True)((THETA.astype(float), settings), key=KEY)
        return g @ g, aux.fits["z"], gradient

    settings = np.array([0.7, 0.8])
    squared, fit, gradient = estimate(settings)
    np.testing.assert_allclose(fit, squared)
    differences = [(estimate(settings + h)[0] - estimate(settings - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)


def test_relax_works_in_a_scan():
    def program(model):
        def step(total, _):
            z = gd.sample("z", gd.Bernoulli(logits=model.theta.value), model.estimator)
            gd.cost("cost", total * z[0] + z[1])
            return total + z[2], None

        gd.scan(step, 1.0, length=2)

    def exact(theta):
        p = jax.nn.sigmoid(theta)
        return (2 + p[2]) * p[0] + 2 * p[1]

    model = Model(gd.RELAX(Control(3), k=2))
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(model, key=key).theta.value, jax.grad(exact)(THETA), draws=20_000)
