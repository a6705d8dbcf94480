"""Variables and states as tables, for terminals and notebooks."""

import math
from collections.abc import Iterable
from typing import Any

from gradice.core.text import escape_unprintable, format_html_table, format_type

_HEADER = ("Name", "Type", "Value", "Size")

Entries = Iterable[tuple[str, type, Any]]


def _format_rows(entries: Entries) -> list[tuple[str, str, str, str]]:
    """A row for each name, variable type and value, and a total."""
    rows, total = [], 0
    for name, variable_type, leaf in entries:
        size = math.prod(getattr(leaf, "shape", ()))
        total += size
        rows.append((escape_unprintable(name), variable_type.__name__, format_type(leaf), f"{size:,}"))
    return [*rows, (f"Total ({len(rows)})", "", "", f"{total:,}")]


def format_text(entries: Entries) -> str:
    rows = [_HEADER, *_format_rows(entries)]
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in rows)


def format_html(entries: Entries) -> str:
    return format_html_table(_HEADER, _format_rows(entries), numeric=[3])


def render_treescope_mapping(owner: Any, items: Iterable[tuple[str, Any]], path: str | None, renderer: Any) -> Any:
    """The result of a mapping's `__treescope_repr__`. Only treescope calls that, so it is installed."""
    import treescope

    return treescope.repr_lib.render_dictionary_wrapper(type(owner), dict(items), path, renderer)
