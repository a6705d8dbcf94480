"""Runs the part of a scan that must go step by step."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradice.engine.ir.axes import Axis, Slot, sort_axes
from gradice.engine.ir.primitives import get_traits
from gradice.engine.ir.steps import Op, ScanLoop, flatten_loops, is_effectful
from gradice.engine.runtime.tensors import Tensor

_MIN_CHUNK_SIZE, _MAX_SMALL_SIZE = 16, 64
_remat = functools.partial(jax.checkpoint, prevent_cse=False)  # a loop keeps XLA from undoing it


def run_loop(
    loop: ScanLoop,
    values: Mapping[Slot, Tensor],
    zeros: Callable[[Slot], Tensor],
    axes_in_body: Callable[[Slot], tuple[Axis, ...]],
    run_body: Callable[[dict[Slot, Tensor], Collection[Slot]], None],
) -> list[Tensor]:
    """The loop's outputs. `run_body(values, requested)` adds the requested slots to the values of one step.

    `zeros` and `axes_in_body` describe a slot as one step sees it.
    """
    time = loop.axis
    currents = [carry.outputs[0] for carry in loop.carries]
    nexts = [carry.next for carry in loop.carries]
    axes = {slot: axes_in_body(slot) for slot in (*loop.inputs, *currents, *loop.stacked)}
    scanned = [slot for slot in loop.inputs if time in values[slot].axes]

    def arrays(slots: Sequence[Slot], like: Sequence[Slot], source: Mapping[Slot, Tensor]) -> list[Any]:
        return [source[slot].broadcast(axes[other]).array for slot, other in zip(slots, like, strict=True)]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        local = {slot: values[slot] for slot in loop.inputs}
        local.update((s, Tensor(x, axes[s])) for s, x in zip([*currents, *scanned], [*carry, *xs], strict=True))
        run_body(local, [*nexts, *loop.stacked])
        return arrays(nexts, currents, local), arrays(loop.stacked, loop.stacked, local)

    init = arrays([carry.inputs[0] for carry in loop.carries], currents, values)
    xs = [jnp.moveaxis(values[slot].array, values[slot].axes.index(time), 0) for slot in scanned]
    remat = _remat if _should_remat(loop, values) else lambda f, **_: f
    if running := [i for i, carry in enumerate(loop.carries) if carry.running]:
        skipped_outputs = [zeros(slot).array for slot in loop.stacked]
        last, stacks = _scan_while(step, init, xs, time.size, running, skipped_outputs, remat)
    else:
        last, stacks = jax.lax.scan(remat(step, policy=_saves_products), init, xs, length=time.size)
    outputs = [Tensor(last[currents.index(final.inputs[0])], axes[final.inputs[0]]) for final in loop.finals]
    for slot, stack in zip(loop.stacked, stacks, strict=True):
        full = sort_axes([time, *axes[slot]])
        outputs.append(Tensor(jnp.moveaxis(stack, 0, full.index(time)), full))
    return outputs


def _should_remat(loop: ScanLoop, values: Mapping[Slot, Tensor]) -> bool:
    """JAX would store a copy of the weights for each step that reads them under a predicate.

    If they are all small, that costs less than a second run of a `while`, such as a rejection sampler.
    """
    steps = list(flatten_loops(loop.body))
    masked = {slot for step in steps if step.when is not None for slot in (*step.inputs, step.when)}
    shared = (values[slot] for slot in masked.intersection(loop.inputs) if loop.axis not in values[slot].axes)
    has_while = any(isinstance(step, Op) and step.name == "while" for step in steps)
    return (
        bool(masked)
        and not is_effectful(loop)
        and (not has_while or any(jnp.size(x.array) > _MAX_SMALL_SIZE for x in shared))
    )


def _scan_while(
    step: Any, init: list[Any], xs: list[Any], length: int, running: list[int], skipped_outputs: list[Any], remat: Any
) -> tuple[list[Any], list[Any]]:
    """A scan whose steps are skipped, and give `skipped_outputs`, once the `running` carries are all false.

    `jax.lax.while_loop` has no reverse derivative, and a skipped step of a scan still fills its share of the arrays
    stored for the backward pass. So steps run in about √length chunks, each skipped whole and storing only its carry.
    """
    size = min(length, max(math.isqrt(length), _MIN_CHUNK_SIZE))
    chunks = -(-length // size)
    steps = jnp.arange(chunks * size).reshape(chunks, size)

    def unless_done(function: Any, skipped: list[Any]) -> Any:
        def guarded(carry: list[Any], x: Any) -> Any:
            is_running = jnp.stack([carry[i].any() for i in running]).any() & (x[0].min() < length)
            return jax.lax.cond(is_running, function, lambda carry, _: (carry, skipped), carry, x)

        return guarded

    guarded_step = remat(unless_done(lambda carry, x: step(carry, x[1]), skipped_outputs), policy=_saves_products)
    chunk = functools.partial(jax.lax.scan, guarded_step)
    if chunks == 1:
        return chunk(init, (steps[0], xs))
    skipped = [jnp.broadcast_to(x, (size, *jnp.shape(x))) for x in skipped_outputs]
    guarded = remat(unless_done(chunk, skipped), policy=functools.partial(saves_black_boxes, None))
    last, stacks = jax.lax.scan(guarded, init, (steps, [x[jnp.minimum(steps, length - 1)] for x in xs]))
    return last, [stack.reshape(chunks * size, *stack.shape[2:])[:length] for stack in stacks]


def _saves_products(primitive: Any, *args: Any, **params: Any) -> bool:
    return get_traits(primitive.name).product or saves_black_boxes(None, primitive)


def saves_black_boxes(policy: Callable[..., Any] | None, primitive: Any, *args: Any, **params: Any) -> Any:
    """A policy for `jax.checkpoint` that saves what `policy` saves, and never calls a black box a second time."""
    return primitive.name == "pure_callback" or (policy is not None and policy(primitive, *args, **params))
