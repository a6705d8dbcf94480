import jax
import numpy as np
import optax
import pytest

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
P = 1 / (1 + np.exp(-0.3))
SLOPE = P * (1 - P)


def bernoulli_program(theta, estimator, offset=5.0):
    gd.cost("cost", offset + gd.sample("z", gd.Bernoulli(logits=theta), estimator))


def compute_derivatives(loss, *args, key):
    return jax.jvp(jax.value_and_grad(lambda theta: loss(theta, *args, key=key)), (0.3,), (1.0,))


def test_every_baseline_is_unbiased_to_second_order_and_a_good_one_lowers_the_variance():
    average = gd.MovingAverage().eval()
    average.mean.assign(5.4)
    estimators = [
        lambda theta: gd.Score(2, baseline=None),
        lambda theta: gd.Score(2),
        lambda theta: gd.Score(2, baseline=gd.LeaveOneOut()),
        lambda theta: gd.Score(2, baseline=average),
        lambda theta: gd.Score(2, baseline=gd.Learned(5 + theta)),  # no derivative may flow through it
    ]
    losses = [
        gd.expectation(lambda theta, make=make: bernoulli_program(theta, make(theta)), fit=False) for make in estimators
    ]

    def estimate(key):
        return [
            (gradient, curvature) for (_, gradient), (_, curvature) in (compute_derivatives(f, key=key) for f in losses)
        ]

    assert_unbiased(lambda key: estimate(key)[1:], [(SLOPE, SLOPE * (1 - 2 * P))] * 4, draws=20_000)
    without, *others = (np.var(gradient) for gradient, _ in jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 200)))
    assert max(others) < without / 20


def test_leave_one_out_needs_another_sample():
    with pytest.raises(gd.EstimatorError, match=r"'z'.*k=2"):
        gd.expectation(bernoulli_program)(0.3, gd.Score(k=1, baseline=gd.LeaveOneOut()), key=KEY)


class TestLearned:
    def test_the_fit_trains_only_the_critic_and_leaves_the_value_alone(self):
        def program(parameters):
            bernoulli_program(parameters["theta"], gd.Score(1, baseline=gd.Learned(parameters["critic"], weight=0.5)))

        def estimate(key, fit):
            loss = gd.expectation(program, has_aux=True, fit=fit)
            return jax.value_and_grad(loss, has_aux=True)({"theta": 0.3, "critic": 2.0}, key=key)

        ((value, aux), grads), ((plain, plain_aux), plain_grads) = jax.jit(
            lambda key: (estimate(key, True), estimate(key, False))
        )(KEY)
        assert value == plain
        assert float(value) in (5, 6)
        np.testing.assert_allclose([aux.fits["z"], grads["critic"]], [0.5 * (2 - value) ** 2, 2 - value])
        np.testing.assert_allclose([grads["theta"], plain_grads["theta"]], (value - 2) * (value - 5 - P), rtol=1e-5)
        assert plain_grads["critic"] == 0
        assert not plain_aux.fits

    def test_in_a_scan_the_critic_learns_the_cost_to_go(self):
        def program(parameters):
            def step(total, critic):
                z = gd.sample("z", gd.Bernoulli(logits=parameters["theta"]), gd.Score(1, baseline=gd.Learned(critic)))
                gd.cost("cost", total + z)
                return total + z, None

            gd.scan(step, 0.0, parameters["critic"], discount=0.5)

        # The costs are z₀ and z₀ + z₁. A critic of zero is pulled towards each step's undiscounted cost-to-go,
        # by the mean over the two steps of the squared error.
        exact = {"critic": -np.array([P + 0.5 * 2 * P, 2 * P]), "theta": 2 * SLOPE}
        gradient = jax.grad(gd.expectation(program))
        assert_unbiased(lambda key: gradient({"critic": np.zeros(2), "theta": 0.3}, key=key), exact, draws=20_000)


class Agent(gd.Module):
    def __init__(self, decay=0.5):
        self.theta = gd.TrainVar(0.3)
        self.estimator = gd.Score(1, baseline=gd.MovingAverage(decay))


def play(agent, offset):
    bernoulli_program(agent.theta.value, agent.estimator, offset)


class TestMovingAverage:
    def test_uses_only_earlier_costs(self):
        agent = Agent()
        step, average, costs = gd.jit(gd.value_and_grad(gd.expectation(play))), 0.0, []
        for offset, key in zip([5.0, 20.0, -3.0], jax.random.split(KEY, 3), strict=True):
            cost, grads = step(agent, offset, key=key)
            np.testing.assert_allclose(grads["theta"], (cost - average) * (cost - offset - P), rtol=1e-5)
            costs.append(cost)
            average = np.average(costs, weights=2.0 ** np.arange(len(costs)))
            np.testing.assert_allclose(agent.estimator.baseline.mean.value, average, rtol=1e-6)

    def test_is_left_alone_by_eval_by_fit_false_and_by_nan(self):
        agent = Agent()
        loss = gd.jit(gd.expectation(play))
        first = loss(agent, 5.0, key=KEY)
        loss(agent, np.nan, key=KEY)
        gd.expectation(play, fit=False)(agent, 50.0, key=KEY)
        loss(agent.eval(), 50.0, key=KEY)
        assert agent.estimator.baseline.mean.value == first

    def test_learns_in_a_scan_inside_a_plate(self):
        def program(agent):
            def step(_, __):
                bernoulli_program(agent.theta.value, agent.estimator)
                return None, None

            with gd.plate("episodes", 16):
                gd.scan(step, None, length=3)

        agent = Agent(0.9)
        optimizer = gd.Optimizer(agent, optax.sgd(0.5))
        step = gd.jit(lambda key: optimizer.update(gd.grad(gd.expectation(program))(agent, key=key)))
        for key in jax.random.split(KEY, 100):
            step(key)
        assert agent.theta.value < -3
        assert 5 <= agent.estimator.baseline.mean.value < 5.1
