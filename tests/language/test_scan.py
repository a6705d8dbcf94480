import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import (
    KEY,
    list_equations,
    make_gradient_fn,
    sample_bernoulli,
    sigmoid,
    sigmoid_derivative,
    trace_loss,
    value_and_grad,
)
from tests.statistics import assert_unbiased


def delayed_cost_program(logits, estimator=None, discount=1.0):
    def step(previous, logit):
        gd.cost("c", previous)
        z = sample_bernoulli("z", logit, estimator)
        return z, z

    return gd.scan(step, 0.0, logits, discount=discount)


@pytest.mark.parametrize("discount", [1.0, 0.5])
def test_a_delayed_cost_is_credited_to_the_sample_before_it(discount):
    exact = sigmoid_derivative(0.3) * np.array([discount, discount**2, 0])
    assert_unbiased(make_gradient_fn(lambda t: delayed_cost_program(t, discount=discount), jnp.full(3, 0.3)), exact)


def test_a_step_is_charged_only_for_the_costs_that_it_reaches():
    def program(logits):
        last, zs = delayed_cost_program(logits, gd.Score(k=1))
        gd.cost("after", 10 + last)
        return zs

    (_, aux), grad = value_and_grad(program, jnp.zeros(12), has_aux=True)
    z = np.asarray(aux.output)
    assert_allclose(grad, (z + 10 * (np.arange(12) == 11)) * (z - 0.5), rtol=1e-6)


def test_a_cost_on_stacked_outputs_is_unbiased_at_second_order():
    def program(t):
        gd.cost("all", gd.scan(lambda z, _: (sample_bernoulli("z", t + z),) * 2, 0.0, length=2)[1].prod())

    exact = jax.hessian(lambda t: jax.nn.sigmoid(t) * jax.nn.sigmoid(t + 1))(-1.0)
    assert_unbiased(make_gradient_fn(program, -1.0, derive=jax.hessian), exact)


def test_a_weight_ends_episodes_of_different_lengths():
    def program(t):
        def step(carry, _):
            gd.cost("c", jnp.where(carry["alive"], 1.0, jnp.nan), weight=carry["alive"])
            return {"alive": carry["alive"] & (sample_bernoulli("z", t) > 0)}, None

        gd.scan(step, {"alive": True}, length=4)

    p = sigmoid(0.3)  # the length is 1 + p + p² + p³
    assert_unbiased(make_gradient_fn(program, 0.3), (1 + 2 * p + 3 * p**2) * sigmoid_derivative(0.3))


def test_a_derivative_flows_through_the_carry():
    def program(a):
        def step(x, _):
            return gd.sample("x", gd.Normal(a * x, 1.0)), None

        gd.cost("c", gd.scan(step, 1.0, length=3)[0] ** 2)

    assert_unbiased(make_gradient_fn(program, 0.9), 6 * 0.9**5 + 4 * 0.9**3 + 2 * 0.9)  # E = a⁶ + a⁴ + a² + 1


def test_the_loop_stays_rolled():
    short, long = (trace_loss(delayed_cost_program, jnp.zeros(n), derive=jax.grad) for n in (20, 2000))
    assert len(list_equations(short)) == len(list_equations(long))


def test_a_critic_sees_the_cost_to_go_in_its_own_steps_units_where_the_discount_underflows():
    steps, discount = 300, 0.5

    def program(values):
        def step(total, value):
            total += 0 * sample_bernoulli("z", 0.0, gd.Score(k=1, baseline=gd.Learned(value)))
            gd.cost("c", 1 + total)
            return total, None

        with gd.plate("episodes", 2, total=50):
            gd.scan(step, 0.0, values, discount=discount)

    to_go = 2 * (1 - discount ** np.arange(steps, 0, -1))
    (loss, aux), grad = value_and_grad(program, jnp.zeros(steps), has_aux=True)
    assert_allclose([loss, aux.fits["z"]], [100, (to_go**2).mean()], rtol=1e-5)
    assert_allclose(grad, -2 * to_go / steps, rtol=1e-5)
    (_, aux), grad = value_and_grad(program, jnp.zeros(steps), has_aux=True, fit=False)
    assert not aux.fits
    assert not grad.any()


def test_side_effects_happen_once_for_each_step_in_order():
    seen = []

    def program():
        def step(carry, x):
            jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
            return carry + sample_bernoulli("z", 0.0), None

        return gd.scan(step, 0.0, jnp.arange(4))[0]

    gd.run(program)(key=KEY)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_a_scan_without_statements_may_be_differentiated_inside_a_program():
    def program(t):
        gd.cost("c", jax.grad(lambda t: gd.scan(lambda c, _: (c * t, None), 1.0, length=3)[0])(t))

    assert_allclose(value_and_grad(program, 2.0), [12, 12])


def test_a_scan_of_no_steps_adds_nothing():
    def program(t):
        gd.cost("after", t + delayed_cost_program(jnp.zeros(0))[0])

    assert_allclose(value_and_grad(program, 2.0), [2, 1])
