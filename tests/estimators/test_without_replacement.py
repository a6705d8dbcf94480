import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import gradice as gd
from gradice.estimators.without_replacement.beam import run_beam_search
from gradice.estimators.without_replacement.unordered_set import _compute_log_ratios
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
KINDS = [gd.SumAndSample, gd.WithoutReplacement, gd.UnorderedSet]


def test_beam_search_finds_the_likeliest_outcomes_and_the_mass_of_the_rest():
    log_probs = special.log_softmax(np.random.default_rng(0).normal(size=(4, 3)), -1)
    outcomes = np.array(list(itertools.product(range(3), repeat=4)))
    joint = log_probs[np.arange(4), outcomes].sum(-1)
    order = np.argsort(-joint)
    beam = jax.jit(lambda: run_beam_search(jnp.asarray(log_probs), 5))()
    np.testing.assert_array_equal(beam.index, outcomes[order[:5]])
    np.testing.assert_allclose(beam.log_probs, joint[order[:5]], rtol=1e-6)
    np.testing.assert_allclose(beam.log_rest, special.logsumexp(joint[order[5:]]), rtol=1e-5)


def test_stochastic_beam_search_samples_without_replacement():
    log_probs = np.log([[0.7, 0.3], [0.4, 0.6]])
    p = np.exp(log_probs[0][:, None] + log_probs[1]).ravel()

    def ordered_pair(key):
        first, second = jax.nn.one_hot(run_beam_search(jnp.asarray(log_probs), 2, key).index @ np.array([2, 1]), 4)
        return jnp.outer(first, second)

    assert_unbiased(ordered_pair, (p / (1 - p))[:, None] * p * (1 - np.eye(4)), draws=40_000)


@pytest.mark.parametrize("kind", KINDS)
def test_a_site_of_200_variables(kind):
    # Every outcome's probability is below the smallest float32.
    logits = np.linspace(-0.5, 0.5, 200, dtype=np.float32)

    def program(ends):
        z = gd.sample("z", gd.Bernoulli(logits=jnp.asarray(logits).at[np.array([0, -1])].set(ends)), kind(4))
        gd.cost("cost", z[0] + z[-1] - 1)

    ends = np.array([0.0, 0.4], np.float32)
    p = special.expit(ends)
    estimate = jax.value_and_grad(gd.expectation(program))
    assert_unbiased(lambda key: estimate(ends, key=key), (p.sum() - 1, p * (1 - p)), draws=11_000)


@pytest.mark.parametrize("kind", KINDS)
def test_is_exact_when_k_covers_the_possible_outcomes(kind):
    def program(logits):
        z = gd.sample("z", gd.Categorical(logits=logits), kind(k=50))
        gd.cost("cost", jnp.array([1.0, np.nan, 3.0, np.inf])[z])

    logits = np.array([0, -np.inf, np.log(3), -np.inf], np.float32)
    value, gradient = jax.jit(jax.value_and_grad(lambda t: gd.expectation(program)(t, key=KEY)))(logits)
    np.testing.assert_allclose([value, *gradient], [2.5, -0.375, 0, 0.375, 0], atol=1e-5)


@pytest.mark.parametrize(("k", "log_scale"), [(2, 0.0), (8, -3.0), (8, -140.0), (8, 25.0), (100, -8.0)])
def test_the_unordered_set_integrals(k, log_scale):
    log_p = log_scale - np.linspace(0, 2, k)

    def log_integral(*without):
        def log_integrand(t):
            return -t + np.log(-np.expm1(-t * np.exp(np.delete(log_p, np.array(without, int))))).sum()

        peak = max(log_integrand(1.0), log_integrand(float(k)))
        return peak + np.log(integrate.quad(lambda t: np.exp(log_integrand(t) - peak), 0, 40 + 4 * k, points=[1, k])[0])

    less_one, less_two = jax.jit(_compute_log_ratios)(log_p, 0.0)
    whole = log_integral()
    np.testing.assert_allclose(
        [less_one[1], less_two[0, 1]], [log_integral(1) - whole, log_integral(0, 1) - whole], atol=1e-4
    )
