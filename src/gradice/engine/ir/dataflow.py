"""Backward and forward dataflow analysis over a list of steps."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Abstract, Carry, Step, get_operands, get_read_slots, is_effectful


def find_required_steps(steps: Sequence[Step], slots: Iterable[Slot], *, effects: bool = True) -> list[Step]:
    """The steps that it takes to compute `slots`, and with `effects` those that have side effects, in their order."""
    producers = {slot: step for step in steps for slot in step.outputs}
    required = {step for step in steps if effects and (is_effectful(step) or isinstance(step, Abstract))}
    pending = [*slots, *(slot for step in required for slot in get_read_slots(step))]
    while pending:
        step = producers.get(pending.pop())
        if step is not None and step not in required:
            required.add(step)
            pending += get_read_slots(step)
    return [step for step in steps if step in required]


def sort_topologically(steps: Sequence[Step]) -> list[Step]:
    """The steps, with each moved forward as far as its readers need. A `Carry` does not wait for its `next`."""
    producers = {slot: step for step in steps for slot in step.outputs}
    placed: dict[Step, None] = {}
    pending = list(reversed(steps))
    limit = sum(len(get_read_slots(step)) + 1 for step in steps)
    while pending:
        assert len(pending) <= limit, "The steps depend on each other in a cycle."
        slots = get_operands(step) if isinstance(step := pending[-1], Carry) else get_read_slots(step)
        if waiting := [producers[slot] for slot in slots if slot in producers and producers[slot] not in placed]:
            pending += reversed(waiting)
        else:
            placed[pending.pop()] = None
    return list(placed)


def group_steps[Key](
    steps: Sequence[Step], requested: Collection[Slot], key: Callable[[Step], Key]
) -> list[tuple[Key, list[Step], list[Slot]]]:
    """Groups consecutive steps by `key`. Each group comes with its outputs that are read later, or in `requested`."""
    groups, later = [], set(requested)
    for label, run in reversed([(label, list(run)) for label, run in itertools.groupby(steps, key)]):
        groups.append((label, run, [slot for step in run for slot in step.outputs if slot in later]))
        later.update(slot for step in run for slot in get_read_slots(step))
    return groups[::-1]


def propagate_facts[Fact](
    steps: Sequence[Step], facts: dict[Slot, Fact], transfer: Callable[[Step], Sequence[Fact]]
) -> None:
    """Stores `transfer(step)` in `facts` for each step's outputs, and iterates to a fixed point if there are scans."""
    loops = any(isinstance(step, Carry) for step in steps)
    while True:
        before = dict(facts)
        for step in steps:
            facts.update(zip(step.outputs, transfer(step), strict=True))
        if not loops or facts == before:
            return
