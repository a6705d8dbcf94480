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
    value_and_grad,
)
from tests.statistics import assert_unbiased

ROWS = np.array([1.0, 2.0, 6.0], "float32")


def test_writes_under_a_plate_are_combined_by_reduce():
    mean, most, stored = gd.StateVar(0.0), gd.StateVar(0.0, reduce=lambda x: x.max(0)), gd.StateVar(7.0, reduce=None)
    count = gd.StateVar(0)

    def program():
        with gd.plate("data", ROWS) as x:
            for variable in (mean, most, stored):
                variable.assign(x)
            count.assign(count.value + 1)
        gd.cost("c", mean.value + most.value + stored.value)

    assert gd.expectation(program)(key=KEY) == 16
    assert [float(v.value) for v in (mean, most, stored, count)] == [3, 6, 7, 1]
    assert count.dtype == jnp.int32


def test_a_write_is_averaged_over_active_rows_and_enumerated_outcomes():
    seen = gd.StateVar(5.0)

    def program(mask):
        with gd.plate("data", ROWS, mask=mask) as x:
            seen.assign(enumerate_bernoulli("z", x))
            gd.cost("c", x)

    loss = gd.expectation(program)
    loss(np.zeros(3, bool), key=KEY)
    assert seen.value == 5
    loss(ROWS < 3, key=KEY)
    assert_allclose(seen.value, sigmoid(ROWS[:2]).mean(), rtol=1e-6)


def test_a_custom_reduce_under_a_mask_is_rejected():
    total = gd.StateVar(0.0, reduce=lambda x: x.sum(0))

    def program():
        with gd.plate("data", ROWS, mask=ROWS > 1) as x:
            total.assign(x)

    with pytest.raises(gd.StateError, match="masked plate 'data'"):
        gd.run(program)(key=KEY)


def test_a_random_state_differs_by_row_and_by_call():
    random = gd.RandomState(0)

    def program():
        with gd.plate("data", 4):
            return jax.random.bits(random.next_key())

    run = gd.run(program)
    assert len(np.unique([run(key=KEY), run(key=KEY)])) == 8


def test_a_variable_carries_credit_through_a_scan():
    def program(t):
        last = gd.StateVar(0.0)

        def step(carry, _):
            gd.cost("c", last.value)
            last.assign(sample_bernoulli("z", t))
            return carry, None

        gd.scan(step, None, length=3)

    assert_unbiased(make_gradient_fn(program, 0.3), 2 * sigmoid_derivative(0.3))


def test_a_scan_writes_variables():
    count = gd.StateVar(0)

    def program():
        with gd.plate("data", 2):
            gd.scan(lambda c, _: (c + sample_bernoulli("z", 0.0), count.assign(count.value + 1)), 0.0, length=5)

    gd.run(program)(key=KEY)
    assert count.value == 5


def test_the_default_key_advances_also_under_gd_jit_and_is_rejected_under_jax_jit():
    loss = gd.expectation(lambda: gd.cost("c", gd.sample("z", gd.Normal(0.0, 1.0))))
    gd.seed(3)
    plain = [float(loss()), float(loss())]
    gd.seed(3)
    compiled = gd.jit(loss)
    assert_allclose([compiled(), compiled()], plain, rtol=1e-6)
    assert plain[0] != plain[1]
    with pytest.raises(gd.StateError, match="key="):
        jax.jit(loss)()


def test_a_module_is_traced_once_under_plain_grad_and_gd_grad():
    class Model(gd.Module):
        def __init__(self):
            self.logit = gd.TrainVar(0.3)

    calls = []

    def program(model):
        calls.append(None)
        gd.cost("c", enumerate_bernoulli("z", model.logit.value))

    loss = gd.expectation(program)
    for grad in (jax.grad, jax.grad, gd.grad):
        assert_allclose(jax.tree.leaves(grad(loss)(Model(), key=KEY)), [sigmoid_derivative(0.3)], rtol=1e-6)
    assert len(calls) == 1


def test_trace_and_a_failed_program_leave_variables_alone():
    count = gd.StateVar(0)

    def program(t):
        count.assign(count.value + 1)
        gd.cost("c", t)

    gd.trace(program)(0.0, key=KEY)
    with pytest.raises(gd.GradiceError):
        value_and_grad(program, jnp.zeros(2))
    assert count.value == 0
