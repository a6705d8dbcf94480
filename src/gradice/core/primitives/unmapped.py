"""An identity that rejects vmap and several devices, for the operands of a call that must be made exactly once.

It is a primitive because a cached trace may meet either long after its Python code has run.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from gradice.core.errors import PlateError

unmapped_p = core.Primitive("gradice_unmapped")
unmapped_p.multiple_results = True
unmapped_p.def_impl(lambda *arrays, subject: arrays)
unmapped_p.def_abstract_eval(lambda *avals, subject: avals)


def forbid_mapping(arrays: Sequence[Any], subject: str) -> Sequence[jax.Array]:
    """Returns `arrays`. `subject` is what the errors call the function that they are for."""
    return unmapped_p.bind(*arrays, subject=subject)


def _reject_vmap(*_: Any, subject: str) -> NoReturn:
    raise PlateError(
        f"{subject} is stateful, so it must run exactly once, and cannot run under vmap. "
        "Give it all its rows in one call with gd.plate, or use a loop."
    )


def _lower(context: Any, *arrays: Any, subject: str) -> Sequence[Any]:
    # Under shard_map each device would make the call. Under jit, XLA cannot partition an ordered callback.
    axes = context.module_context.axis_context
    if (axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1)) > 1:
        raise PlateError(
            f"{subject} is stateful, so it must run exactly once, and cannot be a part of a computation on several "
            "devices. Run the program on one device: leave out gd.parallel, sharded arguments and Trainer's devices=."
        )
    return arrays


batching.primitive_batchers[unmapped_p] = _reject_vmap
mlir.register_lowering(unmapped_p, _lower)
