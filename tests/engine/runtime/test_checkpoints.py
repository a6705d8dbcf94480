"""`jax.checkpoint` around statements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import KEY, sample_bernoulli

ROWS = np.ones((32, 64), np.float32)


def block(theta, h):
    for _ in range(5):
        h = jnp.sin(theta * h)
    return h + sample_bernoulli("z", h.mean(), gd.Score(k=1))


def in_a_python_loop(wrap):
    def program(theta):
        with gd.plate("rows", ROWS) as h:
            for i in range(2):
                with gd.scope(str(i)):
                    h = wrap(block)(theta, h)
            gd.cost("c", h.sum())

    return program


def in_a_scan(wrap):
    def program(theta):
        with gd.plate("rows", ROWS) as h:
            step = wrap(lambda carry, t: (carry, gd.cost("c", block(theta, h * t).sum())))
            gd.scan(step, None, jnp.arange(1.0, 9))

    return program


@pytest.mark.parametrize("make", [in_a_python_loop, in_a_scan])
def test_it_keeps_less_for_the_backward_pass_and_gives_the_same_gradient(make):
    def kept_and_gradient(wrap):
        loss = gd.expectation(make(wrap))
        _, backward = jax.eval_shape(lambda theta: jax.vjp(lambda theta: loss(theta, key=KEY), theta), 0.9)
        return sum(x.size for x in jax.tree.leaves(backward)), float(jax.jit(jax.grad(loss))(0.9, key=KEY))

    (plain, gradient), (stored, same) = kept_and_gradient(lambda f: f), kept_and_gradient(jax.checkpoint)
    assert stored < plain / 5
    assert same == pytest.approx(gradient, rel=1e-4)


def test_it_does_not_call_a_black_box_again():
    calls = []
    reward = gd.blackbox(lambda z: calls.append(z) or 2.0)

    def program(theta):
        gd.cost(
            "c",
            jax.checkpoint(lambda theta: jnp.sin(theta * reward(sample_bernoulli("z", theta, gd.Score(k=1)))))(theta),
        )

    jax.block_until_ready(jax.jit(lambda theta: jax.value_and_grad(gd.expectation(program))(theta, key=KEY))(0.3))
    assert len(calls) == 1
