"""Compares a random program's estimates with its enumeration, up to the order that its estimators declare."""

import itertools
import traceback
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from gradice.methods import defaults
from tests.soak.enumeration import compute_exact_derivatives
from tests.soak.grammar import WEIGHTS, Site, find_nodes
from tests.soak.interpreter import interpret
from tests.soak.methods import create_estimator
from tests.soak.writer import build_loss
from tests.statistics import DETECTABLE_BIAS, Z_LIMIT

BATCH_SIZE, MAX_BATCH_COUNT, RETEST_BATCH_COUNT = 2048, 8, 64
RETEST_Z_SCORE = 3.0
ROUNDING_TOLERANCE = 1e-4
DIRECTION = np.float32([0.8, -0.6])
ENTRY_LABELS = "value", "d/da", "d/db", "d²/da dv", "d²/db dv"  # where v is DIRECTION


class Result(NamedTuple):
    """`status` is "passed", "rejected", "biased", "not finite" or "crashed".

    `detectable_bias` is the smallest bias that would have failed, relative to the gradient's larger entry.
    """

    status: str
    detail: str = ""
    detectable_bias: float = np.inf

    @property
    def failed(self):
        return self.status not in ("passed", "rejected")


def get_declared_order(program):
    return min((create_estimator(site).order or 2 for site in find_nodes(program, Site)), default=2)


# Random programs are small, and would otherwise be left to plain `Score`.
@mock.patch.object(defaults, "MIN_VARIABLE_COUNT", 1)
def check_program(program, max_batch_count=MAX_BATCH_COUNT):
    order = get_declared_order(program)
    value, gradient, hessian = compute_exact_derivatives(program)
    expected = np.array([value, *gradient, *(hessian @ DIRECTION if order == 2 else ())])
    return compare_with_exact(lambda: build_loss(program), expected, max_batch_count=max_batch_count)


def compare_with_exact(make_loss, expected, tolerance=ROUNDING_TOLERANCE, max_batch_count=MAX_BATCH_COUNT):
    """`expected` has the leading entries of `ENTRY_LABELS`, to within `tolerance`."""
    try:
        return _compare_estimates(
            _sample_batches(make_loss(), 1 if len(expected) == 3 else 2), expected, tolerance, max_batch_count
        )
    except gd.GradiceError as error:
        return Result("rejected", str(error))
    except Exception:
        return Result("crashed", traceback.format_exc())


def _sample_batches(loss, order):
    """Yields arrays of estimates, each with a row for each of `BATCH_SIZE` new keys."""
    weights = np.float32([*WEIGHTS.values()])

    def estimate_derivatives(weights, key_data):
        def estimate_first_order(weights):
            return jax.value_and_grad(loss)(weights, key=jax.random.wrap_key_data(key_data))

        if order == 1:
            return jnp.append(*estimate_first_order(weights))
        first_order, (_, second_order) = jax.jvp(estimate_first_order, [weights], [DIRECTION])
        return jnp.hstack([*first_order, second_order])

    compiled = interpret(jax.vmap(estimate_derivatives, (None, 0)), weights, np.zeros((BATCH_SIZE, 2), np.uint32))
    rng = np.random.default_rng(0)
    while True:
        yield np.asarray(compiled(weights, rng.integers(2**32, size=(BATCH_SIZE, 2), dtype=np.uint32)), float)


def _compare_estimates(batches, expected, tolerance, max_batch_count):
    """Samples until a 5% bias is detectable. Thousands of programs give false positives, so an outlier is retested."""
    samples, scale = next(batches), max(np.abs(expected[1:3]).max(), ROUNDING_TOLERANCE)

    def compute_margins(z_score):
        return z_score * samples.std(0) / np.sqrt(len(samples)) + tolerance * np.maximum(1, np.abs(expected))

    def is_within(z_score):
        return (np.abs(samples.mean(0) - expected) <= compute_margins(z_score)).all()

    def compute_detectable_bias():
        return compute_margins(Z_LIMIT)[1 + np.abs(expected[1:3]).argmax()] / scale

    while compute_detectable_bias() > DETECTABLE_BIAS and len(samples) < max_batch_count * BATCH_SIZE:
        samples = np.concatenate([samples, next(batches)])
    if np.isfinite(samples).all() and not is_within(RETEST_Z_SCORE):
        samples = np.concatenate([*itertools.islice(batches, RETEST_BATCH_COUNT)])
    if is_within(Z_LIMIT):
        return Result("passed", detectable_bias=compute_detectable_bias())
    rows = zip(ENTRY_LABELS, samples.mean(0), compute_margins(Z_LIMIT), expected, strict=False)
    detail = "\n".join(f"{label}: {mean:.4f} ± {margin:.4f}, expected {x:.4f}" for label, mean, margin, x in rows)
    return Result("biased" if np.isfinite(samples).all() else "not finite", detail)
