"""The biased estimators, each against the formula that defines it."""

import jax
import numpy as np
import pytest
from scipy import integrate, optimize, special

import gradice as gd
from gradice.distributions.arrays import sample_gumbel
from tests.estimators.families import BERNOULLI, ONE_HOT, compute_cost
from tests.statistics import assert_unbiased

KEYS = jax.random.split(jax.random.key(0), 8)
THETA = np.array([0.0, 1.0, -0.5, 0.3], np.float32)


def sample_relaxed(estimator, family, theta=THETA):
    """For each of `KEYS`, the value that the program sees, and its Jacobian in θ."""

    def value(theta, key):
        return (estimator.draw(key, family(logits=theta)).values,) * 2

    jacobians, values = jax.jit(jax.vmap(jax.jacobian(value, has_aux=True), (None, 0)))(theta, KEYS)
    return np.asarray(values), np.asarray(jacobians)


def sample_noisy_logits():
    return THETA + np.asarray(jax.vmap(lambda key: sample_gumbel(key, THETA.shape, THETA.dtype))(KEYS), float)


def compute_covariance(family, mean):
    diagonal = mean[..., None] * np.eye(mean.shape[-1])
    return diagonal * (1 - diagonal) if family is gd.Bernoulli else diagonal - mean[..., None] * mean[..., None, :]


def compute_mean(family, theta):
    return special.expit(theta) if family is gd.Bernoulli else special.softmax(theta)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), atol=1e-5)


@pytest.mark.parametrize("family", [gd.Bernoulli, gd.OneHot])
class TestBothFamilies:
    def test_straight_through(self, family):
        values, jacobians = sample_relaxed(gd.StraightThrough(), family)
        np.testing.assert_array_equal(values, jax.vmap(family(logits=THETA).sample)(KEYS))
        assert_close(jacobians, compute_covariance(family, compute_mean(family, THETA)))

    def test_reinmax(self, family):
        b, jacobians = sample_relaxed(gd.ReinMax(1.5), family)
        pi_0, pi_1 = compute_mean(family, THETA), (b + compute_mean(family, THETA / 1.5)) / 2
        assert set(b.ravel()) == {0, 1}
        assert_close(jacobians, 2 * compute_covariance(family, pi_1) - 0.5 * compute_covariance(family, pi_0))

    def test_gumbel_softmax(self, family):
        soft, jacobians = sample_relaxed(gd.GumbelSoftmax(0.7), family)
        hard, hard_jacobians = sample_relaxed(gd.GumbelSoftmax(0.7, hard=True), family)
        assert_close(jacobians, compute_covariance(family, soft) / 0.7)
        assert_close(hard_jacobians, jacobians)
        np.testing.assert_array_equal(hard, soft > 0.5 if family is gd.Bernoulli else np.eye(4)[soft.argmax(-1)])

    def test_a_hard_sample_has_the_true_distribution(self, family):
        estimator = gd.GumbelSoftmax(2.0, hard=True)
        assert_unbiased(
            lambda key: estimator.draw(key, family(logits=THETA)).values, compute_mean(family, THETA), draws=20_000
        )

    def test_hard_samples_in_a_batch_are_true_and_independent(self, family):
        # Many unlikely classes against one likely one tell Gumbel noise from any other.
        logits = np.float32([[2.0, *[0.0] * 7], np.linspace(-2, 1, 8)])

        def moments(key):
            first, second = gd.GumbelSoftmax(0.3, hard=True).draw(key, family(logits=logits)).values
            return first, second, first[:, None] * second[None], first * (1 - first)

        first, second = (compute_mean(family, row) for row in logits)
        assert_unbiased(moments, (first, second, np.outer(first, second), np.zeros(8)), draws=20_000)


def test_gumbel_softmax_estimates_the_gradient_of_the_relaxed_objective():
    def integrand(noise):
        x = special.expit((0.3 + noise) / 0.5)
        return special.expit(noise) * special.expit(-noise) * np.array([x**2, 2 * x * x * (1 - x) / 0.5])

    loss = gd.expectation(
        lambda t: gd.cost("c", gd.sample("z", gd.Bernoulli(logits=t), gd.GumbelSoftmax(0.5, k=2)) ** 2)
    )
    exact, _ = integrate.quad_vec(integrand, -40, 40)
    assert_unbiased(lambda key: jax.value_and_grad(loss)(0.3, key=key), exact, draws=20_000)


@pytest.mark.parametrize(("kind", "power"), [(gd.GumbelSparsemax, 1), (gd.GumbelEntmax, 2)])
def test_sparse_relaxations(kind, power):
    def project(z):
        t = optimize.brentq(lambda t: (np.maximum(z / power - t, 0) ** power).sum() - 1, -100, 100, xtol=1e-14)
        return np.maximum(z / power - t, 0) ** power

    values, jacobians = sample_relaxed(kind(1.5), gd.OneHot)
    assert len(set((values == 0).sum(-1))) > 1  # supports of several sizes
    for z, value, jacobian in zip(sample_noisy_logits(), values, jacobians, strict=True):
        assert_close(value, project(z / 1.5))
        assert_close(jacobian.T, [(project((z + h) / 1.5) - project((z - h) / 1.5)) / 2e-6 for h in 1e-6 * np.eye(4)])


@pytest.mark.parametrize("family", [BERNOULLI, ONE_HOT], ids=repr)
def test_reinmax_is_unbiased_for_a_quadratic_cost(family):
    loss = gd.expectation(lambda theta: gd.cost("cost", compute_cost(family.sample("z", theta, gd.ReinMax()))))
    exact = jax.jit(jax.grad(lambda theta: family.expect(theta, compute_cost)))(THETA[:3])
    assert_unbiased(lambda key: jax.grad(loss)(THETA[:3], key=key), exact, draws=80_000)


@pytest.mark.parametrize("kind", [gd.GumbelSoftmax, gd.GumbelSparsemax, gd.GumbelEntmax, gd.ReinMax])
def test_extreme_logits_with_a_traced_temperature(kind):
    def program(parameters):
        logits, temperature = parameters
        z = gd.sample("z", gd.OneHot(logits=logits), kind(temperature))
        gd.cost("cost", (z @ np.array([1.0, 2.0, 3.0])) ** 2)

    logits = np.array([[30, 0, -30], [-np.inf, 0, -np.inf], [0, 0, np.inf], [0, 0, 0]], np.float32)
    estimate = jax.value_and_grad(lambda *parameters: gd.expectation(program)(parameters, key=KEYS[0]), (0, 1))
    values, (gradients, temperature_gradients) = jax.jit(jax.vmap(estimate))(logits, np.array([0.5, 0.5, 0.5, -1]))
    assert_close(values[:3], [1, 4, 9])
    assert_close(gradients[:3], 0)
    assert_close(temperature_gradients[:3], 0)
    assert np.isnan(gradients[3]).all()  # the negative temperature
