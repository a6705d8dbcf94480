import jax
import pytest

import gradice as gd
from tests.helpers import KEY, make_gradient_fn
from tests.statistics import assert_unbiased


def program(loc, subtracts_log_q):
    with gd.plate("tries", 2):
        z, log_q = gd.sample_and_log_prob("z", gd.Normal(loc, 1.0), gd.DReG())
        gd.best_of("best", z - log_q if subtracts_log_q else z, "tries", k=1)


def test_best_of_is_no_importance_weighted_bound():
    with pytest.raises(gd.EstimatorError, match=r"DReG at site 'z'.*cost 'best'"):
        jax.grad(gd.expectation(program))(0.0, True, key=KEY)


def test_best_of_without_the_log_probability_is_pathwise():
    assert_unbiased(make_gradient_fn(program, 0.0, False), 1.0, draws=100)
