import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm

import gradice as gd
from gradice.engine.runtime import chains
from tests.engine.second_order import assert_exact
from tests.helpers import KEY, list_equations, sample_bernoulli, sigmoid, sigmoid_derivative, trace_loss, value_and_grad
from tests.statistics import assert_unbiased

XS = np.array([0.5, -1.5, 2.0])
# JAX remembers the dtype to which it converted an array, even after `jax.enable_x64` ends, so each width has its own.
XS_64 = XS.copy()
THETA = np.array([0.3, 1.2])


def component(theta, x, name="z"):
    z = sample_bernoulli(name, theta[0])
    gd.observe(f"x of {name}", gd.Normal(theta[1] * (2 * z - 1), 1.0), x)
    return z


def mixture_program(theta, xs):
    with gd.plate("data", xs) as x, gd.marginalize("mixture"):
        component(theta, x)


def compute_joint(theta, x):
    """log p(z, x) for z = 0 and z = 1, along the first axis."""
    return np.array([np.log(sigmoid(sign * theta[0])) + norm.logpdf(x, sign * theta[1]) for sign in (-1, 1)])


def compute_likelihood(theta, x):
    return logsumexp(compute_joint(theta, x), 0)


def test_a_fair_mixture_of_two_normals():
    value, aux = gd.expectation(mixture_program, has_aux=True)(jnp.array([0.0, 1.0]), XS[:1], key=KEY)
    np.testing.assert_allclose(value, 1.4238, atol=1e-4)
    assert aux.costs == {"mixture": value}


def test_a_rows_weight_is_an_exponent_inside_the_block(x64):
    def program(theta):
        with gd.marginalize("all"):
            shift = sample_bernoulli("shift", theta[1])
            with gd.plate("data", np.array([*XS_64, np.nan]), total=5, mask=np.arange(4) < 3) as x:
                component(theta, x - shift)
        gd.cost("penalty", theta @ theta)

    def exact(theta):
        terms = [np.log(sigmoid(s * theta[1])) + 5 * compute_likelihood(theta, XS_64 - (s > 0)).mean() for s in (-1, 1)]
        return theta @ theta - logsumexp(terms)

    assert_exact(program, exact, THETA)


def test_branches_inside_and_around_a_block(x64):
    def program(theta):
        def observed(x):
            with gd.marginalize("block"):
                gd.cond(
                    sample_bernoulli("a", theta[1]),
                    lambda: component(theta, x) * 0,
                    lambda: gd.cost("c", jnp.sqrt(x)) or 0.0,
                )

        with gd.plate("data", XS_64) as x:
            gd.cond(x > 0, observed, lambda x: None, x)

    def exact(theta):
        xs = XS_64[XS_64 > 0]
        return (
            -np.log(
                sigmoid(theta[1]) * np.exp(compute_likelihood(theta, xs)) + sigmoid(-theta[1]) * np.exp(-(xs**0.5))
            ).sum()
            / 3
        )

    assert_exact(program, exact, THETA)


def test_nested_blocks_and_partly_observed_sites():
    labels = np.array([1, -1, 0])

    def program(theta):
        with gd.marginalize("outer"), gd.plate("data", (XS, labels), total=3) as (x, label):
            z = gd.observe("z", gd.Bernoulli(logits=theta[0]), label, where=label >= 0)
            with gd.marginalize("inner"):
                component(theta, x - z, "w")

    terms = np.array([np.log(sigmoid((2 * z - 1) * THETA[0])) + compute_likelihood(THETA, XS - z) for z in (0, 1)])
    expected = -(terms[1, 0] + logsumexp(terms[:, 1]) + terms[0, 2])
    np.testing.assert_allclose(gd.expectation(program)(THETA, key=KEY), expected, rtol=1e-6)


