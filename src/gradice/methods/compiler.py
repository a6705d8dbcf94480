"""The engine, together with the built-in estimators and methods."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import jax

from gradice.core.context import find_unbound_parameter
from gradice.core.tracing.location import bypass_trace_cache
from gradice.core.tracing.samplers import iter_equations
from gradice.distributions.base import Distribution
from gradice.engine.bind.binding import bind
from gradice.engine.build.builder import Hook
from gradice.engine.ir import verifier
from gradice.engine.ir.program import Program
from gradice.engine.lower.jax_control_flow import ControlFlow
from gradice.engine.lower.lowering import lower
from gradice.engine.lower.tracing import Traced, trace_program
from gradice.engine.method import Method
from gradice.engine.plan import MAX_SAMPLES, Plan, build_plan
from gradice.language.plates import StalePlateError
from gradice.lifting.credit.returns import expand_returned_costs, take_returned_cost
from gradice.lifting.lift import Inputs, lower_and_lift, remove_known_calls
from gradice.lifting.replication import count_samples, replicate_keys
from gradice.methods.boundaries import BoundaryChecks
from gradice.methods.catalog import list_applicable_names
from gradice.methods.defaults import refine_defaults
from gradice.methods.dreg.method import DoubleReparameterization
from gradice.methods.evolution.method import Populations
from gradice.methods.flip.difference import FlipDifferences
from gradice.methods.flip.method import Counterfactuals
from gradice.methods.guards.placement import find_guards
from gradice.methods.muprop.coefficient import GainTracker
from gradice.methods.particles.joint_samples import sample_jointly
from gradice.methods.particles.keys import fold_particle_keys
from gradice.methods.particles.method import ParticleFilters
from gradice.methods.replay.ratios import RatioMetrics
from gradice.methods.selection import Policy, apply_policy, select_bindings
from gradice.variables.objects.module import is_stateful

# Their hooks are called in this order.
METHODS: tuple[type[Method], ...] = (
    Populations,
    DoubleReparameterization,
    Counterfactuals,
    FlipDifferences,
    BoundaryChecks,
    RatioMetrics,
)


@dataclass(frozen=True)
class Options:
    """How to compile a function.

    Attributes:
        keep_output: Whether the caller reads what it returns, apart from a returned cost.
        has_aux: Whether a function without a cost statement returns a pair, of its cost and anything else.
        is_estimated: Whether the caller needs its costs. `gd.run` does not, and sums over no block.
        lifts: Whether the samplers of ordinary JAX become sites.
        inspect: Whether to keep the values that `gd.trace` shows.
        names_values: Whether to keep those that are named, if the program has a particle filter.
        max_steps: The most iterations of a `jax.lax.while_loop` that samples.
        has_data: Whether the arguments after the first are known never to be differentiated.
        key: The argument for a parameter `key` that is left open. By default it is `gd.key()`.
        tracker: A trainer's record of whether a control variate has helped.
    """

    keep_output: bool = False
    has_aux: bool = False
    is_estimated: bool = True
    lifts: bool = True
    inspect: bool = False
    names_values: bool = False
    max_samples: int = MAX_SAMPLES
    max_steps: int | None = None
    num_samples: int | None = None
    has_data: bool = False
    key: jax.Array | None = None
    tracker: GainTracker | None = None


class Source(NamedTuple):
    """The arguments of a call of `gd.expectation`."""

    function: Callable[..., Any]
    policy: Policy
    options: Mapping[str, Any]


# So that a loss, with its `max_steps` and `num_samples`, can be passed wherever a program can.
SOURCES: MutableMapping[Callable[..., Any], Source] = weakref.WeakKeyDictionary()


def find_source(function: Callable[..., Any]) -> Source:
    """What `function` was made from, if `gd.expectation` made it, and otherwise `function` itself."""
    source = SOURCES.get(function) if isinstance(function, FunctionType) else None
    return source or Source(function, lambda *_: None, {})


def map_source(function: Callable[..., Any], wrap: Callable[[Any], Any]) -> Callable[..., Any]:
    """`wrap(function)`. If `gd.expectation` made `function`, its source is wrapped, and keeps that call's options."""
    source = find_source(function)
    if (wrapped := wrap(source.function)) is source.function or source.function is function:
        return function if wrapped is source.function else wrapped

    @functools.wraps(wrapped, updated=())
    def alias(*args: Any, **kwargs: Any) -> Any:
        return wrapped(*args, **kwargs)

    SOURCES[alias] = source._replace(function=wrapped)
    return alias


