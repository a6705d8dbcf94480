"""Square roots whose derivative at zero is zero, for code that we cannot edit.

Adam divides by √ν + ε, and ν is zero where the gradient is. The update has a derivative there, since the numerator is
zero too, but the chain rule reaches it as 0 · ∞. Changing ε or nudging the gradient would change the optimiser.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def call_with_safe_sqrt(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for pytrees of arrays, with the derivative of each `sqrt` in it taken to be zero at zero."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results = jax.core.eval_jaxpr(_rewrite_jaxprs(traced.jaxpr), traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@jax.jit
def _safe_sqrt(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, x, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _rewrite_jaxprs(value: Any) -> Any:
    """Rewrites a jaxpr, or the jaxprs in a parameter of one of its equations."""
    if type(value) is tuple:
        return tuple(map(_rewrite_jaxprs, value))
    if not hasattr(value, "eqns"):
        return value
    return value.replace(eqns=[_rewrite_equation(equation) for equation in value.eqns])


def _rewrite_equation(equation: Any) -> Any:
    if equation.primitive is jax.lax.sqrt_p:
        (call,) = jax.make_jaxpr(_safe_sqrt)(equation.invars[0].aval).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    return equation.replace(params={name: _rewrite_jaxprs(value) for name, value in equation.params.items()})
