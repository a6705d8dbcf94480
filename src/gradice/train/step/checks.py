"""The checks that must pass for a step to be committed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SMALL_ARRAY_SIZE = 1024  # up to this many elements, starting a kernel costs more than copying the array does


class Check(NamedTuple):
    """Either a runtime check's message, or a description of a value that must be finite, such as "the loss"."""

    text: str
    is_runtime_check: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checks:
    """The outcome of several checks: `failed[i]` is true if the check `names[i]` failed."""

    failed: Any
    names: tuple[Check, ...] = field(metadata={"static": True})

    @classmethod
    def create(cls, finite: Mapping[str, Any], runtime_checks: Mapping[str, Any]) -> "Checks":
        """Checks that each array of `finite` is finite throughout, and that no boolean of `runtime_checks` is true."""
        names = (*map(Check, finite), *(Check(message, is_runtime_check=True) for message in runtime_checks))
        failed = jnp.array(list(runtime_checks.values()), bool)
        return cls(jnp.concatenate([~_are_finite(list(map(jnp.asarray, finite.values()))), failed]), names)

    def __add__(self, other: "Checks") -> "Checks":
        return Checks(jnp.concatenate([self.failed, other.failed]), self.names + other.names)

    def list_non_finite(self) -> list[str]:
        return self._list_failed(is_runtime_check=False)

    def format_runtime_checks(self) -> str:
        """The message of each runtime check that failed, on a line of its own."""
        return "".join(f"\n- {message}" for message in self._list_failed(is_runtime_check=True))

    def _list_failed(self, is_runtime_check: bool) -> list[str]:
        failed = (self.names[i] for i in np.flatnonzero(self.failed))
        return list(dict.fromkeys(check.text for check in failed if check.is_runtime_check == is_runtime_check))


def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    """A boolean for each array. Small ones of one shape are tested together, so a thousand of them need one kernel."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for i, array in enumerate(arrays):
        groups[(array.shape, array.dtype) if array.size <= _SMALL_ARRAY_SIZE else i].append(i)
    if not groups:
        return jnp.ones(0, bool)
    stacks = (
        jnp.concatenate([jnp.atleast_1d(arrays[i]) for i in group]).reshape(len(group), -1) for group in groups.values()
    )
    flags = jnp.concatenate([jnp.isfinite(stack).all(axis=1) for stack in stacks])
    return flags[np.argsort([i for group in groups.values() for i in group])]
