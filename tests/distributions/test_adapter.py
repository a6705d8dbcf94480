import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from scipy import special, stats

import gradice as gd
from gradice.distributions.adapter import as_distribution
from tests.optional import distrax
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
TRIL = np.array([[1.0, 0.0], [0.5, 1.0]], np.float32)
PAIR = np.array([1.0, 2.0], np.float32)

# For each: θ -> the distribution, the cost of a sample, and θ -> its expectation.
CONTINUOUS = {
    "numpyro": [
        (lambda t: npd.Gamma(t, 2.0), lambda x: x, lambda t: t / 2),
        (lambda t: npd.Beta(t, 1.5), lambda x: 4 * x, lambda t: 4 * t / (t + 1.5)),
        (lambda t: npd.Dirichlet(jnp.array([t, 1.0, 1.5])), lambda x: 4 * x[0], lambda t: 4 * t / (t + 2.5)),
        (lambda t: npd.MultivariateNormal(t * PAIR, scale_tril=t * TRIL), lambda x: x.prod() / 10, lambda t: t**2 / 4),
        (
            lambda t: npd.TransformedDistribution(npd.Normal(t / 2, 0.5), npd.transforms.ExpTransform()),
            lambda x: x / 2,
            lambda t: jnp.exp(t / 2 + 0.125) / 2,
        ),
    ],
    "distrax": [
        (lambda t: distrax.Gamma(t, 2.0), lambda x: x, lambda t: t / 2),
        (lambda t: distrax.Beta(t, 1.5), lambda x: 4 * x, lambda t: 4 * t / (t + 1.5)),
        (lambda t: distrax.Dirichlet(jnp.array([t, 1.0, 1.5])), lambda x: 4 * x[0], lambda t: 4 * t / (t + 2.5)),
        (lambda t: distrax.MultivariateNormalTri(t * PAIR, t * TRIL), lambda x: x.prod() / 10, lambda t: t**2 / 4),
        (
            lambda t: distrax.Transformed(distrax.Normal(0.0, 1.0), distrax.ScalarAffine(shift=t, scale=t)),
            lambda x: x**2 / 8,
            lambda t: t**2 / 4,
        ),
    ],
}


def check_gradient(cases, estimators, theta, draws):
    def program(thetas):
        for i, (make, cost, _) in enumerate(cases):
            with gd.scope(str(i)):
                gd.cost("cost", cost(gd.sample("x", make(thetas[i]), estimators[i])))

    thetas = np.full(len(cases), theta, np.float32)
    exact = jax.jit(jax.grad(lambda thetas: sum(case[2](thetas[i]) for i, case in enumerate(cases))))(thetas)
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(thetas, key=key), exact, draws=draws)


@pytest.mark.parametrize("library", CONTINUOUS)
@pytest.mark.parametrize(("kind", "k"), [(gd.Pathwise, 1), (gd.Score, 4)])
def test_continuous_families(library, kind, k):
    # The Gaussian cases are the noisier, and far cheaper to sample.
    check_gradient(CONTINUOUS[library], [kind(k)] * 3 + [kind(32 * k, plate="many")] * 2, 1.5, draws=2_000)


FINITE = [
    (lambda t: npd.Bernoulli(logits=t), lambda x: 4 * x, lambda t: 4 * jax.nn.sigmoid(t)),
    (lambda t: npd.Bernoulli(logits=t).expand([2]).to_event(1), jnp.prod, lambda t: jax.nn.sigmoid(t) ** 2),
    (lambda t: npd.Binomial(4, logits=t), lambda x: x, lambda t: 4 * jax.nn.sigmoid(t)),
    (lambda t: npd.Binomial(2, logits=t).expand([2]), jnp.sum, lambda t: 4 * jax.nn.sigmoid(t)),
    (lambda t: npd.Binomial(3, probs=0.5 + t / 4), lambda x: x, lambda t: 3 * (0.5 + t / 4)),
    (lambda t: npd.Categorical(logits=t * PAIR).expand([2]), jnp.sum, lambda t: 2 * jax.nn.sigmoid(t)),
    (lambda t: distrax.Bernoulli(logits=t), lambda x: 4 * x, lambda t: 4 * jax.nn.sigmoid(t)),
    (lambda t: distrax.Categorical(probs=jnp.array([0.5 - t, 0.5 + t])), lambda x: x, lambda t: 0.5 + t),
    (lambda t: distrax.OneHotCategorical(logits=t * PAIR), lambda x: x[1], jax.nn.sigmoid),
]


