"""Plugs the populations of `gd.perturb` into the engine."""

import dataclasses
from collections.abc import Collection, Sequence

from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import Step
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.interpreter import Interpreter, Values
from gradice.methods.evolution.chunks import Chunks, find_chunked_populations
from gradice.methods.evolution.estimator import Evolution, get_population
from gradice.methods.evolution.populations import expand_populations


class Populations(Method):
    """Draws each member by itself, and runs the members in chunks or on several devices."""

    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        return get_population(site) is not None

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        return expand_populations(program)

    def execute(self, interpreter: Interpreter, steps: Sequence[Step], values: Values, slots: Collection[Slot]) -> None:
        _run_in_chunks(interpreter, find_chunked_populations(interpreter.analysis.program), steps, values, slots)


def _run_in_chunks(
    interpreter: Interpreter,
    populations: Sequence[tuple[Axis, Evolution]],
    steps: Sequence[Step],
    values: Values,
    slots: Collection[Slot],
) -> None:
    if not populations:
        return interpreter.run(steps, values, slots)
    (axis, population), *rest = populations
    chunks = Chunks(interpreter.analysis, axis, population, steps, slots)
    if not chunks.possible:
        return _run_in_chunks(interpreter, rest, steps, values, slots)
    _run_in_chunks(interpreter, rest, chunks.shared_steps, values, chunks.shared_slots)

    def run_chunk(part: Axis, values: Values) -> None:
        inner = dataclasses.replace(interpreter, slices={**interpreter.slices, axis: part})
        _run_in_chunks(inner, rest, chunks.member_steps, values, chunks.exports)

    values.update(chunks.run(run_chunk, values, may_shard=not interpreter.slices))
