"""Moves elementwise work on noise into the loop that reads it, so that each iteration has noise of its own.

`scan(step, x, scale * normal(key, (n,)))` becomes a scan over the noise itself, whose step multiplies it by `scale`.
`noise[i]`, where `i` counts the iterations, becomes one more input of the scan.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Alias, Carry, Op, Split, Step
from gradice.lifting.continuous.noise import is_noise_source
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.layout import ELEMENTWISE


def sink_noise(program: Program) -> Program:
    dataflow, editor = Dataflow(program), Editor(program)
    sources = [step.outputs[0] for step in program.steps if isinstance(step, KnownCall) and is_noise_source(step)]
    movable = dataflow.find_descendants(
        sources, lambda step, _: isinstance(step, Op) and step.name in (*ELEMENTWISE, "transpose")
    )

    @functools.cache
    def read_entry(slot: Slot, dimension: int, axis: Axis) -> Slot:
        """The slot's entry at the present index of `axis`, along `dimension`."""
        op = dataflow.producers.get(slot)
        if slot not in movable or not isinstance(op, Op):
            return editor.split(editor.call(lambda x: jnp.moveaxis(x, dimension, 0), slot), axis)
        if op.name == "transpose":
            order = list(op.equation.params["permutation"])
            source = order.pop(dimension)
            entry = read_entry(op.inputs[0], source, axis)
            return editor.call(lambda x: x.transpose([d - (d > source) for d in order]), entry)
        inputs = [read_operand(x, dimension, axis) for x in op.inputs]
        with editor.use_context_of(op):
            return editor.call(lambda *arrays: jaxprs.apply_equation(op.equation, *arrays)[0], *inputs)

    def read_operand(slot: Slot, dimension: int, axis: Axis) -> Slot:
        if not (shape := editor.avals[slot].shape) or shape[dimension] == axis.size:
            return read_entry(slot, dimension, axis) if shape else slot
        return editor.call(lambda x: x.squeeze(dimension), slot)

    def redefine(step: Step, emit: Callable[[], Slot]) -> None:
        with editor.use_context_of(step):
            editor.detach(step.outputs[0])
            editor.fill(step.outputs, [emit()])

    for step in (step for step in program.steps if step.inputs and step.inputs[0] in movable):
        if isinstance(step, Split) and step.axis.kind == "time" and step.inputs[0] not in sources:
            redefine(step, functools.partial(read_entry, step.inputs[0], 0, step.axis))
        elif isinstance(step, Op) and step.name == "dynamic_slice" and (match := _match_counter(dataflow, step)):
            restore = functools.partial(jnp.expand_dims, axis=match[0])
            redefine(step, lambda: editor.call(restore, read_entry(step.inputs[0], *match)))  # noqa: B023
    return editor.finish()


def _match_counter(dataflow: Dataflow, op: Op) -> tuple[int, Axis] | None:
    """For `x[i]`, where `i` runs over one whole dimension of `x`, that dimension and the loop's axis."""
    shape, sizes = dataflow.avals[op.inputs[0]].shape, op.equation.params["slice_sizes"]
    dimensions = [dimension for dimension, size in enumerate(shape) if sizes[dimension] != size]
    if len(dimensions) != 1 or sizes[dimensions[0]] != 1:
        return None
    index = op.inputs[1 + dimensions[0]]
    if (wrap := dataflow.get_op(index, "select_n")) and (test := dataflow.get_op(wrap.inputs[0], "lt")):
        index = (
            wrap.inputs[1] if test.inputs[0] == wrap.inputs[1] and dataflow.get_literal(test.inputs[1]) == 0 else index
        )
    step = dataflow.producers.get(index)
    if not isinstance(step, Carry | Split) or not _counts_iterations(dataflow, step):
        return None
    is_whole = step.axis.size == shape[dimensions[0]] and step.axis not in dataflow.get_axes(op.inputs[0])
    return (dimensions[0], step.axis) if is_whole else None


def _counts_iterations(dataflow: Dataflow, step: Carry | Split) -> bool:
    if isinstance(step, Split):
        return dataflow.get_op(step.inputs[0], "iota") is not None
    alias = dataflow.producers[step.next]
    increment = dataflow.get_op(alias.inputs[0], "add") if isinstance(alias, Alias) else None
    is_increment = (
        increment and increment.inputs[0] == step.outputs[0] and dataflow.get_literal(increment.inputs[1]) == 1
    )
    return bool(is_increment) and dataflow.get_literal(step.inputs[0]) == 0
