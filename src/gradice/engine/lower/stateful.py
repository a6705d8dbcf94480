"""Lowers the calls of stateful black boxes, and passes a token from each to the next.

The token is carried around the scans, so a result depends on all earlier arguments as it would if the box were a JAX
function with a state. No later pass has to know more than that. Here the cost reads no sample but through the token
`%1`.

    >>> def program(logit):
    ...     box = gd.blackbox(lambda *action: 0.0, stateful=True)
    ...     def step(_, x):
    ...         gd.cost("c", box())
    ...         box(gd.sample("a", gd.Bernoulli(logits=logit), gd.Score(k=1)))
    ...         return None, None
    ...     gd.scan(step, None, length=3)
    >>> show(program, 0.0, after="lower")
    after:
      %0: u32[] = <token> key
      %1: u32[] = carry{time} %0 then %2
      %3: u32[], %4: f32[] = io_callback %1
      %5: f32[] = sample 'a' by Score in0
      %6: f32[] = gradice_limit %5
      %7: u32[], %8: f32[] = io_callback %3 %6
      %2: u32[] = alias %7
      cost 'c': value %4

All boxes that are called on the same rows share one token, since two functions may well share one Python object.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradice.core.errors import PlateError
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.stateful import StatefulCall
from gradice.engine.ir.steps import Carry, Final
from gradice.language.host.stateful import StatefulFunction


@dataclass
class _Token:
    """The slot of the latest token, and each scan that it is inside with the `Carry`'s output and `next`."""

    slot: Slot
    scans: list[tuple[Axis, Slot, Slot]] = field(default_factory=list)


class StatefulCalls:
    def __init__(self, builder: Builder, seed: Slot) -> None:
        self.builder, self.seed = builder, seed
        self._tokens: dict[frozenset[Axis], _Token] = {}
        self._rows: dict[int, frozenset[Axis]] = {}  # by the id of the Python object that holds the state

    def lower(self, host: StatefulFunction, inputs: Sequence[Slot]) -> Sequence[Slot]:
        builder = self.builder
        rows = frozenset(axis for axis in builder.within if axis.kind == "data")
        self._check_same_rows(host, rows)
        if builder.when is not None and len(inputs) == host.arguments.arity:
            raise PlateError(
                f"{host.name} is stateful, and is in a branch or loop of JAX. Use gd.cond or gd.while_loop."
            )
        # Outside every jax.checkpoint, which would make the call again.
        with builder.use_predicate(None, checkpoints=()):
            if rows not in self._tokens:
                # It reads the key, or JAX would take a first call without arguments out of a loop around the program.
                with builder.use_label("token"):
                    start = builder.call(
                        lambda seed, count: seed[0] + count, self.seed, builder.emit_count(sort_axes(rows))
                    )
                self._tokens[rows] = _Token(start)
            token = self._tokens[rows]
            self._move_token(token, builder.get_time_axes())
            (equation,) = builder.trace(host.bind, token.slot, *inputs)[0].eqns
            avals = [variable.aval for variable in equation.outvars]
            token.slot, *results = builder.emit(StatefulCall, [token.slot, *inputs], avals, equation, host, rows)
        return results

    def finish(self) -> None:
        for token in self._tokens.values():
            self._move_token(token, ())

    def _move_token(self, token: _Token, times: Sequence[Axis]) -> None:
        """Takes the token out of the scans that have ended, and into those of `times` that it has not entered."""
        builder = self.builder
        while token.scans and token.scans[-1][0] not in times:
            axis, carry, following = token.scans.pop()
            builder.fill([following], [token.slot])
            (token.slot,) = builder.emit(Final, [carry, following], [builder.avals[carry]], axis)
        for axis in times[len(token.scans) :]:
            following = builder.add_slot(builder.avals[token.slot])
            (token.slot,) = builder.emit_like(
                Carry, [token.slot], axis, following, False, "the state of a stateful black box"
            )
            token.scans.append((axis, token.slot, following))

    def _check_same_rows(self, host: StatefulFunction, rows: frozenset[Axis]) -> None:
        holder: Any = getattr(host.fn, "__self__", host.fn)
        if (earlier := self._rows.setdefault(id(holder), rows)) != rows:
            raise PlateError(
                f"{host.name} is stateful and is called in the plates {list(sort_axes(rows))}, but an earlier call on "
                f"the same object was in {list(sort_axes(earlier))}. It keeps a state for each row, so make all its "
                "calls in the same plates. Reopen a plate with the same name and weights to go on with its rows."
            )
