"""Lowers `gd.observe` to a cost that counts where there is data, and a site that is drawn where there is none."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import expand_to_ndim
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program, Reduction
from gradice.engine.ir.steps import Alias
from gradice.engine.lower.blocks import Blocks
from gradice.language.observations import Observe


class Observations:
    """The observations of one program.

    In a `gd.marginalize` block, a missing value that nothing reads sums to 1. It needs no site, and may be continuous
    or have too many outcomes for one. Only the finished program shows what is read, so such a sample is at first a
    placeholder. If one turns out to be read, the program is lowered again with it among the `drawn`.

    Args:
        add_cost: Adds a cost to the program, under the name that was reserved last.
        drawn: Which observations in blocks get a site, by their position among all observations.
    """

    def __init__(self, blocks: Blocks, add_cost: Callable[[Reduction], None], drawn: Collection[int]) -> None:
        self.builder, self.blocks, self._add_cost, self._drawn = blocks.builder, blocks, add_cost, drawn
        self._placeholders: dict[Slot, int] = {}
        self._count = 0

    def lower(self, marker: Observe, inputs: list[Slot], results: list[Any]) -> list[Slot]:
        builder, name = self.builder, self.builder.qualify(marker.name)
        self._count += 1
        if marker.site is None:
            self._add_cost(Reduction(builder.reserve_name(name, "site"), inputs[0], tuple(builder.within)))
            return []
        if not marker.given:
            return [self._lower_missing(marker, name, inputs, results[0])]
        cost, value, where, *operands = inputs
        with builder.use_predicate(None), builder.use_label("missing"):
            missing = builder.call(_is_missing, where, builder.when)
        with builder.use_predicate(missing):
            draw = self._lower_missing(marker, name, operands, results[0])
        result = builder.call(
            lambda where, value, draw: jnp.where(expand_to_ndim(where, draw.ndim), value, draw), where, value, draw
        )
        if draw not in self._placeholders:
            self.blocks.replace_latent_value(result)
            builder.reserve_name(f"{name}/observed", "cost")  # its node in the graph, since the site has the plain name
        self._add_cost(
            Reduction(
                name, cost, tuple(builder.within), builder.call(jnp.any, where) if builder.avals[where].shape else where
            )
        )
        return [result]

    def _lower_missing(self, marker: Observe, name: str, inputs: list[Slot], like: Any) -> Slot:
        assert marker.site is not None
        if not self.blocks.inside or self._count in self._drawn:
            return self.blocks.lower_site(marker.site, name, inputs, [like])[0]
        self.builder.reserve_name(name, "site")
        (placeholder,) = self.builder.emit_like(
            Alias, [self.builder.call(lambda: jnp.zeros(like.shape, like.dtype))], None
        )
        self._placeholders[placeholder] = self._count
        return placeholder

    def find_read_placeholders(self, program: Program) -> set[int]:
        """The observations that have a placeholder that the program reads."""
        return {
            self._placeholders[slot] for step in program.steps for slot in step.outputs if slot in self._placeholders
        }


def _is_missing(where: jax.Array, enclosing: jax.Array | None) -> jax.Array:
    return ~where.all() if enclosing is None else ~where.all() & enclosing
