"""`gd.sample`: a site, where a program draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax

from gradice.core.arrays import widen
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Treedef, partition
from gradice.core.tracing.markers import Marker, bind_marker, get_key_type
from gradice.distributions.adapter import as_distribution
from gradice.distributions.closures import convert_closures
from gradice.distributions.structured.argmax import Argmax
from gradice.estimators.base import Estimator
from gradice.language.drawn import Drawn, make_drawn_operands
from gradice.language.names import check_name
from gradice.language.solvers import mark_solution
from gradice.variables.objects.module import iterate_named_variables
from gradice.variables.objects.variable import Variable, read_variable


@dataclass(frozen=True, eq=False)
class Sample(Marker):
    """Its operands are the distribution's arrays, the estimator's, the values of `observed`, and those of a `Drawn`."""

    function = "sample"
    with_log_prob: ClassVar[bool] = False
    name: str
    distribution: Treedef
    estimator: Treedef  # of `None` if the user gave none
    observer: Callable[[jax.Array], None] | None
    observed: tuple[Variable, ...]  # the estimator's variables, which `observer` may write
    per_row: bool
    drawn: int = 0  # how many operands a sample made elsewhere has: the value, and perhaps its log-probability


@dataclass(frozen=True, eq=False)
class SampleAndLogProb(Sample):
    function = "sample_and_log_prob"
    with_log_prob = True


def sample(
    name: str, distribution: Any, estimator: Estimator | None = None, *, drawn: Drawn | None = None
) -> jax.Array:
    """Draws one sample, for one example.

    Args:
        name: The site's name, unique in the program.
        distribution: One of gradice's, NumPyro's or Distrax's. A batch of distributions is one site.
        estimator: How derivatives pass the site. By default `Pathwise()` where the distribution allows it, and
            otherwise `Score()`. It changes neither the objective nor the sample's shape.
        drawn: A sample that was made elsewhere, to use in place of a new one. The site then needs `Score` or `PPO`, and
            opens no sample plate. The sample is credited with every cost of its row, at its own step or later, whether
            or not the program uses its value. A label is not a sample: that is `gd.observe`.

    Returns:
        An array with the shape and dtype of `distribution.sample(key)`.
    """
    if drawn is None:
        return mark_site(name, distribution, estimator, per_row=True)[1]
    check_name(name, "sample")
    marker, operands, like = describe_site(name, distribution, estimator, per_row=True)
    given = make_drawn_operands(name, drawn, like)
    return bind_marker(replace(marker, drawn=len(given)), [*operands, *given], [like])[0]


def sample_and_log_prob(
    name: str, distribution: Any, estimator: Estimator | None = None
) -> tuple[jax.Array, jax.Array]:
    """`gd.sample`, together with the sample's log-probability.

    Under `Pathwise` it uses the distribution's own joint method where there is one, so the log-probability of a Normal
    squashed by tanh stays finite when the sample rounds to 1. `gd.DReG` needs its site to be drawn this way.

    Returns:
        The sample, and a scalar: its log-probability, summed over the distribution's batch.
    """
    _, value, log_prob = mark_site(name, distribution, estimator, per_row=True, kind=SampleAndLogProb)
    return value, log_prob


def sample_shared(name: str, distribution: Any, estimator: Estimator | None = None) -> jax.Array:
    """`sample`, for a site that all rows share even inside a plate."""
    return mark_site(name, distribution, estimator, per_row=False)[1]


def mark_site(
    name: str, distribution: Any, estimator: Estimator | None, *, per_row: bool, kind: type[Sample] = Sample
) -> tuple[Any, ...]:
    """The marker, and then its results."""
    check_name(name, kind.function)
    if isinstance(distribution, Argmax) and not kind.with_log_prob:
        return mark_solution(name, distribution, lambda noisy: mark_site(name, noisy, estimator, per_row=per_row))
    marker, operands, like = describe_site(name, distribution, estimator, per_row=per_row, kind=kind)
    results = [like]
    if kind.with_log_prob:
        joint = marker.distribution.fill(operands).sample_and_log_prob
        results.append(jax.eval_shape(lambda key: widen(joint(key)[1]).sum(), get_key_type()))
    return marker, *bind_marker(marker, operands, results)


def describe_site(
    name: str, distribution: Any, estimator: Estimator | None, *, per_row: bool, kind: type[Sample] = Sample
) -> tuple[Sample, list[Any], Any]:
    """A site's marker, its operands, and the type of its sample."""
    distribution, like = convert_closures(as_distribution(distribution), joint=kind.with_log_prob)
    if estimator is not None:
        check_estimator(estimator, f"The estimator of site {name!r}")
    parameters, distribution_treedef = partition(distribution)
    settings, estimator_treedef = partition(estimator)
    observer = None if estimator is None else estimator.observer
    observed = tuple(variable for _, variable in iterate_named_variables(estimator)) if observer else ()
    marker = kind(name, distribution_treedef, estimator_treedef, observer, observed, per_row)
    return marker, [*parameters, *settings, *map(read_variable, observed)], like


def check_estimator(estimator: Any, what: str) -> None:
    if isinstance(estimator, type) and issubclass(estimator, Estimator):
        raise ArgumentError(f"{what} is the class {estimator.__name__}. Call it: {estimator.__name__}(...).")
    if not isinstance(estimator, Estimator):
        raise ArgumentError(f"{what} must be a gd.Estimator, such as gd.Score(k=4), not {estimator!r}.")