@pytest.mark.parametrize("cases", [FINITE[:6], FINITE[6:]], ids=["numpyro", "distrax"])
def test_finite_families_are_enumerated_exactly_at_logit_zero(cases):
    check_gradient(cases, [gd.Enumerate()] * len(cases), 0.0, draws=2)


def test_a_bernoulli_inside_another_distribution_is_correct_at_logit_zero():
    inflated = (
        lambda t: npd.ZeroInflatedDistribution(npd.Bernoulli(logits=t), gate=0.5),
        lambda x: 8 * x,
        FINITE[0][2],
    )
    parts = npd.Categorical(logits=np.zeros(2))
    mixed = (lambda t: npd.MixtureSameFamily(parts, npd.Bernoulli(logits=t * jnp.ones(2))), *FINITE[0][1:])
    check_gradient([inflated, mixed], [gd.Enumerate(), gd.Score(k=1)], 0.0, draws=20_000)


def test_a_subclass_is_correct_at_logit_zero_and_keeps_its_own_log_prob():
    class Count(npd.BinomialLogits):
        pass

    class Flipped(npd.BernoulliLogits):
        def sample(self, key, sample_shape=()):
            return 1 - super().sample(key, sample_shape)

        def log_prob(self, value):
            return super().log_prob(1 - value)

    cases = [(lambda t: Count(t, 4), *FINITE[2][1:]), (Flipped, lambda x: x, lambda t: jax.nn.sigmoid(-t))]
    check_gradient(cases, [gd.Enumerate()] * 2, 0.0, draws=2)


def test_a_binomial_may_be_certain():
    def program(t, logit):
        gd.cost("c", t * gd.sample("x", npd.Binomial(3, logits=t + logit), gd.Enumerate()) ** 2)

    loss = jax.value_and_grad(gd.expectation(program))
    np.testing.assert_allclose([loss(1.0, np.inf, key=KEY), loss(1.0, -np.inf, key=KEY)], [[9, 9], [0, 0]], rtol=1e-5)


def test_a_proposal_may_be_of_another_family_or_have_more_outcomes():
    poisson = (lambda t: npd.Poisson(1 + t), lambda x: 2 * x, lambda t: 2 + 2 * t)
    proposals = [npd.Geometric(0.3), npd.Binomial(6, probs=0.5), npd.Poisson(2.0)]
    check_gradient([poisson, FINITE[2], FINITE[2]], list(map(gd.Importance, proposals)), 0.0, draws=10_000)


def test_a_proposal_may_have_closures():
    def program(t):
        gd.cost("c", gd.sample("x", gd.Normal(t * PAIR), gd.Importance(CLOSURES[0][0](t), k=8)).sum())

    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(1.5, key=key), 3.0, draws=20_000)


def make_scaled(t):
    return distrax.Transformed(distrax.Normal(1.0, 1.0), distrax.Lambda(lambda x: t * x, lambda y: y / t))


CLOSURES = [
    (lambda t: distrax.MultivariateNormalDiag(t * PAIR, t * jnp.ones(2)), lambda x: x.prod() / 8, lambda t: t**2 / 4),
    (lambda t: distrax.MultivariateNormalDiagPlusLowRank(t * PAIR, PAIR, t * TRIL / 4), jnp.mean, lambda t: 1.5 * t),
    (make_scaled, lambda x: x, lambda t: t),
]


@pytest.mark.parametrize("estimator", [gd.Pathwise(k=8), gd.Score(k=8)], ids=repr)
def test_parameters_in_closures(estimator):
    check_gradient(CLOSURES, [estimator] * len(CLOSURES), 1.5, draws=10_000)


def test_a_distribution_with_closures_keeps_its_methods():
    def program(t):
        return gd.sample("x", CLOSURES[0][0](t))

    np.testing.assert_array_equal(gd.run(program, greedy=True)(2.0, key=KEY), 2 * PAIR)
    distribution = gd.trace(lambda t: gd.cost("c", program(t).sum()))(2.0, key=KEY)["x"].distribution
    np.testing.assert_array_equal(distribution.mean, 2 * PAIR)
    x = distribution.sample(KEY, (3, 4))
    np.testing.assert_allclose(distribution.log_prob(x), stats.norm(2 * PAIR, 2).logpdf(x).sum(-1), rtol=1e-5)


def test_atoms_that_move_are_pathwise():
    normal = jax.scipy.stats.norm
    clipped = (
        lambda t: distrax.ClippedNormal(0.0, 1.0, -50.0, t),
        lambda x: 4 * x,
        lambda t: 4 * (t * normal.sf(t) - normal.pdf(t)),
    )
    check_gradient([(distrax.Deterministic, lambda x: x, lambda t: t), clipped], [None] * 2, 0.7, draws=40_000)


