"""The exact objective of a random program, in NumPy, with Python loops over rows and steps.

The program runs on all joint outcomes at once. Each value is an array with one axis for each sample so far, the latest
first, followed by two axes for a grid of weights.
"""

import itertools
from collections import defaultdict
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tests.soak.families import FAMILIES, QUADRATURE
from tests.soak.grammar import (
    PARAMETER_SCALE,
    WEIGHTS,
    Assign,
    BestOf,
    BlackBox,
    Bound,
    Cost,
    Marginalize,
    Plate,
    Reduce,
    Scan,
    Scope,
    Site,
    Switch,
    While,
    find_nodes,
)
from tests.soak.samplers import SAMPLERS

OUTCOMES = {name: family.list_outcomes for name, family in (SAMPLERS | FAMILIES).items()}
REFINED_OUTCOMES = OUTCOMES | {name: partial(OUTCOMES[name], point_count=11) for name in QUADRATURE}


class Stencil(NamedTuple):
    """Central differences. Row n of `coefficients` gives the derivative of order n."""

    step: float
    coefficients: np.ndarray


THREE_POINTS = Stencil(1e-4, np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]]))
FIVE_POINTS = Stencil(1e-3, np.array([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12)


class Posterior(NamedTuple):
    """By site, the marginals `(sample_count, outcome_count)` and the joint mode `(sample_count,)` of one block."""

    marginals: dict
    mode: dict


@cache
def count_outcomes(family):
    return len(OUTCOMES[family](np.zeros(())))


def compute_exact_derivatives(program, stencil=THREE_POINTS, outcomes=OUTCOMES):
    """The objective's value, gradient and Hessian at `WEIGHTS`. The derivatives are finite differences in float64."""
    size = stencil.coefficients.shape[1]
    enumerator = _run_program(program, stencil.step * (np.arange(size) - size // 2), outcomes)
    objective = enumerator.sum_samples(enumerator.cost)
    rows = stencil.coefficients / stencil.step ** np.arange(3)[:, None]
    d = rows @ objective @ rows.T
    return d[0, 0], np.array([d[1, 0], d[0, 1]]), np.array([[d[2, 0], d[1, 1]], [d[1, 1], d[0, 2]]])


def compute_exact_posteriors(program):
    """A `Posterior` for each run of a `Marginalize` block, in order. The program must have no site outside them."""
    posteriors = []
    for block in _run_program(program, np.zeros(1), OUTCOMES).blocks:
        joint = block.probability * np.exp(-block.cost)
        joint = joint[..., 0, 0].T / joint.sum()  # axis i is now sample i
        mode = np.array(np.unravel_index(joint.argmax(), joint.shape))
        marginals = [np.moveaxis(joint, axis, 0).reshape(size, -1).sum(1) for axis, size in enumerate(joint.shape)]
        posteriors.append(
            Posterior(
                {name: np.stack([marginals[i] for i in indices]) for name, indices in block.sample_indices.items()},
                {name: mode[indices] for name, indices in block.sample_indices.items()},
            )
        )
    return posteriors


def has_converged_quadrature(program):
    """Whether more quadrature points would leave the integrals over the program's normal samples unchanged."""
    if not any(site.family in QUADRATURE for site in find_nodes(program, Site)):
        return True
    coarse, refined = (compute_exact_derivatives(program, outcomes=table) for table in (OUTCOMES, REFINED_OUTCOMES))
    return all(np.allclose(*pair, rtol=5e-5, atol=5e-5) for pair in zip(coarse, refined, strict=True))


def _run_program(program, offsets, outcomes):
    grid = np.meshgrid(*(weight + offsets for weight in WEIGHTS.values()), indexing="ij")
    enumerator = _Enumerator(outcomes, grid[0].shape, blocks=[])
    enumerator.run_body(program.body, {(): Scope(zip(WEIGHTS, grid, strict=True))}, {(): 1.0}, [])
    return enumerator


class _Enumerator:
    """A *row* is a tuple with an unmasked index of each enclosing plate.

    In the methods, `scopes` maps each row to its scope, and `row_weights` maps each row to the weight of its costs.
    `plates` has, for each enclosing plate, its name and its own factor of the row weights.
    """

    def __init__(self, outcomes, shape, blocks, in_block=False):
        self.outcomes, self.blocks, self.in_block = outcomes, blocks, in_block
        self.probability, self.cost, self.outer_rank = np.ones(shape), 0.0, len(shape)
        self.sample_indices = defaultdict(list)

    def create_child(self, in_block):
        """An enumerator for samples that are summed out, conditionally on the samples so far."""
        shape = (1,) * (self.probability.ndim - 2) + self.probability.shape[-2:]
        return _Enumerator(self.outcomes, shape, self.blocks, in_block)

    def sum_samples(self, value):
        """The expectation of `value` over this enumerator's own samples."""
        product = self.probability * value
        return product.sum(tuple(range(product.ndim - self.outer_rank)))

    def sample_site(self, site, scope, weight):
        outcomes = self.outcomes[site.family](PARAMETER_SCALE * site.parameter(np, scope))
        template = np.zeros((1,) * self.probability.ndim)
        value, p, *costs = (np.stack(np.broadcast_arrays(template, *x)[1:]) for x in zip(*outcomes, strict=True))
        self.sample_indices[site.name].append(self.probability.ndim - self.outer_rank)
        self.probability = self.probability * p
        self.cost = self.cost + weight * sum(costs)
        return value

    def run_body(self, body, scopes, row_weights, plates):
        for statement in body:
            match statement:
                case Site(name):
                    for row, scope in scopes.items():
                        scope[name] = self.sample_site(statement, scope, row_weights[row])
                case Assign(name, value) | BlackBox(name, value):
                    for scope in scopes.values():
                        scope[name] = value(np, scope)
                case Cost(_, value, weight, condition):
                    for row, scope in scopes.items():
                        factor = (weight(np, scope) if weight else 1) * (condition(np, scope) > 0 if condition else 1)
                        self.cost = self.cost + row_weights[row] * factor * value(np, scope)
                case Bound() | BestOf():
                    self.add_group_cost(statement, scopes, row_weights, plates[-1][1])
                case Reduce():
                    self.reduce_rows(statement, scopes, plates)
                case Plate():
                    self.run_plate(statement, scopes, row_weights, plates)
                case Scan():
                    self.run_scan(statement, scopes, row_weights, plates)
                case Switch():
                    self.run_switch(statement, scopes, row_weights, plates)
                case While():
                    self.run_while(statement, scopes, row_weights, plates)
                case Marginalize():
                    self.run_marginalize(statement, scopes, row_weights)
        return scopes

    def run_scaled(self, body, factors, scopes, row_weights, plates):
        """Runs `body` on copies of `scopes`. Where a factor is zero its costs vanish, and its samples sum out."""
        copies = {row: Scope(scope) for row, scope in scopes.items()}
        return self.run_body(body, copies, {row: weight * factors[row] for row, weight in row_weights.items()}, plates)

    def add_group_cost(self, statement, scopes, row_weights, plate_weights):
        for outer_row in {row[:-1] for row in row_weights}:
            group = [row for row in row_weights if row[:-1] == outer_row]
            if isinstance(statement, Bound):
                total = sum(plate_weights[row] * np.exp(statement.log_weight(np, scopes[row])) for row in group)
                cost = -np.log(total / sum(plate_weights[row] for row in group))
            else:
                values = [(1 + scopes[row]["a"]) * statement.value(np, scopes[row]) for row in group]
                minima = [np.minimum(*pair) for pair in itertools.combinations(values, 2)]
                cost = sum(minima) / len(minima)
            self.cost = self.cost + row_weights[group[0]] / plate_weights[group[0]] * cost

    def reduce_rows(self, reduction, scopes, plates):
        axis = [name for name, _ in plates].index(reduction.plate)
        for row, scope in scopes.items():
            group = [other for other in scopes if other[:axis] == row[:axis] and other[axis + 1 :] == row[axis + 1 :]]
            if reduction.coefficients is None:
                weights = [plates[axis][1][other[: axis + 1]] for other in group]
                coefficients = [weight / sum(weights) for weight in weights]
            else:
                coefficients = [reduction.coefficients[other[axis]] for other in group]
            terms = zip(coefficients, group, strict=True)
            scope[reduction.name] = sum(coefficient * scopes[other][reduction.source] for coefficient, other in terms)

    def run_plate(self, plate, scopes, row_weights, plates):
        indices = [index for index in range(len(plate.data)) if index != plate.masked_index]
        inner_scopes, plate_weights = {}, {}
        for row, index in itertools.product(scopes, indices):
            inner_scopes[*row, index] = Scope(scopes[row], **{plate.name: plate.data[index]})
            if plate.weights is None:
                plate_weights[*row, index] = (plate.total or 1) / len(indices)
            else:
                log_ratio = plate.log_ratio(np, scopes[row]) if plate.log_ratio else 0
                plate_weights[*row, index] = plate.weights[index] * np.exp(log_ratio * index / 2)
        inner_weights = {row: row_weights[row[:-1]] * weight for row, weight in plate_weights.items()}
        if not self.in_block and not find_nodes(plate, Reduce | Bound | BestOf):
            # The objective is linear in these rows, so the product of their outcomes need not be formed.
            for row, scope in inner_scopes.items():
                child = self.create_child(in_block=False)
                child.run_body(plate.body, {row: scope}, {row: inner_weights[row]}, [])
                self.cost = self.cost + child.sum_samples(child.cost)
            return
        body = [*plate.body, *filter(None, [plate.result])]
        self.run_body(body, inner_scopes, inner_weights, [*plates, (plate.name, plate_weights)])
        for row, scope in scopes.items() if plate.result else ():
            scope[plate.result.name] = inner_scopes[*row, indices[0]][plate.result.name]

    def run_scan(self, scan, scopes, row_weights, plates):
        initial = {row: {name: init(np, scopes[row]) for name, (init, _) in scan.carries.items()} for row in scopes}
        factors, outputs = dict.fromkeys(scopes, 1.0), dict.fromkeys(scopes, 0.0)
        for row, scope in scopes.items():
            scope.update(initial[row])
        for x in scan.xs:
            step_scopes = {row: Scope(scope, **{scan.name: x}) for row, scope in scopes.items()}
            for row, inner in self.run_scaled(scan.body, factors, step_scopes, row_weights, plates).items():
                active, done = factors[row] != 0, scan.done is not None and inner[scan.done] > 0
                outputs[row] = outputs[row] + active * x * inner[scan.output]
                factors[row] = np.where(done, 0.0 if scan.single_episode else 1.0, factors[row] * scan.discount)
                for name, (_, source) in scan.carries.items():
                    update = inner[source] if scan.single_episode else np.where(done, initial[row][name], inner[source])
                    scopes[row][name] = np.where(active, update, scopes[row][name])
        for row, scope in scopes.items() if scan.output else ():
            scope[scan.name] = outputs[row]

    def run_switch(self, switch, scopes, row_weights, plates):
        selected = {row: sum(1 * (scope[name] > 0) for name in switch.predicates) for row, scope in scopes.items()}
        for index, branch in enumerate(switch.branches):
            taken = {row: selected[row] == index for row in scopes}
            for row, inner in self.run_scaled(branch.body, taken, scopes, row_weights, plates).items():
                scopes[row][switch.name] = np.where(taken[row], inner[branch.output], scopes[row][switch.name])

    def run_while(self, loop, scopes, row_weights, plates):
        active = {row: scope[loop.predicate] > 0 if loop.predicate else True for row, scope in scopes.items()}
        for scope in scopes.values():
            scope[loop.name] = loop.init(np, scope)
        for _ in range(loop.max_steps):
            if not loop.predicate:
                active = {row: active[row] & (self.sample_site(loop.condition, scopes[row], 0) > 0) for row in scopes}
            body = [loop.condition] * bool(loop.predicate) + loop.body
            for row, inner in self.run_scaled(body, active, scopes, row_weights, plates).items():
                scopes[row][loop.name] = np.where(active[row], inner[loop.update], scopes[row][loop.name])
                active[row] = active[row] & (inner[loop.condition.name] > 0 if loop.predicate else True)

    def run_marginalize(self, block, scopes, row_weights):
        for row, scope in scopes.items():
            child = self.create_child(in_block=True)
            child.run_body(block.body, {(): Scope(scope)}, {(): 1.0}, [])
            self.cost = self.cost - row_weights[row] * np.log(child.sum_samples(np.exp(-child.cost)))
            self.blocks.append(child)
