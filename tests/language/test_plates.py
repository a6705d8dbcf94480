import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import (
    KEY,
    enumerate_bernoulli,
    make_gradient_fn,
    sample_bernoulli,
    sigmoid,
    sigmoid_derivative,
    trace_loss,
    value_and_grad,
)
from tests.statistics import assert_unbiased

ROWS = np.array([1.0, 2.0, 6.0], "float32")


@pytest.mark.parametrize("estimator", [gd.Score(k=4), gd.Enumerate(), gd.DisARM()], ids=repr)
def test_a_subsample_is_scaled_to_its_total_once(estimator):
    def program(t):
        with gd.plate("data", 2, total=10):
            gd.cost("c", sample_bernoulli("z", t, estimator))

    assert_unbiased(make_gradient_fn(program, 0.3), 10 * sigmoid_derivative(0.3), draws=10_000)


def test_a_cost_that_ignores_the_row_still_counts_for_each():
    def program(t):
        with gd.plate("data", 3, total=30):
            gd.cost("c", t)

    assert_allclose(value_and_grad(program, 2.0), [60, 30])


@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({}, 3),
        ({"total": np.array(6.0)}, 18),
        ({"weights": [1, 0, 2]}, 13),
        ({"mask": [True, False, True]}, 3.5),
        ({"mask": [True, False, True], "total": 4}, 14),
        ({"mask": [0, 1, 1], "weights": [np.nan, 1, 2]}, 14),
        ({"mask": [False] * 3}, 0),
    ],
    ids=str,
)
def test_rows_are_weighted(options, exact):
    def program(t):
        with gd.plate("data", ROWS, **options) as x:
            gd.cost("c", t * x)

    assert_allclose(value_and_grad(program, 1.0), [exact, exact], rtol=1e-6)


