"""Runs a jaxpr in NumPy, since compiling a random program takes far longer than running it.

JAX runs the primitives that have no rule here, one at a time. A key is one 64-bit word, and SplitMix64 stands in for
Threefry.
"""

import functools
import itertools

import jax
import numpy as np
from jax.interpreters import partial_eval
from scipy import special

from gradice.core.arrays import is_key
from gradice.core.tracing.jaxprs import Literal, get_bodies
from gradice.core.tracing.loops import decompose_scan

MAX_ITERATIONS = 200
CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
UFUNCS = """add add_any:add sub:subtract mul:multiply neg:negative abs sign floor ceil exp expm1 log log1p tanh sin cos
sqrt square max:maximum min:minimum lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal
is_finite:isfinite and:bitwise_and or:bitwise_or xor:bitwise_xor not:invert shift_left:left_shift pow:power"""


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    return np.broadcast_to(np.expand_dims(x, [d for d in range(len(shape)) if d not in broadcast_dimensions]), shape)


def _select_case(index, *cases):
    return functools.reduce(lambda x, i: np.where(index == i, cases[i], x), range(1, len(cases)), cases[0])


def _contract(a, b, *, dimension_numbers, **_):
    contracted, batch = dimension_numbers
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        right[j] = i
    free = [d for d in left + right if (d in left) != (d in right)]
    return np.einsum(a, left, b, right, [*batch[0], *free])


def _pad(x, value, *, padding_config):
    if any(low < 0 or high < 0 or inner for low, high, inner in padding_config):
        return jax.lax.pad(x, value, padding_config)
    return np.pad(x, [config[:2] for config in padding_config], constant_values=value)


def _hash(keys, data):
    x = keys + (data.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def _split_keys(keys, shape):
    return _hash(keys.reshape(keys.shape + (1,) * len(shape)), np.arange(np.prod(shape, dtype=int)).reshape(shape))


def _pack_keys(words, **_):
    return np.ascontiguousarray(words).view(np.uint64)[..., 0]


def _unpack_keys(keys):
    return np.ascontiguousarray(keys[..., None]).view(np.uint32)


def _reduce(function):
    return lambda x, *, axes, **_: function(x, tuple(axes))


def _ignore_parameters(function):
    return lambda *arrays, **_: function(*arrays)


RULES = {
    **{x.partition(":")[0]: _ignore_parameters(getattr(np, x.rpartition(":")[2])) for x in UFUNCS.split()},
    **dict.fromkeys(
        ("convert_element_type", "copy", "stop_gradient", "gradice_hold", "gradice_limit", "gradice_check"),
        lambda x, **_: x,
    ),
    "gradice_infinitesimal": _ignore_parameters(np.zeros_like),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else jax.lax.div(a, b),
    "shift_right_logical": lambda a, b: a >> b if a.dtype.kind == "u" else jax.lax.shift_right_logical(a, b),
    "bitcast_convert_type": lambda x, *, new_dtype: np.array(x).view(new_dtype),
    "integer_pow": lambda x, *, y: x**y,
    "logistic": _ignore_parameters(special.expit),
    "lgamma": _ignore_parameters(special.gammaln),
    "erf_inv": _ignore_parameters(special.erfinv),
    "erf": _ignore_parameters(special.erf),
    "erfc": _ignore_parameters(special.erfc),
    "round": _ignore_parameters(np.rint),
    "select_n": _select_case,
    "reduce_sum": _reduce(np.sum),
    "reduce_max": _reduce(np.max),
    "reduce_min": _reduce(np.min),
    "reduce_or": _reduce(np.any),
    "reduce_and": _reduce(np.all),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "broadcast_in_dim": _broadcast,
    "iota": lambda *, shape, dimension, **_: _broadcast(
        np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension]
    ),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))
    ],
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "pad": _pad,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "random_wrap": _pack_keys,
    "random_unwrap": _unpack_keys,
    "random_fold_in": _hash,
    "dot_general": _contract,
}


def interpret(function, *args):
    """Traces a function that returns one array, and returns one that evaluates the trace."""
    traced = jax.make_jaxpr(function)(*args)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    return np.errstate(all="ignore")(lambda *args: _run(jaxpr, args, traced.consts)[0])


def _run(jaxpr, args, consts=None):
    variables = [*jaxpr.constvars, *jaxpr.invars]
    consts = () if len(args) == len(variables) else jaxpr.consts if consts is None else consts
    consts = [_to_numpy(x, jax.typeof(x)) for x in consts]
    values = dict(zip(variables, [*consts, *args], strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation, inputs):
    primitive = equation.primitive
    if primitive.name in CALLS:
        return _run(get_bodies(equation)[0], inputs)
    if primitive.name == "cond":
        return _run(get_bodies(equation)[int(inputs[0])], inputs[1:])
    if primitive.name == "scan":
        return _run_scan(equation, inputs)
    if primitive.name == "while":
        return _run_while(equation, inputs)
    if primitive.name in ("random_split", "random_bits"):
        keys, (variable,) = np.asarray(inputs[0]), equation.outvars
        words = _split_keys(keys if "split" in primitive.name else ~keys, variable.aval.shape[keys.ndim :])
        return [_to_numpy(words, variable.aval)]
    if primitive.name in RULES:
        outputs = RULES[primitive.name](*map(np.asarray, inputs), **equation.params)
    else:
        arrays = map(_to_jax, inputs, (atom.aval for atom in equation.invars))
        outputs = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    outputs = outputs if primitive.multiple_results else [outputs]
    return list(map(_to_numpy, outputs, (variable.aval for variable in equation.outvars)))


def _to_jax(x, aval):
    return jax.random.wrap_key_data(_unpack_keys(x)) if is_key(aval) else np.asarray(x, aval.dtype)


def _to_numpy(x, aval):
    if is_key(x):
        return _pack_keys(np.asarray(jax.random.key_data(x)))
    return np.asarray(x).astype(np.uint64 if is_key(aval) else aval.dtype, copy=False)


def _run_scan(equation, inputs):
    body, start, carried, length, reverse = decompose_scan(equation)
    carry, rows = inputs[start : start + carried], {}
    scanned = inputs[start + carried :]
    for index in range(length)[:: -1 if reverse else 1]:
        outputs = _run(body, [*inputs[:start], *carry, *(x[index] for x in scanned)])
        carry, rows[index] = outputs[:carried], outputs[carried:]
    return [*carry, *map(np.stack, zip(*map(rows.get, range(length)), strict=True))]


def _run_while(equation, inputs):
    condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    first, start = len(inputs) - len(body.invars), len(inputs) - len(equation.outvars)
    state = inputs[start:]
    for _ in range(MAX_ITERATIONS):
        if not (running := np.asarray(_run(condition, [*inputs[:first], *state])[0])).any():
            return state
        state = [
            _select(running, *pair) for pair in zip(_run(body, [*inputs[first:start], *state]), state, strict=True)
        ]
    raise RuntimeError(f"A loop is still running after {MAX_ITERATIONS} iterations.")


def _select(running, new, old):
    if not running.ndim:
        return new
    return np.where(running.reshape(running.shape + (1,) * (new.ndim - running.ndim)), new, old)
