"""What some optax transforms need beyond gradients: a certain form of the weights, or extra arguments."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from gradice.core.errors import ArgumentError
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import Variable
from gradice.variables.trees.state import State


def initialize_transform(transform: Any, model: Any, weights: Mapping[str, Variable]) -> tuple[Any, Any]:
    """Calls `transform.init` on the weights, in the first form that it accepts.

    A mask or a tree of labels is hidden inside its transform, and must have the structure of the weights. So the only
    way to learn which structure it has is to try them.

    Returns:
        That form, as a pytree whose leaves are the weights' names, and the transform's state.
    """
    errors = []
    for names in _iterate_param_structures(model, weights):
        try:
            return names, transform.init(jax.tree.map(lambda name: weights[name].value, names))
        except Exception as error:  # a mask may be any function, and so may raise anything
            errors.append(error)
    raise ArgumentError(
        "The optax transform could not be initialised on the model's weights. A mask or a tree of labels needs the "
        f"structure of the model, or of gd.state(model, gd.TrainVar). The last form tried gave: {errors[-1]}"
    ) from errors[0]


def _iterate_param_structures(model: Any, weights: Mapping[str, Variable]) -> Iterator[Any]:
    """The weights' names as a `State`, as nested dicts, and in the model's own structure if that contains them all."""
    as_state = State(weights).map(lambda name, _: name)
    yield as_state
    yield as_state.to_pure_dict()
    unassigned = {variable: name for name, variable in weights.items()}
    as_model = jax.tree.map(lambda x: unassigned.pop(x, None) if is_stateful(x) else None, model, is_leaf=is_stateful)
    if not unassigned:
        yield as_model


def wrap_lookahead(transform: Any) -> Any:
    """Makes `optax.lookahead` keep its slow weights in its state, so that it takes one set of weights as others do."""
    import optax

    if not getattr(transform.init, "__qualname__", "").startswith("lookahead."):
        return transform

    def init(params: Any) -> Any:
        return {"lookahead": transform.init(optax.LookaheadParams.init_synced(params)), "slow": params}

    def update(grads: Any, state: Any, params: Any) -> Any:
        steps, inner = transform.update(grads, state["lookahead"], optax.LookaheadParams(params, state["slow"]))
        return steps.fast, {"lookahead": inner, "slow": optax.apply_updates(state["slow"], steps.slow)}

    return optax.GradientTransformation(init, update)


def check_no_inner_lookahead(state: Any) -> None:
    """Refuses an `optax.lookahead` that `wrap_lookahead` could not reach."""
    import optax

    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    inner = state["lookahead"].fast_state if isinstance(state, dict) and is_lookahead(state.get("lookahead")) else state
    if any(map(is_lookahead, jax.tree.leaves(inner, is_leaf=is_lookahead))):
        raise ArgumentError(
            "optax.lookahead updates two sets of weights, which the transforms around it cannot take. Make it the "
            "outermost one, as in optax.lookahead(optax.chain(...), sync_period, slow_step_size)."
        )


def call_with_required_arguments(
    update: Callable[..., Any], given: Mapping[str, Any], optional_args: Mapping[str, Any]
) -> Any:
    """Returns `update(**given)`, adding those of `optional_args` that it requires.

    A chain hides the signatures of its parts, and some transforms reject an argument that they do not use. So what a
    transform needs is read from the `TypeError` that Python raises for a missing argument.
    """
    arguments = dict(given)
    while True:
        try:
            with jax.numpy_dtype_promotion("standard"):  # which optax relies on
                return update(**arguments)
        except TypeError as error:
            match = re.search(r"missing \d+ required \S+ arguments?: (.*)", str(error))
            missing = re.findall(r"'(\w+)'", match[1]) if match else []
            if not missing or not arguments.keys().isdisjoint(missing):
                raise
            if unavailable := [f"{name}=" for name in missing if name not in optional_args]:
                raise ArgumentError(
                    f"The optax transform needs {' and '.join(unavailable)} at each step. Pass that to gd.Optimizer's "
                    "update, as in optimizer.update(grads, value=loss). gd.Trainer supplies value, grad and value_fn; "
                    "for any other argument, write the step yourself with Trainer.from_step."
                ) from error
            arguments |= {name: optional_args[name] for name in missing}
