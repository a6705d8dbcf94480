"""How a value depends on the samples of a site."""

from typing import NamedTuple

from gradice.engine.ir.axes import Axis


class Dependency(NamedTuple):
    """Which samples of one site reach a value.

    Attributes:
        site: The site's index.
        mixed: The data plates over which every row's sample reaches it, and not only its own row's.
        lags: For each scan around the site, a bit set: bit n stands for the sample made n steps earlier. A negative int
            has infinitely many leading ones, so it stands for all earlier steps from some lag on.
        running: How many of those scans are still running. The lags of a finished one count from its last step.
    """

    site: int
    mixed: frozenset[Axis]
    lags: tuple[int, ...]
    running: int
