"""The graph that `gd.trace` returns."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax

from gradice.core.errors import ArgumentError
from gradice.core.text import escape_unprintable, format_html_table, format_with_suggestions
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.programs.plated import Plate, Plated

Order = Literal["depth", "breadth"]

_SHAPES = {"data": "invhouse", "sample": "ellipse", "cost": "box", "deterministic": "diamond"}


@dataclass(eq=False, repr=False)
class GraphNode:
    """A data plate's row, a site, a cost or a deterministic value.

    Attributes:
        name: Its name in the program.
        kind: `"data"`, `"sample"`, `"cost"` or `"deterministic"`.
        value: A `Plated`, or a pytree of them if the value is one.
        requires_grad: Whether a derivative of the first argument, or of a `TrainVar`, reaches its value or, for a
            site, its distribution.
        distribution: Of a site. Its batch has a leading axis for each plate that its parameters vary over.
        estimator: Of a site, with each array as a `Plated` if it varies over plates.
        grad: Of a site, the gradient estimate for each parameter, by name, such as `grad["logits"]`, as a `Plated`.
            It counts what passes through the site, and not other uses of the same parameters.
        when: Of a node in a branch or a `gd.while_loop`, a `Plated` of booleans that says where it ran. Elsewhere its
            value is zero. Where several branches use one name, the nodes are `"z"`, `"z#2"` and so on.
    """

    name: str
    kind: str
    value: Any
    requires_grad: bool
    distribution: Distribution | None = None
    estimator: Estimator | None = None
    grad: dict[str, Plated] | None = None
    when: Plated | None = None
    # Each neighbor, and whether a derivative passes along the edge.
    _parents: dict["GraphNode", bool] = field(default_factory=dict)
    _children: dict["GraphNode", bool] = field(default_factory=dict)

    @property
    def parents(self) -> tuple["GraphNode", ...]:
        """The nodes that it reads with no other node between. In a scan a node may be its own parent."""
        return tuple(self._parents)

    @property
    def children(self) -> tuple["GraphNode", ...]:
        """The nodes that have it as a parent."""
        return tuple(self._children)

    def walk_parents(
        self, *, order: Order = "depth", reverse: bool = False, repeat: bool = False, differentiable: bool = False
    ) -> Iterator["GraphNode"]:
        """Its ancestors.

        Args:
            order: `"depth"` or `"breadth"` first.
            reverse: Whether to give them in the opposite order.
            repeat: Whether to give a node once for each path to it, and not only once. No path goes around a scan.
            differentiable: Whether to follow only edges along which the value is a differentiable function of its
                parent's. For a site that means its distribution.
        """
        return self._walk(lambda node: node._parents, order, reverse, repeat, differentiable)

    def walk_children(
        self, *, order: Order = "depth", reverse: bool = False, repeat: bool = False, differentiable: bool = False
    ) -> Iterator["GraphNode"]:
        """Its descendants. The arguments are those of `walk_parents`."""
        return self._walk(lambda node: node._children, order, reverse, repeat, differentiable)

    def _walk(
        self, edges: Callable[["GraphNode"], dict], order: str, reverse: bool, repeat: bool, differentiable: bool
    ) -> Iterator["GraphNode"]:
        if order not in ("depth", "breadth"):
            raise ArgumentError(f'order must be "depth" or "breadth", not {order!r}.')

        def neighbors(node: GraphNode) -> list[GraphNode]:
            return [other for other, smooth in edges(node).items() if smooth or not differentiable]

        walk = _traverse(self, neighbors, order == "depth", repeat)
        return reversed(list(walk)) if reverse else walk

    def _plates(self) -> str:
        values = jax.tree.leaves(self.value, is_leaf=lambda x: isinstance(x, Plated))
        plates = [f"{plate.name}={plate.size}" for v in values if isinstance(v, Plated) for plate in v.plates]
        return ", ".join(dict.fromkeys(plates))

    def _summary(self) -> str:
        summary = self.kind if self.distribution is None else f"{self.distribution._name} by {self.estimator!r}"
        return summary if self.when is None else f"{summary}, in a branch"

    def _parent_names(self) -> str:
        return ", ".join(parent.name for parent in self.parents)

    def __repr__(self) -> str:
        plates, parents = self._plates(), self._parent_names()
        text = f"{self.name}: {self._summary()}" + f" [{plates}]" * bool(plates) + f" <- {parents}" * bool(parents)
        return escape_unprintable(text)


def _traverse(
    start: GraphNode, neighbors: Callable[[GraphNode], list[GraphNode]], depth_first: bool, repeat: bool
) -> Iterator[GraphNode]:
    """A walk without recursion. Each pending node comes with its path so far, as a linked list."""
    pending: deque[tuple[GraphNode, Any]] = deque([(start, None)])
    seen: set[GraphNode] = set()
    while pending:
        node, path = pending.pop() if depth_first else pending.popleft()
        if node in seen and (not repeat or _is_on_path(node, path)):
            continue
        seen.add(node)
        if path is not None:
            yield node
        result = [(other, (node, path)) for other in neighbors(node)]
        pending.extend(reversed(result) if depth_first else result)


def _is_on_path(node: GraphNode, path: Any) -> bool:
    while path is not None and path[0] is not node:
        path = path[1]
    return path is not None


class Graph(Mapping[str, GraphNode]):
    """A mapping from names to nodes, in the program's order.

    Attributes:
        plates: Each `Plate`, by name.
        output: What the program returned, with each array as a `Plated`.
    """

    def __init__(
        self, nodes: dict[str, GraphNode], plates: dict[str, Plate], output: Any, text: Mapping[bool, str]
    ) -> None:
        self._nodes, self.plates, self.output, self._text = nodes, plates, output, text

    def __getitem__(self, name: str) -> GraphNode:
        if name not in self._nodes:
            raise KeyError(f"The graph has no node {format_with_suggestions(str(name), self)}.")
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def costs(self) -> dict[str, GraphNode]:
        """The cost nodes, by name."""
        return {name: node for name, node in self.items() if node.kind == "cost"}

    def explain(self, *, brief: bool = False) -> str:
        """What the engine runs for this program, one step a line, with the plates that each value varies over.

        The manual's page on the architecture says how to read it.

        Args:
            brief: Whether to fold the steps that gradice added, such as those of an estimator's sample, into one line.
        """
        return self._text[bool(brief)]

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language. No derivative passes along a dashed edge."""
        number = {node: i for i, node in enumerate(self.values())}
        lines = []
        for node, i in number.items():
            label = "\\n".join(_escape(text) for text in (node.name, node._summary(), node._plates()) if text)
            lines.append(f'  n{i} [label="{label}", shape={_SHAPES[node.kind]}];')
            lines += [
                f"  n{number[p]} -> n{i}{'' if differentiable else ' [style=dashed]'};"
                for p, differentiable in node._parents.items()
            ]
        return "\n".join(["digraph {", *lines, "}"])

    def __repr__(self) -> str:
        return "\n  ".join(["Graph", *map(repr, self.values())])

    def _repr_html_(self) -> str:
        rows = ([n.name, n._summary(), n._plates(), n._parent_names()] for n in self.values())
        return format_html_table(["name", "node", "plates", "parents"], rows)


def _escape(text: str) -> str:
    return escape_unprintable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
