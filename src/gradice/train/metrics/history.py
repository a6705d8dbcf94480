"""What a run measured, step by step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError
from gradice.core.extras import import_extra
from gradice.train.metrics.records import VALIDATION_PREFIX, Records


class History(Mapping[str, np.ndarray]):
    """Maps `"loss"`, each cost and each metric to a read-only array over steps.

    A value's step is the number of updates that the model had had when it was measured. So `history["loss"][0]` is
    the loss of the initial model, and the validation that ends `fit(steps=100)` is at step 100. Results of validation
    are named `"validation/<name>"`. What a callback gives to `trainer.log` is here too.
    """

    def __init__(self, tables: tuple[Records, ...] = ()) -> None:
        self._tables = tables

    def __getitem__(self, name: str) -> np.ndarray:
        return self._get_series(name)[1]

    def __contains__(self, name: object) -> bool:
        return any(name in table.names for table in self._tables)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for table in self._tables for name in table.names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return NotImplemented
        return set(self) == set(other) and all(
            np.array_equal(self._get_series(name), other._get_series(name), equal_nan=True) for name in self
        )

    def __repr__(self) -> str:
        series = (f"{name!r}: {len(values)} values, last {values[-1]:.4g}" for name, values in self.items())
        return f"History({'; '.join(series)})"

    def steps(self, name: str = "loss") -> np.ndarray:
        """The step of each value of `history[name]`, as integers of the same shape."""
        return self._get_series(name)[0]

    def plot(self, *names: str, ax: Any = None, points: int = 500) -> Any:
        """Plots curves over steps, each with its validation results. Needs the `plot` extra.

        Args:
            *names: What to plot. By default everything, on axes of its own.
            ax: Matplotlib axes to plot all the curves on, in place of a new figure.
            points: A longer curve is averaged down to this many points.

        Returns:
            The Matplotlib figure.
        """
        points = as_count(points, "points")
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f'plot takes each name as an argument, as in plot("loss", "kl"), not {names!r}.')
        names = names or tuple(
            name
            for name in self
            if name == _strip_validation_prefix(name) or _strip_validation_prefix(name) not in self
        )
        if ax is None:
            count = max(len(names), 1)
            pyplot = import_extra("matplotlib.pyplot", "plot")
            figure, _ = pyplot.subplots(count, sharex=True, figsize=(6, 1 + 1.8 * count), layout="constrained")
            all_axes = figure.axes
        else:
            figure, all_axes = ax.figure, [ax] * len(names)
        for name, axes in zip(names, all_axes, strict=False):
            for shown in [name, *([VALIDATION_PREFIX + name] if VALIDATION_PREFIX + name in self else [])]:
                curve = (_downsample_curve(part, points) for part in self._get_series(shown))
                axes.plot(*curve, "-" if shown == _strip_validation_prefix(shown) else ".-", label=shown)
            # Explicit labels and no mathematics keep names such as "_x" and "$y$" as they are written.
            for text in axes.legend(axes.lines, [line.get_label() for line in axes.lines]).get_texts():
                text.set_parse_math(False)
        all_axes[-1].set_xlabel("step")
        return figure

    def _get_series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        parts = [(t.steps, t.values[:, t.names.index(name)]) for t in self._tables if name in t.names]
        if not parts:
            raise KeyError(f"{name!r} is not in the history, which has {list(self)}.")
        if len(parts) == 1:
            steps, values = parts[0][0].view(), parts[0][1]
        else:  # the program changed what it reports during the run
            steps, values = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(steps, kind="stable")
            steps, values = steps[order], values[order]
        steps.flags.writeable = values.flags.writeable = False
        return steps, values


def _strip_validation_prefix(name: str) -> str:
    return name.removeprefix(VALIDATION_PREFIX)


def _downsample_curve(values: np.ndarray, points: int) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(points, len(values)))])
