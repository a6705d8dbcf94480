"""JAX's running trace, and tracing a function whose inputs are only discovered as it runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

ClosedJaxpr = core.ClosedJaxpr

with jax.core.eval_context():
    _TOP_LEVEL = core.find_top_trace(())


def get_current_trace() -> Any:
    """The innermost running JAX transform, for `use_trace`."""
    return core.find_top_trace(())


def is_top_level() -> bool:
    """Whether no JAX transform is running."""
    return core.find_top_trace(()) is _TOP_LEVEL


def get_trace_state() -> object:
    """A token that is equal only within one run of one JAX transform, and does not keep that run alive."""
    return core.get_opaque_trace_state()


@contextlib.contextmanager
def use_trace(trace: Any) -> Iterator[None]:
    """Computes on an enclosing `trace`, so that the results outlive any transforms begun since."""
    with core.set_current_trace(trace):
        yield


_input_p = core.Primitive("gradice_input")
_input_p.def_abstract_eval(lambda *, aval: aval)


def add_late_input(trace: Any, like: Any) -> jax.Array:
    """A new input, with the type of `like`, for the jaxpr that `trace` is building. See `make_jaxpr`."""
    with use_trace(trace):
        return _input_p.bind(aval=jax.typeof(like))


def make_jaxpr(function: Callable[..., tuple[Sequence[Any], Sequence[jax.Array]]], *inputs: Any) -> ClosedJaxpr:
    """Traces `function(*inputs)`, which returns its outputs and all its late inputs. Those follow `inputs`."""
    counts = []

    def flat(*arrays: jax.Array) -> list[Any]:
        outputs, late = function(*arrays)
        counts.append(len(outputs))
        return [*outputs, *late]

    closed = jax.make_jaxpr(flat)(*inputs)
    jaxpr, [count] = closed.jaxpr, counts
    jaxpr = jaxpr.replace(
        invars=[*jaxpr.invars, *jaxpr.outvars[count:]],
        outvars=jaxpr.outvars[:count],
        eqns=[eqn for eqn in jaxpr.eqns if eqn.primitive is not _input_p],
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
    )
    return ClosedJaxpr(jaxpr, closed.consts)


def evaluate(closed: ClosedJaxpr, inputs: Sequence[Any]) -> list[jax.Array]:
    """Runs `closed` under the current transform."""
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *inputs)