def test_a_row_that_outlives_its_plate_is_still_summed_inside_the_block():
    def program(theta):
        with gd.marginalize("block"):
            with gd.plate("data", XS, total=3) as x:
                pass
            component(theta, x)

    terms = [np.log(sigmoid(s * THETA[0])) + norm.logpdf(XS, s * THETA[1]).sum() for s in (-1, 1)]
    np.testing.assert_allclose(gd.expectation(program)(THETA, key=KEY), -logsumexp(terms), rtol=1e-6)


def test_sampled_sites_before_and_after_a_block():
    def program(theta):
        with gd.plate("data", XS[:2]) as x:
            shift = sample_bernoulli("shift", theta[1], gd.Score(k=2))
            with gd.marginalize("block"):
                component(jnp.array([theta[0], 1.0]), x - 3 * shift)
            gd.cost("after", gd.sample("noise", gd.Normal(theta[0] * shift, 1.0)))

    costs = [-compute_likelihood([THETA[0], 1], XS[:2] - 3 * shift).mean() + THETA[0] * shift for shift in (0, 1)]
    second = [
        np.exp(compute_joint([THETA[0], 1], x)[1] - compute_likelihood([THETA[0], 1], x)).mean()
        for x in (XS[:2], XS[:2] - 3)
    ]
    p = sigmoid(THETA[1])
    exact = sigmoid(THETA[0]) - np.dot([1 - p, p], second) + p, sigmoid_derivative(THETA[1]) * (costs[1] - costs[0])
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(THETA, key=key), exact)


def test_it_works_in_log_space():
    value, gradient = value_and_grad(mixture_program, jnp.array([-300.0, 30.0]), jnp.array([30.0]))
    np.testing.assert_allclose([value, *gradient], [300 + np.log(2 * np.pi) / 2, -1, 0], rtol=1e-6, atol=1e-6)


def test_a_probability_of_zero_keeps_its_derivative():
    def program(p):
        with gd.marginalize("block"):
            gd.cost("c", -gd.sample("z", gd.Bernoulli(probs=p)))

    np.testing.assert_allclose(value_and_grad(program, 0.0), [0, 1 - np.e], atol=1e-6)


def test_an_impossible_outcome_adds_nothing_even_if_its_cost_is_nan():
    def program(a):
        with gd.marginalize("block"):
            z = gd.sample("z", gd.Categorical(logits=jnp.array([-jnp.inf, 0.0])))
            gd.cost("c", jnp.sqrt(a * (2 * z - 1)))

    np.testing.assert_allclose(value_and_grad(program, 4.0), [2, 0.25], rtol=1e-6)


def test_a_missing_value_that_nothing_reads_is_not_enumerated():
    def program(logits, bits, seen):
        with gd.marginalize("block"):
            gd.observe("bits", gd.Bernoulli(logits=logits * sample_bernoulli("z", 0.0)), bits, where=seen)

    assert abs(gd.expectation(program)(jnp.ones(100), -jnp.ones(100), jnp.array(False), key=KEY)) < 1e-6


# Hidden Markov models


def hmm(params, xs, lengths):
    start, transition, means = params
    with gd.plate("sequences", (xs, lengths)) as (x, length), gd.marginalize("hmm"):

        def step(logits, inputs):
            z = gd.sample("z", gd.Categorical(logits=logits))
            gd.observe("x", gd.Normal(means[z], 1.0), inputs[1], where=inputs[0] < length)
            return transition[z], None

        gd.scan(step, start, (jnp.arange(len(x)), x))


def run_forward_algorithm(params, xs):
    start, transition, means = (np.asarray(x, float) for x in params)
    evidence, transition = norm.logpdf(xs[:, None], means), log_softmax(transition, 1)
    alpha = log_softmax(start) + evidence[0]
    for row in evidence[1:]:
        alpha = np.logaddexp.reduce(alpha[:, None] + transition, 0) + row
    return -logsumexp(alpha)


