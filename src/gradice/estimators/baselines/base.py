"""The protocol that every baseline follows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Node
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Downstream


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trajectory:
    """What happened at each step of the scan around a site, for one example and sample. Each array is `(steps,)`.

    Attributes:
        costs: The costs of that step alone.
        ends: Whether `gd.end_episode` ended an episode with it.
        remaining: The cost that was estimated to remain there.
        discount: The scan's discount, or 1.
        drawn: Whether the site drew, which it does not in a branch that is not taken or a loop that has ended.
    """

    costs: jax.Array
    ends: jax.Array
    remaining: jax.Array
    discount: jax.Array
    drawn: jax.Array


class Baseline(Node):
    """Turns the cost of a sample into its *advantage*, which `gd.Score` uses in its place. Subclass it to add your own.

        g = A · ∇log p(x),    usually with A = f(x) − b

    Subtracting any b that does not depend on the sample leaves the mean of g as it is, and a b near f(x) lowers its
    variance. Each method sees one sample, for one example and one step. A baseline is a pytree of its attributes, and
    one that keeps variables also inherits from `gd.Module`.

    Attributes:
        unbiased: Whether the advantage differs from the cost only by such a b.
        over: The data plate whose rows are a sample's *group*, and give `costs.others`. `None` means its sample plate.
        sees_group: Whether `advantage` takes the whole group at once, as a leading axis of `costs`, of the baseline's
            own arrays and of the result.
        sees_steps: Whether `returns` is to be called.
    """

    unbiased: bool = True
    over: str | None = None
    sees_group: bool = False
    sees_steps: bool = False

    def returns(self, steps: Trajectory) -> jax.Array:
        """With `sees_steps`, an estimate `(steps,)` of each step's cost-to-go, which then stands as `costs.value`.

        Here the baseline's own arrays have a leading axis of steps too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define returns(steps).")

    def advantage(self, costs: Downstream) -> jax.Array:
        """How much worse than expected the sample turned out, a scalar. No derivative flows through it."""
        raise NotImplementedError(f"{type(self).__name__} must define advantage(costs).")

    def fit(self, costs: Downstream) -> jax.Array | None:
        """A scalar loss that trains the baseline, or `None`. It is reported in `aux.fits`."""
        return None

    @property
    def observer(self) -> Callable[[jax.Array], None] | None:
        """A function that gets the mean downstream cost after each estimate and may write variables, or `None`."""
        return None


def as_over(baseline: Baseline, over: Any) -> str | None:
    """`over` as the name of a data plate, or `None`."""
    if over is not None and not (isinstance(over, str) and over):
        raise ArgumentError(f"{type(baseline).__name__}'s over= must be the name of a data plate, not {over!r}.")
    return over


def get_baseline(estimator: Estimator) -> Baseline | None:
    """The estimator's attribute `baseline`, if that follows the protocol."""
    baseline = getattr(estimator, "baseline", None)
    return baseline if isinstance(baseline, Baseline) else None
