"""The layers that every architecture shares.

Weights may be bfloat16. Matrix products then have bfloat16 operands and accumulate in float32, and all other
operations stay in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradice.lm.weights import Weight, WeightReader
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import TrainVar

# By their names in a configuration.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def contract(subscripts: str, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the `einsum` of `x` and `weights` in float32, with both operands in the dtype of `weights`."""
    x = x.astype(weights.dtype)
    if weights.dtype == jnp.bfloat16:
        return _contract_to_float32(subscripts, x, weights)
    return jnp.einsum(subscripts, x, weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _contract_to_float32(subscripts: str, x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, x, weights, preferred_element_type=jnp.float32)


@functools.partial(_contract_to_float32.defjvp, symbolic_zeros=True)
def _differentiate_contraction(subscripts: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The tangent's products give bfloat16. Otherwise the backward pass would multiply float32 cotangents."""
    (x, weights), (x_tangent, weights_tangent) = primals, tangents
    terms = [
        jnp.einsum(subscripts, *operands).astype(jnp.float32)
        for operands in ((x_tangent, weights), (x, weights_tangent))
        if not any(isinstance(operand, jax.custom_derivatives.SymbolicZero) for operand in operands)
    ]
    return _contract_to_float32(subscripts, x, weights), functools.reduce(jnp.add, terms)


def multiply_matrices(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """The product accumulates in float32 and is rounded to the dtype of `matrix`, as are those of its gradient."""
    return (x.astype(matrix.dtype) @ matrix).astype(jnp.float32)


def gather_vectors(table: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """Returns a row for each of `indices` along `axis`. An index out of range gives NaN."""
    selection = table.at[:, indices] if axis else table.at[indices]
    vectors = selection.get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)
    return vectors.T if axis else vectors


def _read_row(vector: Weight) -> jax.Array:
    return vector.value.astype(jnp.float32)[None]


class Adapter(Module):
    """A low-rank update of a matrix, `down @ up`."""

    def __init__(self, down: jax.Array, up: jax.Array) -> None:
        self.down, self.up = TrainVar(down), TrainVar(up)


class Dense(Module):
    """`x @ weight + bias`, for `x` of shape `(tokens, inputs)`, plus the product with an adapter if there is one."""

    adapter: Adapter | None = None

    def __init__(
        self, reader: WeightReader, name: str, input_size: int, output_size: int, *, bias: bool, transposed: bool
    ) -> None:
        self.weight = reader.read_weight(f"{name}.weight", input_size, output_size, transposed=transposed)
        self.bias = reader.read_weight(f"{name}.bias", output_size) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = multiply_matrices(x, self.weight.value)
        if self.adapter is not None:
            down, up = (factor.value.astype(self.weight.dtype) for factor in (self.adapter.down, self.adapter.up))
            y += multiply_matrices(multiply_matrices(x, down), up)
        return y if self.bias is None else y + _read_row(self.bias)


class RMSNorm(Module):
    """Divides each row by its root mean square, and multiplies it by `offset + scale`."""

    offset = 0.0  # for earlier pickles, which lack it

    def __init__(self, reader: WeightReader, name: str, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.scale, self.epsilon, self.offset = reader.read_weight(f"{name}.weight", size), epsilon, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = _read_row(self.scale) + self.offset
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + self.epsilon) * scale


class PretrainedLayerNorm(RMSNorm):
    """Layer normalisation: `RMSNorm` of centred rows, plus a bias."""

    def __init__(self, reader: WeightReader, name: str, size: int, epsilon: float) -> None:
        super().__init__(reader, name, size, epsilon)
        self.bias = reader.read_weight(f"{name}.bias", size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x - x.mean(-1, keepdims=True)) + _read_row(self.bias)
