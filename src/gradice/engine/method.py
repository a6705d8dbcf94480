"""The hooks through which a method that needs more than its own site plugs into the engine."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.steps import Step
from gradice.engine.passes.analysis import Analysis
from gradice.engine.runtime.interpreter import Interpreter, Values


class Method:
    """A method, for one program. Each hook does nothing by default, and they are called in the order below.

    Attributes:
        sites: The indices of the sites that it `handles`.
        replaces_scores: Whether the loss leaves out the scores of those sites, since `amend_loss` supplies their
            gradient. They still count in `aux.costs`.
    """

    replaces_scores: ClassVar[bool] = False

    def __init__(self, sites: Sequence[int]) -> None:
        self.sites = sites

    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        """Whether the method applies to a site that has an estimator. If it handles none, it is not instantiated."""
        raise NotImplementedError

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        """A new program, once estimators are bound."""
        return program

    def rewrite_masked(self, program: Program, analysis: Analysis) -> Program:
        """A new program, once the steps of costs and scores have the predicates that keep NaN out of the gradient."""
        return program

    def prepare(self, analysis: Analysis) -> Collection[Slot]:
        """Sees the final program before it is scheduled. Returns any further slots that its other hooks will read."""
        return ()

    def execute(self, interpreter: Interpreter, steps: Sequence[Step], values: Values, slots: Collection[Slot]) -> None:
        """Adds `slots` to `values`, by calling `interpreter.run` on all the scheduled `steps`, whole or in parts."""
        interpreter.run(steps, values, slots)

    def amend_loss(self, evaluation: Any, loss: jax.Array) -> jax.Array:
        """The sum of the costs' surrogates, plus any terms whose value is zero. `evaluation` is an `Evaluation`."""
        return loss

    def run_checks(self, evaluation: Any) -> dict[str, jax.Array]:
        """Scalar booleans by message. A true one makes the loss NaN."""
        return {}

    def compute_metrics(self, evaluation: Any) -> dict[str, jax.Array]:
        """Further entries of `aux.metrics`."""
        return {}
