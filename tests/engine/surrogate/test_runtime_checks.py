"""Each NaN that gradice makes on purpose says where and why."""

import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.engine.test_undefined import discounted_program, sample_undefined, subsample
from tests.helpers import sample_bernoulli, value_and_grad


def run_checks(program, *args):
    (loss, aux), gradient = value_and_grad(program, *args, has_aux=True)
    return loss, gradient, [message for message, happened in aux.faults.items() if happened]


def normal(t, scale):
    gd.cost("c", t * gd.sample("z", gd.Normal(0.0, scale)))


def relaxed(t, temperature):
    gd.cost("c", sample_bernoulli("z", t, gd.GumbelSoftmax(temperature)))


def observed(t, pixel):
    gd.cost("c", gd.Bernoulli(logits=t).log_prob(pixel))


def inner(t, logit):
    gd.cost("outer", gd.expectation(sample_undefined(gd.Bernoulli, "logits"))(t, logit))


CAUSES = {
    "Site 'z': its logits hold NaN.": (sample_undefined(gd.Bernoulli, "logits"), 0.0, np.nan),
    "Site 'z': Bernoulli's probs must be in [0, 1].": (sample_undefined(gd.Bernoulli, "probs"), 0.5, 70.0),
    "Site 'z': Normal's scale must be positive.": (normal, 1.0, -1.0),
    "Site 'z': GumbelSoftmax's temperature must be positive.": (relaxed, 1.0, -1.0),
    "Cost 'c': The value of Bernoulli.log_prob must be from 0 to 1.": (observed, 1.0, 255.0),
    "The total of plate 'data' must be positive.": (subsample, 2.0, -3.0),
    "gd.scan's discount must be from 0 to 1.": (discounted_program, 0.5, -2.0),
    "Cost 'outer': Site 'z': its logits hold NaN.": (inner, 0.0, np.nan),
}


@pytest.mark.parametrize("message", CAUSES)
def test_a_failed_check_names_its_cause(message):
    program, sound, unsound = CAUSES[message]
    assert run_checks(program, 1.0, np.float32(sound))[2] == []
    loss, _, messages = run_checks(program, 1.0, np.float32(unsound))
    assert np.isnan(loss) and message in messages


def test_a_zero_weight_masks_checks_in_only_its_own_row():
    def program(t, logits, weights):
        with gd.plate("rows", (logits, weights)) as (logit, weight):
            gd.cost("c", t * sample_bernoulli("z", logit), weight=weight)

    logits = np.float32([np.nan, np.inf, np.inf])
    loss, gradient, messages = run_checks(program, 3.0, logits, np.float32([1, 1, 0]))
    assert np.isnan([loss, gradient]).all() and messages == ["Site 'z': its logits hold NaN."]
    assert run_checks(program, 3.0, logits, np.int32([0, 1, 0])) == (1, pytest.approx(1 / 3), [])


@pytest.mark.parametrize(("last_live", "is_fault"), [(1, False), (2, True)])
def test_a_step_passes_its_checks_if_no_active_cost_comes_after_it(last_live, is_fault):
    def program(t, logits):
        def step(total, x):
            gd.cost("c", t * total, weight=x[0] <= last_live)
            return total + sample_bernoulli("z", x[1]), None

        gd.scan(step, 0.0, (jnp.arange(3), logits))

    loss, _, messages = run_checks(program, 1.0, np.float32([np.inf, np.nan, np.nan]))
    assert (bool(np.isnan(loss)), bool(messages)) == (is_fault, is_fault)


@pytest.mark.parametrize("used", [False, True])
def test_a_sample_that_where_discards_passes_its_checks(used):
    def program(t, logit, used):
        gd.cost("c", t * jnp.where(used, jnp.exp(sample_bernoulli("z", logit)), 2))

    loss, _, messages = run_checks(program, 1.0, np.float32(np.nan), np.bool_(used))
    assert (bool(np.isnan(loss)), bool(messages)) == (used, used)


def test_an_estimator_reports_a_runtime_check_of_its_own():
    class Picky(gd.Score):
        def draw(self, key, distribution):
            return gd.Draws(distribution.sample(key), faults={"its coin is too sure": distribution.probs > 0.9})

    assert run_checks(lambda t: gd.cost("c", sample_bernoulli("z", t, Picky())), 5.0)[2] == [
        "Site 'z': its coin is too sure."
    ]
