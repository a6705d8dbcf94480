"""T steps of s ← 0.9s + a, with a one-hot action from an 8-32-8 policy, for a batch of 32 goals.

Plain JAX has two forms, and the faster one is the baseline: scores inside the loop, or in one batch after it. Both
draw their noise before the loop, one uniform for each action.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.steps import check_same_gradient, init_mlp, make_gradice_step, make_plain_step, mlp, score_surrogate

BATCH, ACTIONS = 32, 8
policy = functools.partial(mlp, activation=jnp.tanh)


def inputs():
    goals = np.random.default_rng(1).random((BATCH, ACTIONS), "float32")
    return init_mlp([ACTIONS, 32, ACTIONS], 0), jnp.asarray(goals)


def program(params, goals, *, steps, k):
    with gd.plate("episodes", goals) as goal:

        def step(state, _):
            action = gd.sample("action", gd.OneHot(logits=policy(params, state)), gd.Score(k=k))
            state = 0.9 * state + action
            gd.cost("distance", jnp.square(state - goal).sum())
            return state, action

        return gd.scan(step, jnp.zeros(ACTIONS), length=steps)[1]


def plain_loss(params, goals, key=None, actions=None, *, steps, k, after):
    def log_prob(logits, action):
        return (action * jax.nn.log_softmax(logits)).sum(-1)

    def step(state, x):
        logits = policy(jax.lax.stop_gradient(params) if after else params, state)
        action = x
        if actions is None:
            edges = jnp.cumsum(jax.nn.softmax(logits), -1)
            action = jax.nn.one_hot(jnp.argmax(x * edges[:, -1:] < edges, -1), ACTIONS)
        following = 0.9 * state + action
        cost = jnp.square(following - jnp.repeat(goals, k, 0)).sum(-1)
        return following, (cost, (state, action) if after else log_prob(logits, action))

    if actions is None:
        xs = jax.random.uniform(key, (steps, BATCH * k, 1))
    else:
        xs = actions.reshape(BATCH * k, steps, ACTIONS).swapaxes(0, 1)
    costs, scores = jax.lax.scan(step, jnp.zeros((BATCH * k, ACTIONS)), xs)[1]
    if after:
        scores = log_prob(policy(params, scores[0].reshape(-1, ACTIONS)), scores[1].reshape(-1, ACTIONS))
    to_go = jax.lax.cumsum(costs, 0, reverse=True).reshape(steps, BATCH, k)
    return score_surrogate(to_go, scores.reshape(to_go.shape), axis=2).sum(0).mean()


def check():
    for k, after in [(4, False), (4, True), (1, True)]:
        plain = functools.partial(plain_loss, steps=32, k=k, after=after)
        ours = functools.partial(program, steps=32, k=k)
        check_same_gradient(ours, lambda params, goals, a, plain=plain: plain(params, goals, actions=a), *inputs())


def _step(form, steps, k):
    if form == "gradice":
        return make_gradice_step(functools.partial(program, steps=steps, k=k), *inputs())
    return make_plain_step(functools.partial(plain_loss, steps=steps, k=k, after=form == "after"), *inputs())


WORKLOADS = {
    f"{form} {steps} {k}": functools.partial(_step, form, steps, k)
    for form in ("inside", "after", "gradice")
    for steps, k in [(32, 1), (32, 4), (1000, 4), (10_000, 4)]
}
