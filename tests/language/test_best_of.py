import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY
from tests.statistics import assert_unbiased


def logged_program(logits, costs, k):
    with gd.plate("tries", (logits, costs)) as (logit, cost):
        gd.sample("z", gd.Bernoulli(logits=logit), drawn=gd.Drawn(1))
        gd.best_of("best", cost, "tries", k)


def average_over_subsets(costs, k):
    return np.mean([min(chosen) for chosen in itertools.combinations(costs, k)]) if len(costs) >= k else 0


@pytest.mark.parametrize(
    ("costs", "k"), [([3, 1, 4, 2], 2), ([2, 2, 5, -1, np.inf, 0], 3), ([3, 1], 2), ([3, 1, 8], 1)]
)
def test_the_value_and_each_rows_baseline_are_means_over_subsets(costs, k):
    costs = np.array(costs, np.float32)
    value, gradient = jax.jit(jax.value_and_grad(gd.expectation(lambda x: logged_program(x, costs, k))))(
        np.zeros(len(costs)), key=KEY
    )
    assert_allclose(value, average_over_subsets(costs, k), rtol=1e-6)
    assert_allclose(
        2 * gradient, [value - average_over_subsets(np.delete(costs, i), k) for i in range(len(costs))], atol=1e-5
    )


def test_many_rows_do_not_overflow():
    value = gd.expectation(lambda x: logged_program(x, np.arange(1.0, 3001), 1000))(np.zeros(3000), key=KEY)
    assert_allclose(value, 3001 / 1001, rtol=1e-5)  # the mean of the least of a random subset


def test_pass_at_k_is_unbiased_to_second_order():
    def program(logit):
        with gd.plate("tries", 5):
            gd.best_of("pass", -gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=1)), "tries", 3)

    def orders(f, **kwargs):
        return [0.3 * f(-1.0, **kwargs), jax.grad(f)(-1.0, **kwargs), jax.hessian(f)(-1.0, **kwargs)]

    exact = jax.jit(lambda: orders(lambda x: jax.nn.sigmoid(-x) ** 3 - 1))()
    assert_unbiased(lambda key: orders(gd.expectation(program), key=key), exact, draws=40_000)


@pytest.mark.parametrize(
    ("k", "mix", "mask", "message"),
    [(4, False, None, "has only 3"), (2, True, None, "to be independent"), (2, False, np.ones(3, bool), "count alike")],
)
def test_misuse_is_rejected(k, mix, mask, message):
    def program(logit):
        with gd.plate("tries", 3, mask=mask):
            z = gd.sample("z", gd.Bernoulli(logits=logit))
            gd.best_of("best", z - gd.average(z, "tries") if mix else z, "tries", k)

    with pytest.raises(gd.PlateError, match=message):
        jax.eval_shape(gd.expectation(program), jnp.zeros(()), key=KEY)
