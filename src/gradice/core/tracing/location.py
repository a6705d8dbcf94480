"""Thread-local state of the program that is being traced.

The traced jaxpr is the record of a program. This module stores only what Python needs before tracing ends: the shape
that `gd.gather` returns, whether a layer sees one row, and whether a black box is in a branch. JAX's trace caches are
not keyed on the shape, so the engine checks it against the jaxpr.
"""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import jax


@dataclass(frozen=True)
class TracingLocation:
    plates: tuple[str, ...] = ()  # the open data plates, outermost first
    sizes: dict[str, int] = field(default_factory=dict)  # of the data plates so far, by their names from here
    in_branch: bool = False


_location: ContextVar[TracingLocation | None] = ContextVar("location", default=None)
# jax.jit keys its cache on these two. The first is no finer, since each new value retraces JAX's own functions too.
_in_plate = jax.make_user_context(None)  # None outside a program
_epoch = jax.make_user_context(None)

# True while the gradient of a loss is taken for a step that will itself be differentiated.
inner_step = jax.make_user_context(False)


def in_program() -> bool:
    return _location.get() is not None


def get_location() -> TracingLocation:
    return _location.get() or TracingLocation()


def get_cache_key() -> Hashable:
    """What a cache of traces must be keyed on, beside the arguments."""
    here = _location.get()
    return inner_step.value if here is None else (here.plates, tuple(here.sizes.items()), here.in_branch, _epoch.value)


@contextlib.contextmanager
def enter_program(at: TracingLocation | None = None) -> Iterator[None]:
    token = _location.set(at or TracingLocation())
    try:
        with _in_plate((bool(at and at.plates), bool(at and at.in_branch))):
            yield
    finally:
        _location.reset(token)


def enter_plate(name: str, size: int) -> contextlib.AbstractContextManager[None]:
    here = get_location()
    here.sizes[name] = size
    return enter_program(replace(here, plates=(*here.plates, name)))


def enter_branch() -> contextlib.AbstractContextManager[None]:
    return enter_program(replace(get_location(), in_branch=True)) if in_program() else contextlib.nullcontext()


@contextlib.contextmanager
def enter_scope(prefix: str) -> Iterator[None]:
    outer = get_location()
    inner = replace(outer, sizes=dict(outer.sizes))
    with enter_program(inner):
        yield
    outer.sizes.update({f"{prefix}/{name}": n for name, n in inner.sizes.items() - outer.sizes.items()})


def bypass_trace_cache() -> contextlib.AbstractContextManager[None]:
    """A block in which every jitted function runs its Python body again."""
    return _epoch(object())
