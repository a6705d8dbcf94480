"""`Subset` against sums over all its outcomes, and at sizes where those are out of reach."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import gradice as gd
from tests.helpers import KEY, value_and_grad
from tests.statistics import assert_unbiased

LOGITS = np.array([[0.5, -1.0, 2.0, 0.0, 0.3], [0.0, 0.0, -np.inf, 0.0, 1.0]])
OTHER = np.array([1.0, 0.2, -0.4, 0.0, -2.0])


def list_subsets(n, size):
    return np.array([np.isin(range(n), members) for members in itertools.combinations(range(n), size)], float)


def compute_log_probs(logits, size):
    weights = np.where(list_subsets(len(logits), size), logits, 0).sum(-1)
    return weights - logsumexp(weights)


def compute_log_normalizer(logits, size):
    table = np.append(0.0, np.full(size, -np.inf))
    for logit in logits:
        table[1:] = np.logaddexp(table[1:], table[:-1] + logit)
    return table[-1]


def test_every_method_matches_a_sum_over_the_subsets():
    outcomes = list_subsets(5, 2)

    @jax.jit
    def methods(logits):
        q = gd.Subset(logits=logits, size=2)
        return jax.vmap(q.log_prob)(outcomes), q.mean, q.entropy(), q.kl(gd.Subset(logits=OTHER, size=2)), q.mode

    log_p = np.stack([compute_log_probs(row, 2) for row in LOGITS], -1)
    p, finite = np.exp(log_p), np.nan_to_num(log_p, neginf=0)
    kl = (p * (finite - compute_log_probs(OTHER, 2)[:, None])).sum(0)
    exact = log_p, p.T @ outcomes, -(p * finite).sum(0), kl, outcomes[p.argmax(0)]
    for result, expected in zip(methods(LOGITS), exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=3e-6)
    np.testing.assert_array_equal(gd.Subset(logits=LOGITS, size=2).outcomes, outcomes)


def test_samples_have_the_stated_probabilities():
    q, outcomes = gd.Subset(logits=LOGITS, size=2), list_subsets(5, 2)
    exact = np.exp([compute_log_probs(row, 2) for row in LOGITS])
    assert_unbiased(lambda key: (q.sample(key)[:, None] == outcomes).all(-1).astype(float), exact, draws=40_000)


def test_the_derivatives_of_log_prob_are_minus_the_mean_and_the_covariance():
    logits, outcomes = LOGITS[1], list_subsets(5, 2)  # with ties, and a forbidden item
    p = np.exp(compute_log_probs(logits, 2))
    mean = p @ outcomes

    def derivatives(logits):
        gradient = jax.grad(lambda x: gd.Subset(logits=x, size=2).log_prob(outcomes[0]))
        return gradient(logits), jax.jacfwd(gradient)(logits)

    gradient, hessian = jax.jit(derivatives)(logits)
    np.testing.assert_allclose(gradient, outcomes[0] - mean, atol=1e-6)
    np.testing.assert_allclose(hessian, np.outer(mean, mean) - outcomes.T * p @ outcomes, atol=1e-6)


def test_50_of_2000_is_accurate_with_extreme_logits():
    rng = np.random.default_rng(0)
    few_high = np.where(np.arange(2000) % 70 == 0, 40.0, -40.0)
    masked = np.where(np.arange(2000) % 3 == 0, rng.normal(size=2000), -1e9)
    rows = np.stack([rng.choice([-40, 40], 2000), rng.uniform(-40, 40, 2000), few_high, np.full(2000, 1e4), masked])
    rows = rows.astype(np.float32)

    @jax.jit
    def methods(logits):
        z = gd.Subset(logits=logits, size=50).sample(KEY)
        log_prob, backward = jax.vjp(lambda x: gd.Subset(logits=x, size=50).log_prob(z), logits)
        return z, log_prob, backward(jnp.ones(5))[0], gd.Subset(logits=logits, size=50).mean

    z, log_prob, gradient, mean = map(np.asarray, methods(rows))
    assert (z.sum(-1) == 50).all()
    exact = [row @ picked - compute_log_normalizer(row, 50) for row, picked in zip(rows.astype(float), z, strict=True)]
    np.testing.assert_allclose(log_prob, exact, atol=1e-3)
    np.testing.assert_allclose(mean[3], 50 / 2000, rtol=1e-4)
    np.testing.assert_allclose(mean.sum(-1), 50, rtol=1e-5)
    np.testing.assert_allclose(gradient, z - mean, atol=1e-4)


@pytest.mark.parametrize(
    ("logits", "only"),
    [([1.0, -np.inf, 50.0], [0, 0, 0]), ([1.0, -90.0, 50.0], [1, 1, 1]), ([np.inf, 200.0, np.inf], [1, 0, 1])],
)
def test_a_single_possible_subset_is_certain(logits, only):
    @jax.jit
    def methods(logits):
        q = gd.Subset(logits=logits, size=sum(only))
        gradient = jax.grad(lambda x: gd.Subset(logits=x, size=sum(only)).log_prob(np.array(only)))(logits)
        return jnp.stack([q.sample(KEY), q.mean, q.mode]), jnp.append(gradient, q.entropy())

    values, zeros = methods(np.array(logits))
    np.testing.assert_array_equal(values, [only] * 3)
    np.testing.assert_allclose(zeros, 0, atol=1e-6)


def test_anything_but_a_subset_is_impossible():
    values = np.array([[1, 0, 0], [1, 1, 1], [1, 0.5, 0.5], [2, 0, 0], [np.nan, 1, 1]])
    result = jax.jit(gd.Subset(logits=np.zeros(3), size=2).log_prob)(values)
    np.testing.assert_array_equal(result, [-np.inf] * 4 + [np.nan])


def test_too_few_allowed_items_fail_a_runtime_check():
    def program(logits):
        gd.cost("c", gd.sample("z", gd.Subset(logits=logits, size=2), gd.Score(k=1))[0])

    (loss, aux), _ = value_and_grad(program, np.array([0, -np.inf, -np.inf]), has_aux=True)
    assert np.isnan(loss)
    (message,) = [message for message, happened in aux.faults.items() if happened]
    assert message.startswith("Site 'z': fewer of its logits")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gd.Subset(np.zeros(3), 2), "takes keywords"),
        (lambda: gd.Subset(logits=np.zeros(3)), "size must be a whole number"),
        (lambda: gd.Subset(logits=np.zeros(3), size=-1), "size must be a whole number"),
        (lambda: gd.Subset(logits=np.zeros(3), size=4), "only 3 items"),
        (lambda: gd.Subset(logits=0.0, size=1), "last axis"),
        (lambda: gd.Subset(logits=np.zeros(3), size=2).log_prob([0, 2]), "last axis of 3"),
        (lambda: gd.Subset(logits=np.zeros(3), size=2).kl(gd.Subset(logits=np.zeros(3), size=1)), "same subsets"),
    ],
)
def test_bad_arguments_are_rejected(make, message):
    with pytest.raises(gd.GradiceError, match=message):
        make()
