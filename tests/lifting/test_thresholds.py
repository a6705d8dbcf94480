"""Discontinuities in continuous samples, against exact derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy.stats import norm

import gradice as gd
from tests.helpers import KEY
from tests.lifting.assertions import assert_gradient, assert_rejected, list_sites

WEIGHTS = np.array([0.5, -1.0, 2.0], np.float32)


def sample_plainly(loc, key):
    return loc + random.normal(key, jnp.shape(loc))


def sample_site(loc, key):
    return gd.sample("x", gd.Normal(loc, 1.0))


with_both_spellings = pytest.mark.parametrize("sample", [sample_plainly, sample_site])


def differentiate_by_quadrature(cost, theta):
    """d/dθ of E[cost(x, θ)] for x ~ Normal(θ, 1), by central differences on a fine grid of x."""
    x = np.linspace(-9, 9, 1_800_001)

    def average(theta):
        return np.average(cost(x, theta, np), weights=np.exp(-((x - theta) ** 2) / 2))

    return (average(theta + 0.01) - average(theta - 0.01)) / 0.02


# Functions of x ~ Normal(θ, 1), θ, and NumPy or its JAX counterpart.
COSTS = {
    "added": lambda x, t, np: x + (x > 0),
    "tiny": lambda x, t, np: 1e9 * np.tanh(1e-9 * (x > 0)),
    "where": lambda x, t, np: np.where(x > 0, x + 1, x),
    "learned threshold": lambda x, t, np: x * (x > 3 * t),
    "two thresholds": lambda x, t, np: x * ((x > -t) & (x < 4 * t)),
    "absolute value": lambda x, t, np: np.exp(x / 4) * (np.abs(x - 1) < 2 * t),
    "monotone function": lambda x, t, np: x**2 * (np.exp(-t * x) > 0.8),
    "maximum": lambda x, t, np: 1.0 * (np.maximum(x, 0) < 3 * t),
    "floor": lambda x, t, np: x + np.floor(x * (1 + t)),
    "round": lambda x, t, np: np.round(x) ** 2,
    "remainder": lambda x, t, np: x % 3 + x,
    "sign": lambda x, t, np: np.sign(x + t) * (x + 2),
    "digitize": lambda x, t, np: x + np.digitize(x, t * np.array([-2.0, -1.0, 0.5])) ** 2,
    "not monotone": lambda x, t, np: x + 3 * (np.sin(x) > 0.5),
}


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        *((name, sample_plainly) for name in COSTS),
        *((name, sample_site) for name in ("where", "floor", "not monotone")),
    ],
)
def test_a_discontinuity_in_a_normal_sample(name, sample):
    cost = COSTS[name]
    assert_gradient(lambda t, key: cost(sample(t, key), t, jnp), 0.5, differentiate_by_quadrature(cost, 0.5))


@pytest.mark.parametrize("estimator", [None, gd.Score(), gd.Score(k=8)], ids=repr)
def test_a_learned_threshold_under_score(estimator):
    def program(theta, key):
        x = gd.sample("x", gd.Normal(0.0, 1.0), estimator)
        gd.cost("c", x * (x > theta))

    assert_gradient(program, 0.5, -0.5 * norm.pdf(0.5))


def test_a_scale_that_depends_on_an_earlier_threshold():
    def program(theta, key):
        is_above = gd.sample("x", gd.Normal(0.0, 1.0)) > theta
        gd.cost("c", gd.sample("y", gd.Normal(0.0, jnp.exp(theta * is_above))) > 1)

    assert_gradient(
        program, 0.5, lambda t: norm.sf(t) * norm.sf(jnp.exp(-t)) + norm.cdf(t) * norm.sf(1.0), draws=400_000
    )


def test_noise_that_is_also_used_beside_its_affine_map():
    def simulate(theta, key):
        noise = random.normal(key)
        return noise * (theta + noise > 0)

    assert_gradient(simulate, 0.0, 0.0)
    assert_gradient(simulate, 0.7, norm.pdf)


def test_two_thresholds_on_correlated_samples():
    def simulate(theta, key):
        first, second = random.normal(key, (2,))
        return 1.0 * ((first > theta) & (0.8 * first + 0.6 * second > 0))

    assert_gradient(simulate, 0.0, -norm.pdf(0.0) / 2)


@with_both_spellings
def test_a_vector_is_split_entry_by_entry(sample):
    def simulate(theta, key):
        x = sample(theta * WEIGHTS, key)
        return (x * (x > theta)).sum()

    def average(theta):
        loc = theta * WEIGHTS
        return (loc * norm.sf(theta - loc) + norm.pdf(theta - loc)).sum()

    assert_gradient(simulate, 0.4, average)


@with_both_spellings
@pytest.mark.parametrize("contract", [jnp.dot, lambda a, b: (a * b).sum()], ids=["dot", "sum"])
def test_a_learned_linear_map_of_normal_noise(contract, sample):
    def simulate(weights, key):
        x = sample(jnp.ones(3), key)
        return (1 + x[0]) * (contract(weights, x) > 1)

    def average(weights):
        length = jnp.linalg.norm(weights)
        root = (1 - weights.sum()) / length
        return 2 * norm.sf(root) + weights[0] / length * norm.pdf(root)

    assert_gradient(simulate, WEIGHTS, average)


def test_a_linear_map_of_each_row():
    def simulate(weights, key):
        return (random.normal(key, (5, 3)) @ weights > 1).mean()

    assert_gradient(simulate, WEIGHTS, lambda weights: norm.sf(1 / jnp.linalg.norm(weights)))


def test_several_directions_are_rejected():
    matrix = jnp.outer(jnp.array([1.0, 2.0]), WEIGHTS)
    assert_rejected(lambda m, key: (m @ random.normal(key, (3,)) > 1).sum() / 1, matrix, r"`gt` at .*test_thresholds")


@pytest.mark.parametrize(
    ("sample", "survival"),
    [
        (random.uniform, lambda t: 1 - t),
        (random.exponential, lambda t: jnp.exp(-t)),
        (random.laplace, lambda t: jnp.exp(-t) / 2),
        (random.logistic, lambda t: jax.nn.sigmoid(-t)),
        (random.gumbel, lambda t: -jnp.expm1(-jnp.exp(-t))),
        (random.cauchy, lambda t: 0.5 - jnp.arctan(t) / jnp.pi),
    ],
)
def test_each_continuous_sampler_to_second_order(sample, survival):
    def derive(function):
        return lambda *args: (jax.grad(function)(*args), jax.hessian(function)(*args))

    assert_gradient(lambda t, key: sample(key) > t, 0.4, survival, derive=derive)


def test_the_nearest_entry_of_an_image_is_discontinuous():
    def simulate(theta, key):
        return jax.scipy.ndimage.map_coordinates(jnp.arange(2.0), [sample_plainly(theta, key)], 0, "nearest")

    assert_gradient(simulate, 0.5, norm.pdf(0.0))


def test_a_gamma_sample_is_scored():
    def simulate(theta, key):
        return random.gamma(key, theta[0]) / theta[1] < 1

    assert_gradient(simulate, np.array([1.5, 2.0]), lambda t: jax.scipy.special.gammainc(*t), draws=10_000)


def test_a_race_between_waiting_times():
    def simulate(rates, key):
        times = random.exponential(key, (3,)) / rates
        return jnp.asarray(WEIGHTS)[times.argmin()] + times.min()

    assert_gradient(simulate, np.array([1.0, 2.0, 0.5]), lambda rates: (rates @ WEIGHTS + 1) / rates.sum())


def test_the_number_of_arrivals_before_a_deadline():
    def simulate(rate, key):
        def step(state):
            return state[0] + random.exponential(random.fold_in(key, state[1])) / rate, state[1] + 1

        return lax.while_loop(lambda state: state[0] < 2, step, (0.0, 0))[1]

    assert_gradient(simulate, 1.5, 2.0, max_steps=25, draws=20_000)


@pytest.mark.slow
@with_both_spellings
@pytest.mark.parametrize("spelling", ["in the step", "in the next step", "after the loop"])
def test_a_barrier_on_a_random_walk(spelling, sample):
    def simulate(theta, key):
        def step(carry, key):
            x = sample(carry[0] + theta[0], key)
            tested = carry[0] if spelling == "in the next step" else x
            return (x, carry[1] & (tested < theta[1])), x

        (x, alive), path = lax.scan(step, (0.0, True), random.split(key))
        return x * (path.max() < theta[1] if spelling == "after the loop" else alive & (x < theta[1]))

    def average(theta):
        first = theta[1] - jnp.linspace(0, 9, 4001)
        root = theta[1] - first - theta[0]
        values = norm.pdf(first - theta[0]) * ((first + theta[0]) * norm.cdf(root) - norm.pdf(root))
        return jnp.trapezoid(values, dx=9 / 4000)

    assert_gradient(simulate, np.array([0.3, 1.0]), average)


def carry_noise(update):
    """The carry after three steps of `update(carry, noise, index)`, compared with θ."""

    def simulate(theta, key):
        def step(carry, inputs):
            return update(carry, *inputs), None

        return lax.scan(step, jnp.float32(-9), (random.normal(key, (3,)), jnp.arange(3)))[0] > theta

    return simulate


def test_a_value_that_a_loop_carries_on_unchanged():
    assert_gradient(carry_noise(lambda x, noise, _: jnp.maximum(x, noise)), 0.5, lambda t: 1 - norm.cdf(t) ** 3)
    assert_gradient(carry_noise(lambda x, noise, index: jnp.where(index < 2, noise, x)), 0.5, norm.sf)
    assert_rejected(carry_noise(lambda x, noise, _: jnp.maximum(0.9 * x, noise)), 0.5, "neither be split")


@pytest.mark.parametrize("flatten", [lambda x: x * (x > 0), jax.nn.relu])
def test_an_equality_that_has_a_positive_probability(flatten):
    def simulate(theta, key):
        return flatten(theta + random.normal(key, (2,))).sum() == 0

    assert_gradient(simulate, 0.5, lambda t: norm.sf(t) ** 2)


def test_the_rounded_maximum_of_two_samples():
    def simulate(theta, key):
        first, second = random.split(key)
        return jnp.floor(jnp.maximum(theta + random.normal(first), random.normal(second)))

    assert_gradient(simulate, 0.5, norm.cdf(0.5 / 2**0.5))


def test_a_distribution_that_cannot_be_split_is_scored():
    distributions = pytest.importorskip("numpyro.distributions")

    def program(theta, key):
        gd.cost("c", gd.sample("x", distributions.Beta(theta, 1.0)) < 0.5)

    assert_gradient(program, 1.5, lambda theta: 0.5**theta, draws=10_000)


def test_an_expanded_site_keeps_its_name_in_the_graph():
    def program(theta):
        gd.cost("c", gd.sample("x", gd.Normal(theta, 1.0)) > 0)

    graph = gd.trace(program)(0.3, key=KEY)
    np.testing.assert_array_equal(graph["x"].value.array > 0, graph["c"].value.array)


@with_both_spellings
@pytest.mark.parametrize("cost", [COSTS["where"], COSTS["remainder"], COSTS["round"]])
def test_pathwise_is_rejected_at_a_discontinuity(cost, sample):
    assert_rejected(lambda t, key: cost(sample(t, key), t, jnp), 0.5, "discontinuous", estimators=gd.Pathwise())


@with_both_spellings
def test_pathwise_is_accepted_for_a_table_that_may_be_continuous(sample):
    def simulate(theta, key):
        x, knots = jnp.clip(sample(theta, key), 0, 1.9999), jnp.array([0.0, 1.0, 4.0])
        index = x.astype(int)
        return knots[index] + (x - index) * (knots[index + 1] - knots[index])

    exact = np.array([1.0, 3.0]) @ np.diff(norm.cdf(np.arange(3.0) - 0.5))
    assert_gradient(simulate, 0.5, exact, estimators=gd.Pathwise())
    assert_gradient(simulate, 0.5, exact)


@with_both_spellings
@pytest.mark.parametrize("kink", [jax.nn.relu, jnp.abs, jax.nn.leaky_relu, lambda x: jnp.maximum(x, 0)])
def test_a_second_derivative_through_a_kink_is_rejected_unless_pathwise_is_named(kink, sample):
    assert_rejected(lambda t, key: kink(sample(t, key)), 0.0, "second derivative reached the kink", derive=jax.hessian)
    assert jax.hessian(gd.expectation(lambda t, key: kink(sample(t, key)), estimators=gd.Pathwise()))(0.0, KEY) == 0


@with_both_spellings
def test_a_second_derivative_through_a_split_is_rejected(sample):
    assert_rejected(lambda t, key: COSTS["added"](sample(t, key), t, jnp), 0.0, "second deriv", derive=jax.hessian)


@with_both_spellings
def test_a_second_derivative_through_smooth_functions_is_allowed(sample):
    def simulate(theta, key):
        x = sample(theta * WEIGHTS, key)
        return jax.nn.logsumexp(x) - jax.nn.log_softmax(x)[0] + jax.nn.softplus(x[1]) + jnp.maximum(theta, 0) * x[2]

    assert jnp.isfinite(jax.hessian(gd.expectation(simulate))(0.5, KEY))


def test_stop_gradient_and_a_straight_through_derivative_are_deliberate():
    def simulate(theta, key):
        x = sample_plainly(theta, key)
        return x * (lax.stop_gradient(x) > 0) + x + lax.stop_gradient(jnp.round(x) - x)

    assert list_sites(simulate, 0.5, KEY) == []


def test_check_uses_central_differences():
    def simulate(theta, key):
        x = random.normal(key)
        return x * (x > theta)

    result = gd.check(simulate, 0.5, key=KEY)
    assert result and result.reference == "differences"
    assert abs(result.exact + 0.176) < result.detectable < 0.04


def test_check_finds_a_term_that_the_gradient_omits():
    def simulate(theta, key):
        x = random.normal(key)
        return x * (x > theta) + 1.0 * (x > lax.stop_gradient(theta))

    assert not gd.check(simulate, 0.5, key=KEY)


def test_check_does_not_pass_what_it_cannot_judge():
    with pytest.raises(gd.EstimatorError, match="two runs for each of its 100 parameters"):
        gd.check(lambda t, key: random.poisson(key, t).sum(), jnp.ones(100), key=KEY)
    with pytest.raises(gd.EstimatorError, match="would hide any bias"):
        gd.check(lambda t, key: (random.normal(key, (500,)) > t).mean(), 1e-5, key=KEY, draws=1000)
