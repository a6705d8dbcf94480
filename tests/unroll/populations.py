"""What the tests of populations share."""

import warnings
from unittest import mock

import jax
import numpy as np

import gradice as gd
from gradice.engine.ir import verifier
from gradice.methods.evolution import method

KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32) / 2


def estimate(program, *args):
    """The loss, the `Aux` and the gradient."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is compiled again each time")
        both = gd.value_and_grad(gd.expectation(program, has_aux=True), has_aux=True)
        (loss, aux), grads = gd.jit(both)(*args, key=KEY)
    return loss, aux.costs, aux.metrics, aux.output, aux.faults, grads


def with_built_weights(program, *args):
    """`estimate`, without the rewrite. Every member then has weights of its own."""
    with mock.patch.object(method, "expand_populations", lambda program: program):
        return estimate(program, *args)


def assert_same(results, expected, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, atol=tolerance * max(np.abs(b).max(initial=0), 1))


def estimate_and_notes(program, *args):
    """`estimate`, and the names of the weights that the program's listing says are built."""
    notes, verify = set(), verifier.verify_pass
    with mock.patch.object(
        verifier, "verify_pass", lambda name, ir: notes.update(ir.inspection.notes) or verify(name, ir)
    ):
        return estimate(program, *args), {note.split("'")[1] for note in notes}
