"""Finds the ops at which a derivative would be silently wrong, and guards them.

An estimator that differentiates by the sample needs the cost to be continuous in it. Where a discontinuity is certain,
its op must reject derivatives. It is certain if it is the cost's only dependency path from the site, or if it is added
to a continuous part. `paths.py` finds those paths.

The pass changes no step. Here it guards the `gt`, which raises only if a derivative arrives at `z`:

    >>> def program(logit):
    ...     z = gd.sample("z", gd.Bernoulli(logits=logit), gd.GumbelSoftmax())
    ...     gd.cost("c", z > 0.5)
    >>> jax.grad(gd.expectation(program))(0.0, key=jax.random.key(0))
    Traceback (most recent call last):
    gradice...EstimatorError: Cost 'c' depends on site 'z' only through a discontinuous operation (`gt` at ...

A black box always rejects derivatives. Where no cost depends on it, this pass stops them instead.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gradice.core.tracing import jaxprs
from gradice.engine.ir.guards import DerivativeGuard, Guards, RejectDerivative, StopDerivative
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.steps import Op
from gradice.engine.passes.analysis import Analysis
from gradice.engine.passes.unfolding import Unfolded
from gradice.methods.guards import path_sets
from gradice.methods.guards.path_sets import Path, PathKind, PathSet
from gradice.methods.guards.paths import PathAnalysis, needs_continuity
from gradice.methods.guards.rules import get_deciding_operands, rejects_derivatives


class Discontinuity(NamedTuple):
    """`cost` is certainly discontinuous in `source`, at `step`: an op of the unfolded program."""

    step: Op
    source: int  # the index of a site
    cost: Reduction
    is_added: bool = False  # whether it is added to a continuous part. Otherwise it is the only dependency path.


def find_guards(analysis: Analysis) -> Guards:
    """The ops at which a derivative raises an error, or is stopped."""
    paths = PathAnalysis(analysis)
    unfolded, by_cost = paths.unfolded, {cost: paths.find_cost_paths(cost) for cost in analysis.program.costs}
    required = {path.op for own in by_cost.values() for path in own if path.kind is PathKind.REJECTED}
    ops = (step for step in analysis.program.steps if isinstance(step, Op) and step not in required)
    guards: dict[Op, DerivativeGuard] = {op: StopDerivative() for op in ops if rejects_derivatives(op)}
    errors: dict[Op, dict[int, str]] = defaultdict(dict)
    for op, discontinuities in find_discontinuities(paths.program, by_cost).items():
        latest = max(discontinuities, key=lambda discontinuity: discontinuity.source)
        positions = unfolded.find_owner_operands(op, get_deciding_operands(op))
        errors[unfolded.owner(op)] |= dict.fromkeys(positions, _format_error(unfolded, latest))
    return guards | {op: RejectDerivative(messages) for op, messages in errors.items()}


def find_discontinuities(program: Program, by_cost: Mapping[Reduction, PathSet]) -> dict[Op, list[Discontinuity]]:
    """By op, the certain discontinuities."""
    cost_counts = Counter(source for own in by_cost.values() for source in path_sets.find_discontinuous_sources(own))

    def is_certain(path: Path, differentiable: set[int | None]) -> bool:
        if path.source not in differentiable:
            return path.kind in (PathKind.DISCONTINUOUS, PathKind.STRAIGHT_THROUGH, PathKind.FINITENESS_TEST)
        if path.kind is not PathKind.CERTAIN or cost_counts[path.source] > 1:  # another cost may cancel it
            return False
        return path.source is not None and needs_continuity(program, program.sites[path.source])

    by_op: dict[Op, list[Discontinuity]] = defaultdict(list)
    for cost, paths in by_cost.items():
        # A returned cost has been taken apart into terms, and one may make up for another's discontinuity.
        whole = frozenset().union(*by_cost.values()) if program.returned else paths
        differentiable = path_sets.find_sources(whole, PathKind.DIFFERENTIABLE, PathKind.SCORE)
        for path in paths:
            if path.op is not None and path.source is not None and is_certain(path, differentiable):
                by_op[path.op].append(Discontinuity(path.op, path.source, cost, path.kind is PathKind.CERTAIN))
    return by_op


def _format_error(unfolded: Unfolded, discontinuity: Discontinuity) -> str:
    op, index, cost, is_added = discontinuity
    site = unfolded.program.sites[index]
    path = f"through a discontinuous operation (`{op.name}` at {jaxprs.format_location(unfolded.origin(op))})"
    path = f"{path} that is added to a continuous part" if is_added else f"only {path}"
    return (
        f"Cost {cost.name!r} depends on site {site.name!r} {path}, so {type(site.estimator).__name__} would give a "
        "wrong derivative. Use Score at that site, or jax.lax.stop_gradient if you mean to ignore it."
    )
