"""The one way that tests compare a random estimate with an exact value."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

Z_LIMIT = 4.5
DETECTABLE_BIAS = 0.05


def assert_unbiased(estimate, exact, *, draws=100_000, seed=0):
    """Checks that the pytree `estimate(key)` has the mean `exact`, entry by entry.

    It also fails if the `draws` samples are too few to reveal a 5% bias in the largest entry.
    """
    keys = jax.random.split(jax.random.key(seed), draws)
    samples = np.asarray(jax.jit(jax.vmap(lambda key: ravel_pytree(estimate(key))[0]))(keys))
    exact = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(exact)]).astype(float)
    assert samples.shape[1:] == exact.shape
    assert np.isfinite(samples).all()
    scale = np.abs(exact).max()
    rounding = 20 * np.finfo(samples.dtype).eps * max(scale, 1.0)
    mean = samples.mean(0, dtype=float)
    margin = Z_LIMIT * samples.std(0, dtype=float) / np.sqrt(draws) + rounding
    assert (np.abs(mean - exact) <= margin).all(), f"mean {mean} is not {exact} within {margin}"
    if scale > 0:
        margin = margin[np.abs(exact).argmax()]
        assert margin < DETECTABLE_BIAS * scale, f"too few samples: a bias below {margin / scale:.1%} would pass"
