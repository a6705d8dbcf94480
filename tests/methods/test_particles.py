"""Particle filters, against a Kalman filter and against exact summation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats

import gradice as gd
from gradice.methods.particles import filtering
from tests.helpers import KEY
from tests.statistics import assert_unbiased

YS = jnp.array([0.8, 1.9, 0.4, -1.2, -0.3, 1.1])
THETA = jnp.array([0.7, 0.9, 0.6])  # the persistence, and the deviations of the state and of an observation


def run_kalman_filter(theta, ys=YS):
    """The negative log-likelihood, and the filtering means. NaN is a missing observation."""

    def step(state, y):
        mean, variance = theta[0] * state[0], theta[0] ** 2 * state[1] + theta[1] ** 2
        total, is_given, y = variance + theta[2] ** 2, ~jnp.isnan(y), jnp.nan_to_num(y)
        gain = is_given * variance / total
        posterior = mean + gain * (y - mean), (1 - gain) * variance
        return posterior, (-1.0 * is_given * stats.norm.logpdf(y, mean, jnp.sqrt(total)), posterior[0])

    costs, means = jax.lax.scan(step, (0.0, 1.0), ys)[1]
    return costs.sum(), means


def compute_exact(theta=THETA, ys=YS):
    return jax.value_and_grad(lambda theta: run_kalman_filter(theta, ys)[0])(theta)


def filter_statements(theta, ys=YS, *, choose_estimator=lambda *_: None, **options):
    def step(x, y):
        x = gd.sample("x", gd.Normal(theta[0] * x, theta[1]), choose_estimator(x, y))
        gd.observe("y", gd.Normal(x, theta[2]), y, where=~jnp.isnan(y))
        return x, None

    with gd.marginalize("likelihood", **({"num_particles": 2000} | options)):
        gd.scan(step, gd.sample("x0", gd.Normal(0.0, 1.0)), ys)


def filter_scanned_keys(theta, key):
    def step(x, inputs):
        x = theta[0] * x + theta[1] * jax.random.normal(inputs[0])
        gd.observe("y", gd.Normal(x, theta[2]), inputs[1])
        return x, None

    keys = jax.random.split(key, 7)
    with gd.marginalize("likelihood", num_particles=2000):
        jax.lax.scan(step, jax.random.normal(keys[0]), (keys[1:], YS))


def filter_carried_raw_key(theta, key):
    def step(state, y):
        key, own = jax.random.split(state[1])
        x = theta[0] * state[0] + theta[1] * jax.random.normal(own)
        gd.observe("y", gd.Normal(x, theta[2]), y)
        return (x, key), None

    first, key = jax.random.split(jax.random.key_data(key))
    with gd.marginalize("likelihood", num_particles=2000):
        gd.scan(step, (jax.random.normal(first), key), YS)


def estimate(program, theta=THETA, *args, **options):
    return lambda key: jax.value_and_grad(gd.expectation(program, **options))(theta, *args, key=key)


def propose(x, y):
    return gd.Importance(gd.Normal(0.2 * x + 0.7 * y, 0.7))


PROGRAMS = {
    "statements": filter_statements,
    "scored": functools.partial(filter_statements, choose_estimator=lambda *_: gd.Score()),
    "proposal": functools.partial(filter_statements, choose_estimator=propose),
    "scanned keys": filter_scanned_keys,
    "carried raw key": filter_carried_raw_key,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_value_and_gradient_agree_with_a_kalman_filter(name):
    """With 2,000 particles, the bias is below the sampling error of 200 filters."""
    assert_unbiased(estimate(PROGRAMS[name]), compute_exact(), draws=200)


def measure_bias(num_particles, draws, **options):
    gradient = estimate(functools.partial(filter_statements, num_particles=num_particles, **options))
    values, gradients = jax.jit(jax.vmap(gradient))(jax.random.split(KEY, draws))
    value, exact = compute_exact()
    return values.mean() - value, jnp.linalg.norm(gradients.mean(0) - exact)


@pytest.mark.slow
def test_the_bias_falls_as_the_inverse_of_the_number_of_particles():
    for few, many in zip(measure_bias(16, 20_000), measure_bias(64, 20_000), strict=True):
        assert 3 < few / many < 7


def test_without_the_resampling_term_the_gradient_stays_biased(monkeypatch):
    monkeypatch.setattr(filtering, "infinitesimal", jnp.zeros_like)
    with pytest.raises(AssertionError, match="is not"):
        assert_unbiased(estimate(filter_statements), compute_exact(), draws=200)


def test_a_discount_keeps_the_value_and_lowers_the_variance_of_the_gradient():
    def sample_estimates(discount):
        options = {"num_particles": 64, "discount": discount, "choose_estimator": lambda *_: gd.Score()}
        program = functools.partial(filter_statements, ys=jnp.tile(YS, 10), **options)
        return jax.jit(jax.vmap(estimate(program)))(jax.random.split(KEY, 200))

    (values, gradients), (discounted_values, discounted) = sample_estimates(1.0), sample_estimates(0.5)
    np.testing.assert_allclose(discounted_values, values, rtol=1e-5)
    assert discounted.var(0).sum() < gradients.var(0).sum() / 3


@pytest.mark.slow
def test_each_row_of_a_plate_has_a_filter_and_may_lack_observations():
    rows = jnp.stack([YS, (-YS).at[jnp.array([1, 4])].set(jnp.nan), jnp.full(6, jnp.nan)])

    def program(theta):
        with gd.plate("series", rows, mask=jnp.array([True, True, False])) as ys:
            filter_statements(theta, ys)

    exact = jax.tree.map(lambda a, b: (a + b) / 2, *(compute_exact(ys=ys) for ys in rows[:2]))
    assert_unbiased(estimate(program), exact, draws=200)


def run_chain(logits, **options):
    """A static switch, an inner loop, and a cost after the scan."""

    def move(z, _):
        return gd.sample("z", gd.Bernoulli(logits=logits[0] + 2 * z - switch)), None

    def step(z, y):
        z = gd.scan(move, z, jnp.arange(2))[0]
        gd.observe("y", gd.Normal(logits[1] * z + switch, 1.0), y)
        return z, None

    with gd.marginalize("likelihood", **options):
        switch = gd.sample("switch", gd.Bernoulli(logits=logits[2]))
        last = gd.scan(step, jnp.zeros(()), YS)[0]
        gd.cost("end", logits[1] * (last - switch) ** 2)


def test_a_discrete_chain_agrees_with_exact_summation():
    logits = jnp.array([-0.5, 1.2, 0.3])
    program = functools.partial(run_chain, num_particles=2000, resample_threshold=1.0)
    assert_unbiased(estimate(program, logits), estimate(run_chain, logits)(KEY), draws=200)


COUNTS = jnp.array([3, 2, 2, 1, 0])


def filter_deaths(p, key, counts=COUNTS):
    """A population that has died out cannot be observed, so some particles are impossible."""

    def step(n, inputs):
        n = jax.lax.fori_loop(0, 2, lambda i, n: jax.random.binomial(jax.random.fold_in(inputs[0], i), n, p), n)
        gd.observe("y", gd.Poisson(p * gd.deterministic("n", n)), inputs[1])
        return n, None

    with gd.marginalize("likelihood", num_particles=1000):
        jax.lax.scan(step, 4.0, (jax.random.split(key, len(counts)), counts))


def sum_deaths(p):
    ns, cost, probabilities = jnp.arange(5), 0.0, jnp.eye(5)[4]
    transitions = stats.binom.pmf(ns[None], ns[:, None], p**2)
    for y in COUNTS.tolist():
        likelihoods = stats.poisson.pmf(y, p * ns[1:])
        joint = probabilities @ transitions * jnp.concatenate([jnp.array([1.0 * (y == 0)]), likelihoods])
        cost, probabilities = cost - jnp.log(joint.sum()), joint / joint.sum()
    return cost


def test_ordinary_jax_with_counts_and_impossible_particles_agrees_with_exact_summation():
    assert_unbiased(estimate(filter_deaths, 0.75), jax.value_and_grad(sum_deaths)(0.75), draws=100)


def test_a_step_at_which_every_particle_is_impossible_is_named():
    program = functools.partial(filter_deaths, counts=jnp.array([3, 2, -1, 1]))
    loss, aux = gd.expectation(program, has_aux=True)(0.8, KEY)
    assert np.isnan(loss) and aux.metrics["likelihood/impossible_step"] == 2
    assert ["every particle is impossible" in message for message, failed in aux.faults.items() if failed] == [True]
    with pytest.raises(gd.GradiceError, match="every particle is impossible at step 2"):
        gd.posterior(program)(0.8, KEY)


@pytest.mark.slow
def test_a_scored_site_before_the_block_gets_its_gradient():
    def program(logit):
        z = gd.sample("z", gd.Bernoulli(logits=logit))
        filter_statements(THETA + z * jnp.array([0, 0, 2.0]), num_particles=300)

    costs = [compute_exact(THETA + jnp.array([0, 0, x]))[0] for x in (0, 2.0)]
    exact = jax.grad(lambda logit: jax.nn.sigmoid(logit) * (costs[1] - costs[0]))(0.0)
    assert_unbiased(lambda key: estimate(program, 0.0)(key)[1], exact, draws=2000)


def test_a_threshold_in_the_step_gets_its_gradient():
    def program(level, **options):
        def step(_, y):
            if options:
                is_high = jax.random.normal(gd.key()) > level
            else:
                is_high = gd.sample("z", gd.Bernoulli(probs=stats.norm.sf(level)))
            gd.observe("y", gd.Normal(2.0 * is_high - 1, 1.0), y)
            return None, None

        with gd.marginalize("likelihood", **options):
            gd.scan(step, None, YS)

    assert_unbiased(
        estimate(functools.partial(program, num_particles=2000), 0.5), estimate(program, 0.5)(KEY), draws=200
    )


def test_the_posterior_has_the_filtering_means_and_smoothed_paths():
    posterior = gd.posterior(functools.partial(filter_statements, num_particles=20_000))(THETA, key=KEY)
    np.testing.assert_allclose(posterior.means["x"], run_kalman_filter(THETA)[1], atol=0.03)
    powers = np.tril(float(THETA[0]) ** np.subtract.outer(np.arange(7), np.arange(7)))
    factor = powers * np.array([1, *[THETA[1]] * 6])
    covariance = factor @ factor.T
    smoothed = covariance[:, 1:] @ np.linalg.solve(covariance[1:, 1:] + THETA[2] ** 2 * np.eye(6), YS)
    paths = jax.vmap(posterior.sample)(jax.random.split(KEY, 1000))
    np.testing.assert_allclose([paths["x0"].mean(), *paths["x"].mean(0)], smoothed, atol=0.1)
    np.testing.assert_allclose(posterior.means["x0"], smoothed[0], atol=0.05)


def test_a_trainer_learns_a_proposal_and_reports_the_effective_sample_size():
    def program(model):
        def choose_estimator(x, y):
            return gd.Importance(gd.Normal(model[0] * x + model[1] * y, jnp.exp(model[2])))

        filter_statements(THETA, num_particles=64, resample_threshold=1.0, choose_estimator=choose_estimator)

    trainer = gd.Trainer(program, jnp.zeros(3), optax.adam(optax.cosine_decay_schedule(0.05, 500)))
    sizes = trainer.fit(steps=500)["likelihood/min_effective_sample_size"]
    gain = THETA[1] ** 2 / (THETA[1] ** 2 + THETA[2] ** 2)
    optimal = [(1 - gain) * THETA[0], gain, jnp.log(jnp.sqrt(gain) * THETA[2])]
    np.testing.assert_allclose(trainer.model, optimal, atol=0.1)
    assert np.mean(sizes[-20:]) > 2 * np.mean(sizes[:3])


def test_systematic_resampling_copies_each_particle_its_expected_number_of_times_rounded():
    weights = np.random.default_rng(0).exponential(size=1000) * (np.arange(1000) % 3 > 0)
    weights = np.float32(weights / weights.sum())
    for uniform in 0.0, 0.4, 1 - 2**-24:
        counts = np.bincount(filtering.select_systematically(weights, uniform), minlength=1000)
        assert np.abs(counts - 1000 * weights).max() < 1.001 and not counts[weights == 0].any()


def in_block(body, **options):
    def program(theta):
        with gd.marginalize("likelihood", **({"num_particles": 8} | options)):
            result = body(theta)
        if result is not None:
            gd.cost("outside", result)

    return program


def observe_walk(theta, name="y", **options):
    def step(x, y):
        x += jax.random.normal(gd.key())
        gd.observe(name, gd.Normal(x, theta), y)
        return x, x

    return gd.scan(step, 0.0, YS, **options)


def reuse_key(theta):
    key = gd.key()
    gd.scan(lambda _, y: (gd.cost("c", theta * y * jax.random.normal(key)), None), None, YS)


def sample_in_plate(theta):
    with gd.plate("rows", YS) as y:
        gd.observe("y", gd.Normal(gd.sample("z", gd.Bernoulli(logits=theta)), 1.0), y)


REJECTED = {
    "depends on the particles": in_block(lambda theta: observe_walk(theta)[0]),
    "stacked outputs": in_block(lambda theta: gd.cost("sum", observe_walk(theta)[1].sum())),
    "costs in 2 scans": in_block(lambda theta: [observe_walk(theta, name) for name in "ab"] and None),
    "discounted scan": in_block(lambda theta: observe_walk(theta, discount=0.9) and None),
    "shares its key": in_block(reuse_key),
    "each row must weigh 1": in_block(sample_in_plate),
    "is in another block": in_block(lambda theta: filter_statements(THETA)),
    "from 0 to 1": in_block(observe_walk, discount=2),
    "need num_particles": in_block(observe_walk, num_particles=None, discount=0.5),
    "the limit is": in_block(observe_walk, num_particles=2**25),
}


@pytest.mark.parametrize("message", REJECTED)
def test_what_a_filter_cannot_follow_is_rejected(message):
    with pytest.raises(gd.GradiceError, match=message):
        gd.expectation(REJECTED[message])(1.0, key=KEY)


def test_the_other_entry_points_run_a_filter_or_reject_it():
    program = functools.partial(filter_statements, num_particles=8)
    graph = gd.trace(program)(THETA, key=KEY)
    np.testing.assert_allclose(graph["likelihood"].value, gd.expectation(program)(THETA, key=KEY), rtol=1e-5)
    assert gd.run(program)(THETA, key=KEY) is None
    with pytest.raises(gd.EstimatorError, match="falls as 1/num_particles"):
        gd.check(program, THETA, key=KEY)
    with pytest.raises(gd.GradiceError, match="cannot be recorded"):
        gd.record(program)(THETA, key=KEY)
    with pytest.raises(gd.EstimatorError, match="has no derivative"):
        jax.grad(lambda theta: gd.posterior(program)(theta, key=KEY).means["x0"])(THETA)
