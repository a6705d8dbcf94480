"""`gd.cost` and `gd.metric`: what a program minimizes, and what it only reports."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import ArrayLike

from gradice.core.checks import as_scalar
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.language.names import check_name


@dataclass(frozen=True, eq=False)
class Cost(Marker):
    """Its operands are the value and, unless it is 1, the weight."""

    function = "cost"
    name: str


@dataclass(frozen=True, eq=False)
class Metric(Marker):
    """Its operands are those of a `Cost`."""

    function = "metric"
    name: str


def cost(name: str, value: ArrayLike | Mapping[str, Any], *, weight: ArrayLike = 1.0) -> None:
    """Adds the expectation of `weight * value` to the objective.

    Args:
        name: The cost's name, unique in the program.
        value: A scalar for one example and one sample, or a dict of them, which are named `"name/key"`.
        weight: A scalar. Where it is 0 the cost adds nothing, even if it is infinite or NaN.
    """
    check_name(name, "cost")
    weights = _make_weight_operands(weight, f"The weight of cost {name!r}")
    for path, leaf in _iter_entries(name, value):
        bind_marker(Cost(path), [as_scalar(leaf, f"Cost {path!r}"), *weights])


def metric(name: str, value: ArrayLike | Mapping[str, Any], *, weight: ArrayLike = 1.0) -> None:
    """Reports the mean of `value` over rows, samples and steps in `aux.metrics`. It is never differentiated.

    Args:
        name: The metric's name, unique in the program.
        value: A scalar for one example and one sample, or a dict of them, which are named `"name/key"`.
        weight: A scalar that makes it a weighted mean. `weight=labelled` gives the mean over the labeled rows. Where
            it is 0 the value does not count, even if it is NaN. If it is 0 everywhere, the metric is 0.
    """
    check_name(name, "metric")
    weights = _make_weight_operands(weight, f"The weight of metric {name!r}")
    for path, leaf in _iter_entries(name, value):
        bind_marker(Metric(path), jax.lax.stop_gradient([as_scalar(leaf, f"Metric {path!r}"), *weights]))


def _make_weight_operands(weight: Any, what: str) -> list[jax.Array]:
    return [] if isinstance(weight, int | float) and weight == 1 else [as_scalar(weight, what)]


def _iter_entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for part, inner in value.items():
            yield from _iter_entries(f"{name}/{part}", inner)
    else:
        yield name, value
