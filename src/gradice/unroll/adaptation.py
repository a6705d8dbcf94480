"""Optimisation steps that can themselves be differentiated."""

from collections.abc import Callable
from typing import Any

import jax

from gradice.core.checks import as_count, as_key
from gradice.core.errors import ArgumentError
from gradice.core.tracing.location import inner_step
from gradice.transforms.grad import value_and_grad
from gradice.transforms.scan import scan
from gradice.unroll.safe_sqrt import call_with_safe_sqrt
from gradice.unroll.weights import Weights, is_substitutable
from gradice.variables.objects.variable import TrainVar
from gradice.variables.staging.substitution import functional, use_values
from gradice.variables.trees.filters import Filter


def adapt(
    model: Any,
    loss: Callable[..., Any],
    optax_transform: Any,
    *args: Any,
    steps: int,
    key: jax.Array | None = None,
    first_order: bool = False,
    wrt: Filter = TrainVar,
) -> Any:
    """The weights after some steps of an optimiser, as a differentiable function, as in MAML (Finn et al. 2017).

    Derivatives reach the initial weights, `args`, and whatever the loss and the optimiser were built from, such as a
    learning rate. The model does not change: what the loss writes to it lasts until the last step, and is dropped.
    The loop stays rolled, so compile time does not depend on `steps`.

    ```python
    def meta_loss(model, support, query):
        with gd.use_values(model, gd.adapt(model, loss, optax.sgd(0.01), support, steps=5)):
            return loss(model, query)
    ```

    Args:
        model: A module, or any pytree of arrays.
        loss: `loss(model, *args) -> scalar`. If it is made by `gd.expectation`, call `adapt` inside a program, which
            it then joins, so that the meta-gradient accounts for the inner samples.
        optax_transform: Any optax optimiser. Its state starts anew in each call.
        *args: The further arguments of `loss`, the same in each step.
        steps: The number of updates. With 0 the weights come back as they are.
        key: If given, `loss` is called with `key=`, a new one in each step.
        first_order: Whether to treat the inner gradients as constants. That is cheaper, and biased.
        wrt: A filter for the weights to adapt. In a plain pytree it sees each float leaf as a `TrainVar` with a dotted
            path.

    Returns:
        For a module, a `State` of the selected `TrainVar`s, to give to `gd.use_values`. For a plain pytree, one of the
        same structure.
    """
    import optax  # which is slow to import

    if not callable(loss) or not (hasattr(optax_transform, "init") and hasattr(optax_transform, "update")):
        raise ArgumentError(
            "gd.adapt takes the model, then loss(model, *args), then an optimiser such as optax.sgd(0.1), then args."
        )
    steps = as_count(steps, "steps", minimum=0)
    keys = None if key is None else jax.random.split(as_key(key), steps)
    weights = Weights.from_model(model, wrt, "gd.adapt")
    optimizer = optax.with_extra_args_support(optax_transform)
    stateful = is_substitutable(model)

    def compute_loss(params: Any, key: jax.Array | None) -> jax.Array:
        values = weights.fill(jax.tree.leaves(params))
        kwargs = {} if key is None else {"key": key}
        if not stateful:
            return loss(values, *args, **kwargs)
        with use_values(model, values):
            return loss(model, *args, **kwargs)

    def step(carry: tuple[Any, Any], key: jax.Array | None) -> tuple[tuple[Any, Any], None]:
        def update(value: jax.Array, grads: Any, params: Any, moments: Any) -> tuple[Any, Any]:
            extras = {"value": value, "grad": grads, "value_fn": lambda params: compute_loss(params, key)}
            with jax.numpy_dtype_promotion("standard"):  # which optax relies on, as in Adam's decay ** count
                return optimizer.update(grads, moments, params, **extras)

        params, moments = carry
        # Stopping the input too keeps a second derivative from being traced, which a first-order estimator rejects.
        with inner_step(not first_order):
            value, grads = value_and_grad(compute_loss)(jax.lax.stop_gradient(params) if first_order else params, key)
        if first_order:
            value, grads = jax.lax.stop_gradient((value, grads))
        change, moments = call_with_safe_sqrt(update, value, grads, params, moments)
        return (optax.apply_updates(params, change), moments), None

    def run() -> Any:
        params = weights.prune_unselected()
        (params, _), _ = scan(step, (params, optimizer.init(params)), keys, steps)
        return weights.fill(jax.tree.leaves(params))

    if steps == 0:
        return weights.fill(weights.arrays)
    return functional(model, run)({})[0] if stateful else run()
