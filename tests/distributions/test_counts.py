"""`Poisson`, `Binomial` and `Geometric`, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

import gradice as gd
from tests.helpers import KEY, make_gradient_fn
from tests.statistics import assert_unbiased

# gradice's distribution and SciPy's, from one parameter, and the derivative of the mean at 0.6.
FAMILIES = {
    "Poisson": (gd.Poisson, stats.poisson, 1.0),
    "Binomial": (lambda p: gd.Binomial(3, p), lambda p: stats.binom(3, p), 3.0),
    "Geometric": (gd.Geometric, stats.geom, -1 / 0.36),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_log_prob_mean_and_mode_also_at_the_ends(name):
    make, make_reference, _ = FAMILIES[name]
    values = np.arange(-1, 6)
    for parameter in (0.6, 1.0) if name == "Geometric" else (0.0, 0.6, 1.0):
        distribution, reference = make(parameter), make_reference(parameter)
        np.testing.assert_allclose(distribution.log_prob(values), reference.logpmf(values), atol=1e-5)
        np.testing.assert_allclose(distribution.mean, reference.mean(), rtol=1e-6)
        np.testing.assert_allclose(reference.pmf(distribution.mode), reference.pmf(values).max())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_at_a_site(name):
    make, _, exact = FAMILIES[name]
    assert_unbiased(make_gradient_fn(lambda x: gd.sample("n", make(x)), 0.6), exact, draws=30_000)


def test_bad_parameters_are_rejected():
    for make in gd.Poisson, gd.Geometric, lambda x: gd.Binomial(x, 0.5), lambda x: gd.Binomial(3, x):
        with pytest.raises(gd.ArgumentError, match="must be"):
            make(-1.0)
    with pytest.raises(gd.EstimatorError, match="count of a Binomial"):
        jax.grad(gd.expectation(lambda n: gd.sample("n", gd.Binomial(n, 0.5))))(3.0, key=KEY)
