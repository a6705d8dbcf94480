"""How an array is stored: as a tensor of a dtype that safetensors has, with an encoding that says how to undo that."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_key, unwrap_keys
from gradice.core.errors import CheckpointError
from gradice.core.transfer import to_host

# What every supported release of safetensors reads, by NumPy's name and its own. Any other dtype is stored as bytes.
_CODES = {"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_DTYPES = {code: jnp.dtype(name) for name, code in _CODES.items()}


@dataclass(frozen=True)
class TensorSpec:
    """The form that an array has in a file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    encoding: Mapping[str, str]

    @classmethod
    def from_value(cls, name: str, value: Any) -> Self:
        """The form for `value`, whose contents are not read."""
        if name == "__metadata__" or name.encode(errors="replace").decode() != name:
            raise CheckpointError(f"safetensors cannot store the name {name!r}. Rename it.")
        if isinstance(value, jax.core.Tracer):
            raise CheckpointError(f"{name!r} has no value yet, as it is being traced. Save outside jit and grad.")
        if not isinstance(value, jax.Array):
            value = np.asarray(value)
        elif value.is_deleted():
            raise CheckpointError(f"{name!r} was deleted, or donated to a jitted function. Save that call's result.")
        if is_key(value):
            data = unwrap_keys(value)
            return cls(data.dtype, data.shape, {"key": str(jax.random.key_impl(value))})
        dtype = value.dtype
        if not is_numeric(dtype):
            raise CheckpointError(f"{name!r} has dtype {dtype}, and a checkpoint stores only numbers and random keys.")
        if dtype.name in _CODES:
            return cls(jnp.dtype(dtype.name), value.shape, {})
        return cls(np.dtype(np.uint8), (*value.shape, dtype.itemsize), {"dtype": dtype.name})

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any], encoding: Mapping[str, str]) -> Self:
        return cls(_DTYPES[entry["dtype"]], tuple(entry["shape"]), encoding)

    def make_entry(self, offset: int) -> dict[str, Any]:
        """What the header says of it, if its bytes start at `offset`."""
        return {"dtype": _CODES[self.dtype.name], "shape": self.shape, "data_offsets": [offset, offset + self.size]}

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def encode_label(self, name: str) -> bytes:
        """What comes before its bytes in the checksum."""
        return json.dumps([name, self.dtype.name, self.shape]).encode()

    def get_decoded_type(self) -> Any:
        """The shape and dtype of what `decode` returns."""
        if "key" in self.encoding:
            return jax.eval_shape(self._as_key, jax.ShapeDtypeStruct(self.shape, self.dtype))
        if "dtype" in self.encoding:
            return jax.ShapeDtypeStruct(self.shape[:-1], jnp.dtype(self.encoding["dtype"]))
        return self

    def decode(self, content: np.ndarray) -> Any:
        """The array whose bytes are `content`. Random keys are a JAX array, and anything else is NumPy's."""
        if "key" in self.encoding:
            return self._as_key(jnp.asarray(content.view(self.dtype).reshape(self.shape)))
        like = self.get_decoded_type()
        return content.view(like.dtype).reshape(like.shape)

    def _as_key(self, data: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(data, impl=self.encoding["key"])


def is_numeric(dtype: Any) -> bool:
    return dtype == np.bool_ or (dtype.kind not in "mM" and jax.dtypes.issubdtype(dtype, np.number))


def get_tensor_bytes(value: Any) -> memoryview:
    """The contents of the tensor for `value`. If that is sharded over processes, all of them must make this call."""
    array = to_host(unwrap_keys(value))
    return np.asarray(array, array.dtype.newbyteorder("="), order="C").reshape(-1).view(np.uint8).data
