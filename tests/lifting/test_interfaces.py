"""`Trainer`, `check`, `compare`, `trace` and `run` take plain functions, and other features work or are rejected."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random
from jax.nn import sigmoid

import gradice as gd
from tests.helpers import KEY, sigmoid_derivative
from tests.lifting.assertions import assert_gradient, assert_rejected, list_sites
from tests.lifting.test_control_flow import count_trials


def simulate(theta, key):
    return 3.0 * random.bernoulli(key, sigmoid(theta))


NAME = f"bernoulli@test_interfaces.py:{simulate.__code__.co_firstlineno + 1}"


def test_trace_names_a_site_for_its_sampler_and_line():
    graph = gd.trace(simulate)(0.3, KEY)
    assert f"site {NAME!r} by Score" in graph.explain()
    assert [node.name for node in graph["return"].walk_parents()] == [NAME]
    np.testing.assert_allclose(graph["return"].value.reduce(), gd.expectation(simulate)(0.3, KEY))


def test_run_calls_the_function_and_can_fix_its_sites():
    assert gd.run(simulate)(0.3, KEY) == simulate(0.3, KEY)
    assert [gd.run(simulate, greedy=True)(theta, KEY) for theta in (-0.1, 0.1)] == [0, 3]
    assert gd.run(simulate, values={NAME: 1.0})(-30.0, KEY) == 3


@pytest.mark.parametrize("args", [(0.3,), (0.3, KEY), (0.3, random.PRNGKey(0))])
def test_check_compares_with_enumeration(args):
    result = gd.check(simulate, *args, key=KEY, draws=20_000)
    assert result and result.reference == "enumeration"
    np.testing.assert_allclose(result.exact, 3 * sigmoid_derivative(0.3), rtol=1e-5)


def test_a_loss_brings_its_options_to_other_functions():
    loss = gd.expectation(count_trials, max_steps=40)
    result = gd.check(loss, 0.3, key=KEY, draws=20_000)
    assert result and abs(result.mean + np.exp(-0.3)) < 0.03
    assert gd.run(loss)(0.3, KEY) == count_trials(0.3, KEY)


def test_compare_ranks_estimators():
    candidates = {"bernoulli*": [gd.Enumerate(), gd.Score()]}
    rows = gd.compare(simulate, 0.3, key=KEY, estimators=candidates, draws=2000).rows
    assert sorted(row.variance > 0 for row in rows) == [False, True]


def test_a_trainer_fits_a_plain_function():
    def compute_loss(model, batch, key):
        return ((random.poisson(key, jnp.exp(model.value), batch.shape) - batch) ** 2).mean()

    model = gd.TrainVar(jnp.zeros(()))
    gd.Trainer(compute_loss, model, optax.adam(0.05)).fit(np.full(16, 5.5), batch_size=16, steps=300, progress=False)
    np.testing.assert_allclose(jnp.exp(model.value), 5.0, rtol=0.1)  # the minimum of (λ − 5.5)² + λ


def test_a_trainer_takes_a_loss_with_options_and_no_data():
    loss = gd.expectation(lambda model, key: count_trials(model["logit"], key), max_steps=40, num_samples=2000)
    trainer = gd.Trainer(loss, {"logit": jnp.zeros(())}, optax.sgd(1.0))
    trainer.fit(steps=1, progress=False)
    np.testing.assert_allclose(trainer.model["logit"], 1.0, rtol=0.3)  # the derivative of 1 + exp(−logit) is −1


def test_a_diagnostic_needs_a_scalar():
    with pytest.raises(gd.ArgumentError, match=r"one scalar cost.*\[2\]"):
        gd.check(simulate, jnp.zeros(2), key=KEY)


def test_one_estimator_serves_all_sites():
    gradient = jax.grad(gd.expectation(simulate, estimators=gd.Enumerate()))(0.3, KEY)
    np.testing.assert_allclose(gradient, 3 * sigmoid_derivative(0.3), rtol=1e-5)


def test_a_lifted_site_below_an_enumerated_one():
    def program(theta, key):
        z = gd.sample("z", gd.Bernoulli(logits=theta), gd.Enumerate())
        return (1 + z) * random.poisson(key, 1 + z * theta)

    assert_gradient(program, 0.4, lambda t: sigmoid(-t) + 2 * sigmoid(t) * (1 + t))


def test_a_lifted_site_above_a_block_and_a_black_box():
    def program(theta, key):
        x = gd.blackbox(np.square, jnp.zeros(()))(simulate(theta, key))
        with gd.marginalize("block"):
            gd.cost("c", x * gd.sample("z", gd.Bernoulli(logits=0.0)))

    assert_gradient(program, 0.4, -np.log((1 + np.exp(-9)) / 2) * sigmoid_derivative(0.4), draws=8000)


def test_a_sampler_of_data_leaves_a_program_with_one_sample():
    def program(theta, batch):
        gd.cost("c", theta * random.bernoulli(gd.key(), batch).sum())

    assert list_sites(program, 0.3, jnp.ones(5) / 2) == ["bernoulli"]
    assert "samples" not in gd.trace(program)(0.3, jnp.ones(5) / 2).plates


def test_replay_and_inner_expectations_reject_a_lifted_site():
    with pytest.raises(gd.EstimatorError, match="cannot be replayed"):
        gd.record(simulate)(0.3, key=KEY)
    assert_rejected(lambda t, key: gd.expectation(simulate)(t, key) ** 2, 0.3, "inside another program")
