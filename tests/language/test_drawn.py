import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY
from tests.statistics import assert_unbiased

P = 1 / (1 + np.exp(-0.3))


def logged_program(logit, actions, log_probs, estimator=None):
    with gd.plate("log", (actions, log_probs, 1 * actions)) as (action, log_prob, reward):
        gd.sample("z", gd.Bernoulli(logits=logit), estimator, drawn=gd.Drawn(action, log_prob))
        gd.cost("c", reward)


def test_a_reward_that_is_plain_data_is_credited_to_the_sample():
    def estimate(key):
        actions = jax.random.bernoulli(key, P, (2,)).astype(float)
        estimator = gd.Score(baseline=gd.LeaveOneOut(over="log"))
        return jax.value_and_grad(gd.expectation(lambda x: logged_program(x, actions, None, estimator)))(0.3, key=key)

    assert_unbiased(estimate, (P, P * (1 - P)), draws=40_000)


def test_a_log_of_another_policy_is_reweighted_at_every_order():
    # These four rows have exactly the logger's frequencies, so the estimate is exact.
    actions, loss = np.array([1.0, 0, 0, 0]), gd.expectation(logged_program)
    arguments = 0.3, actions, np.log(np.where(actions, 0.25, 0.75))
    result = jax.jit(lambda: [f(*arguments, key=KEY) for f in (loss, jax.grad(loss), jax.hessian(loss))])()
    assert_allclose(result, [P, P * (1 - P), P * (1 - P) * (1 - 2 * P)], rtol=1e-5)


def test_it_gets_the_costs_of_its_row_from_its_own_step_on_and_no_others():
    costs = np.array([[1.0, 2, 4], [8, 16, 32]])

    def program(logits, costs):
        gd.cost("penalty", 1000 + (logits**2).sum())
        with gd.plate("rows", (logits + 0, costs), total=2) as row:

            def step(_, x):
                gd.cost("before", x[1])
                gd.sample("z", gd.Bernoulli(logits=x[0]), drawn=gd.Drawn(1))
                return None, None

            gd.scan(step, None, row)
            gd.cost("after", 64 * row[1][0])
        gd.cost("mixed", gd.average(100 + 0 * row[1][0], "rows"))

    gradient = jax.jit(jax.grad(gd.expectation(program)))(0 * costs, costs, key=KEY)
    assert_allclose(2 * gradient, np.cumsum(costs[:, ::-1], 1)[:, ::-1] + 64 * costs[:, :1] + 100)


def test_in_nested_scans_later_means_later_in_either():
    costs = 2.0 ** np.arange(6).reshape(3, 2)

    def step(_, x):
        gd.sample("z", gd.Bernoulli(logits=x[0]), drawn=gd.Drawn(1))
        return gd.cost("c", x[1]), None

    def program(logits):
        gd.scan(lambda _, xs: gd.scan(step, None, xs), None, (logits, costs))

    gradient = jax.jit(jax.grad(gd.expectation(program)))(0 * costs, key=KEY)
    assert_allclose(2 * gradient.ravel(), np.cumsum(costs.ravel()[::-1])[::-1])


def test_a_baseline_in_a_logged_trajectory_is_weighted_by_the_earlier_ratios():
    ratios, costs, baselines = np.array([[2.0, 0.8, 1.5], [1, 2, 4], [3, 5, 7]])

    def step(_, x):
        estimator = gd.Score(baseline=gd.Learned(x[2], weight=0))
        gd.sample("z", gd.Bernoulli(logits=0.0), estimator, drawn=gd.Drawn(1, jnp.log(0.5 / x[0])))
        return gd.cost("c", x[1]), None

    value = gd.expectation(lambda xs: gd.scan(step, None, xs))((ratios, costs, baselines), key=KEY)
    products = np.cumprod(ratios)
    assert_allclose(value, (products * costs + products / ratios * (1 - ratios) * baselines).sum(), rtol=1e-5)


def test_a_latent_sample_above_it_is_credited_through_the_ratio():
    def program(logit):
        latent = gd.sample("latent", gd.Bernoulli(logits=logit))
        gd.sample("z", gd.Bernoulli(logits=2 * latent), drawn=gd.Drawn(1, np.log(0.5)))
        gd.cost("c", 1.0)

    exact = P * (1 - P) * 2 * (1 / (1 + np.exp(-2)) - 0.5)
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(0.3, key=key), exact, draws=200_000)


def test_an_impossible_sample_fails_a_runtime_check():
    loss, aux = gd.expectation(logged_program, has_aux=True)(0.3, np.ones(2), np.array([-1, -np.inf]), key=KEY)
    assert np.isnan(loss) and ["'z': its sample was impossible" in m for m, flag in aux.faults.items() if flag] == [
        True
    ]
    assert "z/ess" in aux.metrics


def test_it_can_be_run_and_replayed():
    def program(logit, action):
        gd.cost("c", 3.0)
        return gd.sample("z", gd.Categorical(logits=jnp.array([0, logit])), drawn=gd.Drawn(action))

    @jax.jit
    def results():
        replayed = gd.replay(program)(0.3, np.array(1), record=gd.record(program)(0.0, np.array(1), key=KEY))
        return replayed, gd.run(program)(-20.0, 1, key=KEY), gd.run(program, values={"z": 0})(0.0, 1, key=KEY)

    assert_allclose(results(), [3 * P / 0.5, 1, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "drawn", "message"),
    [
        (gd.Enumerate(), gd.Drawn(1), "Enumerate must draw its own"),
        (None, 1, "use gd.observe"),
        (None, gd.Drawn(0.5), "draws int32"),
        (None, gd.Drawn([1, 0]), "one example's sample"),
        (None, gd.Drawn(1, [0.0, 0.0]), "Give one number"),
    ],
)
def test_misuse_is_rejected(estimator, drawn, message):
    def program(logits):
        gd.cost("c", gd.sample("z", gd.Categorical(logits=logits), estimator, drawn=drawn))

    with pytest.raises(gd.GradiceError, match=message):
        jax.eval_shape(gd.expectation(program), np.zeros(2), key=KEY)


def test_check_has_nothing_to_sample():
    with pytest.raises(gd.ArgumentError, match="no way to draw it again"):
        gd.check(logged_program, 0.3, np.ones(2), np.zeros(2), key=KEY)
