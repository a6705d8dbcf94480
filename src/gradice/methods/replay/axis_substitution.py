"""Replaces axes throughout a program."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from gradice.engine.ir.axes import Axis
from gradice.engine.ir.program import Program


def replace_axes(program: Program, replacements: Mapping[Axis, Axis]) -> Program:
    """`program`, with each key of `replacements` replaced by its value. Whatever holds none of them is not copied."""
    results: dict[int, Any] = {id(old): new for old, new in replacements.items()}  # so that identities stay shared

    def replace(node: Any) -> Any:
        if id(node) not in results:
            results[id(node)] = rebuild(node)
        return results[id(node)]

    def rebuild(node: Any) -> Any:
        if isinstance(node, Mapping):
            return MappingProxyType({replace(key): replace(value) for key, value in node.items()})
        is_record = dataclasses.is_dataclass(node) and type(node).__module__.startswith("gradice.engine.ir")
        if not is_record and not isinstance(node, tuple | frozenset):
            return node
        old = [getattr(node, field.name) for field in dataclasses.fields(node)] if is_record else list(node)
        new = list(map(replace, old))
        if all(a is b for a, b in zip(old, new, strict=True)):
            return node
        if is_record:
            return type(node)(**{field.name: x for field, x in zip(dataclasses.fields(node), new, strict=True)})
        return getattr(node, "_make", type(node))(new)

    return replace(program)
