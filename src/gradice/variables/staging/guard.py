"""Detects changes to the attributes of modules."""

from typing import Any

from gradice.variables.objects.children import get_child_storage, get_children
from gradice.variables.staging.scopes import Stateful


class Guard:
    """Detects whether any of some dicts, lists and sets have changed since they were added.

    It compares them with shallow copies. That runs in C and goes by identity first, so it costs nanoseconds an
    attribute. It also needs no wrapper around a module's lists, which would separate them from their other references.
    """

    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.copies: list[Any] = []

    def __add__(self, other: "Guard") -> "Guard":
        both = Guard()
        both.containers, both.copies = self.containers + other.containers, self.copies + other.copies
        return both

    def add(self, obj: Any) -> None:
        """Watches the next level of `obj`."""
        if (container := get_child_storage(obj)) is not None:
            self.containers.append(container)
            self.copies.append(container.copy())

    def add_module(self, obj: Any, ancestor_ids: tuple[int, ...] = ()) -> None:
        """Watches a module and the containers that it contains, and not the modules and variables in those."""
        if (
            id(obj) not in ancestor_ids
            and not (ancestor_ids and isinstance(obj, Stateful))
            and (children := get_children(obj))
        ):
            self.add(obj)
            for child in children.values:
                self.add_module(child, (*ancestor_ids, id(obj)))

    def is_unchanged(self) -> bool:
        try:
            return self.containers == self.copies
        except (TypeError, ValueError):  # an array was replaced, and the comparison has no truth value
            return False

    def undo(self) -> list[str]:
        """Reverts any changes, and returns a description of each."""
        changes: list[str] = []
        if self.is_unchanged():
            return changes
        for container, copy in zip(self.containers, self.copies, strict=True):
            if isinstance(container, dict):
                keys = [key for key in container | copy if container.get(key, self) is not copy.get(key, self)]
                changes += map(repr, keys)
            elif list(map(id, container)) != list(map(id, copy)):
                changes.append(f"a {type(container).__name__}")
            container.clear()
            container.extend(copy) if isinstance(container, list) else container.update(copy)
        return changes
