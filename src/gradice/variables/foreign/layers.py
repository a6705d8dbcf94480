"""The behaviour of Equinox and Flax layers in a program: random streams, batch normalisation and inference mode."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gradice.core.errors import PlateError
from gradice.core.tracing.location import get_location, in_program
from gradice.core.tracing.markers import make_fresh_key
from gradice.variables.foreign.boxing import get_tree_children
from gradice.variables.foreign.libraries import is_instance_of
from gradice.variables.objects.children import iterate_reachable


@contextlib.contextmanager
def adapt_flax_layers(arguments: Any) -> Iterator[None]:
    """A block in which to trace a program on its own copy of `arguments`.

    An NNX random stream draws from `gd.key()` and does not advance, so each call, row and step has its own noise.
    Batch normalisation raises `PlateError` if it would compute statistics inside a plate.
    """
    with contextlib.ExitStack() as stack:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(_intercept_linen_call))
        if nnx := sys.modules.get("flax.nnx"):
            # NNX has no interceptor API, so the copies are instances of a subclass until the block ends.
            for _, node in list(iterate_reachable(arguments)):
                if isinstance(node, nnx.RngStream | nnx.BatchNorm):
                    make_subclass = _subclass_stream if isinstance(node, nnx.RngStream) else _subclass_batch_norm
                    stack.callback(object.__setattr__, node, "__class__", type(node))
                    object.__setattr__(node, "__class__", make_subclass(node.__class__))  # type: ignore[arg-type]
        yield


@functools.cache
def _subclass_stream(base: Any) -> type:
    def make_key(self: Any) -> Any:
        return make_fresh_key() if in_program() else base.__call__(self)

    return type(base)(base.__name__, (base,), {"__call__": make_key})


@functools.cache
def _subclass_batch_norm(base: Any) -> type:
    def normalize(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_batch_norm_call(self, args, kwargs)
        return base.__call__(self, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": normalize})


def _intercept_linen_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name == "__call__" and is_instance_of(context.module, "flax.linen", "BatchNorm"):
        _check_batch_norm_call(context.module, args, kwargs)
    return method(*args, **kwargs)


def _check_batch_norm_call(layer: Any, args: Any, kwargs: Any) -> None:
    requested = args[1] if len(args) > 1 else kwargs.get("use_running_average")
    if get_location().plates and not (layer.use_running_average if requested is None else requested):
        raise PlateError(
            f"A Flax {type(layer).__name__} computes its statistics inside a plate, {get_location().plates[-1]!r}, "
            "where it receives only one row. Call it on the whole batch before the plate, or use gd.nn.BatchNorm, "
            "which averages over the plate. For statistics of each row, use Flax's InstanceNorm."
        )


def copy_for_inference(tree: Any, *, use_running_statistics: bool) -> Any:
    """A copy of `tree` in the mode that `eqx.nn.inference_mode` and NNX's `eval()` set. It shares gradice's modules.

    Without `use_running_statistics`, the layers that keep running statistics remain in their current mode.
    """
    if (children := get_tree_children(tree)) is None:
        return tree
    copies = (copy_for_inference(child, use_running_statistics=use_running_statistics) for child in children.values)
    copy = children.rebuild(children.static, copies)
    flags = []
    if is_instance_of(copy, "flax.nnx", "Module"):
        flags = ["deterministic", "use_running_average"] if use_running_statistics else ["deterministic"]
    elif is_instance_of(copy, "equinox", "Module"):
        has_statistics = is_instance_of(copy, "equinox.nn", "BatchNorm", "SpectralNorm")
        flags = ["inference"] if use_running_statistics or not has_statistics else []
    for flag in flags:
        if hasattr(copy, flag) and not isinstance(getattr(type(copy), flag, None), property):
            object.__setattr__(copy, flag, True)
    return copy
