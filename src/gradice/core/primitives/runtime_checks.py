"""The primitive that reports why gradice has made a value NaN.

A traced value cannot raise an error, so one that fails a runtime check becomes NaN. The check's flag passes through
this primitive, which is the identity. The engine finds it in the trace, and reports its message in `aux.faults`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir

from gradice.core.errors import GradiceError
from gradice.core.tracing.location import in_program

INDEX = "<index>"  # in the message of `raise_if`, it stands for the value of `index`

check_p = core.Primitive("gradice_check")
check_p.def_impl(lambda broken, message: broken)
check_p.def_abstract_eval(lambda broken, message: broken)
mlir.register_lowering(check_p, lambda context, broken, message: [broken])
batching.defvectorized(check_p)


def report_check(failed: jax.Array, message: str) -> jax.Array:
    """Returns the booleans `failed`. If one is true and the program's loss is NaN, `message` says why."""
    return check_p.bind(failed, message=message) if in_program() else failed


def raise_if(failed: jax.Array, message: str, index: jax.Array | int = 0) -> None:
    """A runtime check where there is no loss to make NaN. In compiled code the caller gets JAX's runtime error.

    A function from `jax.export` cannot call Python, so it omits the check.
    """
    raise_p.bind(jax.lax.stop_gradient(failed).any(), index, message=message)


def _raise_eagerly(failed: Any, index: Any, message: str) -> list[Any]:
    if failed:
        raise GradiceError(message.replace(INDEX, str(index)))
    return []


def _raise_from_host(failed: jax.Array, index: jax.Array, message: str) -> list[Any]:
    """The branch keeps the host out of the usual case."""

    def fail(index: Any) -> None:
        _raise_eagerly(True, index, message)

    jax.lax.cond(failed, lambda: jax.debug.callback(fail, index), lambda: None)
    return []


def _lower_raise(context: Any, failed: Any, index: Any, message: str) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return []
    return mlir.lower_fun(_raise_from_host)(context, failed, index, message=message)


@functools.cache
def _get_callback_effects() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


raise_p = core.Primitive("gradice_raise")
raise_p.multiple_results = True
raise_p.def_impl(_raise_eagerly)
raise_p.def_effectful_abstract_eval(lambda failed, index, message: ([], _get_callback_effects()))
mlir.register_lowering(raise_p, _lower_raise)
batching.fancy_primitive_batchers[raise_p] = lambda _, flags, __, message: (
    raise_p.bind(flags[0].any(), jnp.max(flags[1]), message=message),
    [],
)
