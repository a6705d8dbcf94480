import tracemalloc

import numpy as np
import pytest

from gradice.diagnostics.moments import Moments, compare_means, compute_moments

EPS = float(np.finfo(np.float32).eps)


def merge_batches(*batches):
    return compute_moments(((np.zeros(len(batch)), batch) for batch in batches), random=True, eps=EPS)


def make_exact_moments(mean):
    return Moments(1, mean, np.zeros_like(mean), 0.0, 0.0)


def test_batches_of_any_size_merge_exactly():
    draws = 1e6 + np.random.default_rng(0).normal(size=(20, 3))
    result = merge_batches(*np.split(draws, [1, 2, 9]))
    np.testing.assert_allclose([result.mean, result.variance], [draws.mean(0), draws.var(0, ddof=1)], rtol=1e-8)


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng, shape: rng.normal(size=shape), 0.0),
        (lambda rng, shape: rng.lognormal(0, 2, shape), np.exp(2)),
        (lambda rng, shape: 1.0 * (rng.random(shape) < np.geomspace(1e-5, 0.5, 50)), np.geomspace(1e-5, 0.5, 50)),
    ],
    ids=["normal", "heavy-tailed", "rare"],
)
def test_false_alarms_are_under_one_percent(draw, mean):
    rng, reference = np.random.default_rng(0), make_exact_moments(np.broadcast_to(mean, 50))
    assert sum(not compare_means(merge_batches(draw(rng, (500, 50))), reference).passed for _ in range(500)) < 5


def test_a_bias_of_the_detectable_size_is_caught():
    rng, caught = np.random.default_rng(0), 0
    bias = (
        compare_means(merge_batches(rng.normal(size=(2000, 10))), make_exact_moments(np.zeros(10))).detectable
        * np.eye(10)[0]
    )
    for _ in range(200):
        caught += not compare_means(merge_batches(rng.normal(size=(2000, 10))), make_exact_moments(bias)).passed
    assert caught >= 190


def test_memory_does_not_grow_with_the_samples():
    size = 100_000
    tracemalloc.start()
    compute_moments(((np.zeros(1), np.ones((1, size), np.float32)) for _ in range(200)), random=True, eps=EPS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 8 * size


@pytest.mark.parametrize("correlated", [False, True])
def test_the_interval_for_a_bias_holds_it(correlated):
    rng, truth, held = np.random.default_rng(0), np.ones(5), 0
    for _ in range(400):
        noise = rng.normal(size=(200, 1 if correlated else 5))
        least, most = compare_means(merge_batches(1.22 * truth + noise), make_exact_moments(truth)).bias_interval
        held += least <= 0.22 <= most < 0.7
    assert held >= 375
