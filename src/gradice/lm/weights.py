"""Converts between a model's variables and the tensors of its safetensors files."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradice.core.text import format_names
from gradice.core.transfer import to_host
from gradice.lm.files import ModelSource, summarize_error
from gradice.variables.objects.variable import TrainVar

# Old versions of transformers saved these constants beside the weights.
_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")
_BASE_MODEL_PREFIX = re.compile(r"^(model|transformer)\.")  # a model that was saved without its head lacks this prefix


class Weight(TrainVar):
    """A weight that records how a model's file stores it.

    Attributes:
        stored_as: The tensor's name in the file. With `{}` in the name, it is a stack of one tensor for each layer.
        transposed: Whether the file stores the transpose of each matrix.
    """

    def __init__(self, value: Any, stored_as: str, transposed: bool) -> None:
        super().__init__(value)
        self.stored_as, self.transposed = stored_as, transposed

    def export_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors that a file stores for this weight, by name, in float32."""
        value = to_host(self.value)
        for index, tensor in enumerate(value if "{}" in self.stored_as else [value]):
            yield self.stored_as.format(index), np.ascontiguousarray(tensor.T if self.transposed else tensor, "float32")


class WeightReader(contextlib.ExitStack):
    """Reads a model's weights in `dtype`, and checks them against the shapes that its configuration implies."""

    def __init__(self, source: ModelSource, config: Any, dtype: Any) -> None:
        import safetensors

        super().__init__()
        self._source, self._layer_count, self._dtype = source, config.num_hidden_layers, dtype
        self._tensors: dict[
            str, tuple[Any, str]
        ] = {}  # the file and the full name, by the name without `_BASE_MODEL_PREFIX`
        for path in source.fetch_weight_files(getattr(config, "transformers_weights", None)):
            try:
                file = self.enter_context(safetensors.safe_open(path, framework="np"))
            except (safetensors.SafetensorError, OSError) as error:
                raise source.make_error(
                    f"Its {path.name} is truncated, damaged or unreadable ({summarize_error(error)})."
                ) from error
            self._tensors |= {_BASE_MODEL_PREFIX.sub("", name): (file, name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        self._unread = {name for name in self._tensors if not _BUFFERS.search(name)}

    def __contains__(self, name: str) -> bool:
        return _BASE_MODEL_PREFIX.sub("", name) in self._tensors

    def read_weight(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """Reads the tensor `name`, or with `{}` in it the stack of all layers. `shape` is after transposing."""
        count, stored_shape = self._layer_count if "{}" in name else 1, shape[::-1] if transposed else shape
        tensors = (self._read_tensor(name.format(index), stored_shape) for index in range(count))
        stack = np.array([tensor.T if transposed else tensor for tensor in tensors], self._dtype, order="C")
        return Weight(jax.device_put(stack if "{}" in name else stack[0]), name, transposed)

    def rename_tensor(self, old_name: str, new_name: str) -> None:
        """Makes the tensor that is stored as `old_name` readable as `new_name` only."""
        old_key, new_key = _BASE_MODEL_PREFIX.sub("", old_name), _BASE_MODEL_PREFIX.sub("", new_name)
        self._tensors[new_key] = self._tensors.pop(old_key)
        self._unread = self._unread - {old_key} | {new_key}

    def check_all_read(self) -> None:
        """Rejects a file with unused weights, since it describes a different function."""
        if self._unread:
            raise self._source.make_error(
                f"Its configuration has no use for the weights {format_names(sorted(self._unread))}."
            )

    def _read_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise self._source.make_error(f"Its weights lack {name!r}.")
        key = _BASE_MODEL_PREFIX.sub("", name)
        self._unread.discard(key)
        file, stored_name = self._tensors[key]
        header = file.get_slice(stored_name)
        if header.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise self._source.make_error(f"Its weight {name!r} is quantised, as {header.get_dtype()}.")
        if (actual_shape := tuple(header.get_shape())) != shape:
            raise self._source.make_error(
                f"Its weight {name!r} has shape {actual_shape}, and its configuration implies {shape}."
            )
        return file.get_tensor(stored_name)
