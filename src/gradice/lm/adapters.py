"""Low-rank adaptation (LoRA; Hu et al. 2021): each matrix W of the layers becomes W + down @ up, and W is frozen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.lm.layers import Adapter, Dense
from gradice.lm.transformer import Transformer
from gradice.nn.parameters import split_key
from gradice.variables.objects.children import Borrowed
from gradice.variables.objects.module import Module


class LoRA(Module):
    """A model with adapters, as `lm.lora` returns it. It has the methods of `lm.Transformer`.

    Its only variables are the adapters, so they are all that is trained, copied by a trainer, or saved by `gd.save`.

    Attributes:
        adapters: For each matrix of a layer, by its name, a module with `down` and `up`.
    """

    def __init__(self, model: Transformer, adapters: dict[str, Adapter]) -> None:
        self.adapters = adapters
        self._base = Borrowed([model])

    @property
    def base(self) -> Transformer:
        """The model without the adapters."""
        return self._base[0]

    def __call__(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """Returns the logits of the token after each of `tokens`, from shape `(n,)` to `(n, vocabulary)`."""
        return self._attach_adapters()(tokens, mask)

    def start(self, capacity: int) -> Any:
        """Returns an empty state, with capacity for `capacity` tokens."""
        return self.base.start(capacity)

    def extend(self, state: Any, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, Any]:
        """Reads `tokens`, and returns their logits and the new state."""
        return self._attach_adapters().extend(state, tokens, mask)

    def features(self, state: Any, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, Any]:
        """As `extend`, but it stops before `head`."""
        return self._attach_adapters().features(state, tokens, mask)

    def head(self, features: jax.Array) -> jax.Array:
        """Returns the logits for `features`."""
        return self.base._map_for_training(jax.lax.stop_gradient).head(features)

    def merged(self) -> Transformer:
        """Returns an equivalent model without adapters. Its adapted matrices are in float32."""
        model = jax.tree.map(jax.lax.stop_gradient, self.base)  # new modules, which share the arrays
        for name, adapter in self.adapters.items():
            weight = getattr(model.layers, name).weight
            update = jnp.matmul(adapter.down.value, adapter.up.value, precision="highest")
            weight.assign(weight.value.astype(jnp.float32) + update, check=False)
        return model

    def _attach_adapters(self) -> Transformer:
        model = self.base._map_for_training(jax.lax.stop_gradient)
        for name, adapter in self.adapters.items():
            getattr(model.layers, name).adapter = adapter
        return model


def lora(model: Transformer, rank: int = 8, *, key: jax.Array | None = None) -> LoRA:
    """Returns a decoder that shares the arrays of `model`, and adds a trainable adapter to every matrix of its layers.

    It starts as the same function as `model`. Training it leaves `model` as it is, so `model` can be the reference of
    `gd.kl_penalty` at no cost in memory. The adapters are in float32, whatever the model's dtype.

    Args:
        model: What `lm.load` returned.
        rank: The rank of each adapter.
        key: A random key for the adapters' first factors. The default comes from the stream that `gd.seed` resets.
    """
    if not isinstance(model, Transformer):
        hint = " To adapt a tuned model further, pass its merged()." if isinstance(model, LoRA) else ""
        raise ArgumentError(f"lm.lora takes a model from lm.load, not this {type(model).__name__}.{hint}")
    rank = as_count(rank, "rank")
    shapes = {name: module.weight.shape for name, module in vars(model.layers).items() if isinstance(module, Dense)}
    adapters = {}
    for (name, (layer_count, input_size, output_size)), adapter_key in zip(
        shapes.items(), split_key(key, len(shapes)), strict=True
    ):
        down = jax.random.normal(adapter_key, (layer_count, input_size, rank), jnp.float32) * input_size**-0.5
        adapters[name] = Adapter(down, jnp.zeros((layer_count, rank, output_size), jnp.float32))
    return LoRA(model, adapters)