@pytest.mark.parametrize(("mask", "exact"), [([False, True], [1.4189385, -1]), ([False, False], [0, 0])])
def test_a_masked_row_adds_nothing_even_if_it_holds_nan(mask, exact):
    def program(mean, xs):
        with gd.plate("data", xs, mask=mask) as x:
            gd.cost("c", -gd.Normal(mean, 1.0).log_prob(x))

    assert_allclose(value_and_grad(program, 0.0, jnp.array([np.nan, 1])), exact, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_cost_of_weight_zero_adds_nothing(bad):
    def program(t):
        gd.cost("off", t * bad, weight=0)
        with gd.plate("data", np.array([bad, 2])) as x:
            gd.cost("c", (t * x) ** 2 + 0 * sample_bernoulli("z", t), weight=x == 2)

    assert_allclose(value_and_grad(program, 1.0), [2, 4], rtol=1e-6)


def test_weights_of_zero_keep_their_derivative():
    def program(w):
        gd.cost("alone", 5.0, weight=w[0])
        with gd.plate("data", ROWS, weights=w) as x:
            gd.cost("c", x)

    assert_allclose(value_and_grad(program, jnp.zeros(3))[1], [6, 2, 6])


def test_nested_plates_may_be_ragged():
    def program(t, table):
        with gd.plate("sequences", table) as row, gd.plate("tokens", row, mask=row > 0) as x:
            gd.cost("c", t * x)

    assert_allclose(value_and_grad(program, 1.0, jnp.array([[1.0, 3.0], [8.0, np.nan]])), [5, 5])


def test_reopening_continues_the_same_rows():
    def program(t, xs):
        with gd.plate("data", xs, mask=xs > 1) as x:
            z = enumerate_bernoulli("z", t * x)
        with gd.plate("data", 10 * xs, mask=xs > 1) as y:
            gd.cost("c", z * y)

    assert_allclose(value_and_grad(program, 0.3, ROWS)[0], (sigmoid(0.3 * ROWS) * 10 * ROWS)[1:].mean(), rtol=1e-6)


@pytest.mark.parametrize("share", [False, True])
def test_blocks_that_disagree_may_coexist_but_not_share(share):
    def program(t):
        with gd.plate("data", ROWS) as x:
            gd.cost("mean", x)
        with gd.plate("data", ROWS, total=3) as y:
            gd.cost("sum", x if share else y)

    if share:
        with pytest.raises(gd.PlateError, match="'data' disagree"):
            trace_loss(program, 0.0)
    else:
        assert value_and_grad(program, 0.0)[0] == 12


def test_gather_and_average_respect_weights_and_masks_inside_and_after():
    def program():
        with gd.plate("data", ROWS, weights=[1, 5, 3], mask=[True, False, True]) as x:
            centred = x - gd.average(x, "data")
        return centred, gd.gather({"x": x}, "data"), gd.average(x > 2, "data")

    centred, gathered, share = gd.run(program)(key=KEY)
    assert_allclose(centred[::2], [-3.75, 1.25])
    assert_allclose(gathered["x"], [1, 0, 6])
    assert share == 0.75


def test_gather_is_correct_on_a_cache_hit():
    total = jax.jit(lambda x: gd.gather(x, "data").sum())

    @jax.jit
    def rows(xs):
        with gd.plate("data", xs) as x:
            return x

    for xs in (ROWS, ROWS[:2], ROWS):
        assert gd.run(lambda xs: total(rows(xs)))(xs, key=KEY) == xs.sum()


@pytest.mark.parametrize("estimator", [gd.Score(k=2), gd.DisARM()], ids=repr)
def test_a_row_is_credited_with_its_effect_on_other_rows(estimator):
    def program(t):
        with gd.plate("data", 2):
            z = sample_bernoulli("z", t, estimator)
            gd.cost("c", z * gd.average(z, "data"))

    p = sigmoid(0.3)  # E = (p + p²) / 2
    assert_unbiased(make_gradient_fn(program, 0.3), (0.5 + p) * sigmoid_derivative(0.3))


def test_an_enumerated_site_may_follow_mixing_but_not_precede_it():
    def program(t, mix_after):
        with gd.plate("data", ROWS) as x:
            z = enumerate_bernoulli("z", t + x - gd.average(x, "data"))
            gd.cost("c", gd.average(z, "data") if mix_after else z)

    assert_allclose(value_and_grad(lambda t: program(t, False), 0.0)[0], sigmoid(ROWS - 3).mean(), rtol=1e-6)
    with pytest.raises(gd.EstimatorError, match="'data' is mixed below site 'z'"):
        trace_loss(lambda t: program(t, True), 0.0)


def test_iwae_is_unbiased_and_vimco_lowers_its_variance():
    def program(t, baseline):
        with gd.plate("particles", 3):
            q = gd.Bernoulli(logits=t)
            z = gd.sample("z", q, gd.Score(k=1, baseline=baseline))
            gd.iwae("bound", z - 5 - q.log_prob(z), "particles")

    def exact(t):
        p, ones = jax.nn.sigmoid(t), np.arange(4)
        mean = (ones * np.exp(-4) / p + (3 - ones) * np.exp(-5) / (1 - p)) / 3
        return -(np.array([1, 3, 3, 1]) * p**ones * (1 - p) ** (3 - ones) * jnp.log(mean)).sum()

    assert_unbiased(make_gradient_fn(program, -1.0, "auto"), jax.grad(exact)(-1.0))
    keys = jax.random.split(KEY, 2000)
    vimco, plain = (jax.jit(jax.vmap(make_gradient_fn(program, -1.0, b)))(keys).var() for b in ("auto", None))
    assert vimco < plain / 10


def test_vimco_matches_its_formula():
    def program(t, offsets):
        with gd.plate("particles", offsets) as offset:
            z = sample_bernoulli("z", t, gd.Score(k=1))
        gd.iwae("bound", z + offset, "particles")
        return z

    (_, aux), grad = value_and_grad(program, 0.3, ROWS, has_aux=True)
    z = np.asarray(aux.output)
    logs = z + ROWS

    def bound(logs):
        return -np.log(np.exp(logs).mean())

    without = [bound(np.where(np.arange(3) == k, np.delete(logs, k).mean(), logs)) for k in range(3)]
    assert_allclose(grad, ((bound(logs) - np.array(without)) * (z - sigmoid(0.3))).sum(), rtol=1e-4)
