"""Slots and axes.

A *slot* is the number of one value in a program. It holds that value for one example. An *axis* is a plate or the time
of a scan. Which axes each slot varies over is found by `passes/analysis.py`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradice.core.text import escape_unprintable

Slot = int


@dataclass(frozen=True, eq=False)
class Axis:
    """A data plate, a sample plate, or the time of a scan. Index i weighs `scale` times the weight in its `Measure`."""

    name: str
    kind: Literal["data", "sample", "time"]
    size: int
    order: int  # grows with its position in the program
    scale: float = 1.0
    has_explicit_weights: bool = False  # whether the user gave a data plate's weights, which then need not be a mean's
    owner: int | None = None  # the coupled site that opened a sample plate
    depth: int = 0  # of a time axis: 1 in an outermost scan

    def __repr__(self) -> str:
        return f"{escape_unprintable(self.name)}[{self.size}]"


class Measure(NamedTuple):
    """The slots that weigh the indices of an axis. Rewrites may replace them, so a program holds them beside it."""

    weights: Slot | None = None
    mask: Slot | None = None  # False where an index must add nothing, even NaN
    discount: Slot | None = None
    starts: Slot | None = None  # of a scan with `gd.end_episode`: whether a step is the first of its episode


def sort_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The order of axes in an array. Time leads, as `lax.scan` requires."""
    return tuple(sorted(axes, key=lambda axis: (axis.kind != "time", axis.order)))
