"""Finds the samplers whose keys are constant or shared, since a score assumes that its sample has a key of its own.

It runs the key arithmetic of a jaxpr in NumPy, on hashes that stand for keys. A loop runs for its first three
iterations and its last. Integers that are arguments get distinct values, and those that depend on floats are zero.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float, is_key, is_raw_key
from gradice.core.tracing import jaxprs
from gradice.core.tracing.loops import decompose_scan
from gradice.core.tracing.markers import FreshKey
from gradice.core.tracing.samplers import SEARCHES, identify_call, is_inlined_from, iter_equations
from gradice.engine.ir.primitives import get_traits
from gradice.language.control.branches import Switch
from gradice.language.control.scan import Scan
from gradice.language.plates import OpenPlate

_SHARED = (
    "shares its key with another sample, or has the same key in several iterations of a loop or rows of a vmap, so its "
    "score would be wrong. Give each sample a key of its own, with jax.random.split."
)
CONSTANT_KEY = "has a constant key, so it is the same in every call. Pass a key as an argument, or call gd.key()."
_UNKNOWN = "has a key that cannot be followed to an argument. Derive it with jax.random.split or fold_in, or gd.key()."
_REPEATED = (
    "is in the condition of a while_loop under vmap, where a finished row repeats it, so its score would count several "
    "times. Sample in the body, and keep the result in the loop's state."
)
_ITERATION_COUNT = 3
_MAX_SEED_COUNT = 1_000_000


class _Value(NamedTuple):
    """Integers, or hashes of keys. A raw key is its hash, twice along the last dimension.

    Attributes:
        branches: For a key in a `switch` that `vmap` has flattened, the variable of its index and the branch's number.
    """

    array: np.ndarray
    is_key: bool
    is_constant: bool
    branches: frozenset[tuple[Any, int]] = frozenset()


type _Values = Sequence[_Value | None]
type _Uses = list[tuple[int, _Value]]  # the `id` of a sampler's equation, and its keys


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))]


def _slice_dynamically(x: np.ndarray, *starts: np.ndarray, slice_sizes: Any, **_: Any) -> np.ndarray:
    firsts = [int(np.clip(i, 0, n - size)) for i, n, size in zip(starts, x.shape, slice_sizes, strict=True)]
    return x[tuple(slice(first, first + size) for first, size in zip(firsts, slice_sizes, strict=True))]


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [d for d in range(len(shape)) if d not in broadcast_dimensions]), shape)


def _ignore_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


_RULES: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "dynamic_slice": _slice_dynamically,
    "broadcast_in_dim": _broadcast,
    "iota": lambda *, shape, dimension, **_: _broadcast(
        np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension]
    ),
    "reshape": lambda x, *, new_sizes, **_: x.reshape(new_sizes),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "select_n": lambda index, *cases, **_: np.choose(index.astype(int), cases, mode="clip"),
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient", "device_put", "random_clone"), lambda x, **_: x),
    "add": _ignore_parameters(np.add),
    "sub": _ignore_parameters(np.subtract),
    "mul": _ignore_parameters(np.multiply),
    "div": _ignore_parameters(np.floor_divide),
    "rem": _ignore_parameters(np.fmod),
    "lt": _ignore_parameters(np.less),
    "ge": _ignore_parameters(np.greater_equal),
}


def find_key_errors(jaxpr: Any, inputs: Sequence[Any]) -> dict[int, str]:
    """By the `id` of a sampler's equation, why its key rules out a score. `inputs` are the arrays of the jaxpr."""
    errors: dict[int, str] = {}
    for branch in (0, -1):  # where a branch decides which key goes on, each choice is tried throughout
        tracker = _KeyTracker(errors, branch)
        values = [tracker.make_input(array) for array in inputs]
        tracker.run(jaxpr, values)
        tracker.report_collisions(tracker.uses)
        if not tracker.has_choice:
            break
    return errors


def _hash(hashes: np.ndarray, data: Any) -> np.ndarray:
    """The finalizer of SplitMix64, on a combination of the two."""
    with np.errstate(over="ignore"):
        x = hashes * np.uint64(0x9E3779B97F4A7C15) + np.asarray(data).astype(np.uint64) + np.uint64(1)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(x ^ x >> np.uint64(31))


