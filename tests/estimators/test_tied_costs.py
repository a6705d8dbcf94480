"""Estimators that rescale or rank costs, where those are equal or infinite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.estimators.base import Downstream
from tests.helpers import KEY, value_and_grad

REWARDS = np.float32([0.1, 0.35, 0.7, 0.9])
LOGITS = np.float32([0.3, -0.2, 0.5])


def reward_prompts(logits, estimator, bonus=0.0):
    with gd.plate("prompts", REWARDS) as reward:
        action = gd.sample("action", gd.Categorical(logits=logits), estimator)
        gd.cost("reward", -(reward + bonus * action))


@pytest.mark.parametrize(
    "estimator",
    [
        gd.PPO(k=8, normalize=True),
        gd.PPO(k=50, normalize=True),
        gd.PPO(k=6, baseline=gd.Standardized()),
        gd.Score(k=6, baseline=gd.Standardized()),
        gd.PPO(k=6, baseline=gd.Standardized(), normalize=True),
    ],
    ids=repr,
)
def test_a_constant_reward_for_each_prompt_gives_a_gradient_of_exactly_zero(estimator):
    np.testing.assert_array_equal(value_and_grad(lambda logits: reward_prompts(logits, estimator), LOGITS)[1], 0)


def test_costs_that_differ_by_one_rounding_error_are_tied():
    costs = np.float32([0.7, 0.7, np.nextafter(np.float32(0.7), np.float32(1))])
    np.testing.assert_array_equal(gd.Standardized().advantage(Downstream(jnp.asarray(costs))), 0)


def test_small_differences_between_rewards_are_still_normalized():
    loss = gd.expectation(lambda logits, bonus: reward_prompts(logits, gd.PPO(k=8, normalize=True), bonus))
    small, large = (jax.grad(loss)(LOGITS, bonus, key=KEY) for bonus in (1e-4, 1.0))
    assert np.abs(large).max() > 0.1
    np.testing.assert_allclose(small, large, atol=0.01)


def penalize_members(weights, penalty):
    member = gd.perturb("weights", weights, 0.5, 16, shaping="rank")
    gd.cost("cost", jnp.where(member["w"][0] > 0.3, penalty, (member["w"] ** 2).sum()))


def test_infinite_costs_are_ranked_as_any_penalty_above_the_others():
    weights = {"w": jnp.array([0.0, 1.0, -1.0])}
    loss = jax.jit(jax.value_and_grad(gd.expectation(penalize_members)))
    (value, gradient), (_, expected) = (loss(weights, penalty, key=KEY) for penalty in (np.inf, 1e3))
    assert value == np.inf
    np.testing.assert_allclose(gradient["w"], expected["w"], rtol=1e-6)


def test_the_trainer_accepts_infinite_costs_under_rank_shaping_but_not_nan():
    def train(penalty):
        model = gd.nn.Linear(1, 1, key=KEY)

        def program(model):
            with gd.use_values(model, gd.perturb("weights", model, 1.0, 16, shaping="rank")):
                output = model(jnp.ones(1))[0] - model(jnp.zeros(1))[0] / 2
                gd.cost("cost", jnp.where(output > 0.3, penalty, output**2))

        gd.Trainer(program, model, optax.sgd(0.1), seed=0).fit(steps=3)
        return model.weight.value

    np.testing.assert_allclose(train(np.inf), train(1e3), rtol=1e-6)
    with pytest.raises(gd.NonFiniteError):
        train(np.nan)
