"""The paths that have been found so far, and the facts about a program that the rules for primitives read."""

import functools
from collections.abc import Iterable, Mapping

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Op
from gradice.engine.passes.unfolding import unfold
from gradice.lifting.continuous.straight_through import find_straight_through
from gradice.methods.guards.bounds import Interval, find_bounds
from gradice.methods.guards.path_sets import NO_PATHS, PathSet


class PathContext:
    """Each fact is computed on first use."""

    def __init__(self, program: Program) -> None:
        self.unfolded = unfold(program)
        self.program = self.unfolded.program
        self.paths: dict[Slot, PathSet] = {}
        # A chain of n sites has sets of n² paths, but most ops pass one set on unchanged, and then need not read it.
        self.get_kinds = functools.cache(lambda paths: {path.kind for path in paths})

    @functools.cached_property
    def bounds(self) -> Mapping[Slot, Interval]:
        return find_bounds(self.program)

    @functools.cached_property
    def straight_through(self) -> set[Op]:
        return find_straight_through(self.program)

    @functools.cached_property
    def nan_tests(self) -> dict[Slot, Slot]:
        """From the result of each `isnan(x)` to `x`."""
        ops = (step for step in self.program.steps if isinstance(step, Op))
        return {op.outputs[0]: op.inputs[0] for op in ops if op.name == "ne" and op.inputs[0] == op.inputs[1]}

    def of(self, slots: Iterable[Slot | None]) -> PathSet:
        """The union of the paths of `slots`. It shares an existing set where it can."""
        union = NO_PATHS
        for slot in slots:
            paths = NO_PATHS if slot is None else self.paths.get(slot, NO_PATHS)
            if paths is not union and not paths <= union:
                union = paths if union <= paths else union | paths
        return union

    def is_nonzero_constant(self, slot: Slot) -> bool:
        return self.bounds[slot].is_constant and self.bounds[slot].is_nonzero
