"""Recognises the objects of Equinox and Flax, without importing either library."""

import sys
from collections.abc import Mapping
from typing import Any

LINEN_WEIGHTS = "params"
LINEN_STATISTICS = "batch_stats"


def is_instance_of(node: Any, module_name: str, *class_names: str) -> bool:
    """`isinstance` for classes of an optional library. No instance can exist unless the library has been imported."""
    module = sys.modules.get(module_name)
    return module is not None and any(isinstance(node, getattr(module, name, ())) for name in class_names)


def is_linen_variables(node: Any) -> bool:
    """Whether `node` has the form that a Linen module's `init` returns: a dict of collections, with `"params"`."""
    return (
        "flax.linen" in sys.modules
        and isinstance(node, Mapping)
        and isinstance(node.get(LINEN_WEIGHTS), Mapping)
        and all(isinstance(collection, Mapping) for collection in node.values())
    )


def is_foreign_model(node: Any) -> bool:
    """Whether `node` is a layer, a variable or a collection of variables from Equinox or Flax."""
    return (
        is_instance_of(node, "equinox", "Module")
        or is_instance_of(node, "equinox.nn", "State")
        or is_instance_of(node, "flax.nnx", "Pytree", "Variable")
        or is_linen_variables(node)
    )
