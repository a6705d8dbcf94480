"""gymnax's environments, unchanged, under a policy that samples with `jax.random`."""

import jax
import jax.numpy as jnp
import pytest
from jax import random

import gradice as gd
from tests.helpers import KEY

gymnax = pytest.importorskip("gymnax")
pytestmark = pytest.mark.slow


def make_rollout(name, step_count):
    environment, parameters = gymnax.make(name)

    def roll_out(weights, key):
        def step(carry, key):
            observation, state, is_active = carry
            action_key, step_key = random.split(key)
            action = random.categorical(action_key, weights * observation.ravel()[2])
            observation, state, reward, done, *_ = environment.step(step_key, state, action, parameters)
            return (observation, state, is_active & ~done), is_active * reward

        reset_key, key = random.split(key)
        initial = *environment.reset(reset_key, parameters), jnp.array(True)
        return jax.lax.scan(step, initial, random.split(key, step_count))[1].sum()

    return roll_out


def test_the_policy_gradient_on_cartpole_agrees_with_central_differences():
    result = gd.check(make_rollout("CartPole-v1", 25), jnp.array([-5.0, 5.0]), key=KEY, draws=15_000)
    assert result and result.reference == "differences"
    assert result.detectable_bias < 1 and result.mean[0] < 0 < result.mean[1]
