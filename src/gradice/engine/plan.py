"""Takes a program through the static passes, in order, and holds their results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gradice.core.primitives.derivatives import limit_order
from gradice.engine.ir import verifier
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.guards import Guards
from gradice.engine.ir.program import Program
from gradice.engine.lower.tracing import Traced
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.rewrites.discarded_samples import mask_discarded_checks
from gradice.engine.passes.rewrites.implicit_dependencies import add_implicit_dependencies
from gradice.engine.passes.rewrites.marginals import eliminate_blocks
from gradice.engine.passes.rewrites.markov_chains import chain_enumerated_scans
from gradice.engine.passes.rewrites.masked_loops import stop_masked_loops
from gradice.engine.passes.rewrites.nan_masking import mask_inactive_elements
from gradice.engine.passes.rewrites.reciprocals import invert_quotients
from gradice.engine.passes.rewrites.runtime_checks import collect_runtime_checks
from gradice.engine.passes.row_writes import check_row_writes
from gradice.engine.passes.run_once import check_run_once
from gradice.engine.passes.schedule import schedule_loops
from gradice.engine.runtime.interpreter import Interpreter, Values
from gradice.engine.runtime.tensors import Tensor

MAX_SAMPLES = 100_000

# A rewrite returns its argument if it has nothing to do. The analysis is computed only if some rewrite reads it.
type Rewrite = Callable[[Program, Analysis], Program]

# These precede the methods' rewrites. Before the first, no analysis can follow an enumerated sample around a scan.
REWRITES: tuple[Rewrite, ...] = (
    chain_enumerated_scans,
    invert_quotients,
    add_implicit_dependencies,
    mask_discarded_checks,
    stop_masked_loops,
)
# These copy, reorder and merge steps, so they go last.
LAST_REWRITES: tuple[Rewrite, ...] = (eliminate_blocks, collect_runtime_checks)


@dataclass(frozen=True)
class Plan:
    """A program that is ready to run.

    Attributes:
        program: With its steps in the order of the source.
        scheduled: The same with loops.
        outputs: The slots that an execution computes.
    """

    traced: Traced
    program: Program
    analysis: Analysis
    guards: Guards
    scheduled: Program
    methods: tuple[Method, ...]
    outputs: Sequence[Slot]

    def execute(self, seed: jax.Array, offsets: Mapping[Slot, Tensor] | None = None, *, frozen: bool = False) -> Values:
        """Computes the program's results. If `frozen`, they are differentiable in `offsets` alone, to any order."""
        constants = {**self.program.constants, self.program.seed: seed}
        for slot, message in () if frozen else self.program.order_limits.items():
            constants[slot] = limit_order(constants[slot], 1, message)
        values = {slot: Tensor(jax.lax.stop_gradient(x) if frozen else x) for slot, x in constants.items()}
        interpreter = self.make_interpreter(self.analysis, guards=self.guards, offsets=offsets or {}, any_order=frozen)
        interpreter.run(self.scheduled.steps, values, self.outputs)
        return values

    def make_interpreter(self, analysis: Analysis, **options: Any) -> Interpreter:
        """An interpreter with the methods' `execute` hooks, for the program or a part of it."""
        return Interpreter(analysis, executors=tuple(method.execute for method in self.methods), **options)


def build_plan(
    traced: Traced, program: Program, methods: Sequence[Method], find_guards: Callable[[Analysis], Guards]
) -> Plan:
    """Rewrites, analyzes and schedules a program whose sites are bound."""
    with jax.numpy_dtype_promotion("standard"):
        analysis = Analysis(program)
        before, after = [method.rewrite for method in methods], [method.rewrite_masked for method in methods]
        for rewrite in (*REWRITES, *before, mask_inactive_elements, *after, *LAST_REWRITES):
            if (rewritten := rewrite(program, analysis)) is not program:
                program, analysis = rewritten, Analysis(rewritten, analysis)
            verifier.verify_pass(rewrite.__qualname__, program)
        program = verifier.verify_pass("analyze", dataclasses.replace(program, varies=analysis.varies()))
        check_run_once(analysis)
        check_row_writes(traced, analysis)
        guards = find_guards(analysis)
        outputs = [*program.list_results(), *(slot for method in methods for slot in method.prepare(analysis))]
        scheduled = dataclasses.replace(program, steps=tuple(schedule_loops(analysis, outputs)))
        verifier.verify_pass("schedule", scheduled)
    return Plan(traced, program, analysis, guards, scheduled, tuple(methods), outputs)
