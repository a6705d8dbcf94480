"""Scores a continuous sample, so that no derivative passes through it to a discontinuity.

The monotone steps after the noise count as a part of the sample, as far as they leave its support in place. So
`exponential(key) / rate` is a sample of an exponential distribution, and `loc + scale * normal(key)` of a normal one.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float, widen
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op
from gradice.lifting.continuous.cuts import Link
from gradice.lifting.continuous.inverses import invert
from gradice.lifting.continuous.laws import LAWS
from gradice.lifting.continuous.noise import Noise
from gradice.lifting.dataflow import Dataflow
from gradice.lifting.layout import apply_layout, find_layout_path, follow_layout, is_permutation
from gradice.lifting.sites import ScoreOnly, SiteEditor

# The unary steps that a sample may absorb, for the ends of its support. Others may saturate, and lose the noise.
_UNARY = {"neg": np.negative, "exp": np.exp, "log": np.log, "log1p": np.log1p, "convert_element_type": np.positive}


class Transformed(ScoreOnly):
    """Noise of one of `LAWS` after the steps `keys` of `INVERSES`. All arrays have the shape of a sample.

    Args:
        parameters: Those of the law.
        operands: For each step, its other operands.
    """

    def __init__(self, law: str, keys: tuple[tuple[str, int], ...], parameters: list[Any], operands: list[list[Any]]):
        self.law, self.keys, self.parameters, self.operands = law, keys, parameters, operands

    def log_prob(self, value: Any) -> jax.Array:
        """By the change of variables. It is zero where the sample is constant, as a waiting time at a rate of 0 is."""

        def find_noise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_valid = jnp.ones(x.shape, bool)
            for key, operands in zip(reversed(self.keys), reversed(self.operands), strict=True):
                x, is_valid = invert(key, x, is_valid, *operands)
            return x, is_valid

        law = LAWS[self.law]
        noise, derivative, is_valid = jax.jvp(find_noise, (value,), (jnp.ones_like(value),), has_aux=True)
        is_valid &= (noise > law.low) & (noise < law.high)
        density = law.log_density(jnp.where(is_valid, noise, law.median), *self.parameters)
        return jnp.where(is_valid, density + jnp.log(jnp.abs(jnp.where(is_valid, derivative, 1))), 0)

    def _faults(self) -> dict[str, jax.Array]:
        scales = [operands[0] for (name, _), operands in zip(self.keys, self.operands, strict=True) if name == "mul"]
        return {"its scale is zero, where it has no density to score": (jnp.stack(scales) == 0).any()} if scales else {}

    def _like(self) -> jax.ShapeDtypeStruct:
        array = jax.tree.leaves([self.parameters, self.operands])[0]
        return jax.ShapeDtypeStruct(array.shape, array.dtype)


def find_absorbed_steps(dataflow: Dataflow, noise: Noise) -> list[Link] | None:
    """The steps from the noise to the sample that is to be scored, or `None` if it has no learned parameter."""
    links, slot, law = list[Link](), noise.slot, LAWS[noise.law]
    ends, count = np.array([law.low, law.high]), 0 if slot in dataflow.differentiable else None
    if noise.law == "gamma" and dataflow.producers[noise.call.inputs[0]].equation.params.get("log_space", True):  # type: ignore[attr-defined]
        return None
    while len(consumers := dataflow.get_consumers(slot)) == 1 and isinstance(op := consumers[0], Op):
        link = Link(op, slot, op.outputs[0])
        before, after = dataflow.avals[slot], dataflow.avals[link.result]
        if not is_permutation(op, dataflow.avals):
            is_own = before.shape == after.shape and dataflow.get_axes(link.result) == dataflow.get_axes(slot, op.when)
            if (
                not (link.is_invertible and is_float(after) and is_own)
                or (ends := _map_ends(dataflow, link, ends)) is None
            ):
                break
        links.append(link)
        slot, count = link.result, count if dataflow.differentiable.isdisjoint(link.others) else len(links)
    return None if count is None else links[:count]


def _map_ends(dataflow: Dataflow, link: Link, ends: np.ndarray) -> Any:
    """The ends of the support after a step, or `None` if they may move. Only 0, ±1 and ±∞ are followed exactly."""
    name, position = link.inverse_key
    with np.errstate(all="ignore"):
        if not link.others:
            return _UNARY[name](ends) if name in _UNARY else None
        if (other := dataflow.get_literal(link.others[0])) is not None:
            operands = (ends, other) if position == 0 else (other, ends)
            return {"mul": np.multiply, "div": np.divide, "sub": np.subtract}.get(name, np.add)(*operands)
    fixed = (0.0, math.inf) if name in ("mul", "div") else (math.inf,)
    return ends if all(abs(end) in fixed for end in ends) else None


def score_sample(editor: SiteEditor, noise: Noise, links: Sequence[Link]) -> None:
    """Adds the site for the result of `links`."""
    dataflow, slot = editor.dataflow, links[-1].result if links else noise.slot
    inverted = [link for link in links if link.is_invertible]
    parameters: Collection[Slot] = noise.call.operands[1:] if noise.law == "gamma" else ()
    paths: list[Any] = [find_layout_path(dataflow, x, noise.call.inputs[0], "random_gamma") for x in parameters]

    def make_distribution(*arrays: jax.Array) -> Transformed:
        supply = map(widen, arrays)
        aligned = [[follow_layout(path, next(supply)) for path in paths]]
        for link in links:
            shape = editor.avals[link.result].shape
            aligned = jax.tree.map(functools.partial(apply_layout, cast(Op, link.step), shape=shape), aligned)
            aligned += [[jnp.broadcast_to(next(supply), shape) for _ in link.others]] if link.is_invertible else []
        return Transformed(noise.law, tuple(link.inverse_key for link in inverted), aligned[0], aligned[1:])

    last = links[-1].step if links else noise.call
    with editor.use_context_of(last):
        operands = [*parameters, *(other for link in inverted for other in link.others)]
        sample = editor.call(widen, editor.detach(slot))
        value = editor.add_site(
            noise.call, sample, make_distribution, operands, dataflow.get_axes(slot, editor.when), noise.slot
        )
        editor.fill([slot], [editor.call(lambda x: x.astype(editor.avals[slot].dtype), value)])
