"""Distributions whose word about their samples, supports or parameters is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import gradice as gd
from gradice.distributions.adapter import as_distribution
from tests.helpers import KEY, make_gradient_fn, sigmoid, sigmoid_derivative, trace_loss, value_and_grad
from tests.optional import distrax
from tests.statistics import assert_unbiased

REAL = npd.constraints.real


def make_site_program(make, estimator=None, cost=jnp.sum):
    return lambda t: gd.cost("cost", 1.0 * cost(gd.sample("z", make(t), estimator)))


def make_mixture(logit, *components):
    return npd.MixtureGeneral(npd.Categorical(logits=jnp.array([logit, 0.0])), components, support=REAL)


def get_failed_checks(program, *args):
    """The true messages of `aux.faults`, having checked that the loss and gradient are NaN if there are any."""
    (value, aux), gradient = value_and_grad(program, *args, has_aux=True)
    result = [message for message, flag in aux.faults.items() if flag]
    assert np.isnan(value) == np.isnan(gradient).all() == bool(result)
    return result


class CustomBernoulli(npd.Distribution):
    """−1 or +1. It declares no constraints, so NumPyro calls it reparameterized."""

    pytree_data_fields = ("logit", "size")
    support = REAL

    def __init__(self, logit, size=None):
        self.logit, self.size = logit, size
        super().__init__()

    def sample(self, key, sample_shape=()):
        sign = jnp.where(jax.random.bernoulli(key, jax.nn.sigmoid(self.logit), sample_shape), 1.0, -1.0)
        return sign if self.size is None else self.size * sign

    def log_prob(self, value):
        return jax.nn.log_sigmoid(self.logit * jnp.sign(value))


class Rounded(gd.Distribution):
    reparameterised = True

    def __init__(self, loc):
        self.loc = loc

    def sample(self, key, shape=()):
        return jnp.round(self.loc + jax.random.normal(key, shape))


class Die(gd.Distribution):
    """Three faces, of which it lists the first `listed`."""

    def __init__(self, logit, listed):
        self.faces, self.listed = gd.Categorical(logits=jnp.array([logit, 0.0, 0.0])), listed

    def sample(self, key, shape=()):
        return self.faces.sample(key, shape)

    def log_prob(self, value):
        return self.faces.log_prob(value)

    @property
    def outcomes(self):
        return jnp.arange(self.listed)


@pytest.mark.parametrize(
    "make",
    [
        lambda t: make_mixture(0.0, npd.Normal(), npd.Uniform(0.0, 1 + t)),
        lambda t: make_mixture(0.0, npd.Normal(), npd.Pareto(t, 3.0)),
        lambda t: npd.FoldedDistribution(npd.Uniform(-t, 1.0)),
        lambda t: npd.TransformedDistribution(npd.Uniform(0.0, t), npd.transforms.ExpTransform()),
        lambda t: npd.TransformedDistribution(npd.Exponential(1.0), AffineTransform(t, 1.0)),
        lambda t: npd.TransformedDistribution(npd.Uniform().expand([2]), AffineTransform(0.0, t)),
        lambda t: distrax.Transformed(distrax.Uniform(), distrax.ScalarAffine(0.0, t)),
    ],
)
def test_a_score_rejects_a_support_that_moves_inside_another_distribution(make):
    with pytest.raises(gd.EstimatorError, match="end of the support"):
        trace_loss(make_site_program(make, gd.Score()), 0.5, derive=jax.grad)


def test_a_score_rejects_a_mixture_whose_batch_shares_one_choice():
    def make(t):
        return distrax.MixtureOfTwo(t, distrax.Normal(jnp.zeros(2), 1.0), distrax.Normal(jnp.ones(2), 1.0))

    with pytest.raises(gd.EstimatorError, match="whole batch"):
        trace_loss(make_site_program(make), 0.5, derive=jax.grad)


@pytest.mark.parametrize(
    ("make", "cost", "exact"),
    [
        (lambda t: npd.LeftCensoredDistribution(npd.Normal(t, 1.0), True), jnp.sum, 1),
        (
            lambda t: make_mixture(0.0, npd.Normal(), npd.RightCensoredDistribution(npd.Normal(t, 1.0), True)),
            jnp.sum,
            0.5,
        ),
        (lambda t: make_mixture(t, npd.Delta(0.0), npd.Normal(0.0, 0.1)), lambda z: z == 0, sigmoid_derivative(0.3)),
        (
            lambda t: distrax.MixtureOfTwo(t, distrax.Deterministic(0.0), distrax.Normal(0.0, 0.1)),
            lambda z: z == 0,
            1,
        ),
        (lambda t: npd.HurdleProbs(npd.LogNormal(), t), lambda z: z == 0, 1),
        (lambda t: npd.ZeroInflatedDistribution(npd.DiscreteUniform(1, 3), gate=t), lambda z: z == 0, 1),
        (lambda t: npd.TransformedDistribution(npd.Exponential(1.0), AffineTransform(0.0, t)), jnp.sum, 1),
        (lambda t: npd.Levy(t, 1.0), lambda z: z > 0.8, stats.levy.pdf(0.5)),
    ],
    ids=["censored", "censored in a mixture", "spike", "Distrax's spike", "hurdle", "inflated", "scaled", "Levy"],
)
def test_the_score_is_that_of_what_is_sampled(make, cost, exact):
    assert_unbiased(make_gradient_fn(make_site_program(make, gd.Score(k=8), cost), 0.3), exact, draws=60_000)


def test_a_censored_distribution_keeps_its_likelihood_for_data():
    censored = as_distribution(npd.LeftCensoredDistribution(npd.Normal(), True))
    np.testing.assert_allclose(censored.log_prob(0.5), stats.norm.logcdf(0.5), rtol=1e-5)


@pytest.mark.parametrize("estimator", [gd.Enumerate(), gd.UnorderedSet(k=5)], ids=repr)
def test_the_zero_of_an_inflated_distribution_is_listed(estimator):
    def make(gate):
        return npd.ZeroInflatedDistribution(npd.DiscreteUniform(2, 4), gate=gate)

    result = value_and_grad(make_site_program(make, estimator, lambda z: (z == 0) + 2 * (z == 3) + 5 * (z == 1)), 0.25)
    np.testing.assert_allclose(result, [0.25 + 0.5, 1 - 2 / 3], rtol=1e-5)


def test_a_subclass_whose_sample_has_no_derivative_gets_a_score():
    assert CustomBernoulli(0.3).has_rsample
    assert_unbiased(
        make_gradient_fn(make_site_program(CustomBernoulli), 0.3), 2 * sigmoid_derivative(0.3), draws=10_000
    )


def test_a_subclass_stays_pathwise_in_the_parameter_that_has_a_derivative():
    assert_unbiased(
        make_gradient_fn(make_site_program(lambda t: CustomBernoulli(2.0, t)), 0.3), 2 * sigmoid(2.0) - 1, draws=10_000
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda t: CustomBernoulli(t, 2.0),
        Rounded,
        lambda t: distrax.Transformed(distrax.Normal(t, 1.0), distrax.Lambda(jnp.floor)),
    ],
)
def test_a_derivative_that_the_sample_would_drop_is_rejected(make):
    trace_loss(make_site_program(make), 0.3)
    with pytest.raises(gd.EstimatorError, match=r"no derivative reaches.*gd\.Score"):
        trace_loss(make_site_program(make), 0.3, derive=jax.grad)


@pytest.mark.parametrize(
    "estimator", [gd.Enumerate(), gd.MeasureValued(), gd.UnorderedSet(2), gd.WithoutReplacement(2)], ids=repr
)
def test_listed_outcomes_that_miss_some_mass_fail_a_runtime_check(estimator):
    (message,) = get_failed_checks(make_site_program(lambda t: Die(t, 2), estimator), 0.3)
    assert "'z'" in message
    assert "Die lists do not sum to 1" in message


@pytest.mark.parametrize("listed", [1, 2, 3])
def test_only_a_whole_list_passes(listed):
    (flag,) = jax.jit(lambda: gd.SumAndSample(2).draw(KEY, Die(0.3, listed)).faults)().values()
    assert flag == (listed < 3)


def test_rounding_in_a_large_binomial_passes_the_runtime_checks():
    def flags(p):
        return gd.Enumerate().draw(KEY, as_distribution(npd.Binomial(20_000, probs=p))).faults

    assert not any(jax.jit(flags)(0.3).values())


@pytest.mark.parametrize(
    ("make", "bad", "good", "cause"),
    [
        (lambda t: gd.Categorical(logits=jnp.array([[0.0, 0.0], [t, -jnp.inf]])), -np.inf, 0.0, "all -inf"),
        (lambda t: gd.OneHot(logits=jnp.array([t, -jnp.inf])), -np.inf, 0.0, "all -inf"),
        (npd.Poisson, -1.0, 1.0, "the rate of its Poisson"),
        (lambda t: make_mixture(0.0, npd.Normal(), npd.Laplace(0.0, t)), -1.0, 1.0, "the scale of its Laplace"),
        (lambda t: npd.Multinomial(2, probs=jnp.array([t, 1 - t])), -0.5, 0.5, "the probs of its MultinomialProbs"),
        (lambda t: distrax.Gamma(2.0, t), -1.0, 1.0, "the rate of its Gamma"),
        (
            lambda t: distrax.Transformed(distrax.Gamma(2.0, t), distrax.Lambda(lambda x: t * x)),
            -1.0,
            1.0,
            "the rate of its Gamma",
        ),
    ],
)
def test_parameters_that_define_no_distribution_fail_a_runtime_check(make, bad, good, cause):
    loss = jax.jit(jax.value_and_grad(gd.expectation(make_site_program(make), has_aux=True), has_aux=True))
    (value, aux), _ = loss(bad, key=KEY)
    assert np.isnan(value)
    assert any(flag and "'z'" in message and cause in message for message, flag in aux.faults.items())
    (value, aux), gradient = loss(good, key=KEY)
    assert np.isfinite([value, gradient]).all()
    assert not any(aux.faults.values())