def test_ten_thousand_steps_match_the_forward_algorithm():
    rng = np.random.default_rng(0)
    xs, lengths = rng.normal(0, 2, (2, 10_000)), np.array([10_000, 700])
    xs[1, 700:] = np.nan
    start, dense, means = rng.normal(size=3), rng.normal(size=(3, 3)), np.array([-2.0, 0.0, 2.0])
    # With no way between the states, one that falls far behind over the last steps may still be the best in the end.
    xs[0, -200:], one_way = 2.0, (np.where(np.eye(3), 0, -np.inf), means)
    step = jax.jit(jax.value_and_grad(lambda params: gd.expectation(hmm)(params, xs, lengths, key=KEY)))
    for params in (start, dense, means), (start, *one_way):

        def exact(shift, params=params):
            moved = *params[:2], params[2] + shift
            return np.mean([run_forward_algorithm(moved, x[:n]) for x, n in zip(xs, lengths, strict=True)])

        value, gradient = step(params)
        np.testing.assert_allclose(value, exact(0), rtol=1e-5)
        np.testing.assert_allclose(gradient[2].sum(), (exact(1e-4) - exact(-1e-4)) / 2e-4, rtol=1e-3)
        assert all(np.isfinite(part).all() for part in gradient)


def test_matrix_products_are_exact_to_second_order(x64, monkeypatch):
    monkeypatch.setattr(chains, "_MIN_TERMS_FOR_MATMUL", 0)

    def params(theta):
        return theta, theta[:, None] * theta, theta[::-1]

    assert_exact(
        lambda theta: hmm(params(theta), XS_64[None], np.array([3])),
        lambda theta: run_forward_algorithm(params(theta), XS_64),
        THETA,
    )


def test_the_work_does_not_hold_a_matrix_for_each_row_and_step():
    params, xs = (jnp.zeros(16), jnp.zeros((16, 16)), jnp.zeros(16)), jnp.zeros((8, 100))
    jaxpr = trace_loss(hmm, params, xs, jnp.full(8, 50), derive=jax.grad).jaxpr
    assert max(var.aval.size for equation in list_equations(jaxpr) for var in equation.outvars) <= 8 * 100 * 16


# With the rest of the library


def test_run_samples_the_sites():
    def program(theta):
        with gd.plate("data", 2000), gd.marginalize("block"):
            return sample_bernoulli("z", theta[0])

    np.testing.assert_allclose(gd.run(program)(THETA, key=KEY).mean(), sigmoid(THETA[0]), atol=0.04)


def test_the_graph_has_one_cost_for_the_block():
    graph = gd.trace(hmm)((THETA, np.eye(2), THETA), XS[None], np.array([2]), key=KEY)
    assert list(graph.costs) == ["hmm"]
    assert graph["x"] in graph["hmm"].parents and graph["z"] in graph["x"].parents and graph["z"] in graph["z"].parents
    np.testing.assert_allclose(
        graph["hmm"].value.array, run_forward_algorithm((THETA, np.eye(2), THETA), XS[:2]), rtol=1e-6
    )


def test_check_and_compare_leave_marginalized_sites_alone():
    def program(theta):
        shift = sample_bernoulli("shift", theta[1])
        with gd.marginalize("block"):
            component(theta, shift)

    result = gd.check(program, THETA, key=KEY, draws=2000, progress=False)
    assert result and result.reference == "enumeration"
    with pytest.raises(gd.ArgumentError, match=r"outside gd.marginalize"):
        gd.compare(mixture_program, THETA, XS, key=KEY, progress=False)


def test_a_discontinuity_in_one_of_a_blocks_costs_is_split():
    def program(loc):
        x = gd.sample("x", gd.Normal(loc, 1.0))
        with gd.marginalize("block"):
            gd.cost("step", jnp.where(x > 0, 3.0, 0.0) * sample_bernoulli("z", 0.0))

    exact = -np.log((1 + np.exp(-3)) / 2) / np.sqrt(2 * np.pi)
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(0.0, key=key), exact)


