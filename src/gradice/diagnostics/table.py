"""The result of `gd.compare`, as data, as a table and as a plot."""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradice.core.extras import import_extra
from gradice.core.text import escape_unprintable, format_html_table
from gradice.diagnostics.reference import DESCRIPTIONS
from gradice.estimators.base import Estimator

_HEADINGS = ("site", "estimator", "bias", "variance", "seconds", "variance × seconds", "note")
_NUMERIC_COLUMNS = range(2, 6)


@dataclass(frozen=True)
class ComparisonRow:
    """The measurements of one estimator at one site. The figures are `None` if it could not apply.

    Attributes:
        site: The site's name, or the glob that named several.
        name: What the table calls the estimator.
        estimator: The estimator that was tried. `None` is the program's own, if that holds arrays, such as a critic's.
        unbiased: Whether it applies, is unbiased in theory, and showed no bias.
        bias: The norm of the gradient's bias over the norm of the reference gradient, with the expected share of noise
            taken out. Where `bias_seen` is false it is no more than noise.
        bias_seen: Whether the test of `gd.check` found a bias.
        variance: The variance of one gradient, averaged over its entries.
        seconds: The median time of one compiled gradient.
        reason: Why it could not apply, or `None`.
        bias_interval: Bounds that hold the true value of `bias` with a confidence of about 95% or more.
        draws: The number of gradients that the figures come from.
    """

    site: str
    name: str
    estimator: Estimator | None
    unbiased: bool = False
    bias: float | None = None
    bias_seen: bool = False
    variance: float | None = None
    seconds: float | None = None
    reason: str | None = None
    bias_interval: tuple[float, float] | None = None
    draws: int | None = None

    @property
    def variance_seconds(self) -> float | None:
        """Variance × seconds: the variance left after averaging gradients for one second. Lower is better."""
        return None if self.variance is None or self.seconds is None else self.variance * self.seconds


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `gd.compare` measured. It prints as a table, in a terminal or a notebook, and iterates over its rows.

    Attributes:
        rows: For each site: the unbiased estimators from best to worst, the biased, and those that cannot apply.
        best: Maps each site to its unbiased estimator of least variance × seconds. Pass it as `estimators=`. A site
            is left out, and so keeps the program's choice, if it has no unbiased row or the best one's `estimator` is
            `None`.
        reference: What bias was measured against: `"enumeration"`, `"score"` or `"pathwise"`, as in `gd.check`.
    """

    rows: tuple[ComparisonRow, ...]
    best: dict[str, Estimator]
    reference: str

    def __iter__(self) -> Iterator[ComparisonRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def plot(self, ax: Any = None) -> Any:
        """Draws variance against time, on log scales. It needs matplotlib.

        Args:
            ax: The matplotlib axes to draw on. By default those of a new figure.

        Returns:
            The axes.
        """
        if ax is None:
            _, ax = import_extra("matplotlib.pyplot", "plot").subplots(figsize=(8, 5), layout="constrained")
        measured = [row for row in self.rows if row.reason is None]
        sites = list(dict.fromkeys(row.site for row in measured))
        floor = min((row.variance for row in measured if row.variance), default=1.0) / 10
        for row in measured:
            point = row.seconds, row.variance or floor
            color = f"C{sites.index(row.site)}"
            ax.scatter(*point, edgecolors=color, facecolors=color if row.unbiased else "none")
            label = f"{row.site}: " * (len(sites) > 1) + row.name + " (no variance)" * (not row.variance)
            ax.annotate(
                escape_unprintable(label),
                point,
                xytext=(5, 3),
                textcoords="offset points",
                fontsize=7,
                parse_math=False,
            )
        ax.set(xscale="log", yscale="log", xlabel="seconds per gradient", ylabel="variance")
        ax.set_title("Lower left is better. Hollow points are biased.")
        ax.tick_params(which="minor", labelsize=6)
        ax.margins(0.2)
        return ax

    def _format_cells(self) -> Iterator[list[str]]:
        for row in self.rows:
            figures = [""] * len(_NUMERIC_COLUMNS)
            if row.reason is None:
                bias = "none seen" if row.unbiased else _format_bias_interval(row)
                figures = [bias, *(f"{x:.2e}" for x in (row.variance, row.seconds, row.variance_seconds))]
            yield [escape_unprintable(cell) for cell in (row.site, row.name, *figures, self._format_note(row))]

    def _format_note(self, row: ComparisonRow) -> str:
        if row.reason is not None:
            first = next(other for other in self.rows if _normalize_reason(other) == _normalize_reason(row))
            return (
                row.reason if first is row else f"As for {first.name}" + f" at {first.site}" * (first.site != row.site)
            )
        if row.unbiased:
            return "best" if row is next(first for first in self.rows if first.site == row.site) else ""
        return "biased" if row.bias_seen else "biased in theory"

    def _format_caption(self) -> str:
        against = DESCRIPTIONS[self.reference]
        served = {row.site for row in self.rows if row.unbiased}
        lacking = ", ".join(dict.fromkeys(escape_unprintable(row.site) for row in self.rows if row.site not in served))
        return f"Bias is measured against {against}." + (f" No unbiased choice for: {lacking}." if lacking else "")

    def __rich__(self) -> Any:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(
            box=box.SIMPLE_HEAD, show_edge=False, caption=Text(self._format_caption()), caption_justify="left"
        )
        for i, heading in enumerate(_HEADINGS):
            table.add_column(heading, justify="right" if i in _NUMERIC_COLUMNS else "left", overflow="fold")
        for cells in self._format_cells():
            table.add_row(*map(Text, cells), style="bold" if cells[-1] == "best" else None)
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=150, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return format_html_table(_HEADINGS, self._format_cells(), _NUMERIC_COLUMNS, self._format_caption())


def _format_bias_interval(row: ComparisonRow) -> str:
    """The bias as a range, since a single figure from few samples can be far off, or even zero."""
    lower, upper = row.bias_interval or (0, math.inf)
    if lower == 0:
        return "unresolved"
    if math.isinf(upper):  # the reference is itself within its noise of zero
        return "certain" if math.isinf(lower) else f"over {_format_percent(lower)}"
    return " to ".join(dict.fromkeys([_format_percent(lower), _format_percent(upper)]))


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.1 else f"{fraction:.0%}"


def _normalize_reason(row: ComparisonRow) -> str | None:
    """The row's reason without the names of its site and estimator, which is all that distinguishes duplicates."""
    if row.reason is None:
        return None
    kind = re.escape(row.name.partition("(")[0].split()[-1])
    return re.sub(rf"\b{kind}\b", "", row.reason.replace(repr(row.site), ""))