@pytest.mark.parametrize("library", [npd, distrax], ids=["numpyro", "distrax"])
def test_kl_is_the_librarys_own(library):
    divergence = gd.kl_divergence(gd.Context(), q=library.Gamma(1.0, 2.0), prior=library.Gamma(1.0, 1.0))
    assert divergence == pytest.approx(np.log(2) - 0.5, rel=1e-5)
    with pytest.raises(gd.GradiceError, match=r"does not define kl for a .*Poisson"):
        as_distribution(library.Gamma(1.0, 2.0)).kl(as_distribution(npd.Poisson(1.0)))


def test_discrete_families_get_a_score_by_default():
    poisson = (lambda t: npd.Poisson(1 + t), lambda x: x, lambda t: 1 + t)
    check_gradient([FINITE[0], FINITE[2], FINITE[6], poisson], [None] * 4, 0.0, draws=10_000)


def test_the_log_probability_of_a_binomial_is_normalized():
    binomial = as_distribution(npd.Binomial(5, logits=0.4))
    p, k = special.expit(0.4), np.arange(6)
    np.testing.assert_allclose(jnp.exp(binomial.log_prob(k)), special.comb(5, k) * p**k * (1 - p) ** (5 - k), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "actual"),
    [
        (lambda: npd.Bernoulli(probs=0.3), gd.Bernoulli),
        (lambda: npd.Normal(0.0, 1.0).expand([3]), gd.Normal),
        (lambda: distrax.Independent(distrax.Normal(PAIR, PAIR), 1), gd.Normal),
        (lambda: distrax.Softmax(PAIR, temperature=2.0), gd.Categorical),
    ],
)
def test_native_families_are_converted(make, actual):
    assert type(as_distribution(make())) is actual


@pytest.mark.parametrize(
    ("make", "estimator", "message"),
    [
        (lambda t: npd.Poisson(t), gd.Pathwise(), "Poisson.*Score"),
        (lambda t: npd.Poisson(t), gd.Enumerate(), "Poisson.*Score"),
        (lambda t: npd.Poisson(t), gd.Importance(gd.Normal()), "same values"),
        (lambda t: npd.Binomial(np.array([1, 2]), probs=t), gd.Enumerate(), "Binomial.*Score"),
        (lambda t: distrax.Multinomial(3, logits=t * PAIR), gd.Pathwise(), "Multinomial.*Score"),
        (lambda t: npd.Uniform(0.0, t), gd.Score(), "end of the support"),
        (lambda t: distrax.Uniform(0.0, t), gd.Score(), "end of the support"),
        (lambda t: distrax.CategoricalUniform(high=t, low=0.0, logits=PAIR), None, "end of the support"),
        (lambda t: distrax.ClippedNormal(0.0, 1.0, -9.0, t), gd.Score(), "end of the support"),
        (lambda t: distrax.Deterministic(t), gd.Score(), "end of the support"),
        (
            lambda t: distrax.MixtureSameFamily(distrax.Categorical(PAIR), distrax.Uniform(0.0, t * PAIR)),
            None,
            "end of the support",
        ),
        (lambda t: npd.Delta(t), gd.Score(), "end of the support"),
        (lambda t: distrax.Joint({"a": distrax.Normal(t, 1.0)}), None, "a site of its own"),
        (lambda t: npd.Normal(t).mask(False), None, "masked"),
        (
            lambda t: npd.TransformedDistribution(npd.Normal(t).mask(False), npd.transforms.ExpTransform()),
            None,
            "masked",
        ),
        (lambda t: t, None, "Expected a distribution"),
        (lambda t: gd.Normal, None, "the class Normal itself"),
    ],
)
def test_biased_uses_are_rejected(make, estimator, message):
    loss = gd.expectation(lambda t: gd.cost("cost", 1.0 * gd.sample("x", make(t), estimator).sum()))
    with pytest.raises(gd.GradiceError, match=message):
        jax.eval_shape(jax.grad(lambda t: loss(t, key=KEY)), 0.5)


def test_a_fixed_support_allows_a_score():
    def program(t):
        gd.cost("cost", t[0] * gd.sample("x", npd.Uniform(0.0, 2.0), gd.Score()))
        # This cost depends on its parameter only through the score.
        gd.cost("moved", 3 * gd.sample("y", npd.TruncatedNormal(t[1], 1.0, low=0.0, high=2.0), gd.Score()))

    variance = stats.truncnorm(-0.5, 1.5, loc=0.5).var()  # the derivative of the mean by loc
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(np.float32([0.5, 0.5]), key=key), [1.0, 3 * variance], draws=10_000)
