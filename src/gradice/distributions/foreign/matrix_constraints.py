"""Runtime checks of NumPyro's and Distrax's parameters that are constrained as a whole vector or matrix."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.core.pytrees import is_traced
from gradice.distributions.foreign.libraries import is_any_family


def find_violations(part: Any, library: str) -> Iterator[tuple[str, jax.Array]]:
    """A message and a scalar boolean for each such constraint on the parameters of one distribution.

    Both libraries store a covariance or precision matrix as its Cholesky factor, which holds NaN unless the matrix is
    positive definite. So no check needs a factorization of its own.
    """
    family = type(part).__name__
    if library == "distrax":
        if is_traced(factor := vars(part).get("_scale_tri")):
            yield f"the covariance of its {family} holds NaN or is not positive definite", jnp.isnan(factor).any()
        return
    for name, constraint in part.arg_constraints.items():
        if not (is_traced(value := vars(part).get(name)) and is_float(value)):
            continue
        value = jnp.asarray(value)
        if is_any_family(constraint, library, "_Simplex"):
            tolerance = max(1e-3, 4 * float(jnp.finfo(value.dtype).eps))
            message = f"the {name} of its {family} do not sum to 1. Divide them by their sum"
            yield message, (jnp.abs(value.sum(-1) - 1) > tolerance).any()
        elif is_any_family(constraint, library, "_LowerCholesky", "_CorrCholesky"):
            message = (
                f"the {name} of its {family} is not lower triangular with a positive diagonal, or the matrix that it "
                "was computed from is not positive definite"
            )
            yield message, (jnp.triu(value, 1) != 0).any() | ~(jnp.diagonal(value, 0, -2, -1) >= 0).all()
