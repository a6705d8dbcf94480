"""Dense layers and embeddings."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.nn.parameters import (
    apply_affine,
    as_features,
    as_input,
    lecun_normal,
    make_constant_parameter,
    make_parameter,
    unit_rows,
)
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import Initializer


class Linear(Module):
    """`x @ weight + bias`, from shape `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The length of an input.
        out_features: The length of an output.
        use_bias: Whether to add a bias, which starts at zero.
        init: The weight's initialiser, `init(key, shape, dtype)`. The default is LeCun normal.
        dtype: The dtype of the variables. The default is JAX's default float.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        weight: A `TrainVar` of shape `(in_features, out_features)`.
        bias: A `TrainVar` of shape `(out_features,)`, or `None`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        init: Initializer = lecun_normal,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        self.in_features = as_count(in_features, "in_features")
        self.out_features = as_count(out_features, "out_features")
        self.weight = make_parameter(init, key, (self.in_features, self.out_features), dtype)
        self.bias = make_constant_parameter(0, self.out_features, dtype) if use_bias else None

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps shape `(..., in_features)` to `(..., out_features)`."""
        return apply_affine(as_features(self, x, self.in_features), self.weight, self.bias)


class Embed(Module):
    """A table with a learnt vector for each integer.

    Args:
        num_embeddings: The number of rows.
        features: The length of a row.
        init: The table's initialiser, `init(key, shape, dtype)`. The default is normal, with variance `1 / features`.
        dtype: The dtype of the table.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        weight: A `TrainVar` of shape `(num_embeddings, features)`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        init: Initializer = unit_rows,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        self.num_embeddings = as_count(num_embeddings, "num_embeddings")
        self.features = as_count(features, "features")
        self.weight = make_parameter(init, key, (self.num_embeddings, self.features), dtype)

    def __call__(self, index: ArrayLike) -> jax.Array:
        """Maps integers of shape `(...)` to `(..., features)`. A negative or too large index gives NaN."""
        index = as_input(self, index)
        if not jnp.issubdtype(index.dtype, jnp.integer):
            raise ArgumentError(
                f"Embed takes integers, not {index.dtype}. For a one-hot vector z, write z @ embed.weight.value."
            )
        return self.weight.value.at[index].get(mode="fill", wrap_negative_indices=False)
