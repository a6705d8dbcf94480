"""Stateful black boxes and environments under a trainer."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.train.models import ROWS


def make_environment(**options):
    """Two copies, whose episodes are truncated after four steps."""
    return gd.Environment(gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=4), **options)


def acting(*envs):
    def program(weight):
        with gd.plate("envs", 2):
            for i, env in enumerate(envs):
                logit = weight @ env.observation()
                action = gd.sample(f"action{i}", gd.Bernoulli(logits=logit), gd.PPO(k=1, baseline=None))
                gd.cost(f"reward{i}", -env.step(action.astype(int)).reward)

    return program


@pytest.mark.parametrize("reuse", [None, gd.Reuse(2, 2)])
def test_episodes_are_logged_at_their_step_and_a_resume_resets_them(tmp_path, reuse):
    def make():
        return gd.Trainer(acting(make_environment()), jnp.zeros(4), optax.sgd(0.1), directory=tmp_path, reuse=reuse)

    trainer, seen = make(), []
    with warnings.catch_warnings(action="error"):
        trainer.fit(steps=5)
        history = trainer.fit(steps=10, callbacks=lambda _, metrics: seen.append(metrics.get("episode/count")))
    assert history.steps("episode/return").tolist() == [3, 7]
    assert history["episode/return"].tolist() == [4, 4]
    assert seen == [None, None, 2, None, None]
    if reuse is None:
        with pytest.warns(UserWarning, match="resumes at step 10") as caught:
            assert make().fit(steps=14).steps("episode/return").tolist() == [3, 7, 13]
        assert len(caught) == 1


def test_two_environments_need_different_names():
    trainer = gd.Trainer(acting(make_environment(), make_environment()), jnp.zeros(4), optax.sgd(0.1))
    with pytest.raises(gd.ArgumentError, match="both report 'episode/return'"):
        trainer.fit(steps=9)


def counted(calls):
    """Has a discontinuity to split, and at step 2 a gradient that is not finite."""
    count = gd.blackbox(lambda step: calls.append(int(step)) or 0.0, stateful=True)

    def program(w, batch, context):
        x = gd.sample("x", gd.Normal(w, 1.0))
        gd.cost("jump", jnp.where(x > 0, x + 1, x) + count(context.step))
        gd.cost("root", jnp.sqrt(w - w + 2 - context.step))

    return program


def test_a_stateful_box_runs_once_in_each_step_even_in_one_that_fails():
    calls = []
    with pytest.raises(gd.NonFiniteError, match="Step 2 is not finite in the gradient"):
        gd.Trainer(counted(calls), np.float32(0), optax.sgd(0.1)).fit([ROWS], steps=9)
    assert calls == [0, 1, 2]


@pytest.mark.parametrize(
    ("optimizer", "accumulate", "validation", "message"),
    [(optax.sgd, 2, None, "accumulate="), (optax.lbfgs, 1, None, "line search"), (optax.sgd, 1, ROWS, "evaluate=")],
)
def test_what_would_run_a_stateful_box_again_is_rejected(optimizer, accumulate, validation, message):
    calls = []
    trainer = gd.Trainer(counted(calls), 0.0, optimizer(0.1), accumulate=accumulate)
    with pytest.raises(gd.ArgumentError, match=f"stateful.*{message}"):
        trainer.fit([ROWS], steps=1, validation=validation)
    assert not calls


def test_fit_calls_a_black_box_from_any_thread_and_under_a_thread_local_config():
    def fit():
        box = gd.blackbox(lambda step: step + 2.0**-40)
        trainer = gd.Trainer(lambda w, context: gd.cost("box", w + box(context.step)), 0.0, optax.sgd(0.0))
        return trainer.fit(steps=2)["loss"]

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(fit).result()[-1] == 1
    with jax.enable_x64():
        assert fit().dtype == np.float64
