"""`gd.trace`: runs a program, and describes it as a `Graph`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from gradice.core.arrays import is_float
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.dataflow import propagate_facts
from gradice.engine.ir.differentiability import passes_derivative
from gradice.engine.ir.program import NamedValue, Program, Site
from gradice.engine.ir.steps import Alias, SiteValue, Step, get_sources
from gradice.engine.plan import Plan
from gradice.engine.runtime.interpreter import make_zeros
from gradice.engine.runtime.masking import apply_mask
from gradice.engine.runtime.tensors import Tensor
from gradice.engine.surrogate.loss import estimate_loss
from gradice.methods.compiler import make_plan
from gradice.programs.entry import make_entry_point
from gradice.programs.execution import evaluate
from gradice.programs.graph import Graph, GraphNode
from gradice.programs.overrides import Estimators, Overrides
from gradice.programs.plated import Plated, build_plates, compute_plate_weights, make_plated, to_program_order
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import TrainVar

# A node's name, or None for the parameters, and whether a derivative passes from it.
Edges = frozenset[tuple[str | None, bool]]


def trace(program: Callable[..., Any], *, estimators: Estimators = None) -> Callable[..., Graph]:
    """Turns a program into a function that returns its `Graph`: every site, cost and named value, with its plates.

    The samples are those of `gd.expectation` with the same key. The program's variables are left as they were.

    Args:
        program: A function that may call `gd.sample`, `gd.cost` and `gd.deterministic`.
        estimators: As for `gd.expectation`.

    Returns:
        `f(*args, key=None, **kwargs)`, which returns a `Graph`.
    """
    overrides = Overrides(estimators)

    def inspect(args: Any, kwargs: Any, key: jax.Array) -> Any:
        plan = make_plan(program, args, kwargs, overrides, keep_output=True, inspect=True, key=key)
        overrides.check_used(plan.program.sites)
        return _evaluate(plan, key, args[:1])

    compiled = make_entry_point(program, inspect)

    def call(*args: Any, **kwargs: Any) -> Graph:
        arrays, weights, describe = compiled(*args, **kwargs)
        return describe.graph(arrays, dict(zip(describe.specs, weights, strict=True)))

    return call


def _evaluate(plan: Plan, key: jax.Array, first: Any) -> tuple[Any, Any, "_GraphTemplate"]:
    program = plan.program
    offsets = jax.tree.leaves(program.inspection.parameter_offsets)
    items: list[Site | NamedValue] = [*program.sites, *program.inspection.named]
    slots = sorted(
        {
            *program.outputs,
            *(slot for site in program.sites for slot in (site.value, *site.parameters, *site.settings)),
            *(slot for node in program.inspection.named for slot in node.slots),
            *(item.when for item in items if item.when is not None),
        }
    )
    axes: dict[Slot, Any] = {slot: make_zeros(plan.analysis, slot).axes for slot in offsets}
    specs: list[Any] = []

    def surrogate(arrays: dict[Slot, jax.Array]) -> tuple[jax.Array, Any]:
        with evaluate(plan, key, {slot: Tensor(array, axes[slot]) for slot, array in arrays.items()}) as evaluation:
            loss, _ = estimate_loss(evaluation, fit=False)
        axes.update((slot, evaluation.values[slot].axes) for slot in slots)
        weights = compute_plate_weights(evaluation)
        specs.extend(weights)
        return loss, ({s: evaluation.values[s].array for s in slots}, list(weights.values()))

    grads, (arrays, weights) = jax.grad(surrogate, has_aux=True)(
        {s: make_zeros(plan.analysis, s).array for s in offsets}
    )
    return {**arrays, **grads}, weights, _GraphTemplate(plan, axes, specs, _find_edges(plan, first))


class Listing(dict[bool, str]):
    """The text of a program, by whether it is brief. Each is formatted when it is first read, or pickled."""

    def __init__(self, program: Program) -> None:
        # A listing shows only the values of literals, and must not keep a tracer alive.
        constants = {slot: x for slot, x in program.constants.items() if not isinstance(x, jax.core.Tracer)}
        self._program = dataclasses.replace(program, constants=dict.fromkeys(program.constants) | constants)

    def __missing__(self, brief: bool) -> str:
        return self.setdefault(brief, format(self._program, "brief" if brief else ""))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({brief: self[brief] for brief in (False, True)},)


class _GraphTemplate:
    """All of a graph but its arrays. It keeps nothing of the trace, so it can outlive it."""

    def __init__(self, plan: Plan, axes: dict[Slot, Any], specs: list[Any], edges: dict[str, Edges]) -> None:
        program = plan.program
        self.axes, self.specs, self.edges = axes, specs, edges
        self.names = [name for name in program.inspection.names if name in edges]
        self.sites, self.named = _index_sites_by_node(program), program.inspection.named
        self.offsets = dict(zip(program.sites, program.inspection.parameter_offsets, strict=True))
        self.listing = Listing(plan.scheduled)
        self.output = plan.traced.output, program.outputs

    def graph(self, arrays: dict[Slot, Any], weights: Any) -> Graph:
        def tensor(slot: Slot) -> Tensor:
            return Tensor(arrays[slot], self.axes[slot])

        def value(slot: Slot, when: Slot | None = None) -> Plated:
            return make_plated(tensor(slot) if when is None else apply_mask(tensor(when), tensor(slot)), weights)

        def node(name: str, kind: str, shown: Any, when: Slot | None, **fields: Any) -> tuple[str, GraphNode]:
            taken = None if when is None else value(when)
            return name, GraphNode(name, kind, shown, (None, True) in self.edges[name], **fields, when=taken)

        result = dict(
            node(n.name, n.kind, n.treedef.fill(value(s, n.when) for s in n.slots), n.when) for n in self.named
        )
        for name, site in self.sites.items():
            axes = {axis for slot in site.parameters for axis in self.axes[slot]}
            batched = site.distribution.fill(
                to_program_order(tensor(slot).broadcast(axes))[0] for slot in site.parameters
            )
            offsets = zip(batched._parameter_names(), self.offsets[site], strict=True)
            fields = {
                "distribution": batched,
                "estimator": site.build_estimator([value(s) if self.axes[s] else arrays[s] for s in site.settings]),
                "grad": {name: value(slot) for name, slot in offsets if slot is not None},
            }
            result.update([node(name, "sample", value(site.value, site.when), site.when, **fields)])
        nodes, rank = {name: result[name] for name in self.names}, {name: i for i, name in enumerate(self.names)}
        for name, child in nodes.items():
            for parent in sorted({p for p, _ in self.edges[name] if p is not None}, key=rank.__getitem__):
                child._parents[nodes[parent]] = nodes[parent]._children[child] = (parent, True) in self.edges[name]
        plates = {plate.name: plate for _, plate in sorted(build_plates(weights).items())}
        return Graph(nodes, plates, self.output[0].fill(map(value, self.output[1])), self.listing)


def _find_edges(plan: Plan, first: Any) -> dict[str, Edges]:
    """Each node's parents, found by following values until they meet a name."""
    program, traced = plan.program, plan.traced
    trained = [variable.value for variable in traced.reads if isinstance(variable, TrainVar)]
    roots = {id(x) for x in (*jax.tree.leaves(first, is_leaf=is_stateful), *trained)}
    facts: dict[Slot, Edges] = {
        slot: frozenset({(None, True)}) for slot, x in program.constants.items() if id(x) in roots and is_float(x)
    }

    def of(slots: Iterable[Slot]) -> Edges:
        return frozenset().union(*(facts.get(slot, ()) for slot in slots))

    def transfer(step: Step) -> Sequence[Edges]:
        if isinstance(step, Alias) and step.name is not None:
            return [(facts.get(slot, frozenset()) & {(None, True)}) | {(step.name, True)} for slot in step.inputs]
        result = of(get_sources(step) if step.inputs else ())
        cut = frozenset((name, False) for name, _ in result)
        differentiable = [passes_derivative(step, program.avals[slot]) for slot in step.outputs]
        return [result if passes else cut for passes in differentiable]

    propagate_facts(program.steps, facts, transfer)
    edges = {name: of(site.follows) for name, site in _index_sites_by_node(program).items()}
    edges.update((n.name, of([*n.follows, *([] if n.when is None else [n.when])])) for n in program.inspection.named)
    for step in program.steps:
        if isinstance(step, Alias) and not isinstance(step, SiteValue) and step.name is not None:
            edges[step.name] = edges.get(step.name, frozenset()) | of(step.inputs)
    return edges


def _index_sites_by_node(program: Program) -> dict[str, Site]:
    return {str(step.name): program.sites[step.site] for step in program.steps if isinstance(step, SiteValue)}