def _are_exclusive(first: _Value, second: _Value) -> bool:
    return any(index is other and i != j for index, i in first.branches for other, j in second.branches)


def _match_branch(select: jaxprs.Equation, producers: Mapping[Any, jaxprs.Equation]) -> tuple[Any, int] | None:
    """Under `vmap`, branch i of a `switch` reads each operand x as `select(index == i, stop_gradient(x), x)`.

    So a sample in a branch that is not taken has a score without a derivative, and may share its key.
    """

    def skip(name: str, atom: Any) -> Any:
        producer = None if isinstance(atom, jaxprs.Literal) else producers.get(atom)
        return producer.invars[0] if producer and producer.primitive.name == name else atom

    predicate, *cases = select.invars
    if len(cases) != 2 or skip("stop_gradient", cases[0]) is not cases[1] or isinstance(predicate, jaxprs.Literal):
        return None
    test = producers.get(skip("broadcast_in_dim", predicate))
    is_test = test is not None and test.primitive.name == "eq" and isinstance(test.invars[1], jaxprs.Literal)
    return (test.invars[0], int(test.invars[1].val)) if is_test else None  # type: ignore[union-attr]


class _KeyTracker:
    def __init__(self, errors: dict[int, str], branch: int) -> None:
        self._errors, self._branch, self._counter = errors, branch, itertools.count(1)
        self.uses: _Uses = []
        self.has_choice = False
        self._sampler: jaxprs.Equation | None = None  # the one that is being run
        self._inputs: dict[int, _Value | None] = {}

    def make_input(self, array: Any) -> _Value | None:
        if id(array) not in self._inputs:
            self._inputs[id(array)] = self._make_value(array)
        return self._inputs[id(array)]

    def _make_value(self, array: Any) -> _Value | None:
        aval, is_constant = jax.typeof(array), not isinstance(array, jax.core.Tracer)
        if is_key(aval) or is_raw_key(aval):
            hashes = self._make_hashes(aval.shape if is_key(aval) else aval.shape[:-1])
            return _Value(hashes if is_key(aval) else np.stack([hashes] * 2, -1), True, is_constant)
        if is_float(aval):
            return None
        if is_constant:
            return _Value(np.asarray(array), False, True)
        return _Value(np.arange(aval.size).reshape(aval.shape) + (next(self._counter) << 32), False, False)

    def _make_hashes(self, shape: tuple[int, ...]) -> np.ndarray:
        return _hash(
            _hash(np.zeros((), np.uint64), -next(self._counter)), np.arange(np.prod(shape, dtype=int)).reshape(shape)
        )

    def report_collisions(self, uses: _Uses) -> None:
        if not uses:
            return
        hashes, counts = np.unique(np.concatenate([key.array.ravel() for _, key in uses]), return_counts=True)
        suspects = [(sampler, key) for sampler, key in uses if np.isin(key.array, hashes[counts > 1]).any()]
        for index, (sampler, key) in enumerate(suspects):
            others = (other for i, (_, other) in enumerate(suspects) if i != index and not _are_exclusive(key, other))
            if np.unique(key.array).size < key.array.size or any(np.isin(key.array, x.array).any() for x in others):
                self._errors[sampler] = _SHARED

    def run(self, jaxpr: Any, inputs: _Values) -> list[_Value | None]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        constants = map(self.make_input, jaxpr.consts if len(inputs) < len(variables) else ())
        values = dict(zip(variables, [*constants, *inputs], strict=True))

        def read(atom: Any) -> _Value | None:
            return self._make_value(atom.val) if isinstance(atom, jaxprs.Literal) else values.get(atom)

        producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        binomial_loops = itertools.count()  # each call has two, with the same key, and keeps the result of one
        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if equation.primitive.name == "while" and is_inlined_from(equation, "binomial"):
                if next(binomial_loops) % 2 == 0:
                    self._use(
                        equation, next(x for x, v in zip(operands, equation.invars, strict=True) if is_key(v.aval))
                    )
            elif equation.primitive.name == "select_n" and (branch := _match_branch(equation, producers)):
                operand = operands[-1]
                values[equation.outvars[0]] = operand and operand._replace(branches=operand.branches | {branch})
            else:
                values.update(zip(equation.outvars, self._run_equation(equation, operands), strict=False))
        return list(map(read, jaxpr.outvars))

    def _use(self, equation: jaxprs.Equation, key: _Value | None) -> None:
        if key is None or not key.is_key or key.is_constant:
            self._errors[id(equation)] = CONSTANT_KEY if key is not None and key.is_key else _UNKNOWN
        if key is not None:
            self.uses.append((id(equation), key))

    def _run_equation(self, equation: jaxprs.Equation, operands: _Values) -> _Values:
        name, traits = equation.primitive.name, get_traits(equation.primitive.name)
        if self._sampler is None and (function := identify_call(equation)) is not None:
            if function not in SEARCHES:
                self._use(equation, operands[0])
                self._sampler = equation
                self.run(equation.params["jaxpr"], operands)
                self._sampler = None
            return self._make_integers(equation, operands[0]) if function == "randint" else ()
        if traits.random:
            self._check_bits(equation, operands[0])
            return self._make_integers(equation, operands[0]) if self._sampler is None else ()
        if "marker" in equation.params:
            return self._run_marker(equation, operands)
        elif name == "scan":
            body, start, carried, length, _ = decompose_scan(equation)
            return self._run_loop(
                body, operands[:start], operands[start : start + carried], operands[start + carried :], length
            )
        elif name == "while":
            return self._run_while(equation, operands)
        elif name == "cond":
            return self._run_branches([(body, operands[1:]) for body in jaxprs.get_bodies(equation)])
        elif bodies := jaxprs.get_bodies(equation):
            return self.run(bodies[0], operands) if len(bodies[0].invars) == len(operands) else ()
        elif name.startswith("random_") and name not in _RULES:
            return [self._derive_key(equation, operands)]
        elif equation.outvars and not is_float(equation.outvars[0].aval):
            return self._run_array_op(equation, operands)
        return ()

    def _make_integers(self, sampler: jaxprs.Equation, key: _Value | None) -> _Values:
        """The result of a sampler of integers, which may be a seed."""
        aval: Any = sampler.outvars[0].aval
        if key is None or is_float(aval) or aval.size > _MAX_SEED_COUNT:
            return ()
        return [_Value(self._make_hashes(aval.shape).astype(np.int64), False, key.is_constant)]

    def _check_bits(self, equation: jaxprs.Equation, key: _Value | None) -> None:
        if (sampler := self._sampler) is None:
            return self._use(equation, key)
        # Under a vmap that leaves the key out, the rows have the same key or the same bits.
        sample_count, bit_count = (x.outvars[0].aval.size for x in (sampler, equation))  # type: ignore[attr-defined]
        if bit_count < sample_count or (key is not None and np.unique(key.array).size < key.array.size):
            self._errors[id(sampler)] = _SHARED

    def _derive_key(self, equation: jaxprs.Equation, operands: _Values) -> _Value | None:
        key, shape = operands[0], equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        if key is None:
            return None
        match equation.primitive.name:
            case "random_seed":
                return _Value(_hash(np.zeros((), np.uint64), key.array), True, key.is_constant)
            case "random_wrap":
                return key._replace(array=key.array[..., 0]) if key.is_key else None
            case "random_unwrap":
                return key._replace(array=np.broadcast_to(key.array[..., None], shape))
            case "random_split":  # the ith key of a split is `fold_in(key, i)`
                sizes = shape[key.array.ndim :]
                indices = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
                return key._replace(array=_hash(key.array.reshape(key.array.shape + (1,) * len(sizes)), indices))
            case "random_fold_in":
                data = operands[1] or _Value(np.zeros((), int), False, True)
                hashes = np.broadcast_to(_hash(key.array, data.array), shape)
                return key._replace(array=hashes, is_constant=key.is_constant and data.is_constant)
        return None

    def _run_array_op(self, equation: jaxprs.Equation, operands: _Values) -> _Values:
        name, keys = equation.primitive.name, [x for x in operands if x is not None and x.is_key]
        if keys and name == "select_n" and operands[0] is None:
            self.has_choice = True
            return [operands[1:][self._branch]]
        if keys:  # an index that depends on a float could be any, such as zero
            zeros = (_Value(np.zeros(v.aval.shape, int), False, True) for v in equation.invars)  # type: ignore[attr-defined]
            operands = [x or zero for x, zero in zip(operands, zeros, strict=True)]
        known = [x for x in operands if x is not None]
        if len(known) < len(operands):
            return ()
        if name in _RULES:
            with np.errstate(all="ignore"):
                arrays = _RULES[name](*(x.array for x in known), **equation.params)
        elif keys and name == "gather":
            arrays = _gather(equation, known[0].array, known[1].array)
        else:
            return ()
        branches = frozenset.intersection(*(x.branches for x in keys)) if keys else frozenset()
        is_constant = all(x.is_constant for x in keys or known)
        return [
            _Value(np.asarray(x), bool(keys), is_constant, branches)
            for x in (arrays if isinstance(arrays, list) else [arrays])
        ]

    def _run_loop(self, body: Any, constants: _Values, carry: _Values, scanned: _Values, length: int) -> _Values:
        for index in sorted({*range(min(length, _ITERATION_COUNT)), *range(length)[-1:]}):
            xs = [x and x._replace(array=np.asarray(x.array[index])) for x in scanned]
            carry = self.run(body, [*constants, *carry, *xs])[: len(carry)]
        return carry

    def _run_while(self, equation: jaxprs.Equation, operands: _Values) -> _Values:
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        first, start = len(operands) - len(body.invars), len(operands) - len(equation.outvars)
        carry = operands[start:]
        if condition.outvars[0].aval.shape:
            self._errors.update(dict.fromkeys(map(id, iter_equations(condition)), _REPEATED))
        for _ in range(_ITERATION_COUNT if self._sampler is None else 0):
            self.run(condition, [*operands[:first], *carry])
            carry = self.run(body, [*operands[first:start], *carry])
        return carry

    def _run_branches(self, branches: Sequence[tuple[Any, _Values]]) -> _Values:
        """Only one of them runs, so they may use the same key."""
        before, results, first_uses = self.uses, [], dict[int, int]()
        for body, operands in branches:
            self.uses = []
            results.append(self.run(body, operands))
            self.report_collisions([*before, *self.uses])
            first_uses |= {key: sampler for sampler, keys in self.uses for key in keys.array.ravel().tolist()}
        samplers = np.array(list(first_uses.values()), np.uint64)
        keys = np.array(list(first_uses), np.uint64)
        self.uses = [
            *before,
            *((int(sampler), _Value(keys[samplers == sampler], True, False)) for sampler in np.unique(samplers)),
        ]
        self.has_choice |= any(x is not None and x.is_key for x in results[0])
        return results[self._branch]

    def _run_marker(self, equation: jaxprs.Equation, operands: _Values) -> _Values:
        match marker := equation.params["marker"]:
            case FreshKey():
                return [_Value(self._make_hashes(()), True, False)]
            case OpenPlate():  # its first row stands for all
                return [
                    x and x._replace(array=np.asarray(x.array[0])) if x and x.array.size else None
                    for x in operands[len(marker.given) :]
                ]
            case Scan():
                end = len(operands) - marker.scanned
                start = end - marker.carried
                return self._run_loop(
                    marker.body, operands[marker.discounted : start], operands[start:end], operands[end:], marker.length
                )
            case Switch():
                constants = iter(operands[1:])
                return self._run_branches([(body, [next(constants) for _ in body.constvars]) for body in marker.bodies])
        return ()


def _gather(equation: jaxprs.Equation, hashes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Lets JAX gather the positions of the hashes, which do not fit its integers."""
    with jax.core.eval_context():
        positions = jnp.arange(hashes.size).reshape(hashes.shape)
        params = {**equation.params, "mode": jax.lax.GatherScatterMode.CLIP, "fill_value": None}
        return hashes.ravel()[np.asarray(equation.primitive.bind(positions, indices.astype(np.int32), **params))]
