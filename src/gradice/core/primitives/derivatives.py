"""Primitives that do nothing to a value, and shape or forbid its derivatives.

They are primitives, and not `jax.custom_jvp` functions, because the engine has to find them in a jaxpr.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError


def _define_elementwise(
    name: str, jvp: Callable[..., Any], impl: Callable[..., Any] = lambda x, **_: x
) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=False))
    batching.defvectorized(primitive)
    ad.primitive_jvps[primitive] = lambda primals, tangents, **params: jvp(*primals, *tangents, **params)
    return primitive


def _limit_jvp(x: jax.Array, tangent: jax.Array, *, order: int, message: str) -> tuple[jax.Array, jax.Array]:
    if order == 0:
        raise EstimatorError(message)
    x = limit_p.bind(x, order=order - 1, message=message)
    # The tangent reads x, so that dead-code elimination cannot drop the guard before the next derivative meets it.
    return x, tangent * jnp.where(x == x, jnp.ones_like(x), jnp.ones_like(x))


limit_p = _define_elementwise("gradice_limit", _limit_jvp)
hold_p: core.Primitive = _define_elementwise(
    "gradice_hold", lambda x, _, inner: (hold_p.bind(x, inner=inner), ad.Zero(jax.typeof(x).to_tangent_aval()))
)
infinitesimal_p: core.Primitive = _define_elementwise(
    "gradice_infinitesimal",
    lambda x, tangent, inner: (infinitesimal_p.bind(x, inner=inner), tangent),
    lambda x, inner: jnp.zeros_like(x),
)

# True while an estimate is built inside another program. That program reads each `hold` as the identity.
inner_estimate = jax.make_user_context(False)


def _bind_floats(primitive: core.Primitive, tree: Any, **params: Any) -> Any:
    return jax.tree.map(lambda x: primitive.bind(jnp.asarray(x), **params) if is_float(x) else x, tree)


def limit_order(tree: Any, order: int, message: str) -> Any:
    """Returns `tree`. Differentiating it more than `order` times raises `EstimatorError(message)`."""
    return _bind_floats(limit_p, tree, order=order, message=message)


def hold(tree: Any) -> Any:
    """`stop_gradient` for the estimate being built, and the identity for a program that encloses the estimate.

    To an enclosing program, an inner gradient is a plain function of its samples, baselines included.
    """
    return _bind_floats(hold_p, tree, inner=inner_estimate.value)


def infinitesimal(x: jax.Array) -> jax.Array:
    """x − hold(x): zero, with every derivative of x. It is zero even where x is infinite, and x is never computed."""
    return infinitesimal_p.bind(jnp.asarray(x), inner=inner_estimate.value)


def box(score: jax.Array) -> jax.Array:
    """exp(s − stop(s)), the DiCE operator (Foerster et al. 2018): one, with the derivatives of p/stop(p) for s = log p.

    Args:
        score: An array of any shape.

    Returns:
        Ones of that shape.
    """
    return jnp.exp(infinitesimal(score))
