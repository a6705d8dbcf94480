"""Rejects `variable.assign(variable.value.at[row].set(x))` in a plate, whose rows' arrays would then be averaged."""

from gradice.core.errors import StateError
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Join, Op, Split, Step, get_sources
from gradice.engine.lower.tracing import Traced
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.unfolding import unfold
from gradice.variables.objects.variable import default_reduce

_COPIES = ("select_n", "convert_element_type", "stop_gradient")


def check_row_writes(traced: Traced, analysis: Analysis) -> None:
    program = analysis.program
    initial_values = dict(zip(map(id, reversed(traced.reads)), reversed(program.inputs), strict=False))
    for variable, slot in zip(traced.writes, program.writes, strict=False):
        is_averaged = variable.reduce is default_reduce and any(axis.kind == "data" for axis in analysis[slot].axes)
        if is_averaged and program.avals[slot].shape and id(variable) in initial_values:
            plate = _find_index_plate(unfold(program).program, analysis, slot, initial_values[id(variable)])
            if plate is not None:
                raise StateError(
                    f"Each row of plate {plate.name!r} writes its own entry of {variable!r}, but the rows' arrays are "
                    f"averaged, so each write would be diluted. After the plate, assign gd.gather(value, "
                    f"{plate.name!r}), which has every row's value."
                )


def _find_index_plate(program: Program, analysis: Analysis, value: Slot, initial: Slot) -> Axis | None:
    """If `value` is `initial` with entries replaced at an index that varies over a data plate, that plate."""
    plates: dict[Slot, frozenset[Axis]] = {}

    def transfer(step: Step) -> list[frozenset[Axis]]:
        axes = analysis.of(step.outputs).axes.union(*(plates.get(slot, ()) for slot in get_sources(step)))
        axes = axes.difference([step.axis] if isinstance(step, Join) else [])
        return [frozenset(axis for axis in axes if axis.kind == "data")] * len(step.outputs)

    propagate_facts(program.steps, plates, transfer)
    producers = {slot: step for step in program.steps for slot in step.outputs}
    pending: list[tuple[Slot, Axis | None]] = [(value, None)]
    visited = set()
    while pending:
        slot, plate = state = pending.pop()
        if slot == initial and plate is not None:
            return plate
        if state in visited or (step := producers.get(slot)) is None:
            continue
        visited.add(state)
        if isinstance(step, Op) and step.name in ("scatter", "dynamic_update_slice"):
            indices = step.inputs[1:2] if step.name == "scatter" else step.inputs[2:]
            pending.append((step.inputs[0], next((axis for i in indices for axis in plates.get(i, ())), plate)))
        elif step.name in _COPIES if isinstance(step, Op) else not isinstance(step, Split | Join):
            pending += [(source, plate) for source in get_sources(step)]
    return None
