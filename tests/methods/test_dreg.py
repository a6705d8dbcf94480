"""`gd.sample_and_log_prob` and `gd.DReG`, on Gaussian models whose objectives are known by quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from jax.scipy.stats import norm

import gradice as gd
from tests.helpers import KEY, make_gradient_fn, sample_bernoulli, trace_loss, value_and_grad
from tests.optional import distrax
from tests.statistics import assert_unbiased

X = 1.5
THETA = np.float32([0.2, 0.9, -0.6, 0.3])


def log_joint(theta, a, b):
    """a → b → x. The last parameter belongs to the model and to q alike."""
    return norm.logpdf(a, theta[3]) + norm.logpdf(b, a) + norm.logpdf(X, b)


def second(theta, a):
    return theta[2] * a + theta[3], 0.8


def log_weight(theta, estimators=(gd.DReG, gd.DReG)):
    a, log_a = gd.sample_and_log_prob("a", gd.Normal(theta[0], theta[1]), estimators[0]())
    b, log_b = gd.sample_and_log_prob("b", gd.Normal(*second(theta, a)), estimators[1]())
    return log_joint(theta, a, b) - (log_a + log_b), a


def integrate_on_grid(theta):
    """The log-weight and a at Gauss–Hermite nodes for both noises, and the nodes' weights."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    u, v = (grid.ravel() for grid in np.meshgrid(nodes, nodes))
    a = theta[0] + theta[1] * u
    b = second(theta, a)[0] + 0.8 * v
    log_q = norm.logpdf(a, theta[0], theta[1]) + norm.logpdf(b, *second(theta, a))
    return log_joint(theta, a, b) - log_q, a, np.outer(weights, weights).ravel() / weights.sum() ** 2


def test_an_elbo_over_a_hierarchy_is_unbiased():
    def program(theta):
        with gd.plate("rows", np.float32([1, 3])) as scale:
            gd.cost("elbo", -log_weight(theta)[0], weight=scale)

    exact = jax.jit(jax.grad(lambda theta: -2 * integrate_on_grid(theta)[0] @ integrate_on_grid(theta)[2]))(THETA)
    assert_unbiased(make_gradient_fn(program, THETA), exact, draws=20_000)


@pytest.mark.parametrize("estimators", [(gd.DReG, gd.DReG), (gd.DReG, gd.Pathwise), (gd.Pathwise, gd.DReG)])
def test_a_bound_over_a_hierarchy_is_unbiased_beside_another_cost(estimators):
    def program(theta):
        with gd.plate("particles", 3, mask=np.array([True, False, True])):
            weight, a = log_weight(theta, estimators)
            gd.iwae("bound", weight, "particles")
            gd.cost("other", a**2)

    def exact(theta):
        logs, a, weights = integrate_on_grid(theta)
        return np.log(2) - weights @ jnp.logaddexp(logs[:, None], logs) @ weights + weights @ a**2

    assert_unbiased(make_gradient_fn(program, THETA), jax.jit(jax.grad(exact))(THETA))


def chain(phi, kind):
    """q(a) q(b | a) for a → b → x. With φ = (x/3, 1/2, x/2) it is the true posterior."""

    def hierarchy():
        a, log_a = gd.sample_and_log_prob("a", gd.Normal(phi[0], (2 / 3) ** 0.5), gd.DReG())
        b, log_b = gd.sample_and_log_prob("b", gd.Normal(phi[1] * a + phi[2], 0.5**0.5), gd.DReG())
        return log_joint(np.zeros(4), a, b) - log_a - log_b

    def step(carry, first):
        loc = jnp.where(first, phi[0], phi[1] * carry[0] + phi[2])
        z, log_q = gd.sample_and_log_prob("z", gd.Normal(loc, jnp.where(first, 2 / 3, 0.5) ** 0.5), gd.DReG())
        return (z, carry[1] + log_q - norm.logpdf(z, carry[0])), None

    if kind == "scan":
        (last, ratio), _ = gd.scan(step, (0.0, 0.0), jnp.array([True, False]))
        gd.cost("elbo", ratio - norm.logpdf(X, last))
    elif kind == "branch":
        with gd.plate("rows", 2) as row:
            gd.cond(row, lambda: gd.cost("elbo", -2 * hierarchy()), lambda: None)
    else:
        with gd.plate("particles", 3):
            gd.iwae("bound", hierarchy(), "particles")


@pytest.mark.parametrize("kind", ["scan", "branch", "bound"])
def test_at_the_true_posterior_every_sample_gives_a_gradient_of_zero(kind):
    value, gradient = value_and_grad(lambda phi: chain(phi, kind), np.float32([X / 3, 0.5, X / 2]))
    np.testing.assert_allclose([value, *gradient], [-norm.logpdf(X, 0, 3**0.5), 0, 0, 0], atol=1e-5)


