"""One rule for each primitive, chosen by its traits, from the dependency paths of its inputs to those of an output."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.core.primitives.derivatives import limit_p
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.primitives import TABLE, UNKNOWN, PrimitiveTraits, get_traits
from gradice.engine.ir.steps import Op
from gradice.methods.guards import certainty, path_sets
from gradice.methods.guards.context import PathContext
from gradice.methods.guards.path_sets import Path, PathKind, PathSet, drop_certain

# It takes the union of the paths of the op's inputs, and the index of an output.
type Rule = Callable[[PathContext, Op, PathSet, int], PathSet]


def apply_rule(context: PathContext, op: Op) -> list[PathSet]:
    """The paths of each output of `op`."""
    paths = context.of(op.inputs)
    if not (paths or rejects_derivatives(op)):
        return [paths] * len(op.outputs)
    rule = RULES.get(op.name, _UNKNOWN_RULE)
    return [rule(context, op, paths, output) for output in range(len(op.outputs))]


def rejects_derivatives(op: Op) -> bool:
    return op.equation.primitive is limit_p and op.equation.params["order"] == 0


def get_deciding_operands(op: Op, output: int | None = None) -> Sequence[Slot]:
    """The operands whose values decide where `op` is discontinuous: in that `output`, or by default in any."""
    if op.traits.sorts:
        return op.inputs[: op.equation.params["num_keys"]][:output]
    if op.traits.pole is not None:
        return [op.inputs[op.traits.pole]]
    return [op.inputs[position] for position in op.traits.piecewise_constant_in] or op.inputs


def _for_floats(rule: Rule) -> Rule:
    """Extends a rule for float outputs by what all arithmetic shares. Any other output is piecewise constant."""

    def extended(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
        if op in context.straight_through:
            paths = path_sets.replace_kind(drop_certain(paths), PathKind.DISCONTINUOUS, PathKind.STRAIGHT_THROUGH)
        paths = certainty.drop_cancelable(context, op, paths)
        if not is_float(context.program.avals[op.outputs[output]]):
            return _piecewise_constant_rule(context, op, paths, output)
        return rule(context, op, paths, output)

    return extended


_continuous_rule = _for_floats(lambda context, op, paths, output: paths)


def _piecewise_constant_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    # Earlier poles are dropped, so that an error names the op that ends the path.
    differentiable = path_sets.find_sources(paths, PathKind.DIFFERENTIABLE)
    earlier = (path for path in paths if path.kind is PathKind.DISCONTINUOUS and path.source in differentiable)
    passed = {path for path in earlier if path.op and path.op.traits.pole is not None}
    return _cut_paths(context, op, paths - passed) | certainty.find_new_certain(context, op)


def _partly_constant_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    others = context.of(slot for i, slot in enumerate(op.inputs) if i not in op.traits.piecewise_constant_in)
    return drop_certain(_cut_paths(context, op, context.of(get_deciding_operands(op))) | others)


def _discontinuous_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    if output in op.traits.continuous:
        return paths
    return paths | _cut_paths(context, op, drop_certain(context.of(get_deciding_operands(op))))


def _singular_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    """For a primitive that is discontinuous only across a complex branch cut, or at a pole that it can reach."""
    is_complex = jnp.issubdtype(context.program.avals[op.inputs[0]].dtype, jnp.complexfloating)
    is_singular = op.traits.branch_cut and is_complex
    if not is_singular and op.traits.pole is not None and op.equation.params.get("y", -1) < 0:
        is_positive_power = op.name == "pow" and context.bounds[op.inputs[1]].low > 0
        is_singular = not (is_positive_power or context.bounds[op.inputs[op.traits.pole]].is_nonzero)
    return _discontinuous_rule(context, op, paths, output) if is_singular else paths


def _sort_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    keys = context.of(get_deciding_operands(op, output))
    return drop_certain(_cut_paths(context, op, keys) | context.of([op.inputs[output]]))


def _select_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    if context.nan_tests.get(op.inputs[0]) == op.inputs[-1]:
        return context.of(op.inputs[:-1])  # where(isnan(z), z, ...), as in jnp.heaviside, only propagates NaN
    if sum(not math.isnan(context.bounds[slot].low) for slot in op.inputs[1:]) == 1:
        # where(valid, x, nan) validates an argument: its result is x, or else a visible failure.
        return context.of(op.inputs[1:]) | path_sets.select_paths(paths, PathKind.REJECTED)
    return _continuous_rule(context, op, paths, output)


def _limit_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    if rejects_derivatives(op) and op not in context.unfolded.owners:
        return paths | {Path(PathKind.REJECTED, op=op)}
    return _continuous_rule(context, op, paths, output)


def _stop_gradient_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    result = set()
    for path in paths:
        if path.kind is PathKind.SCORE:
            result.add(path)
        elif path.source is not None and path.kind is not PathKind.CERTAIN:
            hides_discontinuity = path.op is not None and path.kind is not PathKind.FINITENESS_TEST
            result.add(Path(PathKind.STOPPED, path.source, op if hides_discontinuity else None))
    return frozenset(result)


def _custom_derivative_rule(context: PathContext, op: Op, paths: PathSet, output: int) -> PathSet:
    sites = {path.source for path in paths if path.source is not None and path.kind is not PathKind.SCORE}
    equations = (equation for body in jaxprs.get_bodies(op.equation) for equation in jaxprs.iter_live_equations(body))
    if sites and any(map(_can_be_discontinuous, equations)):
        paths |= {Path(PathKind.STOPPED, site, op) for site in sites}
    return _continuous_rule(context, op, paths, output)


def _can_be_discontinuous(equation: jaxprs.Equation) -> bool:
    traits = get_traits(equation.primitive.name)
    has_integer_output = any(jnp.issubdtype(getattr(x.aval, "dtype", bool), jnp.integer) for x in equation.outvars)
    makes_index = has_integer_output and any(is_float(x.aval) for x in equation.invars)
    return traits.threshold or traits.piecewise_constant or traits.discontinuous or traits.sorts or makes_index


def _cut_paths(context: PathContext, op: Op, paths: PathSet) -> PathSet:
    """The paths of a value that is constant between the discontinuities of `op`."""
    differentiable = path_sets.find_sources(paths, PathKind.DIFFERENTIABLE)
    is_test = op.name == "is_finite" or op.outputs[0] in context.nan_tests
    if op.name in ("eq", "ne"):
        is_test |= any(context.bounds[s].is_constant and math.isinf(context.bounds[s].low) for s in op.inputs)
    result = set()
    for path in paths:
        if path.kind is PathKind.DIFFERENTIABLE:
            result.add(Path(PathKind.FINITENESS_TEST if is_test else PathKind.DISCONTINUOUS, path.source, op))
        elif path.kind is PathKind.STOPPED and path.op is None and path.source not in differentiable:
            result.add(path._replace(op=None if is_test else op))
        else:
            result.add(path)
    return frozenset(result)


def _choose_rule(traits: PrimitiveTraits) -> Rule:
    """The rule of the first trait that applies. An op that still has `control` could not be inlined."""
    candidates: list[tuple[object, Rule]] = [
        (traits.stops_gradient, _stop_gradient_rule),
        (traits.control == "custom", _custom_derivative_rule),
        (traits.sorts, _sort_rule),
        (traits.piecewise_constant, _for_floats(_piecewise_constant_rule)),
        (traits.piecewise_constant_in, _for_floats(_partly_constant_rule)),
        (traits.branch_cut or traits.pole is not None, _for_floats(_singular_rule)),
        (traits.discontinuous or traits.control, _for_floats(_discontinuous_rule)),
    ]
    return next((rule for applies, rule in candidates if applies), _continuous_rule)


RULES: dict[str, Rule] = {name: _choose_rule(traits) for name, traits in TABLE.items()}
RULES |= {"select_n": _select_rule, limit_p.name: _limit_rule}
_UNKNOWN_RULE = _choose_rule(UNKNOWN)
