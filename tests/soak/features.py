"""Names the features of a program, so that a test can assert what its seeds cover."""

from tests.soak.grammar import (
    Assign,
    BestOf,
    Bound,
    Cost,
    Marginalize,
    Plate,
    Reduce,
    Scan,
    Site,
    Switch,
    While,
    find_nodes,
    walk_nodes,
)
from tests.soak.rules import Rules

CONTAINER_LABELS = {Plate: "plate", Scan: "scan", Switch: "branch", While: "branch", Marginalize: "block"}


def list_features(program):
    """The set of features. A statement counts only if it lies on a dependency path from a site to a cost."""
    rules, sites = Rules(program), find_nodes(program, Site)
    cost_names = {cost.name for cost in find_nodes(program, Cost | Bound | BestOf)}
    random_names = {name for site in sites for name in (site.name, *rules.find_dependents(site.name))}
    relevant = {name for name in random_names if ({name} | rules.find_dependents(name)) & cost_names}
    features = set()
    for node, ancestors in walk_nodes(program):
        if not any(getattr(inner, "name", None) in relevant for inner, _ in walk_nodes(node)):
            continue
        containers = {CONTAINER_LABELS[type(outer)] for outer in ancestors if type(outer) in CONTAINER_LABELS}
        labels = [label for label, is_present in _describe_node(node, containers, rules, relevant) if is_present]
        labels += [f"{type(node).__name__} with {idiom}" for idiom in getattr(node, "idioms", ())]
        features.update(labels, (f"{label} in a {container}" for label in labels for container in containers))
    return features


def _describe_node(node, containers, rules, relevant):
    """Yields (label, whether `node` has that feature)."""
    match node:
        case Site():
            yield from ((label, True) for label in ("site", node.method, node.family))
            yield f"{node.method} on {node.family}", True
            yield "global site", "plate" not in containers
        case Cost():
            yield "cost weight", node.weight
            yield "masked cost", node.condition
        case Bound():
            yield "iwae", True
        case Reduce():
            yield "reduction", True
            yield "gather" if node.coefficients else "average", True
        case Plate():
            yield "plate", True
            yield "mean", node.total is None and node.weights is None and node.masked_index is None
            yield from ((name, getattr(node, name)) for name in ("total", "weights", "log_ratio"))
            yield "mask", node.masked_index is not None
        case Scan():
            inner_names = {inner.name for inner, _ in walk_nodes(node) if hasattr(inner, "name")} | {*node.carries}
            carries = relevant.intersection(node.carries)
            readers = {name for carry in carries for name in rules.direct_dependents[carry]}
            sources = [source for _, source in node.carries.values()]
            yield "scan", True
            yield "discount", node.discount != 1
            yield "two carries", len(carries) == 2
            yield "delayed cost", any(cost.name in readers for cost in find_nodes(node, Cost))
            yield "final carry", (readers - inner_names) & relevant
            yield "stacked outputs", node.output and node.name in relevant
            yield "driven carry", any(inner.name in sources for inner in find_nodes(node, Assign))
        case Switch():
            yield "switch" if node.predicates[1:] else "cond", True
        case While():
            yield "while", True
            yield "sampling condition", node.predicate is None
        case Marginalize():
            yield "marginalize", True


def list_chain_features(program):
    """The features of a chain: each statement's name, and "x reads y" for each of its inputs."""
    edges = [(name, source) for source, names in Rules(program).direct_dependents.items() for name in names]
    features = list_features(program) | {name for name, _ in edges} | {f"{x} reads {y}" for x, y in edges}
    return features | ({"constant start"} if "start" not in features else set())
