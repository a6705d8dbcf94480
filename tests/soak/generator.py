"""Generates a random program from a seed: first its statements, and then an allowed estimator for each site."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from tests.soak.enumeration import count_outcomes, has_converged_quadrature
from tests.soak.families import PATHWISE
from tests.soak.grammar import (
    WEIGHTS,
    Assign,
    BestOf,
    BlackBox,
    Bound,
    Branch,
    Cost,
    Formula,
    Marginalize,
    Plate,
    Program,
    Reduce,
    Scan,
    Site,
    Switch,
    While,
    find_nodes,
    walk_nodes,
)
from tests.soak.plain_writer import list_idiom_options
from tests.soak.profiles import PROFILES
from tests.soak.rules import Rules

CONDITION_FAMILIES = ("Bernoulli", "OneHot", "sign", "external", "uniform < p", "binomial", "Gumbel-max")
LAX_PROGRAM_PROBABILITY, LAX_NODE_PROBABILITY = 0.5, 0.8


def generate_program(seed, profile="default", jax_control_flow=False):
    """With `jax_control_flow` the program is the same, but may have JAX's control flow around its statements."""
    rng = np.random.default_rng(seed)
    candidates = (_Generator(rng, PROFILES[profile]).create_program() for _ in itertools.count())
    program = next(filter(has_converged_quadrature, candidates))
    _replace_dependent_best_of(program)
    if jax_control_flow and not program.plain and rng.random() < LAX_PROGRAM_PROBABILITY:
        for node in find_nodes(program, Scan | Switch | While):
            if _has_lax_equivalent(node, program) and rng.random() < LAX_NODE_PROBABILITY:
                node.idioms = ("lax",)
    return program


def _replace_dependent_best_of(program):
    """`gd.best_of` rejects rows that may depend on each other, as through a reduction in a scan's earlier step."""
    for scan in find_nodes(program, Scan):
        for node in find_nodes([scan], Scan | Plate) if find_nodes([scan], Reduce) else ():
            node.body[:] = [Bound(x.name, x.value, x.plate) if isinstance(x, BestOf) else x for x in node.body]


def _has_lax_equivalent(node, program):
    match node:
        case Scan():
            return node.discount == 1 and node.done is None
        case While():
            # Only `gd.expectation` takes `max_steps`, and without a predicate the condition holds a statement.
            return program.record_offset is None and node.predicate is not None
    return True


@dataclass(frozen=True)
class _Context:
    plates: tuple = ()  # the plates that may be reduced here: those that were opened inside the innermost branch
    multiplicity: int = 1  # the number of samples of a site here


