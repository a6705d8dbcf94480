"""Makes costs of what a function returns, if it has no cost statement."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import cast

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_key, widen
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Treedef, partition
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import sort_topologically
from gradice.engine.ir.program import NamedValue, Program, Reduction, Returned, ReturnedArray
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import AlignedSplit, Join, Op
from gradice.lifting.credit.dimensions import MIXED, map_dimensions
from gradice.lifting.credit.rows import Alignment, choose_rows, split_site
from gradice.lifting.credit.terms import Decomposer, Summand
from gradice.lifting.dataflow import Dataflow, Editor

COST_NAME = "return"


def take_returned_cost(program: Program, output: Treedef, *, has_aux: bool, inspect: bool) -> tuple[Program, Treedef]:
    """The program with a cost for each returned array, and the structure of its other outputs.

    Until `expand_returned_costs`, such a cost may be an array. With `inspect`, all outputs stay, and only a
    scalar becomes a cost.
    """
    slots = output.fill(_OutputSlot(slot) for slot in program.outputs)
    if has_aux and not (isinstance(slots, tuple | list) and len(slots) == 2):
        raise ArgumentError("With has_aux=True, a function that has no gd.cost must return a pair: (cost, aux).")
    cost, aux = slots if has_aux else (slots, None)
    leaves, structure = jax.tree.flatten(cost)
    if inspect and not (
        isinstance(cost, _OutputSlot) and _is_real(program, cost) and not program.avals[cost.index].shape
    ):
        return program, output
    for leaf in leaves:
        if not (isinstance(leaf, _OutputSlot) and _is_real(program, leaf)):
            received = program.avals[leaf.index].dtype if isinstance(leaf, _OutputSlot) else type(leaf).__name__
            raise ArgumentError(
                "The function has no gd.cost, so what it returns is its cost, and must be real numbers, not "
                f"{received}. Return anything else as the second of a pair, with has_aux=True."
            )
    names = [COST_NAME + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(cost)]
    costs = tuple(Reduction(name, leaf.index, ()) for name, leaf in zip(names, leaves, strict=True))
    arrays = tuple(ReturnedArray(cost.name, program.avals[cost.value].shape) for cost in costs)
    inspection = dataclasses.replace(
        program.inspection, names=MappingProxyType({**program.inspection.names, **dict.fromkeys(names, "cost")})
    )
    program = dataclasses.replace(program, costs=costs, returned=Returned(structure, arrays), inspection=inspection)
    if inspect:
        return _name_returned_costs(program), output
    if not has_aux:
        return dataclasses.replace(program, outputs=()), partition(None)[1]
    outputs = tuple(leaf.index for leaf in jax.tree.leaves(aux) if isinstance(leaf, _OutputSlot))
    return dataclasses.replace(program, outputs=outputs), partition(
        jax.tree.map(lambda x: 0.0 if isinstance(x, _OutputSlot) else x, aux)
    )[1]


@dataclasses.dataclass(frozen=True)
class _OutputSlot:
    index: Slot


def _is_real(program: Program, leaf: _OutputSlot) -> bool:
    return not (is_key(aval := program.avals[leaf.index]) or jnp.iscomplexobj(aval))


def _name_returned_costs(program: Program) -> Program:
    """Adds the returned arrays to the values that `gd.trace` shows."""
    scalar = partition(0.0)[1]
    named = (NamedValue(cost.name, "cost", (cost.value,), scalar, follows=(cost.value,)) for cost in program.costs)
    return dataclasses.replace(
        program, inspection=dataclasses.replace(program.inspection, named=(*program.inspection.named, *named))
    )


def expand_returned_costs(program: Program) -> Program:
    """Replaces each returned array by scalar costs over axes: its steps, its rows, and its other entries."""
    return program if program.returned is None else _CostExpansion(program).run()


class _CostExpansion(Editor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        sites = [step for step in program.steps if isinstance(step, AbstractSite)]
        self._random = Dataflow(program).find_descendants(slot for site in sites for slot in site.outputs)
        self._get_row_axis = functools.cache(functools.partial(self._add_data_axis, "rows"))

    def run(self) -> Program:
        program, decomposer = self.program, Decomposer(self, self._random)
        assert program.returned is not None
        # Each term comes with the dimensions that have become its last axes, in order.
        terms = [
            (cost.name, *self._split_steps(term))
            for cost in program.costs
            for term in (
                [Summand(cost.value)] if self.avals[cost.value].shape else decomposer.decompose(Summand(cost.value))
            )
        ]
        rows = choose_rows(self, sort_topologically(self.steps), [term.array for _, term, _ in terms])
        for site, (dimension, _) in rows.items():
            split_site(self, site, dimension, self._get_row_axis(self.avals[site.outputs[0]].shape[dimension]))
        alignments = {site.index: alignment for site, (_, alignment) in rows.items()}
        arrays, costs = {array.name: array for array in program.returned.arrays}, []
        for name, term, dimensions in terms:
            term, dimensions = self._split_rows(term, dimensions, alignments)
            if arrays[name].shape:
                entries = self._add_data_axis("entries", math.prod(shape := self.avals[term.array].shape))
                arrays[name] = arrays[name]._replace(
                    axes=term.within, dimensions=dimensions, entries=entries, rest=shape
                )
                term = term._replace(
                    array=self.split(self.call(jnp.ravel, term.array), entries), within=(*term.within, entries)
                )
            value = self.call(functools.partial(_sum_term, term.coefficient), term.array, term.factors)
            costs.append(Reduction(name, value, term.within))
        return self.finish(costs=tuple(costs), returned=program.returned._replace(arrays=tuple(arrays.values())))

    def _add_data_axis(self, name: str, size: int) -> Axis:
        taken = {axis.name for axis in self.axes}
        return self.add_axis(
            next(x for i in range(len(taken) + 1) if (x := f"{name}_{i + 1}" if i else name) not in taken), "data", size
        )

    def _split(self, term: Summand, dimension: int, axis: Axis, *fields: object) -> Summand:
        moved = self.call(lambda x: jnp.moveaxis(x, dimension, 0), term.array)
        like = jax.core.ShapedArray(self.avals[moved].shape[1:], self.avals[moved].dtype)
        return term._replace(
            array=self.emit(AlignedSplit, [moved], [like], axis, *fields)[0], within=(*term.within, axis)
        )

    def _split_steps(self, term: Summand) -> tuple[Summand, tuple[int, ...]]:
        """If an array is computed step by step from the outputs of a scan, makes that dimension the scan's axis."""
        ops, frontier, pending = set[Op](), set[Slot](), [term.array]
        while pending:
            if isinstance(step := self.producers.get(slot := pending.pop()), Op) and step.when is None:
                pending += () if step in ops else step.inputs
                ops.add(step)
            else:
                frontier.add(slot)
        joins = [step for slot in sorted(frontier & self._random) if isinstance(step := self.producers[slot], Join)]
        for axis in dict.fromkeys(join.axis for join in joins if join.axis.kind == "time" and join.when is None):
            own = {join.outputs[0]: join.inputs[0] for join in joins if join.axis is axis}
            dimensions: dict[Slot, int | None] = dict.fromkeys(own, 0)
            for op in cast(list[Op], sort_topologically(sorted(ops, key=lambda op: op.outputs))):
                dimensions.update(
                    zip(op.outputs, map_dimensions(op.equation, list(map(dimensions.get, op.inputs))), strict=True)
                )
            if (dimension := dimensions.get(term.array)) is not None and dimension != MIXED and axis not in term.within:
                follows = tuple(own.get(slot, slot) for slot in sorted(frontier))
                return self._split(term, dimension, axis, frozenset(), follows), (dimension,)
        return term, ()

    def _split_rows(
        self, term: Summand, dimensions: tuple[int, ...], alignments: dict[int, Alignment]
    ) -> tuple[Summand, tuple[int, ...]]:
        """Makes a dimension along which an array is aligned with some sites their axis of rows."""
        aligned = {
            site: d for site, alignment in alignments.items() if (d := alignment.get(term.array)) not in (None, MIXED)
        }
        if not aligned:
            return term, dimensions
        dimension = max(aligned.values(), key=list(aligned.values()).count)
        axis = self._get_row_axis(self.avals[term.array].shape[dimension])
        sites = frozenset(site for site, own in aligned.items() if own == dimension)
        return self._split(term, dimension, axis, sites), (*dimensions, dimension)


def _sum_term(coefficient: float, array: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
    total = functools.reduce(jnp.multiply, map(widen, factors), widen(array).sum() if array.ndim else widen(array))
    return total if coefficient == 1 else coefficient * total
