"""Traces a discontinuity back to the latest noise that it depends on, through steps that can be inverted.

The result is a *cut*: a path from the discontinuity to one array of noise. Inverting the path turns a threshold into a
*root*, the value of the noise at which the threshold is crossed. A cut too many is harmless, so a selection among
several noisy values cuts each of them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradice.core.arrays import is_float
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Alias, Carry, Final, Join, Op, Step
from gradice.lifting.continuous.inverses import INVERSES
from gradice.lifting.continuous.laws import LAWS
from gradice.lifting.continuous.noise import Noise
from gradice.lifting.continuous.straight_through import is_branch_operand
from gradice.lifting.dataflow import Dataflow, KnownCall
from gradice.lifting.layout import COMPARISONS, RESHAPES

ROUNDINGS = ("floor", "ceil", "round", "convert_element_type", "rem")
# Ops each of whose output entries is an entry of an operand. A rearrangement uses no entry twice.
SELECTIONS = ("select_n", "max", "min", "clamp", "reduce_max", "reduce_min", "stop_gradient", "broadcast_in_dim")
REARRANGEMENTS = (
    "reshape",
    "squeeze",
    "transpose",
    "rev",
    "slice",
    "split",
    "unstack",
    "concatenate",
    "stack",
    "dynamic_slice",
    "dynamic_update_slice",
)
_ZERO_PRESERVING = RESHAPES | {"mul", "div", "neg", "abs", "sqrt", "convert_element_type", "select_n"}
_MAX_LINKS = 200


class Link(NamedTuple):
    """A step on a path, which enters it through the slot `operand` and leaves it through `result`.

    Attributes:
        mask: In a branch that `vmap` has flattened, the booleans that say where it is taken.
    """

    step: Step
    operand: Slot
    result: Slot
    mask: Slot | None = None

    @property
    def is_invertible(self) -> bool:
        return isinstance(self.step, Op) and self.inverse_key in INVERSES

    @property
    def inverse_key(self) -> tuple[str, int]:
        return self.step.name, self.step.inputs.index(self.operand)  # type: ignore[attr-defined]

    @property
    def others(self) -> tuple[Slot, ...]:
        """The other operands that a root depends on."""
        step = self.step
        if self.mask is not None:
            return (self.mask,)
        if isinstance(step, Op) and (self.is_invertible or step.name in (*COMPARISONS, "rem")):
            return tuple(slot for slot in step.inputs if slot != self.operand)
        if isinstance(step, Op) and step.name.startswith("dynamic"):
            return step.inputs[1 + (step.name == "dynamic_update_slice") :]
        return tuple(x for x in step.operands if x != self.operand) if isinstance(step, KnownCall) else ()


class Cut(NamedTuple):
    """`links` lead from the discontinuity, which is the first, to `noise`.

    Attributes:
        is_carried: Whether a loop can carry the value on unchanged, so that any iteration's noise may reach the end.
    """

    noise: Noise
    links: tuple[Link, ...]
    is_carried: bool = False

    @property
    def rounds(self) -> bool:
        return getattr(self.links[0].step, "name", None) in ROUNDINGS

    @property
    def others(self) -> list[Slot]:
        """What its roots depend on. Those of a rounding are found by computing the whole path."""
        if self.rounds:
            return [slot for link in self.links for slot in link.step.inputs if slot != link.operand]
        return [slot for link in self.links for slot in link.others]


def _is_copy(link: Link) -> bool:
    copies = ("select_n", "max", "min", "clamp", "stop_gradient", "convert_element_type", "copy")
    return not isinstance(link.step, Op) or link.step.name in copies


class CutFinder:
    """Finds cuts, such that no array of noise has a root that depends on itself, even through the roots of others.

    Args:
        noises: Those that may be cut, by slot.
        noisy: The slots that vary continuously with any noise.
    """

    def __init__(self, dataflow: Dataflow, noises: Mapping[Slot, Noise], noisy: Collection[Slot]) -> None:
        self._dataflow, self._noisy = dataflow, noisy
        self._noises = {slot: noise for slot, noise in noises.items() if LAWS[noise.law].log_cdf is not None}
        self._root_inputs: dict[Slot, set[Slot]] = {}  # by noise, the other noises that its roots depend on
        self._is_carried = False

    def find(self, step: Step) -> list[Cut] | None:
        """The cuts that together cover a discontinuity, or `None` if there are none."""
        self._is_carried = False
        options = (self._follow([Link(step, slot, step.outputs[0])]) for slot in self._list_operands(step))
        if (cuts := self._choose(options)) is None:
            return None
        before = dict(self._root_inputs)
        for cut in cuts:
            earlier = self._find_earlier_noises(cut.others)
            if cut.noise.slot in earlier:  # through the roots of another of these cuts
                self._root_inputs = before
                return None
            self._root_inputs[cut.noise.slot] = earlier.union(self._root_inputs.get(cut.noise.slot, ()))
        return [cut._replace(is_carried=self._is_carried) for cut in cuts]

    def _list_operands(self, step: Step) -> Sequence[Slot]:
        if isinstance(step, KnownCall):  # a search, whose edges are shared or have a row for each query
            edges, query = step.operands if step.function == "searchsorted" else step.operands[::-1]
            is_aligned = self._dataflow.avals[edges].shape[:-1] in ((), self._dataflow.avals[query].shape)
            return (
                [query]
                if is_aligned and self._dataflow.avals[query].shape == self._dataflow.avals[step.outputs[0]].shape
                else ()
            )
        assert isinstance(step, Op)
        if step.name in COMPARISONS:
            return step.inputs if step.inputs[0] != step.inputs[1] else ()
        return step.inputs[:1] if step.name in (*ROUNDINGS, "sign") else ()

    def _choose(self, options: Iterator[list[Cut] | None]) -> list[Cut] | None:
        """Uniform noise is preferred, as in `uniform < p`, and then the latest."""
        valid = [cuts for cuts in options if cuts]
        return max(
            valid, key=lambda cuts: max((cut.noise.law == "uniform", cut.noise.slot) for cut in cuts), default=None
        )

    def _follow(self, links: list[Link]) -> list[Cut] | None:
        slot = links[-1].operand
        if slot not in self._noisy:  # the discontinuity then belongs to the noise in the other operands, if any
            return None if self._has_other_noise(links) else []
        if slot in self._noises:
            cut = Cut(self._noises[slot], tuple(links))
            return [cut] if self._is_valid(cut) else None
        step = self._dataflow.producers[slot]
        if (start := next((i for i, link in enumerate(links) if i and link.result == slot), None)) is not None:
            # The path has gone around a loop. The same roots serve only if the value comes back unchanged.
            if not all(map(_is_copy, links[start:])):
                return None
            self._is_carried = True
            return []
        if len(links) > _MAX_LINKS:
            return None
        if isinstance(step, Op) and len(set(step.inputs)) < len(step.inputs) and (step.name, 0) in INVERSES:
            return None  # as in `x * x`
        if is_branch_operand(self._dataflow.producers, step):
            return self._follow([*links, Link(step, step.inputs[2], slot, step.inputs[0])])
        extended = [[*links, Link(step, operand, slot)] for operand in self._list_parents(step, slot)]
        if any(path[-1].is_invertible for path in extended):
            usable = (path for path in extended if path[-1].is_invertible and not self._may_vanish(path))
            return self._choose(map(self._follow, usable))
        cuts: list[Cut] = []
        for path in extended:
            if (more := self._follow(path)) is None:
                return None
            cuts += more
        return cuts if extended else None

    def _list_parents(self, step: Step, slot: Slot) -> Sequence[Slot]:
        match step:
            case Alias():
                return [step.inputs[step.outputs.index(slot)]]
            case Carry():
                return [step.next, *step.inputs]
            case Final():
                return step.inputs[1:]
            case Join() if step.axis.kind == "time":
                return step.inputs
            case Op() if (step.name, 0) in INVERSES or step.name in (*SELECTIONS, *REARRANGEMENTS, "abs"):
                return [operand for operand in step.inputs if is_float(self._dataflow.avals[operand])]
        return ()

    def _has_other_noise(self, links: Sequence[Link]) -> bool:
        return any(slot in self._noisy for link in links for slot in link.others)

    def _may_vanish(self, links: Sequence[Link]) -> bool:
        """Whether the last link has a factor that a selection can make zero, which would uncover other noise."""

        def get_parents(step: Step, _: Slot) -> Sequence[Slot]:
            is_factor = isinstance(step, Op) and step.name in _ZERO_PRESERVING
            return step.inputs[step.name == "select_n" :] if is_factor else ()  # type: ignore[attr-defined]

        if links[-1].inverse_key[0] != "mul" or not self._has_other_noise(links[:-1]):
            return False
        dataflow = self._dataflow
        return any(
            dataflow.get_literal(slot) == 0
            or dataflow.get_op(slot, "max", "min", "clamp")
            or (slot in dataflow.producers and not is_float(dataflow.avals[slot]))
            for slot in dataflow.find_ancestors(links[-1].others, get_parents)
        )

    def _is_valid(self, cut: Cut) -> bool:
        dataflow, others, axes = self._dataflow, list[Slot](), frozenset[object]()
        for link in cut.links:
            if isinstance(step := link.step, Carry | Final | Join):
                # The root moves into the loop, or into its previous iteration, so it must be known before that.
                loops = {
                    getattr(dataflow.producers.get(slot), "axis", None) for slot in dataflow.find_prerequisites(others)
                }
                if cut.rounds or step.axis in axes or step.axis in loops:
                    return False
                axes |= {step.axis} if isinstance(step, Join) else set()
            others += link.others
            axes |= dataflow.get_axes(*link.others)
        axes |= dataflow.get_axes(*cut.others) if cut.rounds else set()
        return axes <= dataflow.get_axes(cut.noise.slot) and cut.noise.slot not in self._find_earlier_noises(cut.others)

    def _find_earlier_noises(self, slots: Sequence[Slot]) -> set[Slot]:
        earlier, pending = set(), list(self._dataflow.find_prerequisites(slots) & self._noises.keys())
        while pending:
            if (slot := pending.pop()) not in earlier:
                earlier.add(slot)
                pending += self._root_inputs.get(slot, ())
        return earlier
