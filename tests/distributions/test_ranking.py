"""`Ranking` against the product of its choices, one rank at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import value_and_grad
from tests.statistics import assert_unbiased

LOGITS = np.array([[0.5, -1.0, 1.5, 0.0], [-np.inf, 0.3, -np.inf, -0.4], [-np.inf] * 4])


def compute_probability(logits, ranking):
    left, result = list(range(len(logits))), 1.0
    for item in ranking:
        mass = np.exp(logits[left]).sum()
        result *= np.exp(logits[item]) / mass if mass else item == left[0]
        left.remove(item)
    return result


@pytest.mark.parametrize("size", [None, 2, 0])
def test_log_prob_and_mode_match_the_product_of_choices(size):
    q = gd.Ranking(logits=LOGITS, size=size)
    rankings = np.array(list(itertools.permutations(range(4), size)), int)
    exact = np.array([[compute_probability(row, ranking) for row in LOGITS] for ranking in rankings])
    log_prob, mode = jax.jit(lambda q: (jax.vmap(q.log_prob)(rankings), q.mode))(q)
    np.testing.assert_allclose(np.exp(log_prob), exact, rtol=1e-5)
    np.testing.assert_array_equal(mode, rankings[exact.argmax(0)])
    np.testing.assert_array_equal(q.outcomes, rankings)


def test_samples_have_the_stated_probabilities():
    q, rankings = gd.Ranking(logits=LOGITS[:2], size=3), np.array(list(itertools.permutations(range(4), 3)))
    exact = np.array([[compute_probability(row, ranking) for ranking in rankings] for row in LOGITS[:2]])
    assert_unbiased(lambda key: (q.sample(key)[:, None] == rankings).all(-1).astype(float), exact, draws=40_000)


def test_derivatives_are_correct_at_ties_and_zero_for_padding():
    def derivatives(logits):
        gradient = jax.grad(lambda x: gd.Ranking(logits=x).log_prob(np.array([2, 0, 1, 3])))
        return gradient(logits), jax.jacfwd(gradient)(logits)

    gradient, hessian = jax.jit(derivatives)(np.array([0, -np.inf, 0, -np.inf]))
    step = np.array([-1, 0, 1, 0])
    np.testing.assert_allclose(gradient, step / 2, atol=1e-6)
    np.testing.assert_allclose(hessian, -np.outer(step, step) / 4, atol=1e-6)


def test_anything_but_a_ranking_is_impossible_and_a_rare_one_is_not():
    values = np.array([[0, 0], [0, 3], [-1, 0], [0.5, 1], [2, 1]])
    result = jax.jit(gd.Ranking(logits=np.array([200.0, 0.0, -200.0]), size=2).log_prob)(values)
    np.testing.assert_allclose(result, [-np.inf] * 4 + [-600])


def test_an_infinite_logit_fails_a_runtime_check():
    def program(logits):
        gd.cost("c", gd.sample("z", gd.Ranking(logits=logits), gd.Score(k=1))[0])

    (loss, aux), _ = value_and_grad(program, jnp.array([0, jnp.inf]), has_aux=True)
    assert np.isnan(loss) and aux.faults["Site 'z': its logits hold +inf."]


def test_the_hessian_is_correct_where_all_logits_tie():
    def compute_expected(logits):
        return logits[0] + logits[1] - jax.nn.logsumexp(logits) - jax.nn.logsumexp(logits[1:])

    hessian = jax.jit(jax.hessian(lambda logits: gd.Ranking(logits=logits).log_prob(jnp.arange(3))))(jnp.zeros(3))
    np.testing.assert_allclose(hessian, jax.jit(jax.hessian(compute_expected))(jnp.zeros(3)), atol=1e-6)
