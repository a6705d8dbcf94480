import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import gradice as gd
from tests.helpers import KEY, sigmoid, sigmoid_derivative, trace_loss, value_and_grad
from tests.statistics import assert_unbiased

LABELS = jnp.array([1, -1])


def labeled_program(logit, labels, estimator=None):
    with gd.plate("data", labels) as label:
        return gd.observe("y", gd.Bernoulli(logits=logit), label, where=label >= 0, estimator=estimator)


def charged(logit, labels, estimator=None):
    with gd.plate("data", labels) as label:
        y = gd.observe("y", gd.Bernoulli(logits=logit), label, where=label >= 0, estimator=estimator)
        gd.cost("c", -3 * y)


def test_an_observation_costs_its_negative_log_probability_and_returns_the_value():
    def program(loc, xs):
        return gd.observe("x", gd.Normal(loc, 2.0), xs)

    xs = jnp.array([0.5, 3.0])
    (value, aux), gradient = value_and_grad(program, 1.0, xs, has_aux=True)
    np.testing.assert_allclose([value, aux.costs["x"]], -scipy.stats.norm(1, 2).logpdf(xs).sum(), rtol=1e-6)
    np.testing.assert_allclose(gradient, (1 - xs).sum() / 4, rtol=1e-6)
    np.testing.assert_array_equal(aux.output.array, xs)


def test_a_padding_label_costs_nothing_and_is_drawn():
    (value, aux), gradient = value_and_grad(labeled_program, 0.0, LABELS, has_aux=True)
    np.testing.assert_allclose([value, gradient], [0.3466, -0.25], atol=1e-4)
    assert not any(aux.faults.values())
    draws = jax.vmap(lambda key: gd.run(labeled_program)(0.0, LABELS, key=key))(jax.random.split(KEY, 400))
    assert (draws[:, 0] == 1).all() and 0.4 < draws[:, 1].mean() < 0.6


@pytest.mark.parametrize("missing", [{"value": None}, {"value": 1.0, "where": False}])
def test_with_no_value_it_is_a_site(missing):
    def program(logit):
        gd.cost("c", gd.observe("y", gd.Bernoulli(logits=logit), **missing))

    result = value_and_grad(program, 0.3, estimators={"y": gd.Enumerate()})
    np.testing.assert_allclose(result, [sigmoid(0.3), sigmoid_derivative(0.3)], rtol=1e-6)


@pytest.mark.parametrize("estimator", [gd.Score(k=2), gd.Enumerate(), gd.DisARM()], ids=repr)
def test_the_gradient_is_correct_for_partly_labeled_rows(estimator):
    loss = gd.expectation(lambda logit: charged(logit, LABELS, estimator))
    assert_unbiased(lambda key: jax.grad(loss)(-1.0, key=key), (sigmoid(-1.0) - 1 - 3 * sigmoid_derivative(-1.0)) / 2)


def test_an_observed_site_adds_no_score():
    loss = gd.expectation(lambda logit: charged(logit, jnp.array([1, 1]), gd.Score(k=1)))
    gradients = jax.vmap(lambda key: jax.grad(loss)(0.3, key=key))(jax.random.split(KEY, 8))
    np.testing.assert_allclose(gradients, sigmoid(0.3) - 1, rtol=1e-6)


@pytest.mark.parametrize("where", ["rows", "members"])
def test_missing_data_may_be_nan(where):
    xs = jnp.array([0.5, jnp.nan, 2.0])

    def program(loc):
        if where == "members":
            x = gd.observe("x", gd.Normal(loc * jnp.ones(3), 1.0), xs, where=~jnp.isnan(xs))
            return gd.cost("c", x.sum())
        with gd.plate("data", xs, total=3) as x:
            gd.cost("c", gd.observe("x", gd.Normal(loc, 1.0), x, where=~jnp.isnan(x)))

    value, gradient = value_and_grad(program, 1.0)
    assert np.isfinite(value)
    np.testing.assert_allclose(gradient, (1 - 0.5) + (1 - 2.0) + 1, rtol=1e-6)


def test_the_graph_shows_the_site_and_the_cost():
    graph = gd.trace(charged)(0.0, LABELS, key=KEY)
    assert list(graph.costs) == ["y/observed", "c"]
    assert graph["y"] in graph["c"].parents
    np.testing.assert_array_equal(graph["y"].when.array, [False, True])


@pytest.mark.parametrize(
    ("value", "where", "message"),
    [
        (1.0, True, r"is float32\[\], but its distribution draws float32\[3\]"),
        (np.ones((2, 3)), jnp.array(True), "Give them one shape"),
        (np.ones(3), 0.5, "must be boolean"),
        (np.ones(3), np.ones(2, bool), r"has shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(value, where, message):
    with pytest.raises(gd.ArgumentError, match=message):
        trace_loss(lambda loc: gd.observe("x", gd.Normal(loc, 1.0), value, where=where), jnp.zeros(3))
