"""A NaN in a masked batch element reaches no derivative, however it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import KEY, enumerate_bernoulli, list_equations, sigmoid, trace_loss

ROWS = np.float32([1, -1])
MATRIX = np.float32([[0.5, -0.3], [0.2, 0.4]])


def sines(y, count=60):
    for _ in range(count):
        y = jnp.sin(y)
    return y


def network(a, y):
    return jax.nn.relu(jnp.tanh(jnp.stack([y, y]) @ (a * MATRIX)) @ (a * MATRIX) + 1).sum()


TAILS = {
    "60 sines": lambda a, y: sines(y),
    "matrix products": network,
    "a plain loop": lambda a, y: jax.lax.scan(lambda y, _: (jnp.sin(a * y), None), y, length=3)[0],
}


def assert_derivatives(program, exact, at=1.3):
    def orders(f):
        return jax.jit(lambda a: (f(a), jax.grad(f)(a), jax.jacfwd(f)(a), jax.hessian(f)(a)))(at)

    loss = gd.expectation(program)
    np.testing.assert_allclose(orders(lambda a: loss(a, key=KEY)), orders(exact), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_a_masked_row_is_exact_to_second_order_however_long_its_region(tail):
    def program(a):
        with gd.plate("rows", ROWS) as x:
            gd.cost("c", tail(a, jnp.sqrt(a * x)), weight=x > 0)

    assert_derivatives(program, lambda a: tail(a, jnp.sqrt(a)) / 2)


def test_all_batch_elements_may_be_masked():
    def program(a):
        gd.cost("plain", a**2)
        with gd.plate("rows", -abs(ROWS)) as x:
            gd.cost("c", network(a, jnp.sqrt(a * x)), weight=x > 0)

    assert_derivatives(program, lambda a: a**2)


def test_an_impossible_outcome_may_be_nan_through_a_network():
    def program(a):
        with gd.plate("rows", np.float32([1, 2])) as x:
            z = gd.sample("z", gd.Categorical(logits=jnp.array([0, a, -jnp.inf])), gd.Enumerate())
            gd.cost("c", network(a, jnp.sqrt(a * x * jnp.array([1, 2, -1])[z])))

    def exact(a):
        p = jax.nn.sigmoid(a)
        return sum(w * network(a, jnp.sqrt(a * x * s)) for x in (1, 2) for w, s in ((1 - p, 1), (p, 2))) / 2

    assert_derivatives(program, exact)


def test_costs_with_different_weights_share_a_region():
    def program(a):
        with gd.plate("rows", np.float32([1, 4, -1])) as x:
            y = network(a, jnp.sqrt(a * x))
            gd.cost("low", y, weight=x == 1)
            gd.cost("high", y * enumerate_bernoulli("z", 0.3), weight=x == 4)

    assert_derivatives(program, lambda a: (network(a, a**0.5) + sigmoid(0.3) * network(a, 2 * a**0.5)) / 3)


def test_a_value_that_others_read_keeps_its_masked_elements():
    def program(a):
        with gd.plate("rows", np.float32([1, -1, 9])) as x:
            y = sines(jnp.sqrt(a * x), 3)
            gd.cost("c", y, weight=jnp.isfinite(y) & (x < 5))
            return y

    gradient, aux = jax.grad(gd.expectation(program, has_aux=True), has_aux=True)(1.0, key=KEY)
    np.testing.assert_allclose(gradient, jax.grad(lambda a: sines(a**0.5, 3) / 3)(1.0), rtol=1e-5)
    np.testing.assert_allclose(aux.output.array, sines(np.float32([1, np.nan, 3]), 3), rtol=1e-5)


def test_a_region_passes_through_an_inner_plate_and_a_scans_steps():
    def program(a):
        def step(carry, x):
            with gd.plate("inner", np.float32([1, 4])) as scale:
                y = jnp.sqrt(a * x * scale)
            gd.cost("c", gd.average(y, "inner"), weight=x > 0)
            return carry, None

        gd.scan(step, None, ROWS)

    assert_derivatives(program, lambda a: 1.5 * a**0.5)


def test_masking_copies_no_weights_and_repeats_no_product():
    def program(w, xs):
        with gd.plate("rows", xs) as x:
            hidden = x @ w
            gd.cost("c", (hidden * (z := gd.sample("z", gd.Normal(0.0, 1.0), gd.Pathwise(k=5)))).sum(), weight=z > 0)
            gd.metric("m", hidden.sum())

    result = list_equations(trace_loss(program, jnp.ones((7, 11)), jnp.ones((3, 7)), has_aux=True).jaxpr)
    assert [e.outvars[0].aval.shape for e in result if e.primitive.name == "dot_general"] == [(3, 11)]
    assert max(v.aval.size for e in result for v in e.outvars) < 3 * 7 * 11


def test_a_chain_of_weighted_costs_grows_linearly():
    def size(length):
        def program(a, xs):
            with gd.plate("rows", xs) as x:
                y = a
                for t in range(length):
                    y = jnp.sqrt(y * x)
                    gd.cost(f"c{t}", y, weight=x > t)

        return len(list_equations(trace_loss(program, 1.0, ROWS).jaxpr))

    assert size(16) < 2.2 * size(8)
