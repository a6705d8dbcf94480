"""Flip against exact values. Its costs have discontinuities and kinks, so their gradient alone is biased."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from jax.scipy.stats import binom, poisson

import gradice as gd
from tests.helpers import KEY, list_equations, make_gradient_fn, sample_bernoulli, trace_loss
from tests.statistics import assert_unbiased

pytestmark = pytest.mark.slow

W = np.array([[0.9, -0.6, 0.3], [-0.4, 0.7, 1.1]], np.float32)


def nonsmooth_cost(x):
    return jnp.sin(3 * x) + (x > 0.2) + x**2


def assert_matches_enumeration(program, theta, **options):
    exact = jax.jit(make_gradient_fn(program, theta, estimators={"*": gd.Enumerate()}))(KEY)
    assert_unbiased(make_gradient_fn(program, theta), exact, **options)


def test_each_finite_family_with_impossible_outcomes():
    def program(theta):
        bernoulli_samples = gd.sample("coins", gd.Bernoulli(probs=theta[0, 0] * np.float32([1, 1, 0])), gd.Flip())
        gd.cost("of coins", nonsmooth_cost(bernoulli_samples @ W[0]) + jnp.log(1 - bernoulli_samples[2]))
        hot = gd.sample("hot", gd.OneHot(logits=(theta[1:3]).at[0, 2].set(-jnp.inf)), gd.Flip(flips=2))
        gd.cost("of hot", nonsmooth_cost(jnp.vdot(hot, W)) + jnp.log(1 - hot[0, 2]))
        index = gd.sample("index", gd.Categorical(probs=theta[3:]), gd.Flip(k=2))
        gd.cost("of index", nonsmooth_cost(jnp.asarray(W[0])[index].sum()))

    def exact(theta):
        def mean(probs, cost):
            outcomes = itertools.product(*(range(len(p)) for p in probs))
            return sum(jnp.prod(jnp.array([p[i] for p, i in zip(probs, o, strict=True)])) * cost(*o) for o in outcomes)

        p = theta[0, 0]
        return (
            mean([jnp.array([p, 1 - p])[::-1]] * 2, lambda a, b: nonsmooth_cost(a * W[0, 0] + b * W[0, 1]))
            + mean(
                [jax.nn.softmax(theta[1, :2]), jax.nn.softmax(theta[2])], lambda a, b: nonsmooth_cost(W[0, a] + W[1, b])
            )
            + mean([p / p.sum() for p in theta[3:]], lambda a, b: nonsmooth_cost(W[0, a] + W[0, b]))
        )

    theta = np.random.default_rng(0).uniform(0.2, 0.8, (5, 3)).astype(np.float32)
    assert_unbiased(make_gradient_fn(program, theta), jax.jit(jax.grad(exact))(theta), draws=50_000)


def test_counts():
    n = np.array([3, 1])

    def program(theta):
        x = gd.sample("x", npd.Poisson(theta[0]).expand([2]), gd.Flip())
        gd.cost("of x", jnp.abs(x[0] - 2 * x[1]))
        y = gd.sample("y", npd.Binomial(n, logits=theta[1:3]), gd.Flip())
        gd.cost("of y", jnp.sqrt(n - y).prod() * 4)  # NaN at n + 1

    def exact(theta):
        a, b = np.mgrid[:20, :20]
        counts = (poisson.pmf(a, theta[0]) * poisson.pmf(b, theta[0]) * np.abs(a - 2 * b)).sum()
        p = jax.nn.sigmoid(theta[1:3])
        roots = [sum(binom.pmf(k, n[i], p[i]) * np.sqrt(n[i] - k) for k in range(n[i] + 1)) for i in range(2)]
        return counts + 4 * roots[0] * roots[1]

    theta = np.float32([1.5, 0.3, -0.4])
    assert_unbiased(make_gradient_fn(program, theta), jax.jit(jax.grad(exact))(theta))


def test_a_quadratic_cost_needs_no_correction():
    def program(theta):
        z = gd.sample("z", gd.Bernoulli(logits=theta), gd.Flip())
        gd.cost("c", (z @ W[0] - 0.3) ** 2)
        return z

    theta = W[1]
    gradient, aux = jax.jit(jax.grad(gd.expectation(program, has_aux=True), has_aux=True))(theta, key=KEY)
    z = aux.output.array
    np.testing.assert_allclose(gradient, abs(z - jax.nn.sigmoid(theta)) * (z @ W[0] - 0.3) * W[0], atol=1e-6)


def test_nested_plates_with_masks_and_weights():
    def program(theta):
        shared = sample_bernoulli("shared", theta[0], gd.Flip())
        with gd.plate("rows", np.float32([0.5, np.nan, -1.0]), mask=np.array([True, False, True]), total=5) as x:
            z = sample_bernoulli("z", theta[1:] * x + shared, gd.Flip(k=2, flips=2))
            with gd.plate("columns", W[:, :2], weights=jnp.array([0.5, 1 + z[0]])) as w:
                gd.cost("c", nonsmooth_cost(z @ w + x))
            gd.cost("root", jnp.sqrt(z[1] - 0.5), weight=z[1] > 0)

    assert_matches_enumeration(program, np.float32([0.2, -0.5, 0.8]), draws=50_000)


@pytest.mark.parametrize(
    "estimators",
    [
        (gd.Flip(), gd.Flip(), gd.Flip()),
        (gd.Score(k=2), gd.Flip(), gd.Enumerate()),
        (gd.REBAR(), gd.Flip(), gd.Score()),
    ],
    ids=lambda estimators: "-".join(type(estimator).__name__ for estimator in estimators),
)
def test_a_chain_of_sites(estimators):
    def program(theta):
        z = 0.0
        for i, estimator in enumerate(estimators):
            z = z + W[0, i] * sample_bernoulli(f"z{i}", theta[i] + 3 * z, estimator)
            gd.cost(f"c{i}", jnp.sin(3 * z) * (i + 1))

    assert_matches_enumeration(program, np.float32([0.2, -0.9, -0.5]))


def test_between_two_pathwise_sites():
    def program(theta):
        z = sample_bernoulli("z", gd.sample("x", gd.Normal(theta[0], 1.0)), gd.Flip())
        gd.cost("c", jnp.sin(gd.sample("y", gd.Normal(theta[1] + 2 * z, 0.5))))

    def exact(theta):
        nodes, weights = np.polynomial.hermite_e.hermegauss(30)
        p = jax.nn.sigmoid(theta[0] + nodes) @ weights / weights.sum()
        return np.exp(-0.125) * (p * jnp.sin(theta[1] + 2) + (1 - p) * jnp.sin(theta[1]))

    theta = np.float32([0.3, -0.5])
    assert_unbiased(make_gradient_fn(program, theta), jax.jit(jax.grad(exact))(theta))


@jax.custom_vjp
def misleading(x):
    return x**3


misleading.defvjp(lambda x: (x**3, x), lambda x, cotangent: (cotangent * (1 - x),))


def test_through_steps_whose_cost_gradient_is_missing_wrong_or_infinite():
    box = gd.blackbox(lambda z: np.cos(3 * z @ W[1, :2]), batched=True)

    def program(theta):
        z = sample_bernoulli("z", theta, gd.Flip())
        doubled = jax.lax.while_loop(lambda x: x < 3, lambda x: 2 * x, z[0] + 0.7)
        gd.cost("c", box(z) + misleading(z @ W[0, :2]) + doubled + jnp.sqrt(z[1]) * (1 + z[0]))

    assert_matches_enumeration(program, np.float32([0.2, -0.5]), draws=50_000)


def test_the_counterfactual_run_repeats_only_what_a_flip_can_change():
    calls = []

    def counted(name):
        return gd.blackbox(lambda x: calls.append(name) or x)

    def program(theta, x):
        z = sample_bernoulli("z", theta, gd.Flip())
        jax.debug.callback(lambda _: calls.append("print"), z)
        gd.cost("c", z * counted("above")(x) + counted("below")(z))
        gd.metric("m", counted("metric")(z))

    jax.block_until_ready(jax.jit(make_gradient_fn(program, 0.0, 1.0, has_aux=True, derive=value_and_grad))(KEY))
    jax.effects_barrier()
    assert sorted(calls) == ["above", "below", "below", "metric", "print"]


def value_and_grad(loss):
    return jax.value_and_grad(loss, has_aux=True)


def walk(theta):
    """Two steps of two steps each. The costs are discounted, and each sample moves the later ones."""

    def inner(x, _):
        x = x + sample_bernoulli("up", theta[0] - 2 * x, gd.Flip()) - 0.4
        gd.cost("step", nonsmooth_cost(x))
        return x, x

    def outer(x, shift):
        x, path = gd.scan(inner, x + shift, np.zeros(2), discount=0.5)
        return x, path.prod()

    x, products = gd.scan(outer, theta[1], np.float32([0.0, 0.35]), discount=0.8)
    gd.cost("end", jnp.cos(2 * x) + products.sum())


def test_nested_scans_with_discounts():
    def exact(theta):
        def path(ups):
            chance, cost, x, products = 1.0, 0.0, theta[1], 0.0
            for i, shift in enumerate([0.0, 0.35]):
                x, product = x + shift, 1.0
                for j in range(2):
                    chance *= jax.nn.sigmoid((2 * ups[i, j] - 1) * (theta[0] - 2 * x))
                    x = x + ups[i, j] - 0.4
                    cost, product = cost + 0.8**i * 0.5**j * nonsmooth_cost(x), product * x
                products += product
            return chance * (cost + jnp.cos(2 * x) + products)

        return jax.vmap(path)(np.float32(list(itertools.product((0, 1), repeat=4))).reshape(-1, 2, 2)).sum()

    theta = np.float32([0.3, 0.1])
    assert_unbiased(make_gradient_fn(walk, theta), jax.jit(jax.grad(exact))(theta))


def test_before_and_inside_a_branch():
    def program(theta):
        with gd.plate("rows", np.float32([0.5, 1.0])) as x:
            gate = sample_bernoulli("gate", theta[0] * x, gd.Flip())

            def taken():
                z = sample_bernoulli("z", theta[1] * jnp.sqrt(gate - 0.5), gd.Flip(flips=2))
                gd.cost("inside", jnp.log(gate) + nonsmooth_cost(z * x))
                return z

            gd.cost("after", nonsmooth_cost(gd.cond(gate, taken, lambda: -x)))

    assert_matches_enumeration(program, np.float32([0.4, -0.6]), draws=30_000)


def test_before_and_inside_a_loop_that_a_flip_makes_longer():
    def program(theta):
        def toss(state):
            _, tosses, price = state
            gd.cost("price", price)
            return sample_bernoulli("heads", theta[1], gd.Flip()), tosses + 1, price

        start = sample_bernoulli("start", theta[0], gd.Flip()), 0.0, theta[2]
        gd.cost("square", gd.while_loop(lambda state: state[0] == 0, toss, start, max_steps=20, truncate=True)[1] ** 2)

    def exact(theta):
        start, p = jax.nn.sigmoid(theta[:2])
        return (1 - start) * (theta[2] / p + (2 - p) / p**2)

    theta = np.float32([-0.5, 0.6, 2.0])
    assert_unbiased(make_gradient_fn(program, theta), jax.jit(jax.grad(exact))(theta), draws=80_000)


def test_a_cost_gradient_through_a_loop_whose_length_the_site_does_not_change():
    def program(theta):
        z = sample_bernoulli("z", theta, gd.Flip())

        def step(state):
            gd.cost("c", nonsmooth_cost(state[1]))
            return state[0] + 1, 0.7 * state[1]

        gd.while_loop(lambda state: state[0] < 2, step, (0, z @ W[0, :2]), max_steps=5)

    assert_matches_enumeration(program, np.float32([0.2, -0.5]), draws=20_000)


def test_one_site_costs_the_plain_step_and_one_run_below_it_with_its_cost_gradient():
    def program(weights, x):
        with gd.plate("rows", x) as x:
            z = sample_bernoulli("z", x @ weights[0], gd.Flip())
            gd.cost("c", jnp.square(jnp.tanh(z @ weights[1]) @ weights[2] - x).sum())

    step = jax.jit(jax.grad(gd.expectation(program))).lower([jnp.ones((8, 8))] * 3, jnp.ones((4, 8)), key=KEY)
    plain, counterfactual = 2 + 3 + 3, 2 + 2  # the matrix products of each layer, forwards and backwards
    assert step.compile().as_text().count(" dot(") == plain + counterfactual


def rollout(theta, steps):
    def step(x, _):
        x = x + sample_bernoulli("up", theta - x, gd.Flip())
        gd.cost("c", nonsmooth_cost(x))
        return x, None

    gd.scan(step, 0.0, length=steps)


def test_the_loop_stays_rolled():
    short, long = (
        len(list_equations(trace_loss(lambda t, n=n: rollout(t, n), 0.0, derive=jax.grad).jaxpr)) for n in (20, 900)
    )
    assert long == short


def test_steps_that_do_not_affect_each_other_get_a_flip_each():
    def program(theta):
        gd.scan(lambda _, x: (None, gd.cost("c", (sample_bernoulli("z", x, gd.Flip()) > 0) * 3)), None, theta)

    # One flip for all three steps would leave two of them with no gradient.
    np.testing.assert_allclose(jax.jit(make_gradient_fn(program, jnp.zeros(3)))(KEY), 0.75)


def pair(theta, w=1.0):
    gd.cost("c", w * nonsmooth_cost(sample_bernoulli("z", theta, gd.Flip()) @ W[0, :2]))


def test_one_cost_in_aux_has_its_own_gradient():
    theta, loss = np.float32([0.2, -0.5]), gd.expectation(pair, has_aux=True)
    exact = jax.jit(make_gradient_fn(pair, theta, estimators={"z": gd.Enumerate()}))(KEY)
    assert_unbiased(lambda key: jax.grad(lambda theta: loss(theta, key=key)[1].costs["c"])(theta), exact)


@pytest.mark.parametrize("argnums", [(0, 0), (0, 1), (1, 0)])
def test_second_derivatives_are_rejected(argnums):
    with pytest.raises(gd.EstimatorError, match="'z' uses Flip, which is right only up to derivatives of order 1"):
        trace_loss(pair, jnp.zeros(2), 1.0, derive=lambda loss: jax.jacrev(jax.grad(loss, argnums[0]), argnums[1]))


def test_mixed_rows_and_inner_expectations_are_rejected():
    def mixed(theta):
        with gd.plate("rows", 3):
            z = sample_bernoulli("z", theta, gd.Flip())
        gd.cost("c", gd.average(z, "rows") ** 2)

    with pytest.raises(gd.EstimatorError, match="mixed below site 'z', but Flip"):
        trace_loss(mixed, 0.0)
    with pytest.raises(gd.EstimatorError, match="'z' uses Flip in an expectation inside another program"):
        trace_loss(lambda theta: gd.cost("outer", gd.expectation(pair)(theta, key=gd.key())), jnp.zeros(2))


class Mixable(gd.Flip):
    mixable = True


def test_bad_arguments():
    with pytest.raises(gd.EstimatorError, match="Mixable sets needs_twin"):
        trace_loss(pair, jnp.zeros(2), estimators={"z": Mixable()})
    with pytest.raises(gd.EstimatorError, match="Flip's flips"):
        gd.Flip(flips=0)
    with pytest.raises(gd.EstimatorError, match=r"Flip does not support numpyro\.Geometric"):
        trace_loss(lambda p: gd.cost("c", gd.sample("z", npd.Geometric(p), gd.Flip())), 0.5)


@pytest.mark.parametrize(("dtype", "promotion"), [(jnp.float32, "strict"), (jnp.bfloat16, "standard")])
def test_under_the_strict_flags_and_with_narrow_floats_in_64_bit_mode(dtype, promotion):
    def program(logits):
        def step(x, _):
            a = gd.sample("a", gd.Bernoulli(logits=logits + x), gd.Flip(flips=2))
            b = gd.sample("b", gd.OneHot(logits=logits), gd.Flip())
            gd.cost("c", (a * b).sum() * gd.sample("i", gd.Categorical(logits=logits), gd.Flip()).astype(dtype))
            return a * b, None

        with gd.plate("rows", 2):
            gd.scan(step, logits, length=2)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion(promotion),
        jax.enable_x64(promotion == "standard"),
    ):
        assert trace_loss(program, jnp.zeros(3, dtype), derive=jax.grad).out_avals[0].dtype == dtype
