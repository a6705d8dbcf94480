"""The step that calls a stateful black box."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradice.engine.ir.axes import Axis
from gradice.engine.ir.steps import Op, Step, flatten_loops
from gradice.language.host.stateful import StatefulFunction


@dataclass(frozen=True, eq=False)
class StatefulCall(Op):
    """An op that runs once for all its `rows`, and is not vmapped. Its first input and output are the token.

    It has no `when`. In a branch, its second input says whether the branch is taken.
    """

    host: StatefulFunction
    rows: frozenset[Axis]


def find_stateful_calls(steps: Iterable[Step]) -> list[StatefulCall]:
    """The stateful calls among the steps, and inside their loops."""
    return [step for step in flatten_loops(steps) if isinstance(step, StatefulCall)]
