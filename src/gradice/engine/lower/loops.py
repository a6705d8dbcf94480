"""Lays out a loop as steps that vary over a time axis."""

from collections.abc import Callable, Sequence

from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.steps import Carry, Final


def emit_loop(
    b: Builder,
    axis: Axis,
    init: Sequence[Slot],
    scanned: Sequence[Slot],
    run_step: Callable[[Sequence[Slot], Sequence[Slot]], Sequence[Slot]],
    *,
    halts: bool = False,
    names: Sequence[str] = (),
) -> list[Slot]:
    """The final carry, and then the stacked outputs.

    Args:
        run_step: From the carry and the scanned values of one iteration, emits the next carry and then the outputs.
        halts: Whether the first carry is a boolean, and no iteration changes anything once it is false.
        names: What messages call each carry.
    """
    xs = [b.split(slot, axis) for slot in scanned]
    # The body comes after the carries, yet they name its results. So each reads a slot that the body fills last.
    nexts = [b.add_slot(b.avals[slot]) for slot in init]
    parts = enumerate(zip(init, nexts, names or ["the carry"] * len(init), strict=True))
    carry = [b.emit_like(Carry, [first], axis, slot, halts and i == 0, name)[0] for i, (first, slot, name) in parts]
    b.within.append(axis)
    results = run_step(carry, xs)
    b.within.pop()
    b.fill(nexts, results[: len(init)])
    finals = [b.emit(Final, pair, [b.avals[pair[0]]], axis)[0] for pair in zip(carry, nexts, strict=True)]
    return [*finals, *(b.join(y, axis) for y in results[len(init) :])]
