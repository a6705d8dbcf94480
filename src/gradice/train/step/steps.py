"""One update and one evaluation, made from a program."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradice.core.arrays import widen
from gradice.core.context import Context, find_unbound_parameter, takes_context
from gradice.core.errors import ArgumentError
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.stateful import find_stateful_calls
from gradice.language.keys import key as make_key
from gradice.methods.compiler import map_source
from gradice.methods.evolution.estimator import ranks_costs
from gradice.methods.evolution.sharding import has_population
from gradice.methods.muprop.coefficient import GainTracker
from gradice.programs.batches import make_batch_loss
from gradice.train.data.batches import get_batch_size
from gradice.train.devices import Placement
from gradice.train.loop import StepResult
from gradice.train.metrics.records import compute_weighted_means
from gradice.train.metrics.reporting import collect_reported_values, reduce_runtime_checks
from gradice.train.step.checks import Checks
from gradice.train.step.models import Model
from gradice.transforms.grad import grad
from gradice.transforms.optimizer import Optimizer
from gradice.transforms.scan import scan
from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.variable import Variable, assign_all
from gradice.variables.staging.capture import capture
from gradice.variables.staging.scopes import Transaction
from gradice.variables.trees.snapshot import state
from gradice.variables.trees.state import FlatState, State

# The weight of a part with no active row. If all parts are empty, it preserves the costs outside the plate.
_EMPTY_PART_WEIGHT = 1e-12
_MAX_EXPLAINED_COSTS = 16  # each cost takes a backward pass to compile


class Gradient(NamedTuple):
    """A gradient, with the reported values and the runtime checks of its loss."""

    grads: State
    metrics: dict[tuple[str, str | None], jax.Array]
    runtime_checks: dict[str, jax.Array]

    @property
    def loss(self) -> jax.Array:
        return next(iter(self.metrics.values()))

    def checks(self, allow_infinite_costs: bool = False) -> Checks:
        finite = {label: value for (_, label), value in self.metrics.items() if label}
        if allow_infinite_costs:
            finite = {label: jnp.where(jnp.isinf(value), 0, value) for label, value in finite.items()}
        finite |= {f"the gradient of {name!r}": g for name, g in FlatState(self.grads).items()}
        return Checks.create(finite, self.runtime_checks)


class ProgramSteps:
    """The steps of a trainer that was given a program."""

    def __init__(
        self, program: Any, model: Model, optimizer: Optimizer, estimators: Any, parts: int, devices: Placement
    ) -> None:
        self._program, self._model, self._optimizer = program, model, optimizer
        self._estimators, self._parts, self._devices = estimators, parts, devices
        self._weights = VarCollection(zip(optimizer._names, optimizer._weights, strict=True))
        self.tracker = GainTracker()
        self._traced = self._has_population = self._ranks_costs = False
        self._stateful: list[str] = []  # the names of the stateful black boxes
        self._line_search_blockers: dict[
            str, str
        ] = {}  # the estimator's name, for each site that rules out a line search

    def update(self, batch: Any, context: Context, key: jax.Array) -> StepResult:
        with Transaction() as scope:
            grads, metrics, _ = gradient = self._compute_gradient(batch, context, key)
        before = {variable: variable.value for variable in scope.written}
        assign_all(scope.written.items(), check=False)
        values = {name: value for (name, _), value in metrics.items()}
        optional_args = {"value": gradient.loss, "value_fn": self._make_value_fn(batch, context, key, before)}
        checks = gradient.checks(allow_infinite_costs=self._ranks_costs)
        return StepResult(values, checks, commit=lambda: self._optimizer._update(grads, {}, optional_args))

    def evaluate(self, batch: Any, context: Context, key: jax.Array) -> StepResult:
        if self._model.statistics.variables:  # only a training step tells whether it updates them
            self._trace_for_inspection(batch, Context(context.step, context.global_batch_size), key)
        loss, (aux, rows) = self._compute_loss(batch, context, key)
        metrics = {name: value for (name, _), value in collect_reported_values(loss, aux, summable=True).items()}
        return StepResult(metrics, Checks.create({}, reduce_runtime_checks(aux)), rows)

    def explain(self, batch: Any, context: Context, key: jax.Array) -> StepResult:
        """Checks each cost's own gradient, to identify which made the sum non-finite."""

        def flag_non_finite(cost: str) -> jax.Array:
            with Transaction():  # each cost reads the same variable values as the update
                grads = self._compute_gradient(batch, context, key, cost).grads
            return jnp.where(Checks.create(FlatState(grads), {}).failed.any(), jnp.nan, 0.0)

        with Transaction():
            _, (aux, _) = self._compute_loss(batch, context, key)
        costs = aux.costs if len(aux.costs) <= _MAX_EXPLAINED_COSTS else {}
        return StepResult({}, Checks.create({f"the cost {name!r}": flag_non_finite(name) for name in costs}, {}))

    def get_program(self, batch: Any, *, training: bool = True) -> Callable[..., Any]:
        """The user's program as a function of `(model, batch)` that stores the model's batch statistics."""
        program = self._program if batch is not None else map_source(self._program, _make_batch_optional)
        return map_source(program, lambda source: self._model.adapt_program(source, training=training))

    def _compute_loss(self, batch: Any, context: Context, key: jax.Array) -> Any:
        program = self.get_program(batch, training=context.training)
        if not context.training:
            loss = make_batch_loss(
                program, estimators=self._estimators, true_draws=True, on_trace=_reject_stateful_validation
            )
            return loss(self._model.value, batch, key=key, context=context)
        loss = make_batch_loss(
            program,
            estimators=self._estimators,
            is_part=self._parts > 1,
            tracker=self.tracker,
            on_trace=self._inspect_program,
        )
        return loss(self._model.value, batch, key=key, context=context)

    def _trace_for_inspection(self, batch: Any, context: Context, key: jax.Array) -> None:
        """Traces a training step for `_inspect_program`, unless one has been traced. The trace is not executed."""
        if not self._traced:
            capture(lambda: [self._compute_loss(batch, context, key)[0]])

    def _shard_batch(self, batch: Any, context: Context, key: jax.Array) -> Any:
        """The batch, sharded by rows. If a population is sharded over the devices, the batch is replicated."""
        if self._devices.count > 1:
            self._trace_for_inspection(batch, context, key)
        return self._devices.replicate(batch) if self._has_population else batch

    def _inspect_program(self, program: Program) -> None:
        self._stateful = [call.host.name for call in find_stateful_calls(program.steps)]
        if self._stateful and self._parts > 1:
            raise ArgumentError(
                f"{self._stateful[0]} is stateful, so it must run once in each step, and accumulate= would run it for "
                "each part. Leave accumulate out. To save memory, use reuse=gd.Reuse(1, minibatches=...)."
            )
        statistics = self._model.statistics
        if not self._traced and statistics.variables and not statistics.updated:
            example = ".".join(next(iter(statistics.variables)))
            warnings.warn(
                f"The model has batch statistics, such as {example!r}, that training will never update. Return the new "
                "ones from the program: Equinox's state, Linen's updates, or nnx.state(model). If they are meant to be "
                "frozen, return them unchanged.",
                stacklevel=2,
            )
        self._traced, self._has_population = True, has_population(program)
        self._ranks_costs = any(ranks_costs(site.estimator) for site in program.sites)
        self._line_search_blockers = {
            s.name: type(s.estimator).__name__ for s in program.sites if not _is_loss_derivative(program, s)
        } | {block.name: "a particle filter" for block in program.filters}

    def _make_value_fn(
        self, batch: Any, context: Context, key: jax.Array, before: Mapping[Variable, jax.Array]
    ) -> Callable[[State], jax.Array]:
        """The function that a line search probes: this step's loss, with the same samples, at other weights.

        `before` has the values from before this step, of the variables that it has written.
        """

        def value_fn(params: State) -> jax.Array:
            for name in self._stateful:
                raise ArgumentError(
                    f"The optimiser has a line search, which runs the program again, and {name} is stateful. Use an "
                    "optimiser without a line search, such as optax.adam."
                )
            for site, estimator in self._line_search_blockers.items():
                raise ArgumentError(
                    "The optimiser has a line search, which needs the gradient to be the derivative of the step's "
                    f"loss. At site {site!r}, the gradient from {estimator} is not. Use gd.Enumerate or gd.Pathwise "
                    "there, or an optimiser without a line search, such as optax.adam."
                )
            fixed = jax.lax.stop_gradient(params)
            with Transaction({**before, **{self._weights[name]: x for name, x in FlatState(fixed).items()}}):
                gradient = self._compute_gradient(batch, context, key)
            # This has the loss's value and first derivative. Differentiating the loss itself would keep the
            # intermediate results of all the parts in memory at once.
            terms = jax.tree.map(lambda g, x, x0: (g * (x - x0)).real.sum(), gradient.grads, params, fixed)
            return gradient.loss + sum(term.astype(gradient.loss.dtype) for term in jax.tree.leaves(terms))

        return value_fn

    def _compute_part_gradient(
        self, batch: Any, context: Context, key: jax.Array, cost: str | None
    ) -> tuple[Gradient, Any]:
        batch = self._shard_batch(batch, context, key)

        def objective(_: VarCollection) -> tuple[jax.Array, Any]:
            loss, (aux, rows) = self._compute_loss(batch, context, key)
            return loss if cost is None else aux.costs[cost], (loss, aux, rows)

        grads, (loss, aux, rows) = grad(objective, has_aux=True)(self._weights)
        metrics = collect_reported_values(loss, aux, summable=self._parts > 1)
        return Gradient(self._devices.shard_state(grads), metrics, reduce_runtime_checks(aux)), rows

    def _compute_gradient(self, batch: Any, context: Context, key: jax.Array, cost: str | None = None) -> Gradient:
        """The gradient of the loss or of one `cost`. Parts are averaged by their active rows."""
        if self._parts == 1:
            return self._compute_part_gradient(batch, context, key, cost)[0]

        def add(total: Any, item: Any) -> tuple[Any, Any]:
            part, part_key = self._devices.shard_rows(item[0]), item[1]
            # Each part is treated as a complete batch, and then weighted by its fraction of the active rows.
            own = Context(context.step, get_batch_size(part) or None)
            (grads, metrics, runtime_checks), rows = self._compute_part_gradient(part, own, part_key, cost)
            weight = jnp.maximum(rows, _EMPTY_PART_WEIGHT).astype(float)
            order[:] = metrics
            total = jax.tree.map(
                lambda accumulated, g: accumulated + weight.astype(accumulated.dtype) * g.astype(accumulated.dtype),
                total,
                grads,
            )
            return total, (
                weight,
                weight * jnp.stack([jnp.asarray(x, float) for x in metrics.values()]),
                runtime_checks,
            )

        order: list[Any] = []
        weights = state(self._weights)
        total = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), weights)
        rows = sums = jnp.zeros(())
        runtime_checks: dict[str, jax.Array] = {}
        for parts in _split_batch(batch, jax.random.split(key, self._parts)):
            total, (part_rows, part_sums, part_checks) = scan(add, total, parts)
            rows, sums = rows + part_rows.sum(), sums + part_sums.sum(0)
            runtime_checks |= {
                message: failed.any() | runtime_checks.get(message, False) for message, failed in part_checks.items()
            }
        grads = jax.tree.map(lambda g, weight: (g / rows.astype(g.dtype)).astype(weight.dtype), total, weights)
        means = compute_weighted_means(dict(zip((name for name, _ in order), sums / rows, strict=True)))
        return Gradient(grads, {key: means[key[0]] for key in order if key[0] in means}, runtime_checks)