SQUASHED = {
    "NumPyro": lambda loc: npd.TransformedDistribution(npd.Normal(4 * loc, 8.0), npd.transforms.SigmoidTransform()),
    "Distrax": lambda loc: distrax.Transformed(distrax.Normal(loc, 2.0), distrax.Tanh()),
}


@pytest.mark.parametrize("library", SQUASHED)
def test_a_squashed_normal_stays_finite_when_its_sample_saturates(library):
    def program(loc):
        gd.cost("log q", gd.sample_and_log_prob("z", SQUASHED[library](loc))[1])

    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    gradient = (2 if library == "Distrax" else 4) * np.tanh((3 + 2 * nodes) * (1 if library == "Distrax" else 2))
    assert_unbiased(make_gradient_fn(program, 3.0), gradient @ weights / weights.sum(), draws=5000)


@pytest.mark.parametrize("estimator", [gd.Enumerate(), gd.Score()])
def test_the_log_probability_is_summed_over_the_site_for_any_estimator(estimator):
    def program(logits):
        gd.cost("log q", gd.sample_and_log_prob("z", gd.Bernoulli(logits=logits), estimator)[1])

    logits = np.float32([0.7, -1])
    assert_unbiased(
        make_gradient_fn(program, logits), logits * np.exp(logits) / (1 + np.exp(logits)) ** 2, draws=20_000
    )


def sample_with_log_prob(loc):
    return gd.sample_and_log_prob("z", gd.Normal(loc, 1.0), gd.DReG())


def make_bound_program(log_weight, draw_first=False):
    def program(loc):
        first = sample_with_log_prob(loc) if draw_first else None
        with gd.plate("particles", 2):
            gd.iwae("bound", log_weight(*(first or sample_with_log_prob(loc))), "particles")

    return program


def switched(loc):
    z, log_q = sample_with_log_prob(loc)
    gd.cost("c", log_q, weight=z)


def mixture_prior(z, inside=0.0):
    with gd.marginalize("prior"):
        gd.cost("fit", inside + (z - sample_bernoulli("component", 0.0)) ** 2 / 2)


def test_an_elbo_may_have_a_marginalized_prior():
    def program(loc):
        z, log_q = sample_with_log_prob(loc)
        mixture_prior(z)
        gd.cost("log q", log_q)

    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    gradient = nodes + 2 - 1 / (1 + np.exp(-(nodes + 1.5)))
    assert_unbiased(make_gradient_fn(program, 2.0), gradient @ weights / weights.sum(), draws=2000)


REJECTED = {
    "inside gd.marginalize": lambda loc: mixture_prior(*sample_with_log_prob(loc)),
    "gd.sample_and_log_prob": lambda loc: gd.cost("c", gd.sample("z", gd.Normal(loc, 1.0), gd.DReG())),
    "through a `max`": lambda loc: gd.cost("free bits", jnp.maximum(sample_with_log_prob(loc)[1], -1)),
    "through a `mul`": lambda loc: gd.cost("c", jnp.multiply(*sample_with_log_prob(loc))),
    "through a `exp`": make_bound_program(lambda z, log_q: jnp.exp(log_q)),
    "above site 'later'": lambda loc: gd.cost("c", sample_bernoulli("later", sample_with_log_prob(loc)[0])),
    "weigh or switch": switched,
    "subtract its log-probability once": make_bound_program(lambda z, log_q: z - 0.5 * log_q),
    "only on its own sample": make_bound_program(lambda z, log_q: z - log_q, draw_first=True),
    "to depend only on its own sample": make_bound_program(lambda z, log_q: gd.average(z, "particles") - log_q),
}


@pytest.mark.parametrize("message", REJECTED)
def test_other_costs_are_rejected(message):
    with pytest.raises(gd.EstimatorError, match=message):
        trace_loss(REJECTED[message], 0.3)


def test_it_is_first_order_and_other_estimators_may_replace_it():
    def program(loc):
        z, log_q = sample_with_log_prob(loc)
        gd.cost("c", log_q + z**2)
        return z, log_q

    with pytest.raises(gd.EstimatorError, match="order 1"):
        trace_loss(program, 0.3, derive=jax.hessian)
    assert jax.hessian(gd.expectation(program, estimators={"z": gd.Pathwise()}))(0.3, key=KEY) == pytest.approx(2)
    assert gd.run(program, values={"z": 1.0})(0.0)[1] == pytest.approx(float(norm.logpdf(1.0)))


def test_compare_tries_it_where_a_site_has_its_log_probability(monkeypatch):
    def program(loc):
        z, log_q = gd.sample_and_log_prob("z", gd.Normal(loc, 1.0))
        gd.cost("elbo", log_q + z**2 / 2)

    monkeypatch.setattr("gradice.diagnostics.compare.list_applicable", lambda _: [])
    rows = {type(row.estimator): row for row in gd.compare(program, 0.5, key=KEY, draws=200)}
    assert rows[gd.DReG].variance < 1e-10 < rows[gd.Pathwise].variance
