"""Shrinks a failing program, one small change at a time."""

import dataclasses

from tests.soak.enumeration import has_converged_quadrature
from tests.soak.families import EXTERNAL, PATHWISE
from tests.soak.grammar import Formula, Marginalize, Node, Plate, Scan, Site, Switch, While, walk_nodes

# Resetting `single_episode` while `done` depends on a sample would make a correct estimator biased, and
# resetting `plain` would select a writer that lacks the program's samplers.
PRESERVED_FIELDS = ("single_episode", "plain")


def shrink_program(program, is_failing):
    """A program that still `is_failing`, and that no single change simplifies."""
    skipped_count, changed = 0, False
    while True:
        # The changes that were just rejected are retried last.
        for candidate in list(_list_simplifications(program))[skipped_count:]:
            if _has_valid_plate_references(candidate) and has_converged_quadrature(candidate) and is_failing(candidate):
                program, changed = candidate, True
                break
            skipped_count += 1
        else:
            if not changed:
                return program
            skipped_count, changed = 0, False


def _has_valid_plate_references(program):
    """Whether each plate that a statement names encloses that statement."""
    return all(
        getattr(node, "plate", getattr(node, "baseline_plate", None))
        in (None, *(outer.name for outer in ancestors if isinstance(outer, Plate)))
        for node, ancestors in walk_nodes(program)
    )


def _list_simplifications(node):
    """Yields copies of `node` with one change each, the larger changes first."""
    match node:
        case list():
            for i, statement in enumerate(node):
                yield from (node[:i] + body + node[i + 1 :] for body in [[], *_get_bodies(statement)])
            for i, statement in enumerate(node):
                yield from ([*node[:i], simpler, *node[i + 1 :]] for simpler in _list_simplifications(statement))
        case tuple():
            for i, child in enumerate(node):
                yield from ((*node[:i], simpler, *node[i + 1 :]) for simpler in _list_simplifications(child))
        case dict():
            yield from ({key: value for key, value in node.items() if key != removed} for removed in node)
            for key, value in node.items():
                yield from (node | {key: simpler} for simpler in _list_simplifications(value))
        case Site():
            yield from _list_simpler_sites(node)
            yield from (dataclasses.replace(node, parameter=new) for new in _list_simplifications(node.parameter))
        case Formula():
            yield from (Formula(node.phase, inputs) for inputs in _list_simplifications(node.inputs))
        case Node():
            for field in dataclasses.fields(node):
                value = getattr(node, field.name)
                can_reset = field.default not in (dataclasses.MISSING, value) and field.name not in PRESERVED_FIELDS
                for replacement in [*[field.default] * can_reset, *_list_simplifications(value)]:
                    yield dataclasses.replace(node, **{field.name: replacement})


def _get_bodies(statement):
    """The lists of statements that could replace a compound statement."""
    match statement:
        case Plate() | Scan() | Marginalize():
            return [statement.body]
        case While():
            return [[statement.condition, *statement.body]]
        case Switch():
            return [branch.body for branch in statement.branches]
    return []


def _list_simpler_sites(site):
    simplest = Site(site.name, site.parameter)
    same_family = Site(site.name, site.parameter, site.family, "Pathwise" if site.family in PATHWISE else "Score")
    same_method = dataclasses.replace(site, family="external" if site.family in EXTERNAL else "Bernoulli")
    return [other for other in (simplest, same_family, same_method) if other != site]
