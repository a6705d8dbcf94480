"""Finds the steps at which a cost may be discontinuous in continuous noise."""

import functools
import math
from collections.abc import Collection, Mapping

from gradice.core.arrays import is_float
from gradice.core.tracing.jaxprs import Equation, get_bodies, is_user_code
from gradice.core.tracing.samplers import SEARCHES, is_inlined_from, iter_equations, iter_frames
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.primitives import TABLE, get_traits
from gradice.engine.ir.statements import AbstractSite
from gradice.engine.ir.steps import Op, Step
from gradice.lifting.continuous.continuity import is_continuous, is_discontinuous
from gradice.lifting.continuous.noise import find_noisy_slots, is_named_pathwise, is_noise_source
from gradice.lifting.dataflow import Dataflow, KnownCall, get_arguments

# Library functions that compare, round or search inside: the names of functions, by a part of the path of their file.
_SMOOTH_FUNCTIONS = {
    "/jax/": """logsumexp norm solve inv det slogdet expm matrix_norm vector_norm hypot sinc logaddexp log_ndtr ndtr
    ndtri xlogy xlog1py _var standardize"""
}
_CONTINUOUS_FUNCTIONS = {
    "/jax/": _SMOOTH_FUNCTIONS["/jax/"] + " _interp _map_coordinates quantile _quantile median logpdf logcdf",
    "/numpyro/distributions/": "log_prob __call__ _inverse log_abs_det_jacobian",
    "/optax/": "projection_simplex _projection_unit_simplex _multiclass_sparsemax_loss",
    "/distrax/": "log_prob forward inverse forward_and_log_det inverse_and_log_det",
}
_DISCONTINUOUS_FLOATS = ("rem", "atan2", "eig", "schur", "qr", "geqrf", "geqp3", "eigh", "svd", "approx_top_k", "while")


class Discontinuities:
    """The candidates of one program. The identity test runs only for those that a derivative reaches.

    Args:
        relevant: The slots that some cost depends on.
    """

    def __init__(self, dataflow: Dataflow, relevant: Collection[Slot]) -> None:
        self._dataflow, self._relevant = dataflow, relevant
        self.noisy = find_noisy_slots(dataflow)
        self._candidates = [step for step in dataflow.program.steps if self._is_candidate(step)]
        self._is_continuous = functools.cache(self._test_continuity)
        self._needs_resolution = functools.cache(self._test_need)

    def find(self, differentiable: set[Slot]) -> list[Step]:
        """Those that a derivative of the `differentiable` slots moves, in the order of the program.

        An undecided one is left out if the user has named a pathwise estimator for all its noise.
        """
        return [step for step in self._find_moved(differentiable) if self._needs_resolution(step)]

    def find_continuous(self, differentiable: set[Slot]) -> set[Step]:
        """The candidates that such a derivative moves, and whose two sides meet."""
        return set(filter(self._is_continuous, self._find_moved(differentiable)))

    def find_noisy_ancestors(self, step: Step) -> set[Slot]:
        slots = self.noisy.intersection(get_deciding_slots(step))
        return self._dataflow.find_ancestors(slots, lambda *edge: self.noisy.intersection(get_arguments(*edge)))

    def find_sources(self, step: Step) -> list[Step]:
        """The samplers and sites with whose noise the step's operands vary."""
        steps = dict.fromkeys(self._dataflow.producers[slot] for slot in sorted(self.find_noisy_ancestors(step)))
        return [x for x in steps if isinstance(x, AbstractSite) or is_noise_source(x)]

    def _find_moved(self, differentiable: set[Slot]) -> list[Step]:
        return [step for step in self._candidates if not differentiable.isdisjoint(get_deciding_slots(step))]

    def _test_need(self, step: Step) -> bool:
        if self._is_continuous(step):
            return False
        is_open = is_noise_source(step) or not all(
            is_named_pathwise(self._dataflow, x) for x in self.find_sources(step)
        )
        return is_open or is_discontinuous(self._dataflow, step, self._relevant, self.noisy)

    def _is_candidate(self, step: Step) -> bool:
        is_search = isinstance(step, KnownCall) and step.function in SEARCHES
        if not (is_search or isinstance(step, Op)):
            return False
        if self.noisy.isdisjoint(get_deciding_slots(step)) and not is_noise_source(step):
            return False
        if not any(slot in self._relevant for slot in self._get_stepwise_outputs(step)):
            return False
        if isinstance(step, Op) and step.name in ("eq", "ne"):
            return step.inputs[0] != step.inputs[1] and not self._tests_infinity(step) and self._has_atom(step)
        return not (isinstance(step, Op) and (step.name == "is_finite" or self._tests_infinity(step)))

    def _get_stepwise_outputs(self, step: Step) -> list[Slot]:
        avals = self._dataflow.avals
        if not isinstance(step, Op):
            return list(step.outputs)
        if step.traits.control in ("custom", "scan", "cond") or not any(is_float(avals[x]) for x in step.inputs):
            return []  # a custom derivative is deliberate, and a loop or branch that matters has been opened
        if step.name == "while" and not is_inlined_from(step.equation, "binomial"):  # it has been opened too
            return []
        if step.traits.control == "call":  # one that cannot be opened, such as `shard_map`
            inner = (x for body in get_bodies(step.equation) for x in iter_equations(body))
            return list(step.outputs) if any(map(_is_stepwise, inner)) else []
        if step.traits.sorts:
            return list(step.outputs[1:])
        is_stepwise = step.traits.piecewise_constant or step.name in _DISCONTINUOUS_FLOATS or step.name not in TABLE
        outputs = enumerate(step.outputs)
        return [x for i, x in outputs if not is_float(avals[x]) or (is_stepwise and i not in step.traits.continuous)]

    def _tests_infinity(self, op: Op) -> bool:
        literals = map(self._dataflow.get_literal, op.inputs)
        return self._dataflow.avals[op.outputs[0]].dtype == bool and any(
            x is not None and math.isinf(x) for x in literals
        )

    def _has_atom(self, test: Op) -> bool:
        """Whether the two sides of an equality can be equal with positive probability, as `x` and `x.max()` can."""
        steps = map(self._dataflow.producers.get, self.find_noisy_ancestors(test))
        return any(isinstance(step, Op) and self._may_be_flat(step) for step in steps)

    def _may_be_flat(self, op: Op) -> bool:
        """Whether a function of noise can be constant on a whole interval, as `relu(x)` and `x * (x > 0)` are."""
        if op.name == "mul":
            return any(slot in self._random and slot not in self.noisy for slot in op.inputs)
        is_selection = op.traits.selects and (not op.traits.linear or op.name in ("select_n", "gather"))
        return is_selection or op.name in ("abs", "custom_jvp_call")

    @functools.cached_property
    def _random(self) -> set[Slot]:
        return self._dataflow.find_descendants(self.noisy)

    def _test_continuity(self, step: Step) -> bool:
        return _is_in_function(step, _CONTINUOUS_FUNCTIONS) or (
            isinstance(step, Op) and is_continuous(self._dataflow, step, self._relevant)
        )


