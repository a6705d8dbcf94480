import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY, list_equations, sample_bernoulli, trace_loss, value_and_grad
from tests.statistics import assert_unbiased


def flips(logit, max_steps=24, truncate=False):
    def flip(state):
        return sample_bernoulli("z", logit) == 0, state[1] + 1

    count = gd.while_loop(lambda state: state[0], flip, (True, 0), max_steps=max_steps, truncate=truncate)[1]
    gd.cost("flips", count)
    return count


def flips_in_the_condition(logit):
    gd.cost("first", 1.0)
    gd.while_loop(lambda _: sample_bernoulli("z", logit) == 0, lambda _: gd.cost("more", 1.0), None, max_steps=24)


@pytest.mark.parametrize("program", [flips, flips_in_the_condition])
def test_the_number_of_flips_until_heads(program):
    estimate = jax.value_and_grad(gd.expectation(program))
    assert_unbiased(lambda key: estimate(0.3, key=key), [1 + np.exp(-0.3), -np.exp(-0.3)], draws=20_000)


def test_running_out_of_steps_is_loud_unless_the_loop_is_truncated():
    (loss, aux), gradient = value_and_grad(lambda logit: flips(logit, 3), -9.0, has_aux=True)
    assert np.isnan([loss, gradient]).all()
    assert ["max_steps=3" in message for message, happened in aux.faults.items() if happened] == [True]
    with pytest.raises(gd.GradiceError, match="max_steps=3"):
        gd.run(flips)(-9.0, 3, key=KEY)
    assert gd.expectation(flips)(-9.0, 3, True, key=KEY) == 3
    assert gd.run(flips)(np.inf, 1, key=KEY) == 1  # it may finish on its last step


def countdown(a, lengths, seen):
    def body(state):
        gd.cost("c", jnp.sqrt(a * state))  # NaN in the rows that have finished
        return seen(state) - 1

    with gd.plate("rows", lengths) as length:
        gd.while_loop(lambda state: state > 0, body, length, max_steps=50)


def test_each_row_stops_in_its_own_time_across_chunks():
    lengths, calls = np.float32([-1, 2, 19, 50]), []
    loss = gd.expectation(lambda a: countdown(a, lengths, gd.blackbox(lambda x: (calls.append(x), x)[1])))
    total = sum(np.sqrt(np.arange(1, n + 1)).sum() for n in lengths) / 4
    assert_allclose(jax.jit(jax.value_and_grad(loss))(1.0, key=KEY), [total, total / 2], rtol=1e-5)
    assert len(calls) == 71
    assert_allclose(jax.jit(jax.hessian(loss))(1.0, key=KEY), -total / 4, rtol=1e-5)


def test_no_step_runs_once_every_row_has_finished():
    steps = []

    def seen(state):
        jax.debug.callback(lambda: steps.append(1))
        return state

    gd.expectation(lambda a: countdown(a, np.float32([1, 3]), seen))(1.0)
    jax.effects_barrier()
    assert len(steps) == 3


def test_the_loop_stays_rolled_and_keeps_little_for_the_backward_pass():
    def program(w, max_steps):
        with gd.plate("rows", 4):
            step = lambda state: (sample_bernoulli("z", 0.0, gd.Score(k=1)), jnp.tanh(w @ state[1]))  # noqa: E731
            gd.cost("c", gd.while_loop(lambda s: s[0], step, (1.0, w[0]), max_steps=max_steps)[1].sum())

    def gradient(max_steps):
        return list_equations(trace_loss(lambda w: program(w, max_steps), jnp.ones((64, 64)), derive=jax.grad).jaxpr)

    short, long = gradient(400), gradient(10_000)
    assert len(short) == len(long)
    assert max(v.aval.size for e in long for v in e.outvars) < 10_000 * 4 * 4


def test_outside_a_program_it_is_the_loop_of_jax_with_variables():
    total = gd.StateVar(0)

    def body(n):
        total.assign(total + n)
        return n - 1

    assert gd.while_loop(lambda n: n > 0, body, 4, max_steps=10) == 0 and total.value == 10
    assert gd.jit(lambda: gd.while_loop(lambda n: n > 0, body, 4, max_steps=2, truncate=True))() == 2
    with pytest.raises(gd.GradiceError, match="max_steps=2"):
        gd.while_loop(lambda n: n > 0, body, 4, max_steps=2)
    assert total.value == 17


@pytest.mark.parametrize(
    ("message", "arguments", "options"),
    [
        ("two functions", (0, abs, abs), {}),
        ("max_steps must be", (abs, abs, 0), {"max_steps": 0}),
        ("True or False", (abs, abs, 0), {"truncate": 3}),
        ("must be a scalar", (abs, abs, np.ones(2)), {}),
        (r"float32\[2\] from body_fn", (abs, lambda _: jnp.ones(2), 1.0), {}),
    ],
)
def test_bad_input_is_rejected(message, arguments, options):
    with pytest.raises(gd.ArgumentError, match=message):
        gd.while_loop(*arguments, **{"max_steps": 3, **options})
