"""Layers made of other layers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from gradice.core.errors import ArgumentError
from gradice.nn.linear import Linear
from gradice.nn.parameters import lecun_normal, split_key
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import Initializer


def relu(x: jax.Array) -> jax.Array:
    return jax.nn.relu(x)  # which itself cannot be pickled


class Sequential(Module):
    """Applies layers in turn. It can be indexed, sliced and iterated over.

    Args:
        *layers: Modules and functions of one argument, or one list of them.

    Attributes:
        layers: The list of layers.
    """

    def __init__(self, *layers: Any) -> None:
        given = layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers
        for index, layer in enumerate(given):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(f"Layer {index} of Sequential must be a module or a function, not {layer!r}.")
        self.layers = list(given)

    def __call__(self, x: Any) -> Any:
        """Maps the first layer's input to the last layer's output."""
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class MLP(Module):
    """`Linear` layers with an activation between them, and none after the last.

    Args:
        sizes: The lengths of the input, of each hidden layer and of the output, as in `[784, 200, 10]`.
        activation: A function or a module. The default is `jax.nn.relu`.
        use_bias: Whether the layers add biases.
        init: The weights' initialiser, `init(key, shape, dtype)`. The default is LeCun normal.
        dtype: The dtype of the variables.
        key: A random key. The default comes from the stream that `gd.seed` resets.

    Attributes:
        layers: The list of `Linear` layers.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[jax.Array], jax.Array] = relu,
        *,
        use_bias: bool = True,
        init: Initializer = lecun_normal,
        dtype: DTypeLike = float,
        key: jax.Array | None = None,
    ) -> None:
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ArgumentError(f"MLP takes a list of two or more sizes, as in MLP([784, 200, 10]), not {sizes!r}.")
        if not callable(activation):
            raise ArgumentError(f"activation must be a function such as jax.nn.relu, not {activation!r}.")
        self.layers = [
            Linear(*pair, use_bias=use_bias, init=init, dtype=dtype, key=layer_key)
            for pair, layer_key in zip(itertools.pairwise(sizes), split_key(key, len(sizes) - 1), strict=True)
        ]
        self.activation = activation

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps shape `(..., sizes[0])` to `(..., sizes[-1])`."""
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return last(x)
