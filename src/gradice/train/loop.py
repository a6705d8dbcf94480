"""The compiled loop, which runs a step on any contiguous range of a block's batches.

The range is an argument, so one executable serves a single step and a thousand. That is why results are the same,
to the bit, however the steps are grouped into calls.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.context import Context
from gradice.core.errors import GradiceError, StateError
from gradice.core.tracing.hosts import HostCall, find_host_calls
from gradice.core.tracing.jaxprs import get_bodies
from gradice.core.tracing.location import bypass_trace_cache
from gradice.core.tracing.traces import evaluate
from gradice.language.host.errors import DeferredErrors, reraise_original_errors
from gradice.train.data.batches import BatchFeed
from gradice.train.data.repeat import run_unless
from gradice.train.devices import Placement
from gradice.train.multihost import Multihost
from gradice.train.signals import DeferredSignals
from gradice.train.step.checks import Check, Checks
from gradice.variables.objects.random import get_default_random_state
from gradice.variables.objects.variable import Variable, assign_all, describe_variable
from gradice.variables.staging.capture import capture, watch_writes
from gradice.variables.staging.compilation import stage_function

# Folded into keys. They are far from the small numbers that a user's own split of the same seed would reach.
_TRAINING, _VALIDATION, _DEFAULT_STREAM = 2**31 - 1, 2**31 - 2, 2**31 - 3


@dataclass(frozen=True)
class StepResult:
    """The result of one step.

    Attributes:
        metrics: Scalars to record.
        checks: The step is committed only if none of them has failed.
        rows: The batch's weight in an average over batches.
        commit: The rest of the step, which runs only if the checks pass. Skipping writes costs less than undoing them.
    """

    metrics: dict[str, Any]
    checks: Checks
    rows: Any = 1
    commit: Callable[[], None] | None = None


class NonFiniteError(GradiceError, FloatingPointError):
    """A loss or a gradient is NaN or infinite, or a runtime check failed. The model is as before that step."""


Step = Callable[[Any, Context, jax.Array], StepResult]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoopResult:
    """The result of one call of a `CompiledLoop`.

    Attributes:
        end: The batch before which it stopped.
        values: A row for each batch of the block: the metrics `names`, and then the batch's weight.
        checks: Those of the last batch that it ran. If one has failed, that is the batch `end`.
        pending: New values that the call has left for its caller to assign to `variables`.
    """

    end: Any
    values: Any
    checks: Checks
    pending: list[Any]
    names: tuple[str, ...] = field(metadata={"static": True})
    variables: tuple[Variable, ...] = field(metadata={"static": True})


class CompiledLoop:
    """Runs `step` on batch after batch.

    A call normally donates the arrays of the state, so if it raised an exception they would be lost. Only a step that
    calls back into Python, as a black box does, is expected to raise one. For such a step a call runs just one batch,
    donates nothing, and assigns the new state once it has succeeded.

    Args:
        step: It may read any variable.
        devices: Where it runs.
        seed: The root of its keys.
        state: The variables that it may write. With `None` all its writes are dropped.
        validating: Whether the batches all belong to one step, and have the keys of validation.

    Attributes:
        names: The metrics that the step reports, or `None` until it has been traced.
        black_boxes: Those that its traces call.
        calls_python: Whether a trace of the step calls a black box or another Python callback.
    """

    def __init__(
        self,
        step: Step,
        devices: Placement,
        seed: int,
        *,
        state: Collection[Variable] | None = None,
        validating: bool = False,
    ) -> None:
        self._step, self._devices, self._seed, self._state, self._validating = step, devices, seed, state, validating
        self._compiled = stage_function(self._run, donate=state is not None)
        self._host_errors = DeferredErrors() if devices.count > 1 else reraise_original_errors
        self.calls_python = self._is_retrace = False
        self.names: set[str] | None = None
        self.black_boxes: list[HostCall] = []

    def clear_cache(self) -> None:
        """Makes the next call trace the step again, including any helper under `jax.jit`."""
        self._compiled, self._is_retrace = stage_function(self._run, donate=self._state is not None), True

    def __call__(
        self, feed: BatchFeed, count: int, hosts: Multihost, signals: DeferredSignals, *, step: int, key_index: int
    ) -> LoopResult:
        """Runs up to `count` of the feed's batches. The first has the context `step`, and the key at `key_index`."""
        span = np.array([feed.cursor, feed.cursor + count, step - feed.cursor, key_index - feed.cursor], np.int32)

        def run_batches() -> LoopResult:
            with self._host_errors(), hosts.mark_compiled_call():
                result = self._compiled(feed.batches, span, feed.block.rows, feed.block.capacity)
                return jax.block_until_ready(result) if self.calls_python else result

        # Such a step donates and assigns nothing, so it can be abandoned at any time.
        result = signals.call_interruptibly(run_batches) if self.calls_python else run_batches()
        if self.calls_python:
            hosts.all_max()  # the step counts only if no process has had an exception
        if result.pending:
            assign_all(zip(result.variables, result.pending, strict=True))
            result = replace(result, pending=[], variables=())
        return result

    def _run(self, batches: Any, span: Any, rows: int, capacity: int) -> LoopResult:
        start, stop, first_step, first_key_index = span
        root = make_root_key(self._seed, validating=self._validating)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(root, first_key_index + jnp.arange(capacity, dtype=span.dtype))
        names: list[str] = []
        checks: list[Check] = []
        guarded: set[Variable] = set()

        def run_step(i: jax.Array) -> list[jax.Array]:
            batch = self._devices.shard_rows(jax.tree.map(lambda x: _get_row(x, i)[:rows], batches))
            context = Context(first_step + (start if self._validating else i), rows or None, not self._validating)
            key = _get_row(keys, i)
            # Samples drawn with key=None then depend on the seed and the step, like everything else.
            get_default_random_state().seed(jax.random.fold_in(key, _DEFAULT_STREAM))
            with self._devices.configure_tracing(), watch_writes() as unguarded:
                result = self._step(batch, context, key)
            if result.commit:
                with self._devices.configure_tracing(), watch_writes() as committed:
                    run_unless(result.checks.failed.any(), result.commit)
                guarded.update(committed.keys() - unguarded.keys())
            names.extend(result.metrics)
            checks.extend(result.checks.names)
            values = jnp.stack([jnp.asarray(x, float) for x in (*result.metrics.values(), result.rows)])
            return [values, result.checks.failed]

        with bypass_trace_cache() if self._is_retrace else contextlib.nullcontext():
            captured = capture(run_step, start)
        written = self._select_persistent(captured.writes)
        initial = {variable: variable.value for variable in (*captured.reads, *written)}
        may_raise = _has_python_callback(captured.jaxpr.jaxpr)
        self.calls_python |= may_raise
        self.names = {*(self.names or ()), *names}
        self.black_boxes += (call for equation in captured.jaxpr.eqns for call in find_host_calls(equation))
        if may_raise and self._state is not None:
            stop = jnp.minimum(stop, start + 1)

        def should_continue(carry: Any) -> jax.Array:
            i, _, failures, _ = carry
            return (i < stop) & ~failures.any()

        def advance(carry: Any) -> Any:
            i, table, _, old = carry
            current = initial | dict(zip(written, old, strict=True))
            values, failures, *results = evaluate(captured.jaxpr, [i, *(current[v] for v in captured.reads)])
            is_valid, new = ~failures.any(), dict(zip(captured.writes, results, strict=True))
            stored = [new[v] if v in guarded else jax.lax.select(is_valid, new[v], current[v]) for v in written]
            table = jax.lax.dynamic_update_index_in_dim(table, values, i, 0)
            return i + is_valid.astype(i.dtype), table, failures, self._devices.shard_state(stored)

        table, failures = jnp.zeros((capacity, len(names) + 1), float), jnp.zeros(len(checks), bool)
        carry = jax.lax.while_loop(should_continue, advance, (start, table, failures, [initial[v] for v in written]))
        (end, table, failures), final = self._devices.replicate(carry[:3]), self._devices.shard_state(carry[3])
        if not may_raise:  # what is assigned here is what the compiled function donates
            assign_all(zip(written, final, strict=True))
            written, final = [], []
        return LoopResult(end, table, Checks(failures, tuple(checks)), final, tuple(names), tuple(written))

    def _select_persistent(self, writes: Collection[Variable]) -> list[Variable]:
        """The variables whose new values persist after the step."""
        if self._state is None:
            return []
        stored = [variable for variable in writes if variable is not get_default_random_state()]
        for variable in stored:
            if variable not in self._state:
                raise StateError(
                    f"{describe_variable(variable)} changes in each step, but the trainer does not track it, so no "
                    "checkpoint would store it. Make it an attribute of the model, or add it to the state given to "
                    "Trainer.from_step."
                )
        return stored


def make_root_key(seed: int, *, validating: bool) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), _VALIDATION if validating else _TRAINING)


def _has_python_callback(jaxpr: Any) -> bool:
    """Whether there is a `pure_callback`, an `io_callback` or the like, at any depth."""
    return any(
        "callback" in eqn.primitive.name or any(map(_has_python_callback, get_bodies(eqn))) for eqn in jaxpr.eqns
    )


def _get_row(array: jax.Array, i: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)
