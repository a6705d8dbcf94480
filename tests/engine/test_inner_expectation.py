"""An expectation inside a program."""

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from tests.helpers import make_gradient_fn, sample_bernoulli, trace_loss
from tests.statistics import assert_unbiased


def inner(t, estimator):
    gd.cost("c", (sample_bernoulli("z", t, estimator) - t) ** 2)


def outer(t, estimator):
    value, grad = jax.value_and_grad(gd.expectation(inner))(t, estimator)
    gd.cost("c", (t - grad) ** 2 + value**2)


def two_samples(t):
    """The outer objective, summed over both draws of the inner leave-one-out estimate."""
    p, total = jax.nn.sigmoid(t), 0.0
    for z in jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]]):
        f = (z - t) ** 2
        grad = ((f - f[::-1]) * (z - p) - 2 * (z - t)).mean()
        total += jnp.where(z, p, 1 - p).prod() * ((t - grad) ** 2 + f.mean() ** 2)
    return total


def enumerated(t):
    value, grad = jax.value_and_grad(lambda t: jax.nn.sigmoid(t) * (1 - 2 * t) + t**2)(t)
    return (t - grad) ** 2 + value**2


@pytest.mark.parametrize(("estimator", "exact"), [(gd.Score(k=2), two_samples), (gd.Enumerate(), enumerated)])
def test_the_outer_derivatives_are_unbiased(estimator, exact):
    def both(loss):
        return lambda *args, **kwargs: (jax.grad(loss)(*args, **kwargs), jax.hessian(loss)(*args, **kwargs))

    assert_unbiased(make_gradient_fn(outer, -0.7, estimator, derive=both), jax.jit(both(exact))(-0.7))


def test_inner_draws_differ_by_row_even_with_one_key():
    noise = gd.expectation(lambda: gd.cost("c", gd.sample("z", gd.Normal(0.0, 1.0))))

    def program(key):
        with gd.plate("tasks", 3):
            return noise(key=key)

    assert len(set(gd.run(program)(jax.random.key(0)).tolist())) == 3


def test_a_coupled_inner_estimator_is_rejected():
    with pytest.raises(gd.EstimatorError, match="DisARM in an expectation inside another program"):
        trace_loss(lambda t: outer(t, gd.DisARM()), 0.0)
