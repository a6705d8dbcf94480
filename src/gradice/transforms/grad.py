"""Differentiation with respect to variables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import is_float
from gradice.core.checks import check_callable
from gradice.core.errors import ArgumentError
from gradice.transforms.selection import select_weights
from gradice.variables.objects.variable import TrainVar, Variable, assign_all, resolve_variable
from gradice.variables.staging.arguments import pack_output, partition_tree
from gradice.variables.staging.scopes import Transaction
from gradice.variables.trees.filters import Filter
from gradice.variables.trees.state import State


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False, wrt: Filter | None = None
) -> Callable[..., Any]:
    """`jax.grad` for functions that read and write variables. On plain pytrees the two are the same.

    A weight's gradient counts every use of it, whether through the argument, a closure or a tie.

    Args:
        function: It returns a scalar, or with `has_aux` a scalar and any pytree.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `function` returns `(value, aux)`.
        wrt: A filter that narrows the `TrainVar`s to differentiate, such as `"decoder"`.

    Returns:
        A function of the same arguments that returns `grads`, or `(grads, aux)`. For an argument with variables,
        `grads` is a `State` with an array shaped like each `TrainVar`. For a bare variable it is that array.
    """
    with_value = value_and_grad(function, argnums, has_aux=has_aux, wrt=wrt)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        output, grads = with_value(*args, **kwargs)
        return (grads, output[1]) if has_aux else grads

    return gradient


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False, wrt: Filter | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `gd.grad`, but the function returns `(value, grads)`, or with `has_aux` `((value, aux), grads)`."""
    check_callable(function, "gd.grad")
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not numbers or not all(type(number) is int for number in numbers):
        raise ArgumentError(f"argnums must be an int or a tuple of ints, not {argnums!r}. A filter goes in wrt=.")

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ArgumentError(f"argnums={argnums} is out of range for {len(args)} positional arguments.")
        positions = [number % len(args) for number in numbers]
        named = {position: _select_argument_weights(args[position], wrt) for position in positions}
        if wrt is not None and not any(named.values()):
            raise ArgumentError("wrt= selects among variables, and the argument to differentiate contains none.")

        def call(plain: dict[int, Any]) -> tuple[Any, Any]:
            output = function(*(plain.get(position, arg) for position, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise ArgumentError(f"With has_aux the function must return (value, aux), not {type(output).__name__}.")
            return output if has_aux else (output, None)

        weights = list(dict.fromkeys(weight for group in named.values() for weight in group.values()))
        value, aux, by_weight, grads = _differentiate(call, weights, {i: args[i] for i in positions if not named[i]})
        grads |= {i: _as_state(args[i], named[i], by_weight) for i in positions if named[i]}
        results = tuple(grads[position] for position in positions)
        return (value, aux) if has_aux else value, results if isinstance(argnums, Sequence) else results[0]

    return differentiated


def _select_argument_weights(argument: Any, wrt: Filter | None) -> dict[str, Variable]:
    """The variables of `argument` to differentiate. A plain pytree has none."""
    arrays, roots, _ = partition_tree(argument)
    if not roots:
        return {}
    if wrt is None and any(isinstance(x, jax.Array | np.ndarray) and is_float(x) for x in arrays):
        raise ArgumentError(
            "The argument to differentiate contains both variables and plain arrays, and the arrays would get no "
            "gradient. Wrap them in gd.TrainVar, pass them apart with argnums=(0, 1), or confirm with wrt=gd.TrainVar."
        )
    # An explicit wrt=gd.TrainVar confirms that the other arrays are constants.
    selected = select_weights(argument, TrainVar if wrt is None else (wrt,) if wrt is TrainVar else wrt, "gd.grad")
    return {name: resolve_variable(variable) for name, variable in selected.items()}


def _differentiate(
    call: Callable[[dict[int, Any]], tuple[Any, Any]], weights: list[Variable], plain: dict[int, Any]
) -> tuple[jax.Array, Any, dict[Variable, jax.Array], dict[int, Any]]:
    """The value and the aux of `call(plain)`, and the gradients for `weights` and `plain`. Its writes take effect."""
    statics = []

    def pure(values: list[jax.Array], plain: dict[int, Any]) -> tuple[jax.Array, Any]:
        with Transaction(dict(zip(weights, values, strict=True))) as scope:
            value, aux = call(plain)
            arrays, packing = pack_output(aux, scope)
        statics.append((packing, list(scope.written)))
        return value, (arrays, list(scope.written.values()))

    run = jax.value_and_grad(pure, argnums=(0, 1), has_aux=True)
    (value, (arrays, new_values)), (grads, plain_grads) = run([weight.value for weight in weights], plain)
    [(packing, written)] = statics
    assign_all(zip(written, new_values, strict=True), check=False)
    return value, packing.unpack(arrays), dict(zip(weights, grads, strict=True)), plain_grads


def _as_state(argument: Any, named: dict[str, Variable], grads: dict[Variable, jax.Array]) -> Any:
    if isinstance(argument, Variable):
        return grads[named[""]]
    return State.from_flat_path({name: grads[v] for name, v in named.items()}, {n: type(v) for n, v in named.items()})