class _Generator:
    """The methods that create statements append the names that those define to `visible`."""

    def __init__(self, rng, profile):
        self.rng, self.profile, self.counter = rng, profile, itertools.count()
        self.outcome_count = 1
        self.remaining_sites = self.choose_weighted(profile.site_counts)
        self.remaining_compounds = self.choose_weighted(profile.compound_counts)
        self.discrete = set()  # the names that have no derivative, which a predicate or a black box may read

    def create_program(self):
        if self.profile.chain:
            return Program([self.create_chain()])
        visible = []
        body = self.create_body(visible, _Context())
        while self.remaining_sites > 0 and self.has_capacity(min(map(count_outcomes, self.profile.families)), 1):
            body += self.create_body(visible, _Context())
        if not isinstance(body[-1], Cost):
            body.append(Cost(self.create_name("cost"), self.create_formula(visible, latest_probability=1)))
        program = Program(body, self.choose_weighted(self.profile.record_offsets), self.profile.plain)
        if program.plain:
            self.assign_idioms(program)
        else:
            self.assign_methods(program)
        return program

    def assign_idioms(self, program):
        for site in find_nodes(program, Site):
            site.critic = None
        for node, _ in walk_nodes(program):
            if choices := list_idiom_options(node):
                node.idioms = tuple(filter(None, map(self.choose_uniform, choices)))

    def assign_methods(self, program):
        rules, frequencies = Rules(program), self.profile.methods
        for site in find_nodes(program, Site):
            if not (allowed := rules.list_allowed_methods(site, frequencies)):
                site.family = "external"  # the other external families are not allowed everywhere
                allowed = rules.list_allowed_methods(site, frequencies)
            site.method = self.choose_weighted({name: frequencies[name] for name in allowed})
            if site.method == "LeaveOneOut":
                site.baseline_plate = self.choose_uniform(rules.get_enclosing_plates(site))
            site.critic = site.critic if site.method in ("Learned", "GAE") else None

    def sample_boolean(self, probability):
        return self.rng.random() < probability

    def choose_uniform(self, options):
        return options[self.rng.choice(len(options))]

    def choose_weighted(self, frequencies):
        probabilities = np.divide([*frequencies.values()], sum(frequencies.values()))
        return [*frequencies][self.rng.choice(len(frequencies), p=probabilities)]

    def sample_signed(self, low, high):
        return round(self.rng.uniform(low, high), 2) * self.choose_uniform([-1, 1])

    def sample_vector(self, size):
        return tuple(self.sample_signed(0.3, 1) for _ in range(size))

    def sample_size(self, context):
        return 3 if self.has_capacity(3, 3 * context.multiplicity) and self.sample_boolean(0.5) else 2

    def create_name(self, prefix):
        return f"{prefix}{next(self.counter)}"

    def has_capacity(self, outcome_count, multiplicity):
        return self.outcome_count * outcome_count**multiplicity <= self.profile.max_outcome_count

    def filter_discrete(self, visible):
        return [name for name in visible if name in self.discrete]

    def create_formula(self, visible, *, latest_probability=0.7, weight_probability=0.5):
        """The probabilities are those of reading the last name in `visible`, and of reading a weight."""
        inputs = [name for name in visible[:-1] if self.sample_boolean(min(0.6, 1.5 / len(visible)))]
        inputs += visible[-1:] if self.sample_boolean(latest_probability) else []
        inputs += [self.choose_uniform([*WEIGHTS])] if self.sample_boolean(weight_probability) else []
        return self.create_formula_of(inputs)

    def create_formula_of(self, inputs):
        return Formula(round(self.rng.uniform(0, 6), 2), {name: self.sample_signed(1, 2) for name in inputs})

    def create_discrete_formula(self, visible):
        """A formula that has no derivative with respect to the weights."""
        return self.create_formula(self.filter_discrete(visible), latest_probability=1, weight_probability=0)

    def create_body(self, visible, context, *, cost_probability=0.7):
        body = []
        if self.remaining_sites > 1 and self.sample_boolean(0.5):
            body += self.create_site(visible, context)
        if (
            self.remaining_compounds > 0
            and self.has_capacity(2, 3 * context.multiplicity)
            and self.sample_boolean(0.85)
        ):
            self.remaining_compounds -= 1
            frequencies = {self.create_plate: 4, self.create_scan: 3, self.create_switch: 2, self.create_while: 1.3}
            body += self.choose_weighted(frequencies)(visible, context)
        elif self.remaining_sites > 0 or self.sample_boolean(0.25):
            body += self.create_site(visible, context)
        if self.filter_discrete(visible) and self.sample_boolean(0.1):
            body.append(BlackBox(self.create_name("box"), self.create_discrete_formula(visible)))
            visible.append(body[-1].name)
            self.discrete.add(body[-1].name)
        if context.plates and self.sample_boolean(0.2):
            index = self.rng.integers(len(context.plates))
            # A plate cannot be reduced while the weights of an inner plate vary over its rows.
            if not any(inner.log_ratio for inner in context.plates[index + 1 :]):
                body.append(self.create_reduction(visible, context.plates[index]))
                visible.append(body[-1].name)
        return body + ([self.create_cost(visible, context)] if self.sample_boolean(cost_probability) else [])

    def create_site(self, visible, context, is_eligible=lambda family: True):
        """A list of one site, or an empty list if any site would exceed `max_outcome_count`."""
        frequencies = {
            family: frequency
            for family, frequency in self.profile.families.items()
            if is_eligible(family) and self.has_capacity(count_outcomes(family), context.multiplicity)
        }
        if not frequencies:
            return []
        family, name = self.choose_weighted(frequencies), self.create_name("z")
        parameter = self.create_formula(visible, weight_probability=0.9)
        site = Site(name, parameter, family, critic=self.create_formula(visible))
        self.remaining_sites -= 1
        self.outcome_count *= count_outcomes(family) ** context.multiplicity
        self.discrete.update([] if family in PATHWISE else [name])
        visible.append(name)
        return [site]

    def create_cost(self, visible, context):
        if context.plates and self.sample_boolean(0.3):
            plate = context.plates[-1]
            if plate.weights is None and plate.masked_index is None and self.sample_boolean(0.7):
                return BestOf(self.create_name("best"), self.create_discrete_formula(visible), plate.name)
            return Bound(self.create_name("bound"), self.create_formula(visible, latest_probability=1), plate.name)
        weight = self.create_formula(visible, latest_probability=0) if self.sample_boolean(0.15) else None
        return Cost(self.create_name("cost"), self.create_formula(visible, latest_probability=1), weight)

    def create_reduction(self, visible, plate):
        coefficients = self.sample_vector(len(plate.data)) if self.sample_boolean(0.5) else None
        return Reduce(self.create_name("reduced"), visible[-1], plate.name, coefficients)

    def create_plate(self, visible, context):
        size = self.sample_size(context)
        plate = Plate(self.create_name("rows"), self.sample_vector(size), [])
        if self.sample_boolean(0.25):
            plate.total = 2.5
        elif self.sample_boolean(0.35):
            plate.weights = tuple(map(abs, self.sample_vector(size)))
            plate.log_ratio = self.create_formula(visible) if self.sample_boolean(0.5) else None
        if size == 3 and self.sample_boolean(0.4):
            plate.masked_index = self.choose_uniform(range(size))
        self.discrete.add(plate.name)
        inner, has_result = [*visible, plate.name], self.sample_boolean(0.35)
        inner_context = _Context((*context.plates, plate), context.multiplicity * size)
        plate.body = self.create_body(inner, inner_context, cost_probability=0.5 if has_result else 1)
        if has_result:
            plate.result = self.create_reduction(inner, plate)
            visible.append(plate.result.name)
        return [plate]

    def create_scan(self, visible, context):
        xs = self.sample_vector(self.sample_size(context))
        scan = Scan(self.create_name("time"), xs, {}, [], discount=self.choose_uniform([1.0, 0.7]))
        has_episodes = self.profile.episodes and self.sample_boolean(0.3)
        is_discrete, carry = self.sample_boolean(0.4), self.create_name("carry")
        inits = {carry: self.create_discrete_formula(visible) if is_discrete else self.create_formula(visible)}
        inits |= {self.create_name("carry"): self.create_formula(visible)} if self.sample_boolean(0.25) else {}
        self.discrete.update([scan.name, carry] if is_discrete else [scan.name])
        inner = [*visible, scan.name, *inits]
        inner_context = _Context(() if has_episodes else context.plates, context.multiplicity * len(xs))
        scan.body = self.create_body(inner, inner_context)
        # A second carry is the first, delayed by one step.
        sources = self.filter_discrete(inner)[-1] if is_discrete else inner[-1], carry
        scan.carries = {name: (init, source) for (name, init), source in zip(inits.items(), sources, strict=False)}
        if has_episodes:
            # A sample that ends an episode shifts the later episodes, for which `gd.end_episode` gives it no credit.
            # So either `done` is independent of the scan's samples, or there is no later episode.
            scan.single_episode = self.sample_boolean(0.5)
            scan.done = self.filter_discrete(inner)[-1] if scan.single_episode else scan.name
        visible += reversed(inits)
        self.discrete.remove(scan.name)
        if self.sample_boolean(0.3):
            scan.output = inner[-1]
            visible.append(scan.name)
        return [scan]

    def create_predicates(self, visible, context, count):
        """A list of the sites to sample first, and at most `count` names for a predicate to test."""
        needs_site = not self.filter_discrete(visible) or (self.remaining_sites > 1 and self.sample_boolean(0.4))
        sites = self.create_site(visible, context, lambda family: family not in PATHWISE) if needs_site else []
        return sites, tuple(self.filter_discrete(visible)[-count:])

    def create_switch(self, visible, context):
        sites, predicates = self.create_predicates(visible, context, self.choose_uniform([1, 2]))
        branches = []
        for _ in range(len(predicates) + 1):
            inner = list(visible)
            body = self.create_body(inner, replace(context, plates=()), cost_probability=0.4)
            branches.append(Branch(body, inner[-1]))
        visible.append(self.create_name("selected"))
        return [*sites, Switch(visible[-1], predicates, tuple(self.choose_uniform([branches, branches[::-1]])))]

    def create_while(self, visible, context):
        has_predicate = visible and self.sample_boolean(0.6)
        sites, (predicate,) = self.create_predicates(visible, context, 1) if has_predicate else ([], [None])
        name, init = self.create_name("state"), self.create_formula(visible)
        inner, inner_context = [*visible, name], _Context((), context.multiplicity * While.max_steps)
        condition_visible = inner if predicate else list(inner)
        conditions = self.create_site(condition_visible, inner_context, lambda family: family in CONDITION_FAMILIES)
        if not conditions:
            return sites
        body = self.create_body(inner, inner_context)
        visible.append(name)
        return [*sites, While(name, init, conditions[0], body, inner[-1], predicate)]

    def create_chain(self):
        """A plate of Markov chains. Each formula reads a fixed set of names, so that enumeration stays tractable."""

        def create_site(name, *inputs, family="binary Categorical"):
            return Site(name, self.create_formula_of([*inputs, *WEIGHTS]), family, "Enumerate")

        def create_cost(name, *inputs, condition=None):
            return Cost(name, self.create_formula_of([*inputs, *WEIGHTS]), condition=condition)

        has_start, shares_start, has_driven_carry, has_carry_cost, has_transition_cost = self.rng.random(5) < 0.5
        second = self.choose_uniform([None, "state", "parent", "child"])  # the role of a second site in each step
        successor = self.choose_uniform([None, "cost", "site", "scan"])  # the statement that reads the final carry
        start, seconds = ["start"] * int(has_start), ["second"] * bool(second)
        carries = {"carry": (self.create_formula_of(start), "driven" if has_driven_carry else "z")}
        carries |= {"second_carry": (self.create_formula_of([]), "second")} if second == "state" else {}

        parents = [*carries, *seconds * (second == "parent"), *start * int(shares_start)]
        step = [create_site("second", "carry")] if second == "parent" else []
        step += [create_site("z", *parents, family="binary Categorical" if second else "Categorical")]
        step += [create_site("second", "z", *[*carries][1:])] if second in ("state", "child") else []
        # With the data below, this condition masks the last step of the second row only, as padding would.
        is_unpadded = Formula(0.0, {"rows": 1.0, "time": 1.0})
        step += [create_cost("emission", "z", *seconds, "time", "rows", condition=is_unpadded)]
        step += [create_cost("entry", "carry", "time")] if has_carry_cost else []
        step += [create_cost("transition", "carry", "z", *seconds)] if has_transition_cost else []
        step += [Assign("driven", self.create_formula_of(["z", "time", "rows", "a"]))] if has_driven_carry else []

        body = [create_site("start")] if has_start else []
        body += [Scan("time", (-0.6, 0.3, 0.9), carries, step, discount=self.choose_uniform([1.0, 0.7]))]
        final_inputs = [*carries, *start]
        if successor == "site":
            body += [create_site("end", "carry")]
            final_inputs += ["end"]
        if successor == "scan":
            tail_carries = {"tail": (self.create_formula_of(["carry"]), "next")}
            body += [Scan("tail_time", self.sample_vector(2), tail_carries, [create_site("next", "tail", "tail_time")])]
            final_inputs = ["tail", *final_inputs[1:]]
        body += [create_cost("final", *final_inputs)] if successor else []
        return Plate("rows", (-0.4, 0.9), [Marginalize("block", body)] if self.profile.marginalize else body)
