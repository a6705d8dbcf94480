"""Emits steps, from a jaxpr or from a function of arrays."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.errors import GradiceError, PlateError
from gradice.core.primitives.derivatives import hold_p, infinitesimal_p
from gradice.core.tracing import jaxprs
from gradice.core.tracing.markers import Marker, marker_p
from gradice.engine.ir.axes import Axis, Measure, Slot
from gradice.engine.ir.program import RuntimeCheck
from gradice.engine.ir.steps import Alias, Count, Exists, Join, Op, RematScope, Split, Step

Handler = Callable[[Marker, list[Slot], list[Any]], Sequence[Slot]]
# Lowers an equation in a way of its own and returns its outputs, or returns None.
type Hook = Callable[["Builder", jaxprs.Equation, list[Slot]], Sequence[Slot] | None]


class Builder:
    """Appends steps to a list, and tracks the current names, axes and predicate."""

    def __init__(self, on_marker: Handler) -> None:
        self.steps: list[Step] = []
        self.avals: list[Any] = []
        self.constants: dict[Slot, Any] = {}
        self.axes: dict[Axis, Measure] = {}
        self.names: dict[str, str] = {}
        self.nodes: list[str] = []  # the names in order, with a number on each that another branch has used
        self.scopes: list[str] = []
        self.within: list[Axis] = []
        self.branches: set[Slot] = set()
        self.masks: dict[Slot, Slot] = {}
        self.checks: list[RuntimeCheck] = []
        self.when: Slot | None = None
        self.enclosing: list[Slot] = []  # the predicates of the branches around, outermost first
        self._checkpoints: tuple[RematScope, ...] = ()
        self._label: str | None = None
        self.origin: jaxprs.Equation | None = None
        self._next_order = 0
        self._uses: Counter[str] = Counter()
        self._on_marker = on_marker
        self.hooks: Sequence[Hook] = ()
        self._time_names: set[str] = set()
        self.producers: dict[Slot, Step] = {}

    def get_program_fields(self) -> dict[str, Any]:
        """The fields of a `Program` that a builder stores."""
        axes = dict(sorted(self.axes.items(), key=lambda item: item[0].order))
        mappings: dict[str, Any] = {"axes": axes, "constants": dict(self.constants), "masks": dict(self.masks)}
        fields = {"avals": tuple(self.avals), "checks": tuple(self.checks), "branches": frozenset(self.branches)}
        return fields | {name: MappingProxyType(mapping) for name, mapping in mappings.items()}

    @contextlib.contextmanager
    def use_predicate(self, when: Slot | None, checkpoints: tuple[RematScope, ...] | None = None) -> Iterator[None]:
        """A block whose steps have the predicate `when`, and lie in `checkpoints` if those are given."""
        before = self.when, self._checkpoints
        self.when, self._checkpoints = when, before[1] if checkpoints is None else checkpoints
        yield
        self.when, self._checkpoints = before

    @contextlib.contextmanager
    def enter_branch(self, taken: Slot) -> Iterator[None]:
        """A block that runs only where `taken` is true."""
        self.branches.add(taken)
        self.enclosing.append(taken)
        with self.use_predicate(taken):
            yield
        self.enclosing.pop()

    def iter_branches[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, which are branches. Names that one branch reserves are free again in the next."""
        before, claimed = self.names, dict(self.names)
        for item in items:
            self.names = dict(before)
            yield item
            for name, kind in self.names.items():
                if claimed.setdefault(name, kind) != kind:
                    raise make_duplicate_name_error(name, claimed[name], kind)
        self.names = claimed

    def mask_result(self, slot: Slot) -> Slot:
        """A result with the value of `slot`, which counts as zero where the branches around are not taken."""
        if self.when is None:
            return slot
        (result,) = self.emit_like(Alias, [slot], None)
        self.masks[result] = self.when
        return result

    def select_or(self, slot: Slot, fallback: Any) -> Slot:
        """The value of `slot` where the branches around are taken, and the number `fallback` elsewhere."""
        if (taken := self.when) is None:
            return slot
        with self.use_predicate(None):
            return self.call(lambda taken, x: jnp.where(taken, x, jnp.asarray(fallback, x.dtype)), taken, slot)

    @contextlib.contextmanager
    def use_label(self, label: str) -> Iterator[None]:
        """A block whose steps the printer may fold into one line."""
        before, self._label = self._label, self._label or label
        yield
        self._label = before

    def add_slot(self, aval: Any) -> Slot:
        self.avals.append(aval)
        return len(self.avals) - 1

    def add_constant(self, value: Any) -> Slot:
        slot = self.add_slot(jax.typeof(value))
        self.constants[slot] = value
        return slot

    def emit(self, kind: type[Step], inputs: Sequence[Slot], avals: Sequence[Any], *fields: Any) -> tuple[Slot, ...]:
        return self.emit_into(tuple(map(self.add_slot, avals)), kind, inputs, *fields)

    def emit_into(
        self, outputs: Sequence[Slot], kind: type[Step], inputs: Sequence[Slot], *fields: Any
    ) -> tuple[Slot, ...]:
        """Emits a step that fills `outputs`, which were reserved earlier."""
        # A step that reads the predicate, as a black box does, handles masked batch elements itself.
        has_predicate = kind.has_predicate or (kind in (Op, Join) and self.when not in inputs)
        context: dict[str, Any] = {"checkpoints": self._checkpoints, "origin": self.origin, "label": self._label}
        step = kind(tuple(inputs), tuple(outputs), *fields, when=self.when if has_predicate else None, **context)
        self.steps.append(step)
        self.producers.update(dict.fromkeys(step.outputs, step))
        return step.outputs

    def emit_like(self, kind: type[Step], inputs: Sequence[Slot], *fields: Any) -> tuple[Slot, ...]:
        """Emits a step whose outputs have its inputs' types."""
        return self.emit(kind, inputs, [self.avals[slot] for slot in inputs], *fields)

    def fill(self, slots: Sequence[Slot], values: Sequence[Slot]) -> None:
        """Gives `slots`, which were reserved earlier, the values of other slots."""
        for slot, value in zip(slots, values, strict=True):
            if slot != value:
                self.steps.append(Alias((value,), (slot,), None, checkpoints=self._checkpoints))

    def split(self, slot: Slot, axis: Axis) -> Slot:
        aval = self.avals[slot]
        return self.emit(Split, [slot], [jax.core.ShapedArray(aval.shape[1:], aval.dtype)], axis)[0]

    def join(self, slot: Slot, axis: Axis) -> Slot:
        aval = self.avals[slot]
        return self.emit(Join, [slot], [jax.core.ShapedArray((axis.size, *aval.shape), aval.dtype)], axis)[0]

    def emit_count(self, axes: Sequence[Axis], follows: Sequence[Slot] = ()) -> Slot:
        return self.emit(Count, [], [jax.core.ShapedArray((), np.dtype("uint32"))], tuple(axes), tuple(follows))[0]

    def emit_exists(self, flags: Sequence[Slot], axes: frozenset[Axis]) -> Slot:
        return self.emit(Exists, flags, [jax.core.ShapedArray((), np.dtype(bool))], axes)[0]

    def add_axis(self, name: str, kind: Any, size: int, order: int | None = None, **fields: Any) -> Axis:
        axis = Axis(name, kind, size, self.reserve_orders(1) if order is None else order, **fields)
        self.axes[axis] = Measure()
        return axis

    def add_time_axis(self, length: int) -> Axis:
        return self.add_axis(self.reserve_time_name(), "time", length, depth=len(self.get_time_axes()) + 1)

    def reserve_time_name(self) -> str:
        self._time_names.add(name := self.make_unique_name("time"))
        return name

    def make_unique_name(self, name: str) -> str:
        """The qualified `name`, with a number if it is taken."""
        taken, name = {*self.names, *self._time_names, *(axis.name for axis in self.axes)}, self.qualify(name)
        return next(n for i in range(1, len(taken) + 2) if (n := name if i == 1 else f"{name}_{i}") not in taken)

    def reserve_orders(self, count: int) -> int:
        """The first of `count` values of `Axis.order`, for axes that belong at this point of the program."""
        self._next_order += count
        return self._next_order - count

    def update_measure(self, axis: Axis, **slots: Slot | None) -> None:
        self.axes[axis] = self.axes[axis]._replace(**slots)

    def get_time_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.within if axis.kind == "time")

    def qualify(self, name: str) -> str:
        return "/".join([*self.scopes, name])

    def reserve_name(self, name: str, kind: str) -> str:
        """Reserves the qualified `name` in the program's one namespace."""
        if name in self.names:
            raise make_duplicate_name_error(name, self.names[name], kind)
        self._uses[name] += 1
        self.nodes.append(name if self._uses[name] == 1 else f"{name}#{self._uses[name]}")
        self.names[name] = kind
        return name

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Emits `function`, which maps pytrees of arrays to a pytree of arrays, for pytrees of slots."""
        return self.replay(self.trace(function, *args), *args)

    def trace(self, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        return jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(self.avals.__getitem__, args))

    def replay(self, traced: tuple[Any, Any], *args: Any) -> Any:
        closed, shapes = traced
        outputs = self.inline(closed.jaxpr, [*map(self.add_constant, closed.consts), *jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def inline(self, jaxpr: Any, inputs: Sequence[Slot]) -> list[Slot]:
        """Emits `jaxpr` for the slots of its constants and arguments, and inlines every call in it."""
        slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atom: Any) -> Slot:
            return self.add_constant(atom.val) if isinstance(atom, jaxprs.Literal) else slots[atom]

        # Code with no line of its own counts as its caller: it may be an estimator's, or a library's cached trace.
        caller, is_own = (
            self.origin,
            jaxprs.has_statements(jaxpr) or (len(self.hooks) > 1 and jaxprs.is_user_code(jaxpr)),
        )
        for equation in jaxpr.eqns:
            self.origin = equation if is_own else caller
            outputs = self._emit_equation(equation, [read(atom) for atom in equation.invars])
            slots.update(zip(equation.outvars, outputs, strict=True))
        self.origin = caller
        return [read(atom) for atom in jaxpr.outvars]

    def inline_closed(self, jaxpr: Any, arguments: Sequence[Slot]) -> list[Slot]:
        """`inline`, for a jaxpr that holds its own constants."""
        return self.inline(jaxpr, [*map(self.add_constant, jaxpr.consts), *arguments])

    def inline_call(self, equation: jaxprs.Equation, inputs: Sequence[Slot]) -> list[Slot]:
        """Inlines a `jit`, or a `jax.checkpoint`, whose steps then carry its options."""
        options: dict[str, Any] = {
            name: equation.params[name] for name in ("policy", "prevent_cse") if name in equation.params
        }
        scopes = (RematScope(options, self.get_time_axes()),) if options else ()
        with self.use_predicate(self.when, self._checkpoints + scopes):
            return self.inline_closed(equation.params["jaxpr"], inputs)

    @contextlib.contextmanager
    def suspend_hooks(self) -> Iterator[None]:
        hooks, self.hooks = self.hooks, ()
        yield
        self.hooks = hooks

    def _emit_equation(self, equation: jaxprs.Equation, inputs: list[Slot]) -> Sequence[Slot]:
        avals: list[Any] = [var.aval for var in equation.outvars]
        if equation.primitive is marker_p:
            with jaxprs.annotate_error(equation):
                return self._on_marker(equation.params["marker"], inputs, avals)
        # The `hold` of an inner expectation must not stop the outer program's gradient.
        if equation.primitive is hold_p and equation.params["inner"]:
            return inputs
        if equation.primitive is infinitesimal_p and equation.params["inner"]:
            return [self.call(lambda: jnp.zeros(avals[0].shape, avals[0].dtype))]
        for hook in self.hooks:
            if (outputs := hook(self, equation, inputs)) is not None:
                return outputs
        if jaxprs.get_callee(equation) is not None:
            return self.inline_call(equation, inputs)
        if jaxprs.has_statements(equation):
            with jaxprs.annotate_error(equation):
                raise make_misplaced_error(equation.primitive.name)
        return self.emit(Op, inputs, avals, equation)

    def are_equal(self, a: Slot, b: Slot) -> bool:
        """Whether two slots are sure to hold equal values, as when one expression is written twice."""
        pending, seen = [(a, b)], set()
        while pending:
            if (pair := pending.pop()) not in seen and pair[0] != pair[1]:
                seen.add(pair)
                if (inputs := self._find_equality_conditions(*pair)) is None:
                    return False
                pending += inputs
        return True

    def _find_equality_conditions(self, a: Slot, b: Slot) -> list[tuple[Slot, Slot]] | None:
        """Pairs of slots whose equality would make `a` and `b` equal, or `None` if there are no such pairs."""
        if a in self.constants and b in self.constants:
            x, y = self.constants[a], self.constants[b]
            traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
            return [] if x is y or (not traced and np.array_equal(x, y)) else None
        p, q = self.producers.get(a), self.producers.get(b)
        if isinstance(p, Op) and isinstance(q, Op):
            alike = p.equation.primitive is q.equation.primitive and p.equation.params == q.equation.params
            alike = alike and p.outputs.index(a) == q.outputs.index(b) and len(p.inputs) == len(q.inputs)
        elif isinstance(p, Split | Join) and isinstance(q, Split | Join):
            alike = type(p) is type(q) and p.axis is q.axis
        else:
            return None
        return list(zip(p.inputs, q.inputs, strict=True)) if alike else None


def make_duplicate_name_error(name: str, first: str, second: str) -> GradiceError:
    error = PlateError if "plate" in first + second else GradiceError
    return error(
        f"The name {name!r} is used twice, for a {first} and for a {second}. "
        "Rename one, or put each in its own gd.scope."
    )


def make_misplaced_error(construct: str) -> GradiceError:
    return PlateError(
        f"A gradice statement, such as gd.sample, gd.cost or gd.key, is inside JAX's `{construct}`, where it cannot be "
        "followed. Move it outside, and map over rows with gd.plate."
    )
