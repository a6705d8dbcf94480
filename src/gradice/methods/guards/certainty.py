"""Decides which discontinuities are certain: those that an op must create, and that no later op can cancel."""

import jax.numpy as jnp

from gradice.core.arrays import is_float
from gradice.engine.ir.steps import Op
from gradice.methods.guards import path_sets
from gradice.methods.guards.bounds import Interval
from gradice.methods.guards.context import PathContext
from gradice.methods.guards.path_sets import NO_PATHS, Path, PathKind, PathSet


def find_new_certain(context: PathContext, op: Op) -> PathSet:
    """A `CERTAIN` path for each source on which only one operand of the threshold `op` depends, and continuously."""
    avals = [context.program.avals[slot] for slot in (*op.inputs, *op.outputs)]
    truncates = op.name == "convert_element_type" and jnp.issubdtype(avals[-1].dtype, jnp.integer)
    if not (op.traits.threshold or truncates) or not is_float(avals[0]):
        return NO_PATHS
    operand, *levels = (context.bounds[slot] for slot in op.inputs)
    if (levels or op.name == "sign") and not operand.overlaps(levels[0] if levels else Interval(0.0, 0.0)):
        return NO_PATHS
    paths, by_operand = context.of(op.inputs), [{path.source for path in context.of([slot])} for slot in op.inputs]
    continuous = path_sets.find_sources(paths, PathKind.DIFFERENTIABLE) - path_sets.find_discontinuous_sources(paths)
    unshared = (source for source in continuous if sum(source in sources for sources in by_operand) == 1)
    return frozenset(Path(PathKind.CERTAIN, source, op) for source in unshared)


def drop_cancelable(context: PathContext, op: Op, paths: PathSet) -> PathSet:
    """`paths`, without the `CERTAIN` paths of the discontinuities that `op` might cancel."""
    if PathKind.CERTAIN not in context.get_kinds(paths):
        return paths
    certain = path_sets.select_paths(paths, PathKind.CERTAIN)
    if not _preserves_discontinuities(context, op):
        return paths - certain
    by_operand = [path_sets.find_discontinuous_sources(context.of([slot])) for slot in op.inputs]
    return paths - {path for path in certain if sum(path.source in sources for sources in by_operand) > 1}


def _preserves_discontinuities(context: PathContext, op: Op) -> bool:
    avals = context.program.avals
    match op.name:
        case "convert_element_type":
            return is_float(avals[op.outputs[0]]) or avals[op.inputs[0]].dtype == bool
        case "mul":
            return any(map(context.is_nonzero_constant, op.inputs))
        case "div":
            return is_float(avals[op.inputs[0]]) and context.is_nonzero_constant(op.inputs[1])
        case "select_n":
            cases = [context.bounds[slot] for slot in op.inputs[1:]]
            return all(case.is_constant for case in cases) and len(set(cases)) == len(cases)
    return len(op.outputs) == 1 and (op.traits.additive or op.name == "not")
