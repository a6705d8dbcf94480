"""Probabilities of 0 or 1, rates of 0, supports that move, and samples that saturate."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import optax
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform, PowerTransform
from scipy import special, stats

import gradice as gd
from gradice.distributions.adapter import as_distribution
from gradice.distributions.foreign.small_concentrations import sample_log_gamma
from tests.helpers import KEY, make_gradient_fn, trace_loss, value_and_grad
from tests.optional import distrax
from tests.statistics import assert_unbiased


def make_program(make_distribution, estimator=None, cost=jnp.sum):
    return lambda t: gd.cost("cost", 1.0 * cost(gd.sample("z", make_distribution(t), estimator)))


def get_failed_checks(program, *args):
    """The messages of the runtime checks that fail under a derivative. The gradient is NaN exactly if there are any."""
    (value, aux), gradient = value_and_grad(program, *args, has_aux=True)
    messages = [message for message, flag in aux.faults.items() if flag]
    assert np.isfinite(value) == np.isfinite(gradient).all() == (not messages)
    return messages


def shift(base, offset):
    return npd.TransformedDistribution(base, AffineTransform(offset, 1.0))


# Probabilities of 0 or 1


@pytest.mark.parametrize(
    ("make_distribution", "estimator"),
    [
        (lambda t: gd.Bernoulli(probs=t), None),
        (lambda t: gd.Bernoulli(probs=1 - t), gd.DisARM()),
        (lambda t: gd.Bernoulli(probs=t), gd.Flip()),
        (lambda t: gd.Bernoulli(probs=t), gd.Importance(gd.Bernoulli(logits=0.0))),
        (lambda t: gd.Categorical(probs=jnp.array([0.5, 0.5 - t, t])), None),
        (lambda t: npd.Binomial(3, probs=t), None),
        (npd.Poisson, None),
        (lambda t: npd.NegativeBinomial2(t, 2.0), None),
        (lambda t: npd.Multinomial(2, probs=jnp.array([1 - t, t])), None),
        (lambda t: npd.ZeroInflatedPoisson(1 - t, 2.0), None),
        (lambda t: distrax.Multinomial(2, probs=jnp.array([1 - t, t])), None),
    ],
)
def test_a_derivative_towards_an_outcome_of_probability_zero_fails_a_check(make_distribution, estimator):
    (message,) = get_failed_checks(make_program(make_distribution, estimator), 0.0)
    assert "'z'" in message
    assert "never samples an outcome of probability zero" in message


@pytest.mark.parametrize(
    ("make_distribution", "estimator"),
    [
        (lambda t: gd.Bernoulli(probs=t), gd.Enumerate()),
        (lambda t: gd.Bernoulli(probs=t), gd.MeasureValued()),
        (npd.Poisson, gd.Flip()),
    ],
)
def test_estimators_that_run_that_outcome_give_the_derivative(make_distribution, estimator):
    np.testing.assert_allclose(value_and_grad(make_program(make_distribution, estimator), 0.0), [0, 1], atol=1e-6)


def test_only_a_derivative_by_the_differentiated_argument_fails_the_check():
    def program(t, mask):
        gd.cost("a", t * gd.sample("constant", gd.Bernoulli(probs=1 - mask * t)))
        gd.cost("b", gd.sample("moving", gd.Bernoulli(probs=mask)))

    loss = gd.expectation(program, has_aux=True)
    assert loss(0.5, 0.0, key=KEY)[0] == 0.5
    assert jax.grad(loss, has_aux=True)(0.5, 0.0, key=KEY)[0] == 1
    failed_checks = jax.grad(loss, 1, has_aux=True)(0.0, 0.0, key=KEY)[1].faults
    assert [message.split("'")[1] for message, flag in failed_checks.items() if flag] == ["moving"]


def test_saturated_probabilities_pass():
    def program(t):
        probs = jax.nn.sigmoid(t[0] * jnp.array([-200.0, 30.0])), jax.nn.softmax(t * 17.5)[0], -jnp.expm1(-t[2] * 2e4)
        for index, p in enumerate(probs):
            gd.cost(f"cost{index}", gd.sample(f"z{index}", gd.Bernoulli(probs=p * jnp.ones((500, 1)))).sum())

    assert get_failed_checks(program, jnp.array([1.0, 0.0, 9e-4])) == []


def test_masked_rows_and_untaken_branches_pass():
    def program(t):
        with gd.plate("rows", jnp.array([0.0, 0.5]), mask=np.array([False, True])) as offset:
            gd.cost("row", gd.sample("z", gd.Bernoulli(probs=t + offset)))
        with gd.plate("others", jnp.array([0.0, 0.5])) as offset:
            gd.cost("branch", gd.cond(offset > 0, lambda: gd.sample("y", gd.Bernoulli(probs=t + offset)), lambda: 0.0))

    assert get_failed_checks(program, 0.0) == []


def test_an_epidemic_that_ends_passes():
    def program(rate):
        def step(state, _):
            susceptible, infected = state
            cases = gd.sample("cases", npd.Binomial(susceptible, probs=1 - jnp.exp(-rate * infected)))
            gd.cost("total", 1.0 * cases)
            return (susceptible - cases, cases), None

        gd.scan(step, (jnp.array(5), jnp.array(1)), length=3)

    def compute_mean(rate, susceptible=5, infected=1, step_count=3):
        probs = stats.binom.pmf(range(susceptible + 1), susceptible, 1 - np.exp(-rate * infected))
        terms = (p * (n + compute_mean(rate, susceptible - n, n, step_count - 1)) for n, p in enumerate(probs))
        return sum(terms) if step_count else 0

    exact = (compute_mean(0.2001) - compute_mean(0.1999)) / 0.0002
    assert_unbiased(make_gradient_fn(program, 0.2), exact, draws=8000)


def test_the_check_works_in_forward_mode_through_a_while_loop():
    def make_distribution(t):
        return gd.Bernoulli(probs=jax.lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, x[1] / 2), (0, t))[1])

    derivative = jax.jit(jax.jacfwd(gd.expectation(make_program(make_distribution))))
    assert np.isnan(derivative(0.0, key=KEY))
    assert np.isfinite(derivative(0.5, key=KEY))


def test_the_trainer_and_check_report_the_cause():
    program = make_program(lambda t: gd.Bernoulli(probs=t))
    assert "exactly 0 or 1" in repr(gd.check(program, 0.0, key=KEY, draws=100))
    with pytest.raises(gd.NonFiniteError, match="exactly 0 or 1"):
        gd.Trainer(lambda model: program(model["p"]), {"p": jnp.zeros(())}, optax.sgd(0.1)).fit(steps=1)


# Rates of 0

COUNTS = {
    "Poisson": lambda t, n: npd.Poisson(t * n),
    "NegativeBinomial2": lambda t, n: npd.NegativeBinomial2(t * n, 8.0),
    "NegativeBinomialProbs": lambda t, n: npd.NegativeBinomialProbs(4.0 * n, t / (4 + t)),
}


@pytest.mark.parametrize(
    "family", ["Poisson", *(pytest.param(family, marks=pytest.mark.slow) for family in [*COUNTS][1:])]
)
def test_a_branching_process_may_die_out(family):
    def program(t):
        def step(count, _):
            return gd.sample("count", COUNTS[family](t, count)), None

        gd.cost("population", 1.0 * gd.scan(step, jnp.array(1), length=3)[0])

    assert_unbiased(make_gradient_fn(program, 0.9), 3 * 0.9**2, draws=25_000 if family == "Poisson" else 35_000)


@pytest.mark.parametrize(
    ("make_distribution", "exact"),
    [
        (npd.Poisson, 1 - 2 / 0.5),
        (lambda mean: npd.NegativeBinomial2(mean, 3.0), 5 / 3.5 - 2 / 0.5),
        (lambda mean: npd.ZeroInflatedNegativeBinomial2(mean, 3.0, gate=0.2), 5 / 3.5 - 2 / 0.5),
    ],
)
def test_a_count_of_zero_may_be_observed_at_a_mean_of_zero(make_distribution, exact):
    def program(t):
        gd.observe("counts", make_distribution(t * jnp.array([0.0, 1.0])), jnp.array([0, 2]))

    value, gradient = value_and_grad(program, 0.5)
    np.testing.assert_allclose([value, gradient], [-make_distribution(0.5).log_prob(2), exact], rtol=1e-5)


def test_a_multinomial_may_have_a_class_of_probability_zero():
    program = make_program(lambda t: npd.Multinomial(2, probs=jnp.array([t, 1 - t, 0 * t])), cost=lambda z: z[0])
    assert_unbiased(make_gradient_fn(program, 0.3), 2, draws=5000)


# Supports that move


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda t: shift(npd.Gamma(1.0), t),
        lambda t: shift(npd.Pareto(1.0, 5.0), t),
        lambda t: shift(npd.TruncatedNormal(low=0.0), t),
        lambda t: shift(npd.Beta(2.0, 1.0), t),
        lambda t: distrax.Transformed(distrax.Uniform(), distrax.Chain([distrax.Shift(t)])),
    ],
)
def test_a_score_rejects_a_shifted_support(make_distribution):
    program = make_program(make_distribution, gd.Score())
    trace_loss(program, 0.3)
    with pytest.raises(gd.EstimatorError, match=r"end of the support.*gd\.Pathwise"):
        trace_loss(program, 0.3, derive=jax.grad)


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda t: shift(npd.Exponential(1.0), t),
        lambda t: npd.Pareto(t, 5.0),
        lambda t: npd.TruncatedNormal(low=t),
    ],
)
def test_dreg_rejects_a_support_that_moves(make_distribution):
    def program(t):
        z, log_q = gd.sample_and_log_prob("z", make_distribution(t), gd.DReG())
        gd.cost("cost", log_q + z**2 / 2)

    trace_loss(program, 0.3)
    with pytest.raises(gd.EstimatorError, match=r"end of the support.*gd\.Pathwise"):
        trace_loss(program, 0.3, derive=jax.grad)


def test_dreg_accepts_a_fixed_support():
    def program(scale):
        q = npd.TransformedDistribution(npd.Exponential(1.0), AffineTransform(0.0, scale))
        z, log_q = gd.sample_and_log_prob("z", q, gd.DReG())
        gd.cost("cost", log_q + z**2 / 2)

    assert_unbiased(make_gradient_fn(program, 2.0), -1 / 2 + 2 * 2, draws=50_000)


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda t: npd.TransformedDistribution(npd.Uniform(1.0, 2.0), PowerTransform(t)),
        lambda t: npd.TransformedDistribution(npd.Exponential(1.0), [ExpTransform(), AffineTransform(0.0, t)]),
        lambda t: shift(npd.Gamma(jax.lax.stop_gradient(t)), t),
        lambda t: distrax.Transformed(distrax.Uniform(-1.0, 1.0), distrax.Lambda(lambda x: t * x, lambda y: y / t)),
    ],
)
def test_any_other_transform_that_moves_an_end_fails_a_check(make_distribution):
    (message,) = get_failed_checks(make_program(make_distribution, gd.Score()), 0.5)
    assert "moves an end of the support" in message


@pytest.mark.parametrize(
    ("make_distribution", "exact"),
    [
        (lambda t: shift(npd.Gamma(6.0, 2.0), t), 1),
        (lambda t: npd.TransformedDistribution(npd.Uniform(), PowerTransform(t)), -1 / 1.5**2),
    ],
    ids=["no density at the end", "ends stay in place"],
)
def test_a_transform_that_moves_no_mass_across_an_end_passes(make_distribution, exact):
    assert_unbiased(make_gradient_fn(make_program(make_distribution, gd.Score(k=8)), 0.5), exact, draws=8000)


# Samples that saturate


@pytest.mark.parametrize("library", [npd, distrax], ids=["numpyro", "distrax"])
@pytest.mark.parametrize(
    ("estimator", "draw_count"),
    [(gd.Score(k=4), 5000), pytest.param(gd.Pathwise(k=16), 60_000, marks=pytest.mark.slow)],
    ids=["Score", "Pathwise"],
)
def test_a_beta_whose_samples_round_to_zero_or_one(library, estimator, draw_count):
    program = make_program(lambda t: library.Beta(t, 0.01), estimator)
    assert_unbiased(make_gradient_fn(program, 0.01), 25, draws=draw_count)


@pytest.mark.parametrize(
    ("make_distribution", "cost", "t", "exact"),
    [
        (lambda t: npd.Beta(0.01, t), jnp.sum, 0.01, -25),
        (
            npd.Gamma,
            lambda z: z < 1e-20,
            0.01,
            (stats.gamma.cdf(1e-20, 0.0101) - stats.gamma.cdf(1e-20, 0.0099)) / 2e-4,
        ),
        (lambda t: npd.Dirichlet(jnp.array([t, 0.01, 0.01])), lambda z: z[0], 0.01, 0.02 / 0.03**2),
    ],
    ids=["Beta at 1", "Gamma", "Dirichlet"],
)
def test_the_score_of_a_sample_that_underflows(make_distribution, cost, t, exact):
    assert_unbiased(make_gradient_fn(make_program(make_distribution, gd.Score(k=4), cost), t), exact, draws=6000)


def test_the_derivative_of_a_log_gamma_sample_that_underflows():
    def estimate(key):
        return jax.grad(lambda concentration: sample_log_gamma(key, concentration, (), jnp.float32))(0.01)

    assert_unbiased(estimate, special.polygamma(1, 0.01), draws=10_000)


def test_concentrations_of_a_tenth_are_trained_pathwise():
    def program(t):
        gd.cost("gamma", gd.sample("x", npd.Gamma(t[0]), gd.Pathwise(k=8)))
        gd.cost("dirichlet", gd.sample("y", npd.Dirichlet(jnp.array([t[1], 0.1, 0.1])), gd.Pathwise(k=8))[0])

    assert_unbiased(make_gradient_fn(program, jnp.array([0.1, 0.1])), [1, 0.2 / 0.3**2], draws=8000)


@pytest.mark.parametrize(
    "make_distribution",
    [lambda: npd.Beta(0.01, 2.0), lambda: distrax.Beta(0.1, 2.0), lambda: distrax.Dirichlet(jnp.array([0.1, 2.0]))],
)
def test_the_corrected_samplers_give_the_samples_of_their_library(make_distribution):
    source = make_distribution()
    expected = source.sample(KEY, (5,)) if isinstance(source, npd.Beta) else source.sample(seed=KEY, sample_shape=5)
    np.testing.assert_allclose(as_distribution(source).sample(KEY, (5,)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("make_distribution", "bad", "good"),
    [
        (lambda t: npd.RelaxedBernoulli(t, logits=1.0), 0.1, 0.5),
        (lambda t: distrax.Transformed(distrax.Normal(t, 1.0), distrax.Tanh()), 12.0, 1.0),
    ],
)
def test_a_score_of_samples_that_a_transform_saturates_fails_a_check(make_distribution, bad, good):
    loss = jax.jit(jax.grad(gd.expectation(make_program(make_distribution, gd.Score()), has_aux=True), has_aux=True))
    gradient, aux = loss(bad, key=KEY)
    assert np.isnan(gradient)
    assert any(flag and "apply the transform in the program" in message for message, flag in aux.faults.items())
    assert np.isfinite(loss(good, key=KEY)[0])


# Constraints on a whole parameter, and on a proposal


@pytest.mark.parametrize(
    ("make_distribution", "estimator", "cause"),
    [
        (lambda t: npd.MultivariateNormal(0.0, jnp.array([[1, t], [t, 1]])), None, "not positive definite"),
        (lambda t: npd.MultivariateNormal(0.0, scale_tril=jnp.array([[1, t], [0, 1]])), None, "not lower triangular"),
        (lambda t: npd.Multinomial(2, probs=jnp.array([0.5, 0.5 - t / 8])), None, "do not sum to 1"),
        (
            lambda t: distrax.MultivariateNormalFullCovariance(jnp.zeros(2), jnp.array([[1, t], [t, 1]])),
            None,
            "not positive definite",
        ),
        (
            lambda t: gd.Categorical(logits=jnp.array([0, jnp.where(t > 1, t, -jnp.inf)])),
            gd.Importance(gd.Categorical(probs=np.array([1.0, 0.0]))),
            "proposal cannot sample",
        ),
        (
            lambda t: npd.Uniform(0.0, 1 + jax.lax.stop_gradient(t)),
            gd.Importance(npd.Uniform(0.0, 2.0)),
            "proposal cannot sample",
        ),
    ],
)
def test_a_constraint_that_only_values_can_violate(make_distribution, estimator, cause):
    loss = jax.jit(gd.expectation(make_program(make_distribution, estimator), has_aux=True))
    value, aux = loss(2.0, key=KEY)
    assert np.isnan(value)
    assert any(flag and cause in message for message, flag in aux.faults.items())
    value, aux = loss(0.0, key=KEY)
    assert np.isfinite(value)
    assert not any(aux.faults.values())
