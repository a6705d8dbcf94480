"""The argmax of logits plus Gumbel noise is a `Categorical` site, and their `top_k` a `Ranking`."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.distributions.base import Distribution
from gradice.distributions.categorical import Categorical
from gradice.distributions.structured.ranking import Ranking
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op
from gradice.lifting.continuous.noise import Noise, find_noises
from gradice.lifting.dataflow import Dataflow
from gradice.lifting.layout import follow_layout, is_permutation
from gradice.lifting.samplers import replace_by_site
from gradice.lifting.sites import SiteEditor


def lift_gumbel_maxima(editor: SiteEditor, relevant: Collection[Slot]) -> None:
    dataflow = editor.dataflow
    for noise in find_noises(dataflow).values():
        if noise.law == "gumbel" and (ops := _match(dataflow, noise)) is not None:
            (logits,) = set(ops[0].inputs) - {noise.slot}
            if ops[-1].outputs[-1] in relevant and logits in dataflow.differentiable:
                _lift(editor, noise, logits, ops)


def _match(dataflow: Dataflow, noise: Noise) -> list[Op] | None:
    """The addition, any reshapes, and the maximum, if nothing else reads the noise or their values."""
    ops, slot = list[Op](), noise.slot
    while len(consumers := dataflow.get_consumers(slot)) == 1 and isinstance(op := consumers[0], Op):
        ops.append(op)
        if len(ops) > 1 and op.name in ("argmax", "top_k"):
            return None if op.name == "top_k" and dataflow.get_consumers(op.outputs[0]) else ops
        is_own_sum = op.name == "add" and dataflow.avals[op.outputs[0]].shape == dataflow.avals[slot].shape
        if not (is_permutation(op, dataflow.avals) if len(ops) > 1 else is_own_sum):
            break
        slot = op.outputs[0]
    return None


def _lift(editor: SiteEditor, noise: Noise, logits: Slot, ops: Sequence[Op]) -> None:
    *path, last = ops
    params: Any = last.equation.params
    axis = params["axes"][0] if last.name == "argmax" else params.get("axis", -1)

    def make_distribution(logits: jax.Array) -> Distribution:
        logits = jnp.moveaxis(follow_layout(path, widen(logits)), axis, -1)
        return Categorical(logits=logits) if last.name == "argmax" else Ranking(logits=logits, size=params["k"])

    if last.name == "argmax" or axis in (-1, editor.avals[last.inputs[0]].ndim - 1):
        with editor.use_context_of(last):
            replace_by_site(editor, noise.call, last.outputs[-1], make_distribution, [logits], noise.slot)
