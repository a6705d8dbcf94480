"""Certain and impossible outcomes, narrow dtypes and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.methods.catalog import list_applicable, list_applicable_names
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
INF = np.inf


def test_enumeration_keeps_both_derivatives_at_probs_of_zero_and_one():
    def program(p):
        z = gd.sample("z", gd.Bernoulli(probs=p), gd.Enumerate())
        gd.cost("cost", 3 * z[0] + 1 + 2 * z[0] * z[1] + z[2])

    def loss(p):
        return gd.expectation(program)(p, key=KEY)

    gradient, hessian = jax.jit(lambda p: (jax.grad(loss)(p), jax.hessian(loss)(p)))(np.array([0.0, 0.0, 1.0]))
    np.testing.assert_allclose(gradient, [3, 0, 1])
    np.testing.assert_allclose(hessian, [[0, 2, 0], [2, 0, 0], [0, 0, 0]])


def test_enumeration_over_its_limit_is_rejected_before_anything_is_built():
    with pytest.raises(gd.PlateError, match=r"2\^1000000 outcomes"):
        jax.eval_shape(lambda: gd.Enumerate().draw(KEY, gd.Bernoulli(logits=jnp.zeros(10**6))))
    assert len(jax.eval_shape(lambda: gd.Enumerate(8).draw(KEY, gd.Bernoulli(logits=jnp.zeros(3)))).values) == 8


@pytest.mark.parametrize(
    ("family", "logits", "mean", "gradient"),
    [(gd.Bernoulli, [INF, 0, -INF], 2, [0, 0.5, 0]), (gd.OneHot, [0, 0, -INF], 1.5, [-0.25, 0.25, 0])],
    ids=["Bernoulli", "OneHot"],
)
def test_infinite_logits_under_every_unbiased_estimator(family, logits, mean, gradient):
    logits = np.array(logits, np.float32)
    estimators = [e for e in list_applicable(family(logits=logits)) if e.unbiased]
    estimators += [gd.RELAX(jnp.mean), gd.Importance(family(logits=np.zeros(3)))]

    def program(logits, estimator):
        z = gd.sample("z", family(logits=logits), estimator)
        gd.cost("cost", z[0] + 2 * z[1] + jnp.where(z[2] == 1, np.nan, z[2]))

    def estimate(key):
        loss = jax.value_and_grad(gd.expectation(program, fit=False))
        return [(0.1 * value, gradient) for value, gradient in (loss(logits, e, key=key) for e in estimators)]

    assert_unbiased(estimate, [(0.1 * mean, gradient)] * len(estimators), draws=20_000)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
@pytest.mark.parametrize(
    "make",
    [lambda x: gd.Bernoulli(logits=x), lambda x: gd.Categorical(probs=x), lambda x: gd.OneHot(logits=x), gd.Normal],
)
def test_samples_keep_their_dtype_and_factors_are_at_least_float32(x64, dtype, make):
    x = jax.ShapeDtypeStruct((2, 2), dtype)
    like, site = jax.eval_shape(lambda x: (make(x).sample(KEY), make(x)), x)
    for estimator in list_applicable(make(np.full((2, 2), 0.5))):
        draws = jax.eval_shape(estimator.draw, KEY, site)
        assert (draws.values.dtype, draws.values.shape[estimator.plate is None :]) == (like.dtype, like.shape)
        factors = {factor.dtype for factor in (draws.weights, draws.scores) if factor is not None}
        assert factors <= {jnp.promote_types(dtype, jnp.float32)}, estimator


def test_antithetic_scores_are_the_log_density_of_mirrored_pairs():
    def scores(loc, scale):
        q = gd.Normal(loc, scale)
        draws = gd.Antithetic(4).draw(KEY, q)
        return jnp.stack([draws.scores, q.log_prob(draws.values).sum((1, 2))]), draws.values

    loc = np.arange(6, dtype=np.float32).reshape(2, 3)
    jacobians, values = jax.jit(jax.jacobian(scores, (0, 1), has_aux=True))(loc, np.array([0.5, 1, 2]))
    np.testing.assert_allclose(values[:2] + values[2:], [2 * loc] * 2, atol=1e-5)
    for actual, plain in jacobians:
        np.testing.assert_allclose(actual, plain, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.Score(k=0), "Score's k"),
        (lambda: gd.UnorderedSet(k=1), "at least 2.*Score, Importance"),
        (lambda: gd.Pathwise(k=2.0), "Pathwise's k"),
        (lambda: gd.Pathwise(plate=None), "plate must be a name"),
        (lambda: gd.Score(baseline=0.5), "gd.Learned"),
        (lambda: gd.Score(baseline=gd.LeaveOneOut), "baseline must be"),
        (lambda: gd.Learned(np.zeros(3)), "scalar"),
        (lambda: gd.Learned(0.0, weight=-1), "0 or more"),
        (lambda: gd.MovingAverage(1.0), "decay"),
        (lambda: gd.Enumerate(limit=0), "limit"),
        (lambda: gd.Antithetic(3), "even"),
        (lambda: gd.ARMS(1), "at least 2"),
        (lambda: gd.UnorderedSet(1), "at least 2"),
        (lambda: gd.Importance(4, gd.Normal()), "Expected a distribution"),
        (lambda: gd.GumbelSoftmax(-1.0), "positive"),
        (lambda: gd.GumbelSoftmax(0.5, 4), "True or False"),
        (lambda: gd.GumbelEntmax([1.0, 2.0]), "one number"),
        (lambda: gd.REBAR(temperature=0), "positive"),
        (lambda: gd.RELAX(3), "control must be"),
        (lambda: gd.RELAX(jnp.tanh).draw(KEY, gd.Bernoulli(logits=np.zeros(2))), "must be a scalar"),
        (lambda: gd.Importance(gd.Normal()).draw(KEY, gd.Normal(np.zeros(2))), "shape"),
        (lambda: gd.Importance(gd.Normal()).draw(KEY, gd.Bernoulli(logits=0.0)), "same values"),
        (lambda: gd.Importance(gd.Categorical(logits=np.zeros(3))).draw(KEY, gd.Bernoulli(logits=0.0)), "same values"),
        (lambda: gd.Importance(gd.Bernoulli(logits=[0, 0])).draw(KEY, gd.OneHot(logits=[0, 0])), "same values"),
        (lambda: gd.Importance(gd.Categorical(logits=[0, 0])).draw(KEY, gd.Categorical(logits=[0] * 3)), "same values"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(gd.GradiceError, match=message):
        jax.eval_shape(call)


def test_an_estimator_that_does_not_apply_names_those_that_do():
    names = ["Pathwise", "Score", "Antithetic", "MeasureValued", "Importance", "LAX"]
    assert list_applicable_names(gd.Normal()) == names
    with pytest.raises(gd.EstimatorError, match=f"'x'.*DisARM.*{', '.join(names)}"):
        gd.expectation(lambda t: gd.cost("cost", gd.sample("x", gd.Normal(t), gd.DisARM())))(0.0, key=KEY)
