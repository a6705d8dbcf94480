"""Lowers each statement that samples to one abstract step. No estimator runs yet: the user's own is only a hint.

>>> def program(logit):
...     gd.cost("c", gd.sample("z", gd.Bernoulli(logits=logit)) ** 2)
>>> show(program, jnp.zeros(()), after="lower")
after:
  %0: f32[] = sample 'z' in0
  %1: f32[] = integer_pow %0
  cost 'c': value %1
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from gradice.core.errors import ArgumentError
from gradice.core.pytrees import make_placeholder
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.statements import AbstractPenalty, AbstractSequence, AbstractSite, Estimated
from gradice.engine.lower.observers import redirect_observer
from gradice.language.generation import KLPenalty
from gradice.language.sites import Sample
from gradice.variables.objects.variable import Variable


class Sites:
    """The abstract sites of one program.

    Attributes:
        variables: The program's variables, by the slots of their initial values.
        latest: The index of the latest site of each marker.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.steps: list[AbstractSite] = []
        self.variables: dict[Slot, Variable] = {}
        self.latest: dict[Any, int] = {}

    def lower(
        self,
        marker: Sample,
        name: str,
        inputs: Sequence[Slot],
        results: Sequence[Any],
        block: str | None,
        sequence: tuple[Any, ...] = (),
    ) -> tuple[Slot, ...]:
        """Emits an `AbstractSite`, or given its further fields as `sequence`, an `AbstractSequence`."""
        builder = self.builder
        builder.reserve_name(name, "site")
        parameter_count, drawn = marker.distribution.arity, inputs[len(inputs) - marker.drawn :]
        hint = self._read_hint(marker, inputs[parameter_count : len(inputs) - marker.drawn])
        operands = [*inputs[:parameter_count], *(hint.settings if hint else ()), *drawn]
        self.latest[marker] = index = len(self.steps)
        within, order = (
            tuple(builder.within if marker.per_row else builder.get_time_axes()),
            builder.reserve_orders(2 if sequence else 1),
        )
        fields = (
            index,
            name,
            builder.nodes[-1],
            marker.distribution,
            hint,
            marker.drawn,
            within,
            order,
            marker.with_log_prob,
        )
        with contextlib.ExitStack() as stack:
            # All rows share the sample, if any of them takes the branch.
            if not marker.per_row and builder.when is not None:
                stack.enter_context(
                    builder.enter_branch(builder.emit_exists([builder.when], frozenset(builder.get_time_axes())))
                )
            outputs = builder.emit(
                AbstractSequence if sequence else AbstractSite, operands, results, *fields, block, False, *sequence
            )
        self.steps.append(builder.producers[outputs[0]])  # type: ignore[arg-type]
        return outputs

    def lower_penalty(self, marker: KLPenalty, inputs: Sequence[Slot], like: Any, cost: int) -> tuple[Slot, ...]:
        """Emits the `AbstractPenalty` for the tokens and the reference's arrays in `inputs`."""
        builder = self.builder
        site = builder.producers.get(inputs[0])
        if not (
            isinstance(site, AbstractSequence) and site.outputs[0] == inputs[0] and {*site.within} <= {*builder.within}
        ):
            raise ArgumentError(
                f"{marker} needs the very result of gd.generate, inside the same plates and scans. This one has been "
                "changed, or has left a plate, a scan or a branch. Call gd.kl_penalty right after gd.generate."
            )
        return builder.emit(AbstractPenalty, inputs, [like, like], site.index, cost, marker.reference)

    def _read_hint(self, marker: Sample, operands: Sequence[Slot]) -> Estimated | None:
        settings, values = tuple(operands[: marker.estimator.arity]), operands[marker.estimator.arity :]
        if (estimator := make_placeholder(marker.estimator, [self.builder.avals[slot] for slot in settings])) is None:
            return None
        pairs = zip(marker.observed, values, strict=True)
        originals = {copy._target: self.variables[slot] for copy, slot in pairs if slot in self.variables}
        return Estimated(
            estimator, marker.estimator, settings, marker.observer and redirect_observer(marker.observer, originals)
        )
