"""The syntax tree of a random program.

Nodes are plain data, so a program's `repr` can be pasted into a test. Statements refer to values by name. The two
weights are named "a" and "b". An undefined name evaluates to `UNDEFINED`, so the shrinker may delete any statement.
A node's `idioms` select among equivalent ways to write it with JAX, and do not change the objective.
"""

import dataclasses
from dataclasses import dataclass

WEIGHTS = {"a": 0.3, "b": -0.2}
UNDEFINED = 0.5
PARAMETER_SCALE = 1.5  # multiplies the value of a site's `parameter`


class Scope(dict):
    """Maps the names that are in scope to their values."""

    def __missing__(self, name):
        return UNDEFINED


class Node:
    def __repr__(self):
        """Omits the fields that have their default values."""
        arguments = [
            repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


define_node = dataclass(repr=False)


@define_node
class Formula(Node):
    """cos(phase + Σ coefficient · input), in which all the inputs interact."""

    phase: float
    inputs: dict

    def __call__(self, xp, scope):
        return xp.cos(sum((coefficient * scope[name] for name, coefficient in self.inputs.items()), self.phase))


@define_node
class Site(Node):
    """A sample from one of `FAMILIES`, by one of `METHODS`. The baseline may use `baseline_plate` or `critic`."""

    name: str
    parameter: Formula
    family: str = "Bernoulli"
    method: str = "Score"
    baseline_plate: str | None = None
    critic: Formula | None = None
    idioms: tuple = ()


@define_node
class Assign(Node):
    name: str
    value: Formula


@define_node
class BlackBox(Node):
    """An assignment that `gd.blackbox` computes."""

    name: str
    value: Formula


@define_node
class Cost(Node):
    """A cost that is multiplied by `weight`, and masked where `condition` is not positive."""

    name: str
    value: Formula
    weight: Formula | None = None
    condition: Formula | None = None


@define_node
class Bound(Node):
    """The importance-weighted bound over the innermost plate."""

    name: str
    log_weight: Formula
    plate: str


@define_node
class BestOf(Node):
    """The minimum of two rows' values, times 1 + a, over the innermost plate."""

    name: str
    value: Formula
    plate: str


@define_node
class Reduce(Node):
    """The average of `source` over an enclosing plate, or the dot product of its gathered rows with `coefficients`."""

    name: str
    source: str
    plate: str
    coefficients: tuple | None = None


@define_node
class Plate(Node):
    """Binds `name` to each row of `data`. Only `result` remains in scope after it.

    `log_ratio` multiplies the weight of row i by exp(i · log_ratio / 2). The row at `masked_index` contains NaN.
    """

    name: str
    data: tuple
    body: list
    total: float | None = None
    weights: tuple | None = None
    log_ratio: Formula | None = None
    masked_index: int | None = None
    result: Reduce | None = None
    idioms: tuple = ()


@define_node
class Scan(Node):
    """Binds `name` to each entry of `xs`. `carries` maps a carry's name to its initial value and its update's name.

    After the scan the carries have their final values, and `name` is Σ xs · output. An episode ends at each step where
    `done` is positive. The carries are then reset, or with `single_episode`, the remaining steps are skipped.
    """

    name: str
    xs: tuple
    carries: dict
    body: list
    output: str | None = None
    discount: float = 1.0
    done: str | None = None
    single_episode: bool = False
    idioms: tuple = ()


@define_node
class Branch(Node):
    body: list
    output: str


@define_node
class Switch(Node):
    """Runs the branch whose index is the number of positive `predicates`, and binds `name` to its output."""

    name: str
    predicates: tuple
    branches: tuple
    idioms: tuple = ()


@define_node
class While(Node):
    """Runs `body` at most `max_steps` times: first if `predicate` is positive, and then while `condition` is.

    The site `condition` is sampled at the start of the body, or without a `predicate`, in the loop's condition
    function. `name` is the loop's state.
    """

    name: str
    init: Formula
    condition: Site
    body: list
    update: str
    predicate: str | None = None
    idioms: tuple = ()
    max_steps = 2


@define_node
class Marginalize(Node):
    """Replaces the costs of `body` with −log E[exp(−their sum)]. Nothing that it defines remains in scope."""

    name: str
    body: list
    num_particles: int | None = None


@define_node
class Program(Node):
    """With `record_offset`, the loss is the replay of a record that was made at the weights plus that offset.

    A `plain` program is written without gradice. Its sites name `SAMPLERS`, and their methods are ignored.
    """

    body: list
    record_offset: float | None = None
    plain: bool = False


def walk_nodes(node, ancestors=()):
    """Yields each node within `node`, with its ancestors, outermost first."""
    if isinstance(node, Node):
        yield node, ancestors
        node, ancestors = vars(node), (*ancestors, node)
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from walk_nodes(child, ancestors)


def find_nodes(root, node_type):
    return [node for node, _ in walk_nodes(root) if isinstance(node, node_type)]
