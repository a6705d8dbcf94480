"""What the IR knows of a `gd.marginalize` block."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradice.core.tracing.jaxprs import Equation
from gradice.engine.ir.axes import Axis, Slot


@dataclass(frozen=True)
class Latent:
    """A site that a block sums over.

    Attributes:
        site: The site's index.
        prior: The index of a cost that stands for its probability, and holds −log p for each outcome.
        value: What the program gets from it. That is the observed value where `gd.observe` has one.
        when: Whether the branch that it lies in is taken.
    """

    site: int
    prior: int
    value: Slot
    when: Slot | None


@dataclass(frozen=True, eq=False)
class Chain:
    """A scan whose carry is a function of the latest step's enumerated samples.

    Attributes:
        time: The scan's axis.
        states: The enumerated axes that the carry varies over. They have K joint outcomes.
        starts: The enumerated axes that the first carry varies over.
        previous: An axis with the K joint outcomes of the step before, and then the joint outcomes of `starts`.
        last: An axis with the K joint outcomes of the last step, for the code after the scan.
    """

    time: Axis
    states: tuple[Axis, ...]
    starts: tuple[Axis, ...]
    previous: Axis
    last: Axis


@dataclass(frozen=True)
class MarginalBlock:
    """A call of `gd.marginalize`, with the blocks nested in it.

    Attributes:
        within: The plates and scans around it.
        when: Whether the branch that it lies in is taken.
        costs: The indices of its costs, until a rewrite makes them one.
        shown: What stands for that one cost among the program's named values until then.
    """

    name: str
    within: tuple[Axis, ...]
    when: Slot | None
    costs: range
    latents: tuple[Latent, ...]
    shown: Slot
    origin: Equation | None
    chains: tuple[Chain, ...] = ()


@dataclass(frozen=True)
class ParticleBlock:
    """A call of `gd.marginalize` with `num_particles`. Its first fields are those of a `MarginalBlock`.

    Attributes:
        particles: The plate that its sites and costs lie in.
        slots: Those that lowering made inside it.
    """

    name: str
    within: tuple[Axis, ...]
    when: Slot | None
    costs: range
    shown: Slot
    origin: Equation | None
    particles: Axis
    slots: range
    resample_threshold: float
    discount: float


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """The shape of a block's sum. A *scope* is a set of the plates and scans that are opened inside the block.

    Attributes:
        name: The block's.
        factors: The scope that each factor was written in, and whether it has a `unit` (see `runtime/scaled.py`).
        variables: The enumerated axes to sum over, each with the scope in which it is drawn afresh.
        inner: All the plates and scans that are opened inside the block.
        weighted: Those of the plates whose rows have weights.
    """

    name: str
    factors: tuple[tuple[frozenset[Axis], bool], ...]
    variables: Mapping[Axis, frozenset[Axis]]
    inner: frozenset[Axis]
    weighted: tuple[Axis, ...]
    chains: tuple[Chain, ...]
