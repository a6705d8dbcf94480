"""Finds the ops that JAX cannot backpropagate through, such as a black box or a `lax.while_loop`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError
from gradice.core.primitives.derivatives import limit_p
from gradice.core.tracing import jaxprs
from gradice.engine.ir.steps import Op


def find_opaque_ops(ops: Iterable[Op]) -> set[Op]:
    opaque, known = set[Op](), dict[Any, bool]()
    for op in ops:
        if any(is_float(x.aval) for x in op.equation.invars) and any(is_float(x.aval) for x in op.equation.outvars):
            is_typical = op.equation.primitive is not limit_p and not jaxprs.get_bodies(op.equation)
            kind = op.equation.primitive if is_typical else op
            if kind not in known:
                known[kind] = _has_vjp(op)
            if not known[kind]:
                opaque.add(op)
    return opaque


def _has_vjp(op: Op) -> bool:
    def total(*inputs: Any) -> Any:
        outputs = jaxprs.apply_equation(op.equation, *inputs)
        return sum(jnp.real(x).astype(float).sum() for x in outputs if is_float(x))

    avals = [atom.aval for atom in op.equation.invars]
    try:
        jax.make_jaxpr(jax.grad(total, [i for i, aval in enumerate(avals) if is_float(aval)]))(*avals)
    except (TypeError, ValueError, NotImplementedError, EstimatorError):
        return False
    return True
