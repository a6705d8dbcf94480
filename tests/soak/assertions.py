"""Assertions for programs with fixed seeds. They are stricter than `check_program`, and never retest."""

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from tests.soak.check import get_declared_order
from tests.soak.enumeration import FIVE_POINTS, compute_exact_derivatives, compute_exact_posteriors
from tests.soak.grammar import WEIGHTS, Marginalize, Scan, find_nodes
from tests.soak.writer import build_function, build_loss
from tests.statistics import assert_unbiased

WEIGHT_VECTOR = np.array([*WEIGHTS.values()])


def _compute_derivatives(loss, key, order):
    """The value and gradient of `loss`, and if `order` is 2, its Hessian."""

    def compute_first_order(weights):
        value, gradient = jax.value_and_grad(loss)(weights, key=key)
        return gradient, (value, gradient)

    if order == 1:
        return compute_first_order(jnp.asarray(WEIGHT_VECTOR.copy()))[1]
    hessian, first_order = jax.jacfwd(compute_first_order, has_aux=True)(jnp.asarray(WEIGHT_VECTOR.copy()))
    return *first_order, hessian


def assert_unbiased_derivatives(program, sample_count):
    """Checks each derivative up to the declared order, and that a 5% bias of the gradient would fail."""
    loss, order = build_loss(program), get_declared_order(program)
    expected = compute_exact_derivatives(program)[: order + 1]
    # `assert_unbiased` checks its power on the largest entry. These scales make that an entry of the gradient.
    scales = [size / np.abs(array).max() for size, array in zip((0.5, 1, 0.5), expected, strict=False)]

    def rescale(arrays):
        return [scale * array for scale, array in zip(scales, arrays, strict=True)]

    assert_unbiased(lambda key: rescale(_compute_derivatives(loss, key, order)), rescale(expected), draws=sample_count)


def assert_consistent_filter(program):
    """Gives a chain's block so many particles that their bias is below the sampling error. It removes any discount."""
    for scan in find_nodes(program, Scan):
        scan.discount = 1.0
    expected = compute_exact_derivatives(program)[:2]
    for block in find_nodes(program, Marginalize):
        block.num_particles = 2000
    loss = build_loss(program)
    assert_unbiased(lambda key: _compute_derivatives(loss, key, 1), expected, draws=50)


def assert_exact_value(program):
    """Checks a program whose sites are all enumerated. It requires 64-bit mode, as do the assertions below."""
    actual = jax.jit(build_loss(program))(WEIGHT_VECTOR.copy(), key=jax.random.key(0))
    np.testing.assert_allclose(actual, compute_exact_derivatives(program)[0], rtol=1e-11)


def assert_exact_derivatives(program):
    loss = build_loss(program)
    actual = jax.jit(lambda key: _compute_derivatives(loss, key, 2))(jax.random.key(0))
    value, gradient, hessian = compute_exact_derivatives(program, FIVE_POINTS)
    np.testing.assert_allclose(actual[0], value, rtol=1e-11)
    np.testing.assert_allclose(actual[1], gradient, rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(actual[2], hessian, rtol=1e-6, atol=1e-7)


def assert_exact_posterior(program):
    """Checks a plate around one block, in which an unmasked cost depends on each sample."""
    actual, posteriors = gd.posterior(build_function(program))(WEIGHT_VECTOR.copy()), compute_exact_posteriors(program)
    assert len(posteriors) == len(program.body[0].data)
    for row, expected in enumerate(posteriors):
        assert actual.marginals.keys() == actual.mode.keys() == expected.marginals.keys()
        for site, marginals in expected.marginals.items():
            np.testing.assert_allclose(actual.marginals[site][row].reshape(len(marginals), -1), marginals, atol=1e-12)
            np.testing.assert_array_equal(actual.mode[site][row].ravel(), expected.mode[site])