def _is_stepwise(equation: Equation) -> bool:
    traits, has_float = get_traits(equation.primitive.name), any(is_float(x.aval) for x in equation.invars)
    makes_integer = not all(is_float(x.aval) for x in equation.outvars) and not traits.control
    return has_float and (makes_integer or traits.piecewise_constant or traits.discontinuous)


def get_deciding_slots(step: Step) -> tuple[Slot, ...]:
    """The inputs whose values decide on which side of a discontinuity the step is."""
    if isinstance(step, Op) and step.traits.sorts:
        return step.inputs[: step.equation.params["num_keys"]]
    return step.operands if isinstance(step, KnownCall) else step.inputs


def is_in_smooth_function(step: Step) -> bool:
    return _is_in_function(step, _SMOOTH_FUNCTIONS)


def _is_in_function(step: Step, functions: Mapping[str, str]) -> bool:
    """It reads the caller's equation, since one inside a `jit` has the stack of whichever call was traced first."""
    equation = step.origin or step.equation  # type: ignore[attr-defined]
    if equation.primitive.name == "jit" and not is_user_code(equation.params["jaxpr"]):
        if equation.params["name"] == "_interp":  # `left` and `right` need not meet the table
            return len(equation.invars) == 3 and "_interp" in functions["/jax/"]
        if equation.params["name"] == "_map_coordinates":  # of order 0, it rounds, and takes no floor
            names = {inner.primitive.name for inner in iter_equations(equation.params["jaxpr"])}
            return "floor" in names and "_map_coordinates" in functions["/jax/"]
        return equation.params["name"] in functions["/jax/"].split() or _has_frame(equation, functions)
    return _has_frame(equation, functions)


def _has_frame(equation: Equation, functions: Mapping[str, str]) -> bool:
    if any(code.co_name == "pdf" for code in iter_frames(equation)):  # it turns the −∞ outside a support into a step
        return False
    for code in iter_frames(equation):
        path = code.co_filename.replace("\\", "/")
        if any(directory in path and code.co_name in names.split() for directory, names in functions.items()):
            return True
        if not any(directory in path for directory in _CONTINUOUS_FUNCTIONS):
            break  # the user's own code, which a library function may call back
    return False
