import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradice as gd
from tests.helpers import KEY, sample_bernoulli, sigmoid
from tests.statistics import assert_unbiased

LOGITS = np.array([-1.0, 2.0], "float32")


def rollout(logits, estimator=None):
    with gd.plate("data", logits) as logit:
        return gd.scan(lambda total, _: (total + (z := sample_bernoulli("z", logit, estimator)), z), 0.0, length=3)


@pytest.mark.parametrize("estimator", [gd.Enumerate(), gd.GumbelSoftmax(5.0)], ids=repr)
def test_run_makes_one_true_sample_whatever_the_estimator(estimator):
    run = gd.run(lambda: rollout(LOGITS, estimator)[1] == 1)
    assert_unbiased(lambda key: run(key=key).astype(float), np.tile(sigmoid(LOGITS)[:, None], 3), draws=10_000)


def test_greedy_takes_the_mode():
    assert_array_equal(gd.run(rollout, greedy=True)(LOGITS, key=KEY)[0], [0, 3])


@pytest.mark.parametrize(("given", "totals"), [(1, [3, 3]), ([[1, 0, 0], [0, 1, 1]], [1, 2])])
def test_values_fix_a_site_for_all_rows_or_for_each(given, totals):
    assert_array_equal(gd.run(rollout, values={"z": given})(LOGITS, key=KEY)[0], totals)


def test_later_sites_follow_a_fixed_one():
    def program():
        return sample_bernoulli("b", 100.0 * (gd.sample("a", gd.Categorical(logits=jnp.zeros(3))) - 1.5))

    assert [gd.run(program, values={"a": a})(key=KEY) for a in (1, 2)] == [0, 1]


def test_run_is_differentiable_only_where_the_sample_is():
    assert_allclose(jax.grad(gd.run(lambda t: gd.sample("z", gd.Normal(t, 1.0))))(0.0, key=KEY), 1)
    with pytest.raises(gd.EstimatorError, match=r"gd\.expectation"):
        jax.grad(gd.run(lambda t: sample_bernoulli("z", t)))(0.0, key=KEY)


def choose(logits):
    return gd.sample("action", gd.Categorical(logits=logits))


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(("logits", "message"), [([0, np.nan, 9], "hold NaN"), ([-np.inf] * 3, "all -inf")])
def test_a_result_from_an_undefined_distribution_is_an_error(logits, message, greedy):
    with pytest.raises(gd.GradiceError, match=f"Site 'action'.*{message}"):
        gd.run(choose, greedy=greedy)(jnp.array(logits), key=KEY)


def test_that_error_is_raised_under_jit_and_vmap():
    run = jax.jit(jax.vmap(lambda logits: gd.run(choose, greedy=True)(logits, key=KEY)))
    assert run(jnp.array([[0.0, 1.0], [1.0, 0.0]])).tolist() == [1, 0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="logits hold NaN"):
        run(jnp.array([[0.0, 1.0], [jnp.nan, 0.0]])).block_until_ready()


def test_an_undefined_draw_that_does_not_count_is_no_error():
    logits, is_done = jnp.array([[-jnp.inf, 0.0], [-jnp.inf, -jnp.inf]]), jnp.array([False, True])

    def discard(logits, is_done):
        with gd.plate("rows", (logits, is_done)) as (row, is_done):
            return jnp.where(is_done, -1, choose(row))

    def switch_off(logits, is_done):
        with gd.plate("rows", (logits, is_done)) as (row, is_done):
            gd.cost("cost", action := choose(row), weight=~is_done)
            return action

    def mask(logits, is_done):
        with gd.plate("rows", logits, mask=~is_done) as row:
            return choose(row)

    for program in (discard, switch_off, mask):
        assert gd.run(program)(logits, is_done, key=KEY)[0] == 1
    assert gd.run(choose, values={"action": 1})(logits[1], key=KEY) == 1
