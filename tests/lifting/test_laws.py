"""The distribution functions of continuous noise, against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from gradice.lifting.continuous.laws import LAWS

REFERENCES = {
    "normal": stats.norm,
    "uniform": stats.uniform,
    "exponential": stats.expon,
    "logistic": stats.logistic,
    "laplace": stats.laplace,
    "gumbel": stats.gumbel_r,
    "cauchy": stats.cauchy,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_both_tails_and_their_derivatives(name):
    law, reference = LAWS[name], REFERENCES[name]
    x = reference.ppf([1e-4, 0.1, 0.5, 0.8, 0.999]) if name != "normal" else np.array([-300, -9, -7.9, -1, 0, 3, 40.0])
    compute_tail = jax.jit(jax.vmap(jax.value_and_grad(law.compute_log_tail), (0, None)))
    for is_upper, expected in (False, reference.logcdf(x)), (True, reference.logsf(x)):
        value, derivative = compute_tail(jnp.float32(x), is_upper)
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(abs(derivative), np.exp(reference.logpdf(x) - expected), rtol=1e-4, atol=1e-6)