def _reject_stateful_validation(program: Program) -> None:
    for call in find_stateful_calls(program.steps):
        raise ArgumentError(
            f"{call.host.name} is stateful, so running the program on validation data would disturb training. Pass "
            "fit(evaluate=function) in place of validation=, and give that function an environment of its own."
        )


def _is_loss_derivative(program: Program, site: Site) -> bool:
    """Whether the site's gradient is that of the loss with its samples fixed, as when it is enumerated or pathwise."""
    return not program.is_random(site) or (site.pathwise and site.estimator.unbiased and not site.estimator.needs_costs)


def _split_batch(batch: Any, keys: jax.Array) -> Iterator[tuple[Any, jax.Array]]:
    """The parts, one for each key, in at most two stacks: those that have one row more, and then the rest."""
    if batch is None:
        yield None, keys
        return
    size, longer = divmod(get_batch_size(batch), len(keys))
    for start, own, rows in [(0, keys[:longer], size + 1), (longer * (size + 1), keys[longer:], size)]:
        if len(own) and rows:
            yield _stack_parts(batch, start, len(own), rows), own


def _stack_parts(batch: Any, start: int, count: int, rows: int) -> Any:
    return jax.tree.map(lambda x: x[start : start + count * rows].reshape(count, rows, *x.shape[1:]), batch)


def _make_batch_optional(program: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a program that needs no data leave out the parameter."""
    others = [p for p in list(inspect.signature(program).parameters.values())[1:] if p.name not in ("context", "key")]
    if any(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in others):
        return program

    def run_without_batch(model: Any, _: None, context: Context) -> Any:
        options = {"context": context} if takes_context(program) else {}
        return program(model, **options, **({"key": make_key()} if find_unbound_parameter(program, "key", ()) else {}))

    return run_without_batch
