"""What a program or a loss term may know about the training run around it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import ArrayLike


@dataclass(frozen=True)
class Context:
    """The state of a training run. A program receives it if it has a parameter named `context`.

    It is a pytree, and gradice always traces its numbers, so a new step never recompiles.

    Attributes:
        step: The number of updates made so far, a scalar.
        global_batch_size: The number of examples in the step over all devices, or `None` if it is not known.
        training: `False` in validation. It is a plain bool, to pass to a model that takes its mode as an argument.
    """

    step: ArrayLike = 0
    global_batch_size: ArrayLike | None = None
    training: bool = True


def _as_leaf(value: Any) -> Any:
    # gradice's transforms keep Python ints static, and trace NumPy scalars.
    return jax.dtypes.canonicalize_dtype(int).type(value) if type(value) is int else value


def _flatten(context: Context) -> tuple[list[tuple[Any, Any]], bool]:
    names = ("step", "global_batch_size")
    return [(jax.tree_util.GetAttrKey(name), _as_leaf(getattr(context, name))) for name in names], context.training


jax.tree_util.register_pytree_with_keys(
    Context,
    _flatten,
    lambda training, numbers: Context(*numbers, training=training),  # type: ignore[misc]
)


def takes_context(function: Callable[..., Any], args: tuple[Any, ...] = ()) -> bool:
    """Whether `function` has a parameter `context` that the positional `args` leave open."""
    return find_unbound_parameter(function, "context", args) is not None


def find_unbound_parameter(function: Callable[..., Any], name: str, args: tuple[Any, ...]) -> inspect.Parameter | None:
    """The parameter `name` of `function`, unless it has none or the positional `args` fill it."""
    try:
        signature = inspect.signature(function)
        return None if name in signature.bind_partial(*args).arguments else signature.parameters.get(name)
    except (TypeError, ValueError):  # no signature, or too many arguments, which the call itself will report
        return None