def bind_program(
    function: Callable[..., Any], args: Any, kwargs: Any, policy: Policy, **given: Any
) -> tuple[Traced, Program]:
    """Traces, lowers and lifts `function`, and selects and binds its estimators. `given` are fields of `Options`.

    The defaults stay `Score` and `Pathwise`, which only `make_plan` refines.
    """
    traced, program, options = _select(function, args, kwargs, policy, given)
    return traced, _bind(program, options)


def _select(
    function: Callable[..., Any], args: Any, kwargs: Any, policy: Policy, given: Mapping[str, Any]
) -> tuple[Traced, Program, Options]:
    """The abstract program, with a binding for each site."""
    source = find_source(function)
    options = Options(**{**source.options, **given})
    if options.key is not None and find_unbound_parameter(source.function, "key", args) is not None:
        kwargs = {"key": options.key, **kwargs}
    own = set(map(id, jax.tree.leaves(args[:1], is_leaf=is_stateful)))
    later = [x for x in jax.tree.leaves((args[1:], kwargs), is_leaf=is_stateful) if id(x) not in own]

    def choose(name: str, distribution: Distribution) -> Any:
        return policy(name, distribution) or source.policy(name, distribution)

    try:
        traced, program = _lift(trace_program(source.function, args, kwargs), choose, later, options)
    except StalePlateError:  # a helper under `jax.jit` has reused a trace from a plate of another size
        with bypass_trace_cache():
            traced, program = _lift(trace_program(source.function, args, kwargs), choose, later, options)
    with jax.numpy_dtype_promotion("standard"):  # the strict flag is for the user's own arithmetic
        program = select_bindings(program, choose)
        if options.is_estimated:
            count = count_samples(program, options.num_samples, later)
            program = replicate_keys(program, count, with_sites=options.num_samples is not None)
        return traced, sample_jointly(expand_returned_costs(program)), options


def _bind(program: Program, options: Options) -> Program:
    with jax.numpy_dtype_promotion("standard"):
        program = verifier.verify_pass("select", remove_known_calls(program))
        return verifier.verify_pass("bind", bind(program, list_applicable_names, inspect=options.inspect))


def _lift(traced: Traced, policy: Policy, later: Collection[Any], options: Options) -> tuple[Traced, Program]:
    """The abstract program, with the user's estimators. `later` are the arrays of the arguments after the first."""
    output, markers = traced.output, (equation.params.get("marker") for equation in iter_equations(traced.jaxpr))
    has_filter = options.names_values and any(getattr(marker, "num_particles", None) for marker in markers)

    def lower_with(control_flow: ControlFlow, hook: Hook | None) -> Program:
        nonlocal output
        program = lower(
            traced,
            [*filter(None, [hook]), control_flow.lower],
            keep_output=options.keep_output,
            max_samples=options.max_samples,
            inspect=options.inspect or has_filter,
            marginalize=options.is_estimated,
        )
        program = fold_particle_keys(traced, program)
        if options.is_estimated and not program.costs:
            program, output = take_returned_cost(
                program, traced.output, has_aux=options.has_aux, inspect=options.inspect
            )
        return apply_policy(verifier.verify_pass("lower", program), policy)

    with jax.numpy_dtype_promotion("standard"):
        if options.lifts:
            inputs = Inputs(later, later if options.has_data else ())
            program = lower_and_lift(traced, lower_with, options.max_steps, inputs, policy)
        else:
            program = lower_with(ControlFlow(options.max_steps), None)
    return dataclasses.replace(traced, output=output), verifier.verify_pass("lift", program)


def find_methods(program: Program) -> Sequence[Method]:
    """An instance of each method that handles some site of the program."""
    estimated = [(index, site) for index, site in enumerate(program.sites) if site.binding is not None]
    return [
        method(indices)
        for method in METHODS
        if (indices := [index for index, site in estimated if method.handles(program, site)])
    ]


def make_plan(
    function: Callable[..., Any], args: Any, kwargs: Any, policy: Policy, *, guard: bool = True, **given: Any
) -> Plan:
    """Runs all the static passes. `given` are fields of `Options`, and `guard` is for a derivative."""
    traced, program, options = _select(function, args, kwargs, policy, given)
    with jax.numpy_dtype_promotion("standard"):
        program, terms = refine_defaults(traced, program, options.tracker, explain=options.inspect)
    program = _bind(program, options)
    methods = [*find_methods(program), *terms, *([ParticleFilters()] if program.filters else [])]
    return build_plan(traced, program, methods, find_guards if guard else lambda _: {})
