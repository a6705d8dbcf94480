"""A traced value cannot raise an error. Where it has no meaning, the loss and its gradient are NaN."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest

import gradice as gd
from tests.helpers import sample_bernoulli, value_and_grad


def sample_undefined(family, parameter, estimator=None, weight=1.0):
    return lambda t, p: gd.cost("c", t * (1 + gd.sample("z", family(**{parameter: p}), estimator).sum()), weight=weight)


def subsample(t, total):
    with gd.plate("data", 2, total=total):
        gd.cost("c", t)


def discounted_program(t, discount):
    gd.scan(lambda *_: (gd.cost("c", t), None), None, length=2, discount=discount)


# Each program, with a sound argument and an unsound one.
PROGRAMS = {
    "a pixel": (sample_undefined(gd.Bernoulli, "probs"), 0.5, 70.0),
    "DisARM": (sample_undefined(gd.Bernoulli, "logits", gd.DisARM()), np.inf, np.nan),
    "straight-through": (sample_undefined(gd.Bernoulli, "probs", gd.StraightThrough()), 1.0, -1.0),
    "a weighted cost": (sample_undefined(gd.Bernoulli, "probs", weight=0.5), 0.5, 70.0),
    "counts": (sample_undefined(gd.Categorical, "probs"), [0.5, 0.5], [1.0, 30.0]),
    "OneHot": (sample_undefined(gd.OneHot, "logits"), [0.0, -np.inf], [0.0, np.nan]),
    "Poisson": (sample_undefined(npd.Poisson, "rate"), 1.0, np.nan),
    "total": (subsample, 0.0, -3.0),
    "discount": (discounted_program, 0.0, -2.0),
}


@pytest.mark.parametrize(("program", "sound", "unsound"), PROGRAMS.values(), ids=PROGRAMS)
def test_nonsense_gives_nan(program, sound, unsound):
    assert np.isfinite(value_and_grad(program, 1.0, np.float32(sound))).all()
    assert np.isnan(value_and_grad(program, 1.0, np.float32(unsound))).all()


@pytest.mark.parametrize("family", [gd.Bernoulli, gd.OneHot])
def test_an_observation_outside_the_unit_interval_gives_nan_unless_it_is_left_out(family):
    def program(t, rows, padded):
        with gd.plate("data", rows) as x:
            log_prob = family(logits=t * jnp.arange(2)).log_prob(x).sum()
            gd.cost("c", jnp.where(padded and x[0] < 0, 0, log_prob))

    rows = np.float32([[0, 1.000001], [-1, -1]])
    assert np.isnan(value_and_grad(lambda t, rows: program(t, rows, False), 0.0, rows)[0])
    assert value_and_grad(lambda t, rows: program(t, rows, True), 0.0, rows)[1] == pytest.approx(0.25, rel=1e-5)


def test_a_row_with_no_active_item_may_have_undefined_parameters():
    def program(t, masks):
        with gd.plate("data", masks) as mask, gd.plate("items", 2, mask=mask):
            gd.cost("c", t * gd.sample("z", gd.Bernoulli(probs=mask.sum() / mask.sum())))

    assert value_and_grad(program, 3.0, np.array([[True, True], [False, False]])) == (1.5, 0.5)


def test_a_terminal_state_may_have_no_legal_action():
    def program(t):
        def step(state, _):
            logits = jnp.where(state < 1, jnp.array([-jnp.inf, 0]), -jnp.inf)
            return state + jnp.where(state < 1, gd.sample("a", gd.Categorical(logits=logits)), 0), None

        gd.cost("c", t * gd.scan(step, 0, length=3)[0])

    assert value_and_grad(program, 2.0) == (2, 1)


def test_an_undefined_draw_that_counts_for_nothing_does_no_harm():
    def program(t, logits):
        sample_bernoulli("unused", logits[0])
        gd.cost("off", sample_bernoulli("a", logits[0]), weight=0.0)
        with gd.plate("data", 2, mask=np.array([False, True])) as row:
            gd.cost("c", t * sample_bernoulli("b", logits[row]))
        with gd.plate("nothing", 2, mask=np.array([False, False])) as row:
            gd.cost("d", t * sample_bernoulli("e", logits[row]))

    assert value_and_grad(program, 2.0, np.float32([np.nan, np.inf])) == (2, 1)


def test_a_bound_with_no_particle_adds_nothing():
    def program(t, masks):
        with gd.plate("data", masks) as mask, gd.plate("particles", 2, mask=mask):
            gd.iwae("bound", t * sample_bernoulli("z", np.inf, gd.Score(k=1)), "particles")

    assert value_and_grad(program, 3.0, np.array([[True, True], [False, False]])) == pytest.approx((-1.5, -0.5))
