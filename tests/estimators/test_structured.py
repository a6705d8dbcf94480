"""Each estimator on `Subset`, `Ranking` and `Argmax`: it matches an exact gradient, or it rejects the site."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import gradice as gd
from gradice.distributions.structured.argmax import NoisyScores
from gradice.methods.catalog import list_applicable, list_applicable_names
from tests.distributions.test_ranking import compute_probability
from tests.distributions.test_subset import compute_log_probs, list_subsets
from tests.helpers import KEY, make_gradient_fn, trace_loss, value_and_grad
from tests.statistics import assert_unbiased

LOGITS = np.array([0.5, -0.7, 1.0, 0.0, -np.inf, 0.3])
WEIGHTS = np.array([1.0, -0.8, 0.4, 1.5, 2.0, -0.3])
ROWS = np.array([0.5, -1.0])


def compute_nonlinear_cost(z):
    return jnp.sin(z @ WEIGHTS[: len(z)]) + (z[0] > z[1])


def make_subset(logits):
    return gd.Subset(logits=logits, size=3)


def make_ranking(logits):
    return gd.Ranking(logits=logits[2:], size=2)


def make_argmax(scores):
    return gd.Argmax(lambda x: jax.nn.one_hot(jnp.argmax(x), 3), scores[np.array([0, 1, 4])], 0.8)


def compute_expected_cost(family, logits):
    if family is make_subset:
        outcomes, probs = list_subsets(6, 3), np.exp(compute_log_probs(logits, 3))
    elif family is make_ranking:
        outcomes = np.array(list(itertools.permutations(range(4), 2)))
        probs = [compute_probability(logits[2:], outcome) for outcome in outcomes]
    else:
        first = norm.cdf((logits[0] - logits[1]) / (0.8 * np.sqrt(2)))
        outcomes, probs = np.eye(3)[:2], [first, 1 - first]
    return probs @ (np.sin(outcomes @ WEIGHTS[: outcomes.shape[1]]) + (outcomes[:, 0] > outcomes[:, 1]))


def compute_finite_differences(function, x):
    return np.array([(function(x + step) - function(x - step)) / 2e-5 for step in 1e-5 * np.eye(len(x))])


def make_program(family, estimator, cost=compute_nonlinear_cost):
    return lambda logits: gd.cost("c", cost(gd.sample("z", family(logits), estimator)))


def test_each_family_takes_these_estimators_and_no_others():
    finite = {"Score", "Enumerate", "UnorderedSet", "WithoutReplacement", "SumAndSample", "MeasureValued", "Importance"}
    assert set(list_applicable_names(make_ranking(LOGITS))) == finite
    assert set(list_applicable_names(make_subset(LOGITS))) == finite | {"Flip", "StraightThrough"}
    noisy = NoisyScores(jnp.sign, jnp.zeros(3), jnp.ones(()))
    assert set(list_applicable_names(noisy)) == {"Score", "Antithetic", "MeasureValued", "IMLE"}


def mark_slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "estimator", "draws"),
    [
        (make_subset, gd.Enumerate(), 1),
        (make_subset, gd.Score(k=2), 40_000),
        (make_ranking, gd.Enumerate(), 1),
        (make_argmax, gd.Score(), 40_000),
        mark_slow(make_ranking, gd.Score(), 20_000),
        mark_slow(make_subset, gd.Flip(), 40_000),
        mark_slow(make_subset, gd.MeasureValued(), 1),  # exact, for one variable
        mark_slow(make_ranking, gd.Importance(make_ranking(np.zeros(6)), k=8), 10_000),
        mark_slow(make_argmax, gd.Antithetic(), 20_000),
        mark_slow(make_argmax, gd.MeasureValued(), 20_000),
    ],
    ids=lambda x: getattr(x, "__name__", type(x).__name__),
)
def test_the_gradient_is_unbiased(family, estimator, draws):
    exact = compute_finite_differences(lambda x: compute_expected_cost(family, x), LOGITS)
    assert_unbiased(make_gradient_fn(make_program(family, estimator), LOGITS), exact, draws=draws)


def test_the_rates_of_the_swaps_give_the_exact_gradient_and_are_reversible():
    outcomes, logits = list_subsets(6, 3), np.stack([LOGITS, WEIGHTS])
    costs = np.random.default_rng(0).normal(size=2**6)

    def cost(z):  # of the second member of the batch, and with no structure at all
        return jnp.asarray(costs)[(z[1] @ 2.0 ** np.arange(6)).astype(int)]

    def at(z):
        def total(logits):
            swaps = gd.Flip().neighbours(make_subset(logits), jnp.stack([outcomes[0], z]))
            others = jax.vmap(swaps.at)(jnp.eye(18, dtype=bool))
            changes = jax.vmap(cost)(others) - cost(swaps.value)
            return jnp.sum(swaps.rates * changes * swaps.directions), (swaps.rates[9:], others[9:, 1])

        return jax.grad(total, has_aux=True)(logits)

    gradients, (rates, others) = jax.jit(jax.vmap(at))(outcomes)
    p, f = np.exp(compute_log_probs(WEIGHTS, 3)), costs[(outcomes @ 2 ** np.arange(6)).astype(int)]
    np.testing.assert_allclose(p @ np.asarray(gradients[:, 1]), (p * f) @ (outcomes - p @ outcomes), atol=1e-6)
    flows = np.einsum("a,as,asb->ab", p, rates, (np.asarray(others)[:, :, None] == outcomes).all(-1))
    np.testing.assert_allclose(flows, flows.T, atol=1e-7)


@pytest.mark.parametrize("size", [0, 2])
def test_flip_gives_no_gradient_where_there_is_no_swap(size):
    program = make_program(lambda logits: gd.Subset(logits=logits, size=size), gd.Flip(), jnp.sum)
    value, gradient = value_and_grad(program, ROWS)
    assert value == size and not gradient.any()


def test_straight_through_is_exact_for_a_linear_cost():
    _, gradient = value_and_grad(make_program(make_subset, gd.StraightThrough(), lambda z: z @ WEIGHTS), LOGITS)
    exact = compute_finite_differences(lambda x: np.exp(compute_log_probs(x, 3)) @ list_subsets(6, 3) @ WEIGHTS, LOGITS)
    np.testing.assert_allclose(gradient, exact, atol=1e-6)


@pytest.mark.slow
def test_observe_marginalize_and_posterior():
    def program(logits):
        with gd.marginalize("m"):
            z = gd.sample("z", gd.Subset(logits=logits, size=2))
            gd.observe("order", gd.Ranking(logits=2 * z, size=2), np.array([3, 1]))

    logits, outcomes = WEIGHTS[:4], list_subsets(4, 2)
    joint = np.exp(compute_log_probs(logits, 2)) * [compute_probability(2 * z, [3, 1]) for z in outcomes]
    np.testing.assert_allclose(gd.expectation(program)(logits, key=KEY), -np.log(joint.sum()), rtol=1e-5)
    np.testing.assert_allclose(gd.posterior(program)(logits).marginals["z"], joint / joint.sum(), rtol=1e-5)


def test_sample_and_log_prob_gives_minus_the_entropy():
    def program(logits):
        gd.cost("c", gd.sample_and_log_prob("z", make_subset(logits), gd.Enumerate())[1])

    log_p = compute_log_probs(WEIGHTS, 3)
    np.testing.assert_allclose(gd.expectation(program)(WEIGHTS, key=KEY), np.exp(log_p) @ log_p, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "estimator", "error", "message"),
    [
        (lambda x: gd.Subset(logits=jnp.tile(x, 300), size=50), gd.Enumerate(), gd.PlateError, "too many outcomes"),
        (lambda x: gd.Ranking(logits=jnp.tile(x, 5)), gd.UnorderedSet(), gd.EstimatorError, "does not support Ranking"),
        (make_subset, gd.Importance(gd.Subset(logits=np.zeros(6), size=2)), gd.EstimatorError, "cannot weigh"),
        (lambda x: gd.OneHot(logits=x), gd.Importance(make_subset(np.zeros(6))), gd.EstimatorError, "cannot weigh"),
        (make_argmax, gd.Importance(gd.Normal(np.zeros(3))), gd.EstimatorError, "does not support Argmax"),
        (make_argmax, gd.Pathwise(), gd.EstimatorError, "does not support Argmax"),
        (make_subset, gd.IMLE(), gd.EstimatorError, "does not support Subset"),
    ],
)
def test_unsupported_uses_are_rejected(family, estimator, error, message):
    with pytest.raises(error, match=message):
        trace_loss(make_program(family, estimator, jnp.sum), LOGITS)


@pytest.mark.parametrize("family", [make_subset, make_ranking, make_argmax])
def test_each_pairing_traces_under_the_strict_flags(family):
    estimators = [
        e for e in list_applicable(family(LOGITS)) if isinstance(e, gd.Score | gd.Enumerate | gd.Flip | gd.IMLE)
    ]
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        logits = jax.ShapeDtypeStruct((6,), jnp.bfloat16)
        assert jax.eval_shape(lambda x: family(x).sample(KEY, (4, 2)), logits).shape[:2] == (4, 2)
        for estimator in estimators:
            program = make_program(family, estimator, lambda z: z[0])
            assert jax.eval_shape(lambda x: make_gradient_fn(program, x)(KEY), logits) == logits  # noqa: B023
        if family is make_subset:
            other = gd.Subset(logits=jnp.zeros((2, 6)), size=3)
            results = jax.eval_shape(lambda x: (make_subset(x).kl(other), make_subset(x).log_prob(other.mode)), logits)
            assert [result.shape for result in results] == [(2,), (2,)]
