"""Marks the calls of `jax.random`'s samplers, and makes a site of each discrete one whose parameters are learned."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_key, widen
from gradice.core.primitives.derivatives import limit_order
from gradice.core.tracing import jaxprs
from gradice.core.tracing.samplers import SEARCHES, identify_call, is_inlined_from
from gradice.core.tracing.searches import find_result_order, has_aligned_edges
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical
from gradice.distributions.counts import Binomial, Geometric, Poisson
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.steps import Op
from gradice.lifting.dataflow import Dataflow, Editor, KnownCall
from gradice.lifting.layout import RESHAPES, find_layout_path, follow_layout
from gradice.lifting.sites import SiteEditor, name_sample


def make_bernoulli(p: jax.Array) -> Bernoulli:
    """`uniform < p`. Unlike `jnp.clip`, this keeps the whole derivative at 0 and 1, for the runtime check there."""
    return Bernoulli(probs=jnp.where(p < 0, 0, jnp.where(p > 1, 1, p)))


# From the parameters of each discrete sampler, in the layout of its samples.
_FAMILIES: dict[str, Callable[..., Distribution]] = {
    "bernoulli": make_bernoulli,
    "poisson": Poisson,
    "geometric": Geometric,
    "binomial": Binomial,
    "choice": lambda p: Categorical(probs=p / p.sum(-1, keepdims=True)),
}


def mark_call(b: Builder, equation: jaxprs.Equation, inputs: list[Slot]) -> Sequence[Slot] | None:
    """Lowers a known call, and ends it with a `KnownCall`. It returns `None` for any other equation."""
    if equation.primitive.name == "while" and is_inlined_from(equation, "binomial"):
        return b.emit(Op, inputs, [variable.aval for variable in equation.outvars], equation)
    function = identify_call(equation)
    if function is None or jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.complexfloating):  # type: ignore[attr-defined]
        return None
    if function in SEARCHES:
        return _mark_search(b, equation, function, inputs)
    key, *parameters = inputs
    if function == "uniform" and any(b.avals[slot].shape for slot in parameters):
        function = "uniform with array bounds"
    elif function == "uniform" and not all(map(_equals, map(b.constants.get, parameters), (0, 1))):
        return [_mark_scaled_uniform(b, equation, key, parameters)]
    with b.suspend_hooks():
        (result,) = b.inline_closed(equation.params["jaxpr"], inputs)
    return b.emit(KnownCall, [result, *inputs], [b.avals[result]], function, equation)


def _mark_search(b: Builder, equation: jaxprs.Equation, function: str, inputs: list[Slot]) -> list[Slot] | None:
    """The `KnownCall` of a search is laid out as its queries are. `_match_choice` finds the layout of its own edges."""
    order = find_result_order(equation)
    if order is None or not (is_inlined_from(equation, "choice") or has_aligned_edges(equation, order)):
        return None
    with b.suspend_hooks():
        (result,) = b.inline_closed(equation.params["jaxpr"], inputs)
    result = b.call(lambda x: jax.lax.transpose(x, order), result)
    (result,) = b.emit(KnownCall, [result, *inputs], [b.avals[result]], function, equation)
    return [b.call(lambda x: jax.lax.transpose(x, np.argsort(order).tolist()), result)]


def _equals(constant: Any, number: float) -> bool:
    return constant is not None and not isinstance(constant, jax.Array) and constant == number


def _mark_scaled_uniform(b: Builder, equation: jaxprs.Equation, key: Slot, bounds: Sequence[Slot]) -> Slot:
    """Writes `uniform(minval, maxval)` as an affine map of a standard one, as JAX computes it."""
    standard = [b.call(functools.partial(jnp.full_like, fill_value=end), slot) for end, slot in enumerate(bounds)]
    with b.suspend_hooks():
        (result,) = b.inline_closed(equation.params["jaxpr"], [key, *standard])
    (noise,) = b.emit(KnownCall, [result, key], [b.avals[result]], "uniform", equation)
    return b.call(
        lambda u, low, high: u * (high.astype(u.dtype) - low.astype(u.dtype)) + low.astype(u.dtype), noise, *bounds
    )


def mark_inlined_samplers(program: Program) -> Program:
    """Ends each `binomial`, and each `choice` with probabilities and replacement, with a `KnownCall`."""
    dataflow, editor = Dataflow(program), Editor(program)
    for step in program.steps:
        if isinstance(step, Op) and (match := _match_binomial(dataflow, step)) is not None:
            function, (key, equation, parameters) = "binomial", match
        elif isinstance(step, KnownCall) and (match := _match_choice(dataflow, step)) is not None:
            function, (key, equation, parameters) = "choice", match
        else:
            continue
        with editor.use_context_of(step):
            editor.origin = step.origin if isinstance(step, KnownCall) else editor.origin or equation
            operands = [editor.call(align, slot) for slot, align in parameters]
            editor.emit_into(
                step.outputs, KnownCall, [editor.detach(step.outputs[0]), key, *operands], function, equation
            )
    return editor.finish()


# A sampler's key, an equation that identifies it, and each parameter with the function that lays it out as the samples.
type _Match = tuple[Slot, jaxprs.Equation, list[tuple[Slot, Callable[[jax.Array], jax.Array]]]]


def _match_binomial(dataflow: Dataflow, last: Op) -> _Match | None:
    """The sampler ends in `select(p < 0.5 | ..., samples, floor(n) - samples)`."""
    if last.name != "select_n" or len(last.inputs) != 3 or not is_inlined_from(last.equation, "binomial"):
        return None

    def get_parents(step: Any, _: Slot) -> Sequence[Slot]:
        return step.inputs if isinstance(step, Op) and step.name in (*RESHAPES, "convert_element_type", "or") else ()

    def find_ops(slot: Slot, name: str) -> list[Op]:
        ancestors = sorted(dataflow.find_ancestors([slot], get_parents))
        return [op for ancestor in ancestors if (op := dataflow.get_op(ancestor, name)) is not None]

    floors = [
        floor for difference in find_ops(last.inputs[1], "sub") for floor in find_ops(difference.inputs[0], "floor")
    ]
    tests = [op for op in find_ops(last.inputs[0], "lt") if dataflow.get_literal(op.inputs[1]) == 0.5]
    if len(floors) != 1 or len(tests) != 1:
        return None
    interior = dataflow.find_ancestors(last.inputs[2:], lambda step, _: () if _is_loop(step) else step.inputs)
    loops = [op for slot in sorted(interior) if (op := dataflow.get_op(slot, "while")) is not None]
    loops = [op for op in loops if op.outputs[0] > floors[0].outputs[0]]
    key = next(slot for slot in loops[0].inputs if is_key(dataflow.avals[slot]))
    parameters = floors[0].outputs[0], tests[0].inputs[0]
    paths: list[Any] = [find_layout_path(dataflow, slot, last.outputs[0]) for slot in parameters]
    return (
        key,
        loops[0].equation,
        [(slot, functools.partial(follow_layout, path)) for slot, path in zip(parameters, paths, strict=True)],
    )


def _is_loop(step: Any) -> bool:
    return not isinstance(step, Op) or step.name == "while" or not is_inlined_from(step.equation, "binomial")


def _match_choice(dataflow: Dataflow, search: KnownCall) -> _Match | None:
    """The sampler is `searchsorted(cumsum(p), cumsum(p)[-1] * (1 - uniform))`."""
    if search.function != "searchsorted" or not is_inlined_from(search.equation, "choice"):
        return None
    edges, query = search.operands
    cumsum, shape = dataflow.get_op(edges, "cumsum"), dataflow.avals[query].shape
    ancestors = dataflow.find_ancestors(
        [query], lambda step, _: step.inputs if isinstance(step, Op) and step is not cumsum else ()
    )
    calls = [step for slot in ancestors if isinstance(step := dataflow.producers.get(slot), KnownCall)]
    totals = [slot for slot in ancestors if (op := dataflow.get_op(slot, "slice")) and op.inputs == (edges,)]
    if cumsum is None or len(calls) != 1 or len(totals) != 1 or shape != dataflow.avals[search.outputs[0]].shape:
        return None
    path = find_layout_path(dataflow, totals[0], query)
    if path is None or dataflow.avals[calls[0].outputs[0]].size != dataflow.avals[query].size:
        return None
    axis = cumsum.equation.params["axis"]
    align = jax.vmap(lambda p: follow_layout(path, jnp.expand_dims(p, axis)), axis, -1)
    return calls[0].operands[0], calls[0].equation, [(cumsum.inputs[0], align)]


def lift_discrete_samplers(editor: SiteEditor, relevant: Collection[Slot]) -> None:
    """Makes a site of each discrete sampler whose result is among `relevant` and whose parameters have a derivative."""
    dataflow = editor.dataflow
    for call in dataflow.program.steps:
        if not (isinstance(call, KnownCall) and call.function in _FAMILIES):
            continue
        if call.outputs[0] in relevant and not dataflow.differentiable.isdisjoint(call.operands):
            with editor.use_context_of(call):
                _lift_call(editor, call)


def describe_call(
    b: Builder, dataflow: Dataflow, call: KnownCall
) -> tuple[Callable[..., Distribution], list[Slot]] | None:
    """A function that makes the distribution of a discrete sampler, and its arguments, if the call is understood."""
    result, _, *parameters = call.inputs
    if (make_distribution := _FAMILIES.get(call.function)) is None:
        return None
    if call.function in ("binomial", "choice"):
        return make_distribution, parameters
    if (path := find_layout_path(dataflow, parameters[0], result, "random_poisson")) is None:
        return None
    if call.function == "bernoulli" and (sigmoid := dataflow.get_op(parameters[0], "logistic")) is not None:
        parameters, make_distribution = list(sigmoid.inputs), lambda logits: Bernoulli(logits=logits)
    return make_distribution, [b.call(lambda x: follow_layout(path, widen(x)), parameters[0])]


def _lift_call(editor: SiteEditor, call: KnownCall) -> None:
    if (family := describe_call(editor, editor.dataflow, call)) is not None:
        return replace_by_site(editor, call, call.outputs[0], *family)
    message = f"The sampler {name_sample(call)!r} of this version of JAX is not understood. Use gd.sample."
    return editor.attach_guard(call, call.operands[1:], lambda arrays: limit_order(arrays, 0, message))


def replace_by_site(
    editor: SiteEditor,
    call: KnownCall,
    slot: Slot,
    make_distribution: Callable[..., Distribution],
    parameters: Sequence[Slot],
    *noise: Slot,
) -> None:
    """Makes the value of `slot`, a discrete sample that comes from the sampler `call`, that of a site."""
    like = jax.eval_shape(lambda *xs: make_distribution(*xs)._like(), *(editor.avals[x] for x in parameters))
    axes, dtype = editor.dataflow.get_axes(slot, editor.when), editor.avals[slot].dtype
    sample = editor.call(lambda x: x.astype(like.dtype), editor.detach(slot))
    value = editor.add_site(call, sample, make_distribution, parameters, axes, *noise)
    editor.fill([slot], [editor.call(lambda x: x.astype(dtype), value)])
