"""The primitive that leaves gradice's statements in a traced program.

`sample`, `cost`, `plate` and the rest keep no record in Python, whose code does not run on a `jax.jit` cache hit.
Each binds one equation that carries a `Marker`, and an effect that keeps JAX from dropping it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import jax
from jax.experimental.hijax import control_flow_allowed_effects
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from gradice.core.errors import GradiceError, PlateError
from gradice.core.tracing.location import in_program


@dataclass(frozen=True, eq=False)
class Marker:
    """The static part of one statement."""

    function: ClassVar[str]

    def __str__(self) -> str:
        name = getattr(self, "name", None)
        return f"gd.{self.function}({'' if name is None else repr(name)})"


class _StatementEffect(core.Effect):
    def __repr__(self) -> str:
        return "<gradice statement>"


STATEMENT = _StatementEffect()
control_flow_allowed_effects.add_type(_StatementEffect)  # lowering opens JAX's loops and branches that hold one

marker_p = core.Primitive("gradice")
marker_p.multiple_results = True
marker_p.def_effectful_abstract_eval(lambda *_, marker, results: (results, {STATEMENT}))


def bind_marker(marker: Marker, operands: Sequence[Any] = (), results: Sequence[Any] = ()) -> list[jax.Array]:
    """Binds `marker`, and returns one tracer for each of `results`, of which only shapes and dtypes count."""
    if not in_program():
        _reject_outside_program(marker=marker)
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False)) for x in results)
    return marker_p.bind(*operands, marker=marker, results=avals)


def _reject_outside_program(*_: Any, marker: Marker, **__: Any) -> NoReturn:
    raise GradiceError(
        f"{marker} was called outside a program. Call the function that holds it through "
        "gd.expectation(program), gd.run(program) or gd.trace(program)."
    )


def _reject_vmap(*_: Any, marker: Marker, **__: Any) -> NoReturn:
    raise PlateError(
        f"{marker} was called under vmap, which hides the rows from gradice. "
        "Write `with gd.plate(name, data) as row:` in place of the vmap."
    )


def _reject_derivative(*_: Any, marker: Marker, **__: Any) -> NoReturn:
    raise GradiceError(
        f"{marker} was differentiated directly, which would ignore its sampling. "
        "Differentiate gd.expectation(program) instead; that also works inside another program."
    )


marker_p.def_impl(_reject_outside_program)
mlir.register_lowering(marker_p, _reject_outside_program)
batching.fancy_primitive_batchers[marker_p] = _reject_vmap  # unlike a plain rule, this sees unbatched operands too
ad.primitive_jvps[marker_p] = _reject_derivative


@dataclass(frozen=True, eq=False)
class FreshKey(Marker):
    """A key for each call, row and step. It derives from the operand if there is one, else from the program's key."""

    function = "key"


def get_key_type() -> jax.ShapeDtypeStruct:
    """The type of the keys that the engine hands out."""
    return jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))


def make_fresh_key(source: jax.Array | None = None) -> jax.Array:
    """Inside a program, a key that differs from row to row and from step to step."""
    return bind_marker(FreshKey(), [] if source is None else [source], [get_key_type()])[0]
