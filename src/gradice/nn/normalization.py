"""Layer and batch normalisation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from gradice.core.arrays import widen
from gradice.core.checks import as_count, as_fraction, check_positive
from gradice.core.errors import ArgumentError
from gradice.core.tracing.location import in_program
from gradice.distributions.arrays import find_common_dtype, promote_arrays
from gradice.language.plates import average, gather, get_open_plates
from gradice.nn.parameters import as_features, make_constant_parameter
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import StateVar


class _Normalization(Module):
    def __init__(self, features: int, eps: float, dtype: DTypeLike) -> None:
        check_positive(eps, "eps")
        self.features = as_count(features, "features")
        self.eps = float(eps)
        self.weight = make_constant_parameter(1, self.features, dtype)
        self.bias = make_constant_parameter(0, self.features, dtype)

    def _compute_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and variance to normalise `x` by."""
        raise NotImplementedError

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps shape `(..., features)` to the same shape."""
        x = as_features(self, x, self.features)
        dtype = find_common_dtype(x, self.weight.value)
        x = widen(x.astype(dtype))  # a variance needs more than 16 bits of precision
        x, mean, variance, weight, bias = promote_arrays(
            x, *self._compute_statistics(x), self.weight.value, self.bias.value
        )
        return ((x - mean) * jax.lax.rsqrt(variance + self.eps) * weight + bias).astype(dtype)


class LayerNorm(_Normalization):
    """`(x − mean) / √(variance + eps) · weight + bias`, with statistics over the last axis of `(..., features)`.

    Args:
        features: The length of the last axis.
        eps: Added to the variance.
        dtype: The dtype of the variables.

    Attributes:
        weight: A `TrainVar` of shape `(features,)`, which starts at one.
        bias: A `TrainVar` of shape `(features,)`, which starts at zero.
    """

    def __init__(self, features: int, *, eps: float = 1e-5, dtype: DTypeLike = float) -> None:
        super().__init__(features, eps, dtype)

    def _compute_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x.mean(-1, keepdims=True), x.var(-1, keepdims=True)


class BatchNorm(_Normalization):
    """`(x − mean) / √(variance + eps) · weight + bias`, with statistics over the batch for each feature.

    The input has shape `(..., features)`. The statistics are taken over its leading axes and, inside a program, over
    the open data plates too, with their weights and masks. After `eval()` the running statistics are used instead.

    A plate of one example, as the last batch of an epoch may be, uses the running statistics too. They change only
    when a batch has two or more active examples.

    Args:
        features: The length of the last axis.
        momentum: Each training call sets `running = momentum * running + (1 - momentum) * batch`.
        eps: Added to the variance.
        plate: The one data plate to average over, inside its block or after it. The default is all that are open.
        dtype: The dtype of the weight and bias. Statistics are at least float32.

    Attributes:
        weight: A `TrainVar` of shape `(features,)`, which starts at one.
        bias: A `TrainVar` of shape `(features,)`, which starts at zero.
        running_mean: A `StateVar` of shape `(features,)`, which starts at zero.
        running_var: A `StateVar` of shape `(features,)`, which starts at one. It has no Bessel correction.
    """

    def __init__(
        self,
        features: int,
        *,
        momentum: float = 0.9,
        eps: float = 1e-5,
        plate: str | None = None,
        dtype: DTypeLike = float,
    ) -> None:
        super().__init__(features, eps, dtype)
        if not isinstance(plate, str | None):
            raise ArgumentError(f"plate must be the name of a data plate, or None, not {plate!r}.")
        self.momentum = as_fraction(momentum, "BatchNorm's momentum")
        self.plate = plate
        self.running_mean = StateVar(widen(jnp.zeros_like(self.weight.value)))
        self.running_var = StateVar(widen(jnp.ones_like(self.weight.value)))

    def _get_plates(self) -> tuple[str, ...]:
        return (self.plate,) if self.plate is not None and in_program() else get_open_plates()

    def _compute_batch_mean(self, x: jax.Array) -> jax.Array:
        mean = x.mean(tuple(range(x.ndim - 1)))
        return average(mean, self.plate) if self._get_plates() else mean

    def _compute_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not self.training:
            return self.running_mean.value, self.running_var.value
        example_count = x.size // self.features
        if example_count < 2 and not self._get_plates():
            raise ArgumentError(
                f"BatchNorm needs two or more examples to train on, and got shape {x.shape}. "
                "Pass a batch, call it inside gd.plate, or call eval() to use the running statistics."
            )
        active_count: Any = example_count
        for plate in reversed(self._get_plates()):
            rows = gather(active_count, plate)
            example_count, active_count = example_count * len(rows), rows.sum()
        mean = self._compute_batch_mean(x)
        variance = self._compute_batch_mean(jnp.square(jnp.subtract(*promote_arrays(x, mean))))
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            old, new = promote_arrays(running.value, jax.lax.stop_gradient(batch))
            running.assign(
                jnp.where(active_count < 2, old, self.momentum * old + (1 - self.momentum) * new).astype(running.dtype)
            )
        # Ignores `active_count`: an output that read the running statistics would depend on every earlier sample.
        return (mean, variance) if example_count >= 2 else (self.running_mean.value, self.running_var.value)
