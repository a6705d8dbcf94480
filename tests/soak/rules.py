"""The estimators that the manual allows at each site of a random program, so that gradice rejects few programs."""

from collections import defaultdict

from tests.soak.families import EXTERNAL, PATHWISE
from tests.soak.grammar import (
    Assign,
    BestOf,
    BlackBox,
    Bound,
    Cost,
    Formula,
    Plate,
    Reduce,
    Scan,
    Site,
    Switch,
    While,
    find_nodes,
    walk_nodes,
)
from tests.soak.methods import FLIP_METHODS, METHODS, create_estimator


class Rules:
    def __init__(self, program):
        self.program = program
        self.ancestors = {node.name: ancestors for node, ancestors in walk_nodes(program) if hasattr(node, "name")}
        self.direct_dependents = defaultdict(set)
        for node, ancestors in walk_nodes(program):
            for name, sources in _list_dependencies(node):
                for source in (*sources, *(name for outer in ancestors for name in _get_control_inputs(outer))):
                    self.direct_dependents[source].add(name)

    def find_dependents(self, name):
        """The names that depend on `name`, directly or transitively."""
        dependents, pending = set(), [name]
        while pending:
            pending += (unvisited := self.direct_dependents[pending.pop()] - dependents)
            dependents |= unvisited
        return dependents

    def get_enclosing_plates(self, site):
        return [node.name for node in self.ancestors[site.name] if isinstance(node, Plate)]

    def is_reduced(self, site):
        """Whether a reduction over one of the site's plates depends on the site."""
        dependents, plates = self.find_dependents(site.name), self.get_enclosing_plates(site)
        reductions = find_nodes(self.program, Reduce | Bound | BestOf)
        return any(reduction.name in dependents and reduction.plate in plates for reduction in reductions)

    def list_allowed_methods(self, site, candidates):
        if site.family == "external, on-policy" and self.program.record_offset is not None:
            return []  # the external sample would change with the weights
        if site.family in ("external, untracked", "external, on-policy") and self.is_reduced(site):
            return []  # the rows of logged data must be independent
        return [name for name in candidates if site.family in METHODS[name].families and self.is_allowed(site, name)]

    def is_allowed(self, site, method):
        program, dependents = self.program, self.find_dependents(site.name)
        estimator = create_estimator(Site(site.name, site.parameter, site.family, method))
        loops = [node for node in self.ancestors[site.name] if isinstance(node, Scan | While)]
        sites, is_replay = find_nodes(program, Site), program.record_offset is not None
        if self.is_reduced(site) and not estimator.mixable:
            return False
        if is_replay and not (estimator.scores_plainly or method.startswith(("Pathwise", "Enumerate"))):
            return False
        if estimator.plate is None and loops:
            return method == "Enumerate" and all(_is_markov(site, loop, dependents) for loop in loops)
        if method in FLIP_METHODS:
            has_episodes = any(scan.done for scan in find_nodes(program, Scan))
            return not has_episodes and not any(other.family in EXTERNAL for other in sites)
        match method:
            case "LeaveOneOut":
                return bool(self.get_enclosing_plates(site))
            case "MovingAverage":  # a record would update it, which the check's jax.vmap forbids
                return not is_replay
            case "GAE":
                return bool(loops)
            case "PPO":
                return not program.record_offset
            case "REBAR":  # the costs must be differentiable in its relaxed samples
                opaque = [name for node in find_nodes(program, BlackBox | BestOf) for name in node.value.inputs]
                opaque += [name for node, _ in walk_nodes(program) for name in _get_predicates(node)]
                return not ({site.name} | dependents - {other.name for other in sites}).intersection(opaque)
            case "DReG":
                weight_inputs = [name for plate in find_nodes(program, Plate) for name in _get_control_inputs(plate)]
                scored = [other.name for other in sites if other.family not in PATHWISE]
                return not ({site.name} | dependents).intersection(scored + weight_inputs)
        return True


def _is_markov(site, loop, dependents):
    """Whether each carry of `loop` is either the site's latest sample or independent of the site."""
    if isinstance(loop, While) or loop.done or loop.output in dependents | {site.name}:
        return False
    return all(source == site.name or name not in dependents for name, (_, source) in loop.carries.items())


def _get_predicates(node):
    match node:
        case Switch():
            return node.predicates
        case While():
            return node.predicate, node.condition.name
        case Scan():
            return (node.done,)
    return ()


def _get_control_inputs(node):
    """The names that determine whether the statements inside `node` run, and with what weight."""
    return node.log_ratio.inputs if isinstance(node, Plate) and node.log_ratio else _get_predicates(node)


def _list_dependencies(node):
    """Yields each name that `node` defines, with the names that it reads."""
    match node:
        case Site() | Assign() | BlackBox() | Cost() | Bound() | BestOf():
            yield node.name, [name for formula in find_nodes(node, Formula) for name in formula.inputs]
        case Reduce():
            yield node.name, [node.source]
        case Scan():
            yield from ((name, [*init.inputs, source, node.done]) for name, (init, source) in node.carries.items())
            yield node.name, [node.output] if node.output else []
        case Switch():
            yield node.name, [*node.predicates, *(branch.output for branch in node.branches)]
        case While():
            yield node.name, [*node.init.inputs, node.update, *_get_predicates(node)]
