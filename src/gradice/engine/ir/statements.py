"""The abstract steps that lowering leaves for a site, and the bindings that say how `bind/` is to expand them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.pytrees import Treedef
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.steps import Abstract
from gradice.estimators.base import Estimator


@dataclass(frozen=True, eq=False)
class Estimated:
    """A binding: the site is sampled by an estimator.

    Attributes:
        estimator: With placeholder arrays, for its type and traits.
        treedef: The estimator without its arrays.
        settings: The slots of those arrays.
        observer: Its `observer`, which writes the program's own variables.
        is_default: Whether nobody named it.
    """

    estimator: Estimator
    treedef: Treedef
    settings: tuple[Slot, ...]
    observer: Callable[[jax.Array], None] | None
    is_default: bool = False


@dataclass(frozen=True)
class Sampled:
    """A binding: one plain sample, with no estimator."""


@dataclass(frozen=True)
class Mode:
    """A binding: the mode of the distribution."""


@dataclass(frozen=True, eq=False)
class Substituted:
    """A binding: `value`, for one example or with the site's plates and scans as leading axes."""

    value: Any


type Binding = Estimated | Sampled | Mode | Substituted


@dataclass(frozen=True, eq=False)
class AbstractSite(Abstract):
    """A call of `gd.sample`.

    Its inputs are the distribution's arrays, the binding's `settings`, and those of a `gd.Drawn`. Its outputs are the
    sample, then its log-probability if `with_log_prob`, and then minus that as a cost if it is in a `block`.

    Attributes:
        index: Its position among the program's sites.
        node: Its name in the graph, which has a number if another branch has used `name`.
        distribution: The distribution without its arrays.
        binding: After lowering, the user's estimator or `None`. Selection then sets it for every site.
        drawn_count: How many inputs come from a `gd.Drawn`: its value, and perhaps its log-probability.
        within: The plates and scans over which it has independent samples.
        order: The `Axis.order` of a sample plate that it opens.
        block: The name of the `gd.marginalize` block that it lies in.
        is_lifted: Whether it stands for a sampler of ordinary JAX, whose sample is then its last input.
    """

    verb = "sample"
    index: int
    name: str
    node: str
    distribution: Treedef
    binding: Binding | None
    drawn_count: int
    within: tuple[Axis, ...]
    order: int
    with_log_prob: bool
    block: str | None
    is_lifted: bool

    @property
    def parameters(self) -> tuple[Slot, ...]:
        return self.inputs[: self.distribution.arity]

    @property
    def drawn(self) -> tuple[Slot, ...]:
        return self.inputs[len(self.inputs) - self.drawn_count :]

    @property
    def times(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.within if axis.kind == "time")


@dataclass(frozen=True, eq=False)
class AbstractSequence(AbstractSite):
    """A call of `gd.generate`. In the place of a sample, it outputs tokens, mask, log-probabilities and entropies.

    Attributes:
        time_name: The name of the time axis, if it is scored token by token.
        tolerance: The absolute and relative difference that is allowed between sampling and scoring.
    """

    verb = "generate"
    time_name: str
    tolerance: tuple[float, float]


@dataclass(frozen=True, eq=False)
class AbstractPenalty(Abstract):
    """A call of `gd.kl_penalty` on the sequence `site`. Its inputs are the tokens and the arrays of `reference`.

    Its outputs are the total divergence, and the value of the cost with the index `cost`.
    """

    verb = "kl_penalty"
    site: int
    cost: int
    reference: Treedef


@dataclass(frozen=True, eq=False)
class AbstractSolution(Abstract):
    """Makes its input, which a solver computed from the sample of `site`, that site's value."""

    verb = "solution"
    site: int


@dataclass(frozen=True, eq=False)
class AbstractScore(Abstract):
    """Makes its input the score of `site`, which stands for all the samples of an inner expectation."""

    verb = "score"
    site: int