def test_a_trainer_validates_on_the_marginal_likelihood():
    trainer = gd.Trainer(mixture_program, jnp.asarray(THETA), optax.sgd(0.0))
    history = trainer.fit(XS, steps=1, batch_size=3, validation=XS, validate_every=1, progress=False)
    np.testing.assert_allclose(
        [history["loss"], history["validation/loss"]], -compute_likelihood(THETA, XS).mean(), rtol=1e-6
    )


def test_it_needs_no_implicit_promotion():
    params, data = (jnp.zeros(16), jnp.zeros((16, 16)), jnp.zeros(16)), (jnp.zeros((8, 100)), jnp.full(8, 50))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = trace_loss(hmm, params, *data, derive=jax.grad).out_avals
        draws = jax.eval_shape(lambda: gd.posterior(hmm)(params, *data, key=KEY).sample(KEY))
    assert [x.shape for x in gradient] == [x.shape for x in params] and draws["z"].shape == (8, 100)


def test_undefined_probabilities_fail_a_runtime_check():
    value, aux = gd.expectation(mixture_program, has_aux=True)(jnp.array([jnp.nan, 1.0]), XS, key=KEY)
    assert np.isnan(value) and aux.faults["Site 'z': its logits hold NaN."]


def wrap_in_block(body, after=lambda z: None):
    def program(theta):
        with gd.marginalize("block"):
            result = body(theta)
        return after(result)

    return program


def sample_latent(theta):
    return sample_bernoulli("z", theta[0])


def crossed(theta):
    with gd.plate("rows", 2):
        a = sample_latent(theta)
    with gd.plate("columns", 2):
        b = sample_bernoulli("b", 0.0)
        with gd.plate("rows", 2):
            gd.cost("c", a * b)


def mixed(theta):
    with gd.plate("rows", 2):
        gd.scan(lambda c, _: (gd.cost("c", gd.gather(c, "rows").prod()) or sample_latent(theta), None), 0.0, length=2)


REJECTED = {
    "cost": (wrap_in_block(sample_latent, lambda z: gd.cost("c", z)), gd.GradiceError, "Cost 'c' depends on site 'z'"),
    "site": (
        wrap_in_block(sample_latent, lambda z: sample_bernoulli("b", z)),
        gd.GradiceError,
        "Site 'b' depends on site 'z'",
    ),
    "output": (wrap_in_block(sample_latent, lambda z: z), gd.GradiceError, "What the program returns"),
    "metric": (
        wrap_in_block(lambda t: gd.metric("m", sample_latent(t))),
        gd.GradiceError,
        "Metric 'm' .* gd.posterior",
    ),
    "carry": (
        lambda t: gd.scan(
            lambda c, _: (wrap_in_block(lambda t: sample_latent(t + c), lambda z: z)(t), None), 0.0, length=2
        )[1],
        gd.GradiceError,
        "loop around the block, carry depends",
    ),
    "continuous": (wrap_in_block(lambda t: gd.sample("z", gd.Normal(t, 1.0))), gd.EstimatorError, "before the block"),
    "continuous and missing": (
        wrap_in_block(lambda t: gd.cost("c", gd.observe("x", gd.Normal(t[0], 1.0), 0.0, where=t[0] > 0))),
        gd.EstimatorError,
        "do not use what it returns",
    ),
    "too many outcomes": (
        wrap_in_block(lambda t: sample_bernoulli("z", jnp.zeros(30))),
        gd.PlateError,
        r"2\^30 outcomes",
    ),
    "crossed plates": (wrap_in_block(crossed), gd.PlateError, "tie 'rows' and 'columns' together"),
    "mixed rows": (wrap_in_block(mixed), gd.EstimatorError, "Plate 'rows' is mixed below site 'z'"),
}


@pytest.mark.parametrize("case", REJECTED)
def test_undefined_uses_are_rejected(case):
    program, error, message = REJECTED[case]
    with pytest.raises(error, match=message):
        trace_loss(program, THETA, has_aux=True)
