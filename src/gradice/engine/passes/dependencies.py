"""Which sites each value depends on, in a program whose sites are still abstract."""

from collections.abc import Callable, Iterable

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Alias, Step, get_read_slots


def find_dependencies(program: Program) -> Callable[[Iterable[Slot | None]], frozenset[int]]:
    """A function from slots to the indices of the sites that they depend on."""
    sites: dict[Slot, frozenset[int]] = {}

    def get_sites(slots: Iterable[Slot | None]) -> frozenset[int]:
        return frozenset().union(*(sites.get(slot, ()) for slot in slots if slot is not None))

    def transfer(step: Step) -> list[frozenset[int]]:
        if isinstance(step, Alias):
            return [get_sites([slot]) for slot in step.inputs]
        return [get_sites(get_read_slots(step)).union([step.index] if isinstance(step, AbstractSite) else [])] * len(
            step.outputs
        )

    propagate_facts(program.steps, sites, transfer)
    return get_sites
