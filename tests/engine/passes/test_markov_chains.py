"""`Enumerate` in a scan, beside sampled sites. test_random_chains.py has the programs that are wholly enumerated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import (
    KEY,
    enumerate_bernoulli,
    make_gradient_fn,
    sample_bernoulli,
    sigmoid,
    trace_loss,
    value_and_grad,
)
from tests.statistics import assert_unbiased

THETA = jnp.array([0.4, -0.8])


def test_a_long_chain_stays_exact():
    def program(logit):
        gd.cost("last", gd.scan(lambda z, _: (enumerate_bernoulli("z", logit * z), None), 0.0, length=10_000)[0])

    stationary = lambda logit: 0.5 / (1.5 - jax.nn.sigmoid(logit))  # noqa: E731
    np.testing.assert_allclose(value_and_grad(program, 1.0), jax.value_and_grad(stationary)(1.0), rtol=1e-5)


def test_sampled_sites_before_beside_and_after_the_chain():
    def program(theta):
        def step(carry, _):
            z, wind = carry
            z = enumerate_bernoulli("z", 2 * z - wind + bias)
            gd.cost("c", z * sample_bernoulli("child", theta[1] * z) + wind)
            return (z, sample_bernoulli("wind", theta[1] + wind)), None

        bias = sample_bernoulli("bias", theta[0])
        (z, _), _ = gd.scan(step, (0.0, 0.0), length=3, discount=0.8)
        gd.cost("end", 2 * sample_bernoulli("after", theta[0] * z))

    def exact(theta):
        def given(bias):
            z, wind = jnp.array([0.0, 0, 1, 1]), jnp.array([0.0, 1, 0, 1])
            chance = lambda logits, x: jax.nn.sigmoid(logits[:, None] * (2 * x - 1))  # noqa: E731
            moves = chance(2 * z - wind + bias, z) * chance(theta[1] + wind, wind)
            state, total = jnp.eye(4)[0], 0
            for t in range(3):
                total += 0.8**t * (state @ wind + state @ moves @ z * jax.nn.sigmoid(theta[1]))
                state @= moves
            return total + 2 * state @ jax.nn.sigmoid(theta[0] * z)

        return jax.nn.sigmoid(theta[0]) * given(1) + jax.nn.sigmoid(-theta[0]) * given(0)

    assert_unbiased(make_gradient_fn(program, THETA), jax.jit(jax.grad(exact))(THETA))


def test_a_pathwise_sample_may_carry_the_state():
    def program(loc):
        def step(x, _):
            gd.cost("c", x)
            return gd.sample("x", gd.Normal(loc * enumerate_bernoulli("z", 0.3), 1.0)), None

        gd.cost("last", gd.scan(step, 0.0, length=3)[0])

    np.testing.assert_allclose(value_and_grad(program, 2.0)[1], 3 * sigmoid(0.3), rtol=1e-6)


def test_a_state_that_no_path_reaches_adds_nothing():
    def program(a):
        def step(z, t):
            gd.cost("c", jnp.sqrt(a * (1 - 2 * jnp.abs(z - t))))
            return gd.sample("z", gd.Categorical(logits=jnp.log(jnp.arange(3) == z + 1)), gd.Enumerate()), None

        gd.scan(step, 0, jnp.arange(2))

    np.testing.assert_allclose(value_and_grad(program, 4.0), [4, 0.5], rtol=1e-6)


def test_a_chain_in_a_branch():
    def program(logit):
        with gd.plate("data", jnp.array([4.0, -1.0])) as x:

            def step(z, _):
                return enumerate_bernoulli("z", logit * z * jnp.sqrt(x)), None

            gd.cost("c", gd.cond(x > 0, lambda: gd.scan(step, 1.0, length=2)[0], lambda: 3.0))

    def exact(logit):
        p = jax.nn.sigmoid(2 * logit)
        return (p * p + (1 - p) / 2 + 3) / 2

    np.testing.assert_allclose(value_and_grad(program, 0.3), jax.value_and_grad(exact)(0.3), rtol=1e-6)


def test_a_scan_of_no_steps_returns_its_first_carry():
    def program(a):
        gd.cost("c", gd.scan(lambda z, _: (enumerate_bernoulli("z", z), None), a, length=0)[0])

    np.testing.assert_allclose(gd.expectation(program)(2.0, key=KEY), 2.0)


def make_scan_program(body, init=0.0):
    return lambda logit: gd.cost("c", sum(jax.tree.leaves(gd.scan(lambda c, _: body(c, logit), init, length=3))).sum())


def counting(logit):
    count = gd.StateVar(0.0)
    gd.scan(lambda c, _: (count.assign(count.value + enumerate_bernoulli("z", logit)), None), None, length=3)
    gd.cost("c", count.value)


def mixing(logit):
    with gd.plate("rows", 2):
        gd.cost(
            "c",
            gd.gather(gd.scan(lambda c, _: (enumerate_bernoulli("z", logit), None), 0.0, length=2)[0], "rows").prod(),
        )


REJECTED = {
    "sum": (
        make_scan_program(
            lambda c, t: ({"sum": c["sum"] + (z := enumerate_bernoulli("z", t)), "z": z}, None), {"sum": 0.0, "z": 0.0}
        ),
        r"carry\['sum'\] of its scan depends on the samples of earlier steps",
    ),
    "second order": (
        make_scan_program(lambda c, t: ((enumerate_bernoulli("z", t), c[0]), None), (0.0, 0.0)),
        r"carry\[1\] of its scan",
    ),
    "variable": (counting, "StateVar.* of its scan"),
    "stacked": (make_scan_program(lambda c, t: (c, enumerate_bernoulli("z", t))), "stacks a value"),
    "scored": (
        make_scan_program(lambda c, t: (sample_bernoulli("b", enumerate_bernoulli("z", t)), None)),
        "site 'b' depends on enumerated samples",
    ),
    "scored parent": (
        make_scan_program(lambda c, t: (enumerate_bernoulli("z", sample_bernoulli("b", c)), None)),
        "site 'b' depends on enumerated samples",
    ),
    "while": (
        lambda t: gd.cost("c", gd.while_loop(lambda z: z < 1, lambda z: enumerate_bernoulli("z", t), 0.0, max_steps=3)),
        "the state of its gd.while_loop",
    ),
    "mixed": (mixing, "Plate 'rows' is mixed below site 'z'"),
}


@pytest.mark.parametrize("case", REJECTED)
def test_any_other_carry_is_rejected_by_name(case):
    with pytest.raises(gd.EstimatorError, match=REJECTED[case][1]):
        trace_loss(REJECTED[case][0], 0.3)
