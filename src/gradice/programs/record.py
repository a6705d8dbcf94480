"""`gd.record` and `gd.replay`: draw once, and differentiate at several weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.checks import as_count
from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.tracing.location import in_program
from gradice.engine.ir.axes import Axis
from gradice.engine.ir.program import Program
from gradice.engine.lower.tracing import Traced
from gradice.engine.plan import MAX_SAMPLES, Plan, build_plan
from gradice.engine.runtime.tensors import Tensor
from gradice.engine.surrogate.advantages import add_advantage
from gradice.engine.surrogate.corrections import compute_site_costs
from gradice.engine.surrogate.loss import estimate_loss
from gradice.estimators.base import Estimator
from gradice.estimators.draws import Downstream
from gradice.methods.compiler import bind_program, find_methods
from gradice.methods.guards.placement import find_guards
from gradice.methods.replay.method import RecordRewriter, Replay
from gradice.methods.replay.record import Record, sort_stored_axes
from gradice.methods.replay.recording import InputRoles
from gradice.programs.entry import get_program_name, make_entry_point
from gradice.programs.execution import check_has_cost, check_is_scalar, evaluate, write_variables
from gradice.programs.overrides import Overrides
from gradice.variables.objects.variable import TrainVar


def record(
    program: Callable[..., Any], estimators: Mapping[str, Estimator] | None = None, *, max_samples: int = MAX_SAMPLES
) -> Callable[..., Record]:
    """Turns a program into a function that makes its samples, and keeps them for `gd.replay`.

    It draws as `gd.expectation` would with that key. It calls the black boxes, writes the program's variables and
    updates moving averages, none of which a replay does.

    Args:
        program: A function whose first argument is the model. Its sites use `Score`, `PPO`, `Enumerate`, or an
            estimator without a score, such as `Pathwise`.
        estimators: Overrides the program's choice, by site name or glob. The last match wins.
        max_samples: The most combinations of sample plates that one value may have.

    Returns:
        `f(*args, key=None, **kwargs)`, which returns a `Record`.
    """
    overrides, max_samples = Overrides(estimators), as_count(max_samples, "max_samples")

    def make(args: Any, kwargs: Any, key: jax.Array) -> Record:
        plan, recorder = _make_record_plan(program, args, kwargs, overrides, max_samples, None)
        with evaluate(plan, key) as evaluation:
            costs = {i: add_advantage(evaluation, i, own) for i, own in compute_site_costs(evaluation).items()}
            aux = estimate_loss(evaluation, fit=True, costs=costs)[1]
            parts: list[dict[str, jax.Array]] = [{}, {}, {}, {}]
            for name, index in recorder.sites.items():
                site = plan.program.sites[index]
                tensors: list[Any] = [evaluation.values[recorder.get_sample_slot(site)]]
                if site.score is not None:
                    tensors.append(evaluation.read_result(site.provenance.reference or site.score, site.score))
                if index in costs:
                    tensors += [costs[index].value, costs[index].advantage]
                for part, tensor in zip(parts, tensors, strict=False):
                    part[name] = _to_stored_array(_align_to_site(tensor, plan.analysis.get_site_axes(index)))
        write_variables(evaluation)
        stored = tuple(
            _to_stored_array(evaluation.values[slot].broadcast(plan.analysis[slot].axes))
            for slot in plan.program.outputs
        )
        signature = recorder.get_signature()
        rows = None if signature.size is None else jnp.arange(signature.size)
        values, log_probs, returns, advantages = parts
        return jax.lax.stop_gradient(Record(values, log_probs, returns, advantages, aux, key, rows, stored, signature))

    return make_entry_point(program, make)


def replay(
    program: Callable[..., Any],
    estimators: Mapping[str, Estimator] | None = None,
    has_aux: bool = False,
    *,
    fit: bool = True,
    max_samples: int = MAX_SAMPLES,
) -> Callable[..., Any]:
    """Turns a program into a loss at the samples of a `Record`, for a model whose weights may have changed since.

    Each cost is weighted by how much likelier the samples that reach it have become. Under `Score` that is an unbiased
    estimate of the objective at the new weights, with all its derivatives, if those weights were chosen without seeing
    the record. After updates on the record it is optimistic, which is why `PPO` clips. Pathwise sites and `gd.key()`
    repeat their noise. No black box is called, no simulator runs, and no variable is written.

    Args:
        program: The one that was recorded.
        estimators: Overrides the program's choice. `Score` and `PPO` can replay each other's records, if their
            baselines are of one kind. The advantages are always the record's.
        has_aux: Whether the loss also returns an `Aux`, which has no `output`. Its metrics are means over the recorded
            samples, and gain `"<site>/ess"`, `"<site>/clipped"`, `"<site>/log_ratio"` and `"<site>/kl"`.
        fit: Whether the loss trains critics, on the recorded returns.
        max_samples: The most combinations of sample plates that one value may have.

    Returns:
        `loss(*args, record, **kwargs)`, which returns a scalar, or `(loss, aux)`. All arguments but the first must be
        those of the record, or the same rows of them after `Record.take`.
    """
    overrides, max_samples = Overrides(estimators), as_count(max_samples, "max_samples")

    def loss(args: Any, kwargs: Any, key: jax.Array) -> Any:
        kwargs = dict(kwargs)
        recorded = kwargs.pop("record")
        plan, recorder = _make_record_plan(program, args, kwargs, overrides, max_samples, recorded)
        costs = {}
        for name, index in recorder.sites.items():
            if name in recorded.returns:
                load = functools.partial(_from_stored_array, plan.analysis.get_site_axes(index))
                costs[index] = Downstream(load(recorded.returns[name]), advantage=load(recorded.advantages[name]))
        with evaluate(plan, key) as evaluation:
            value, aux = estimate_loss(evaluation, fit=fit, costs=costs, observe=False, differentiable_costs=has_aux)
        return (value, aux) if has_aux else value

    compiled = make_entry_point(program, loss)

    @functools.wraps(compiled)
    def call(*args: Any, record: Any = None, **kwargs: Any) -> Any:
        if not isinstance(record, Record):
            raise ArgumentError(
                f"A replay needs record=, the result of gd.record(program)(...), not {type(record).__name__}."
            )
        if "key" in kwargs:
            raise ArgumentError("A replay takes no key=, since it draws nothing. The record has the key.")
        return compiled(*args, record=record, key=record.key, **kwargs)

    return call


def _make_record_plan(
    program: Any, args: Any, kwargs: Any, overrides: Overrides, max_samples: int, recorded: Record | None
) -> tuple[Plan, RecordRewriter]:
    if in_program():
        raise GradiceError("gd.record and gd.replay cannot be called inside a program. Use gd.expectation there.")
    traced, bound = bind_program(program, args, kwargs, overrides, max_samples=max_samples)
    check_is_scalar(bound, "gd.record")
    for block in bound.filters:
        raise GradiceError(
            f"gd.marginalize({block.name!r}) has particles, which cannot be recorded. Use gd.expectation."
        )
    method = Replay(_classify_inputs(traced, bound, args, kwargs), recorded)
    plan = build_plan(traced, bound, [*find_methods(bound), method], find_guards)
    overrides.check_used(plan.program.sites)
    check_has_cost(plan.program, get_program_name(program))
    return plan, method.recorder


def _classify_inputs(traced: Traced, program: Program, args: Any, kwargs: Any) -> InputRoles:
    """Whatever is traced and is no later argument counts as the model, so a variable in a closure does too."""
    arrays = dict(zip(program.inputs, traced.inputs, strict=True))
    variables = dict(zip(reversed(program.inputs), reversed(traced.reads), strict=False))
    written = {id(variable) for variable in traced.writes if not isinstance(variable, TrainVar)}
    state = {slot for slot, variable in variables.items() if id(variable) in written}
    later = set(map(id, jax.tree.leaves((args[1:], kwargs)))) - set(map(id, jax.tree.leaves(args[:1])))
    batch = {slot for slot, x in arrays.items() if id(x) in later and slot not in variables}
    model = {slot for slot, x in arrays.items() if isinstance(x, jax.core.Tracer) or slot in variables}
    return InputRoles(frozenset(model - state - batch), frozenset(state), frozenset(batch))


def _align_to_site(tensor: Tensor, axes: frozenset[Axis]) -> Tensor:
    """A critic may vary over plates that its site lacks. Its mean over those serves as the baseline."""
    return tensor.reduce(set(tensor.axes) - axes, jnp.mean).broadcast(axes)


def _to_stored_array(tensor: Tensor) -> jax.Array:
    array = jnp.asarray(tensor.array)
    leading = [tensor.axes.index(axis) for axis in sort_stored_axes(tensor.axes)]
    return jnp.transpose(array, [*leading, *range(len(leading), array.ndim)])


def _from_stored_array(axes: frozenset[Axis], array: jax.Array) -> Any:
    return functools.reduce(Tensor.split, sort_stored_axes(axes), Tensor(jax.lax.stop_gradient(array)))
