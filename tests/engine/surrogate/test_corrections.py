import itertools

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from gradice.extend import Baseline
from tests.helpers import KEY, list_equations, make_gradient_fn, sample_bernoulli, trace_loss
from tests.statistics import assert_unbiased


def chain(length):
    def program(theta):
        z = 0.0
        for i in range(length):
            z = sample_bernoulli(f"z{i}", theta + 3 * z, gd.REBAR(temperature=1.0))
        gd.cost("c", 3 + z**2)

    return program


def test_the_gradient_of_a_chain_of_sites_with_cost_gradients_grows_at_most_quadratically():
    sizes = {n: len(list_equations(trace_loss(chain(n), 0.3, derive=jax.grad).jaxpr)) for n in (1, 3)}
    assert sizes[3] < 6 * sizes[1]  # 1 + 2 + 3


def test_such_a_chain_is_unbiased():
    def exact(theta):
        def chance(z, logit):
            return jax.nn.sigmoid((2 * z - 1) * logit)

        return sum(chance(a, theta) * chance(b, theta + 3 * a) * b for a, b in itertools.product((0, 1), repeat=2))

    assert_unbiased(make_gradient_fn(chain(2), -1.0), jax.grad(exact)(-1.0))


class Released(gd.Pathwise):
    """Adds a correction to an estimator that has none, and declares nothing."""

    def correction(self, distribution, draws, costs):
        return distribution.loc * costs.value


def test_an_estimator_that_declares_no_traits_is_still_called():
    def program(theta):
        gd.cost("c", 5 + 0 * gd.sample("z", gd.Normal(theta, 1.0), Released()))

    assert not gd.Pathwise.needs_costs
    assert jax.grad(gd.expectation(program))(0.0, key=KEY) == 5


class Halved(Baseline):
    unbiased = False

    def advantage(self, costs):
        return costs.value / 2

    def fit(self, costs):
        return jnp.abs(costs.value)


def test_a_users_baseline_gives_the_advantage():
    def gradient(baseline):
        def program(theta):
            gd.cost("c", 3 + 0 * sample_bernoulli("z", theta, gd.Score(k=1, baseline=baseline)))

        return jax.grad(gd.expectation(program, has_aux=True), has_aux=True)(0.3, key=KEY)

    halved, aux = gradient(Halved())
    assert halved == pytest.approx(gradient(None)[0] / 2)
    assert aux.fits == {"z": 3}
    assert gd.Score().unbiased and not gd.Score(baseline=Halved()).unbiased
