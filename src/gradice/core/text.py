"""Names and arrays as text, for messages, terminals and notebooks. A name is only ever text, whatever it holds."""

import difflib
import html
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

_MAX_LISTED = 8


def format_type(value: Any) -> str:
    """An array as its dtype and shape, such as `float32[3, 2]`, and anything else as its `repr`."""
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") and hasattr(value, "shape") else repr(value)


def format_brief(value: Any) -> str:
    """As `format_type`, but a scalar whose value is known shows that value."""
    known = isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer)
    return str(value) if known and not value.shape else format_type(value)


def escape_unprintable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_names(names: Collection[str], describe: Callable[[str], str] = repr) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(describe, list(names)[:_MAX_LISTED]))
    return shown if len(names) <= _MAX_LISTED else f"{shown} and {len(names) - _MAX_LISTED} more"


def format_with_suggestions(name: str, known: Iterable[str]) -> str:
    """`name`, quoted, and the known names that it may be a misspelling of."""
    close = difflib.get_close_matches(name, list(known))
    return f"{name!r} (did you mean {' or '.join(map(repr, close))}?)" if close else repr(name)


def format_html_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[int] = (), caption: str = ""
) -> str:
    """A table whose `numeric` columns are aligned to the right, with a caption below it."""

    def line(cells: Sequence[str], tag: str) -> str:
        sides = ("right" if i in numeric else "left" for i in range(len(cells)))
        texts = (html.escape(escape_unprintable(cell)) for cell in cells)
        parts = (f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in zip(sides, texts, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    below = caption and f'<caption style="caption-side:bottom">{html.escape(caption)}</caption>'
    body = "".join(line(cells, "td") for cells in rows)
    return f"<table>{below}<thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
