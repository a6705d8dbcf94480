"""Recurrent cells."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from gradice.core.checks import as_count
from gradice.distributions.arrays import find_common_shape, promote_arrays
from gradice.nn.parameters import (
    add_bias,
    apply_affine,
    as_features,
    lecun_normal,
    make_constant_parameter,
    make_parameter,
    split_key,
)
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import Initializer


class GRUCell(Module):
    """One step of a gated recurrent unit, with the reset gate applied after the hidden state's projection.

        r  = σ(x Wᵣ + bᵣ + h Uᵣ)
        z  = σ(x W_z + b_z + h U_z)
        n  = tanh(x Wₙ + bₙ + r · (h Uₙ + c))
        h′ = (1 − z) · n + z · h

    Args:
        in_features: The length of an input.
        hidden_features: The length of the hidden state.
        init: The weights' initialiser, `init(key, shape, dtype)`. The default is LeCun normal.
        dtype: The dtype of the variables.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        input_weight: W, of shape `(in_features, 3 * hidden_features)`, with columns in the order r, z, n.
        hidden_weight: U, of shape `(hidden_features, 3 * hidden_features)`.
        bias: b, of shape `(3 * hidden_features,)`.
        hidden_bias: c, of shape `(hidden_features,)`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        init: Initializer = lecun_normal,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        self.in_features = as_count(in_features, "in_features")
        self.hidden_features = size = as_count(hidden_features, "hidden_features")
        input_key, hidden_key = split_key(key, 2)
        self.input_weight = make_parameter(init, input_key, (self.in_features, 3 * size), dtype)
        self.hidden_weight = make_parameter(init, hidden_key, (size, 3 * size), dtype)
        self.bias = make_constant_parameter(0, 3 * size, dtype)
        self.hidden_bias = make_constant_parameter(0, size, dtype)

    def __call__(self, x: ArrayLike, hidden: ArrayLike) -> jax.Array:
        """Maps an input `(..., in_features)` and a hidden state `(..., hidden_features)` to the next hidden state."""
        x = as_features(self, x, self.in_features)
        h = as_features(self, hidden, self.hidden_features, what="a hidden state")
        find_common_shape("The batches of GRUCell's input and hidden state", x.shape[:-1], h.shape[:-1])
        from_x, from_h, h = promote_arrays(
            apply_affine(x, self.input_weight, self.bias), apply_affine(h, self.hidden_weight), h
        )
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(from_h, 3, axis=-1)
        r = jax.nn.sigmoid(x_r + h_r)
        z = jax.nn.sigmoid(x_z + h_z)
        n = jnp.tanh(x_n + r * add_bias(h_n, self.hidden_bias))
        return (1 - z) * n + z * h
