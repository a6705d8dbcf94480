"""`gd.check` on sites whose scores do not have mean zero, and the reference that it then takes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest

import gradice as gd
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.problem import Problem
from gradice.diagnostics.scores import ScoreTest
from tests.helpers import KEY, sample_bernoulli, sigmoid_derivative


class Shifted(gd.Distribution):
    """A normal whose samples lie `error` above where its log_prob puts them."""

    def __init__(self, loc, error, reparameterised=False):
        self.loc, self.error, self.reparameterised = loc, error, reparameterised

    def sample(self, key, shape=()):
        return gd.Normal(self.loc + self.error).sample(key, shape)

    def log_prob(self, value):
        return gd.Normal(self.loc).log_prob(value)


def find_bad_sites(program, argument, order=1, draws=2000):
    problem = Problem("gd.check", program, (argument,), None, None, KEY, order)
    return [(bad.site, bad.order) for bad in ScoreTest(problem, SamplingBudget(draws, 0, 0, 0)).find_bad_scores(None)]


def test_saturated_samples_are_found_and_a_discontinuity_leaves_no_reference():
    def program(logit):
        gd.cost("cost", 1.0 * (gd.sample("z", npd.RelaxedBernoulli(0.1, logits=logit), gd.Score()) > 0.5))

    result = gd.check(program, 1.0, key=KEY, draws=5000)
    assert (bool(result), result.reference) == (False, "none")
    assert np.isnan(result.exact)
    assert "Site 'z': its score does not have mean zero" in repr(result)


def test_saturated_samples_rule_out_a_pathwise_reference_too():
    def program(logit):
        gd.cost("cost", gd.sample("z", npd.RelaxedBernoulli(0.1, logits=logit)))

    with pytest.raises(gd.EstimatorError, match=r"no reference.*mean zero.*Pathwise is not to be trusted"):
        gd.check(program, 1.0, key=KEY, draws=2000)


def test_a_beta_that_saturates_has_a_corrected_score():
    def program(alpha):
        gd.cost("cost", gd.sample("z", npd.Beta(alpha, 0.01), gd.Score()))

    assert find_bad_sites(program, 0.01, draws=300) == []


def test_a_right_estimate_is_not_compared_with_a_wrong_score():
    def program(loc, reparameterised):
        gd.cost("cost", 5 + gd.sample("z", Shifted(loc, 0.5, reparameterised)))

    result = gd.check(program, 0.0, True, key=KEY, draws=2000)
    assert (bool(result), result.reference, result.exact) == (True, "pathwise", 1)
    with pytest.raises(gd.EstimatorError, match=r"no reference.*Site 'z'"):
        gd.compare(program, 0.0, False, key=KEY, draws=2000)


def test_only_the_bad_sites_are_named_in_plates_scans_and_chains():
    def program(theta):
        start = gd.sample("start", gd.Normal(theta))
        gd.cost("chain", gd.sample("after a pathwise site", Shifted(start, 0.2)))
        gd.cost("fixed", gd.sample("no derivative", Shifted(0.0, 0.2)))
        with gd.plate("data", jnp.array([0.0, 0.2, 9.0]), mask=np.array([True, True, False])) as error:
            gd.cost("rows", gd.sample("row", Shifted(theta, error)))
            gd.cost("masked", gd.sample("only a masked row", Shifted(theta, jnp.floor(error))))

        def step(state, error):
            good = gd.sample("good step", Shifted(theta + state / 2, 0.0))
            return gd.sample("step", Shifted(theta + good / 2, error)), None

        gd.cost("last", gd.scan(step, 0.0, jnp.array([0.0, 0.2]))[0])

    assert [site.split("/")[-1] for site, _ in find_bad_sites(program, 0.3)] == ["after a pathwise site", "row", "step"]


def test_a_probability_of_zero_is_a_bad_score_but_does_not_affect_enumeration():
    def program(p):
        gd.cost("cost", gd.sample("z", gd.Bernoulli(probs=p)))

    assert find_bad_sites(program, 0.0) == [("z", 1)]
    assert gd.check(program, 0.0, key=KEY, estimators={"z": gd.Enumerate()})


def test_a_kink_in_the_density_is_found_at_second_order():
    def program(loc):
        gd.cost("cost", gd.sample("z", npd.Laplace(loc, 1.0), gd.Score()))

    assert find_bad_sites(program, 0.3, order=2) == [("z", 2)]


def test_skewed_and_nearly_certain_scores_raise_no_false_alarm():
    def program(t):
        gd.cost("a", gd.sample("rare", gd.Bernoulli(probs=jax.nn.sigmoid(t))).sum())
        gd.cost("b", gd.sample("skewed", gd.Normal(0.0, jnp.exp(t[0] / 9)), gd.Score(k=1, plate="one")))

    assert find_bad_sites(program, jnp.array([-12.0, -9.0, 10.0]), draws=300) == []


def test_failed_checks_are_printed_for_the_reference():
    def program(logit):
        gd.cost("cost", sample_bernoulli("z", jnp.log(logit)))

    with pytest.raises(gd.EstimatorError, match=r"(?s)infinite or NaN.*'z'.*its logits hold NaN"):
        gd.check(program, -1.0, key=KEY, draws=10)


def test_failed_checks_are_printed_for_the_estimate_and_a_reference_is_found_without_them():
    class Short(gd.Distribution):
        outcomes = property(lambda self: jnp.zeros(1))

        def __init__(self, logit):
            self.bernoulli = gd.Bernoulli(logits=logit)

        def sample(self, key, shape=()):
            return self.bernoulli.sample(key, shape)

        def log_prob(self, value):
            return self.bernoulli.log_prob(value)

    result = gd.check(lambda t: gd.cost("c", gd.sample("z", Short(t), gd.Enumerate())), 0.3, key=KEY, draws=2000)
    assert (bool(result), result.reference) == (False, "score")
    np.testing.assert_allclose(result.exact, sigmoid_derivative(0.3), rtol=0.05)
    assert "Short lists do not sum to 1" in repr(result)
