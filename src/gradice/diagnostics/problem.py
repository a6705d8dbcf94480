"""A program's derivative as a pure function of a key."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float, is_key, is_single_key, widen
from gradice.core.checks import as_key
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import is_traced
from gradice.core.tracing import jaxprs
from gradice.core.tracing.traces import is_top_level
from gradice.diagnostics.budget import SamplingBudget
from gradice.diagnostics.moments import Moments, compute_moments
from gradice.distributions.arrays import promote_arrays
from gradice.estimators.base import Estimator
from gradice.programs.expectation import make_loss
from gradice.programs.overrides import Overrides
from gradice.programs.survey import SiteSummary, summarize_sites
from gradice.transforms.grad import grad, value_and_grad
from gradice.variables.objects.module import has_variables, is_stateful
from gradice.variables.objects.variable import read_variable
from gradice.variables.staging.arguments import partition_tree
from gradice.variables.staging.capture import capture
from gradice.variables.trees.filters import Filter

FULL_HESSIAN = 32  # beyond this many parameters, a Hessian is seen through its product with one direction
LARGEST_FOOTPRINT = 2**32  # of a derivative that was not the user's own choice
FEWEST_DRAWS = 20  # that are made even after a deadline, since fewer say nothing of a variance
_BATCH_FOOTPRINT = 2**28
_LARGEST_BATCH = 2000


@dataclass(frozen=True)
class Derivative:
    """One choice of estimators, traced.

    Attributes:
        draw: `draw(inputs, key, index) -> (loss, entries)`, pure. Each index gives an independent estimate.
        batch: `draw`, compiled for a vector of indices.
        inputs: The part to differentiate, the arrays of the arguments, and the values of the variables that it reads.
        gradient: The shapes and dtypes of the gradient, a pytree.
        rows: How many vectors shaped like the gradient make up `entries`.
        random: Whether the result depends on the key.
        footprint: The bytes of all the values that a draw computes: a bound on its memory, and a proxy for its work.
    """

    draw: Callable[[list[Any], jax.Array, Any], tuple[jax.Array, jax.Array]]
    batch: Callable[[list[Any], jax.Array, Any], tuple[jax.Array, jax.Array]]
    inputs: list[Any]
    gradient: Any
    rows: int
    random: bool
    footprint: int

    @property
    def eps(self) -> float:
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(self.gradient))

    def of_part(self, part: int) -> "Derivative":
        """The derivative of that entry, where the function returns a vector. All parts share one compilation."""
        return dataclasses.replace(self, inputs=[jax.device_put(part), *self.inputs[1:]])

    def moments(
        self, key: jax.Array, effort: SamplingBudget, report: Callable[[float], None] = lambda _: None
    ) -> Moments:
        """Summarises many estimates, in batches that fit in memory."""
        draws = effort.draws(self.footprint) if self.random else 1
        size = min(max(_BATCH_FOOTPRINT // self.footprint, 1), draws, _LARGEST_BATCH)

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for start in range(0, draws, size):
                if start >= FEWEST_DRAWS and effort.remaining_seconds < 0:
                    return
                losses, entries = self.batch(self.inputs, key, np.arange(start, start + size))
                yield np.asarray(losses)[: draws - start], np.asarray(entries)[: draws - start]
                if not np.isfinite(np.asarray(entries)[: draws - start]).all():  # no more draws could mend the mean
                    return
                report(min(start + size, draws) / draws)

        return compute_moments(batches(), random=self.random, eps=self.eps)


class Problem:
    """A program with its arguments, to be differentiated `order` times with respect to the first."""

    def __init__(
        self,
        caller: str,
        program: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        wrt: Filter | None,
        key: jax.Array,
        order: int = 1,
    ) -> None:
        if not callable(program) or not args:
            raise ArgumentError(f"{caller} takes a program, and then its arguments. It differentiates the first one.")
        if not isinstance(kwargs, Mapping | None):
            raise ArgumentError(f"kwargs must be a dict of the program's keyword arguments, not {kwargs!r}.")
        if not is_top_level():
            raise ArgumentError(f"{caller} compiles and runs its own draws. Call it outside any transform or program.")
        self.program, self.args, self.kwargs, self.wrt, self.order = program, args, dict(kwargs or {}), wrt, order
        self.key, self.reference_key, self._direction_key, self.score_key = jax.random.split(as_key(key), 4)
        self.sites = self._survey()  # at once, since it refuses a program that may not be run many times

    def _survey(self) -> dict[str, SiteSummary]:
        sites = summarize_sites(self.program, self.args, self.kwargs)
        for name in (name for name, site in sites.items() if site.external):
            raise ArgumentError(
                f"Site {name!r} has a draw that was made elsewhere, so there is no way to draw it again, and no mean "
                "to take over draws. Test the program with drawn=None, on a simulator of the costs."
            )
        return sites

    def direction(self, size: int) -> jax.Array:
        """The vector that multiplies a large Hessian."""
        return jax.random.rademacher(self._direction_key, (size,), float)

    def derivative(self, estimators: Mapping[str, Estimator] | None) -> Derivative:
        """Traces the derivative of the program's loss under these estimators."""
        return self.differentiate(self._make_loss(estimators, reports=False), self.order)

    def _make_loss(self, estimators: Mapping[str, Estimator] | None, *, reports: bool) -> Callable[..., Any]:
        return make_loss(self.program, Overrides(estimators), fit=False, reports=reports, has_data=True)

    def differentiate(self, loss: Callable[..., jax.Array], order: int) -> Derivative:
        """Traces a derivative of a function that is called like the loss. Variables keep their values."""
        arrays, roots, outline = partition_tree((self.args, self.kwargs))
        shapes = []

        def traced(row: jax.Array, key: jax.Array, part: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            (first, *rest), kwargs = outline.fill(arrays, roots)
            weights, rebuild = _differentiable(first)

            def objective(weights: Any) -> jax.Array:
                value = _call_with_key(loss, (rebuild(weights), *rest), kwargs, key)
                return value[part] if value.ndim else value

            def gradient(weights: Any) -> tuple[jax.Array, jax.Array]:
                value, grads = value_and_grad(objective, wrt=self.wrt)(weights)
                shapes.append(jax.tree.map(lambda g: jax.ShapeDtypeStruct(g.shape, g.dtype), grads))
                return _ravel(grads), value

            def slope(weights: Any) -> tuple[jax.Array, jax.Array]:
                flat, value = gradient(weights)
                along = jax.nn.one_hot(row, flat.size) if flat.size <= FULL_HESSIAN else self.direction(flat.size)
                return (flat * along.astype(flat.dtype)).sum(), value

            entries, value = (gradient if order == 1 else grad(slope, has_aux=True, wrt=self.wrt))(weights)
            return [value.astype(float), _ravel(entries)]

        # On GPUs the default precision of matrix products is low enough to pass for a bias.
        with jax.default_matmul_precision("highest"):
            captured = capture(traced, 0, self.key, 0, *arrays)
        pure = jaxprs.as_function(captured.jaxpr)
        inputs = jax.device_put([0, *arrays, *map(read_variable, captured.reads)])
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes[0]))
        rows = size if order == 2 and size <= FULL_HESSIAN else 1

        def draw(inputs: list[Any], key: jax.Array, index: Any) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(key, index)
            if rows == 1:
                return tuple(pure(0, key, *inputs)[:2])
            losses, entries = jax.vmap(lambda row: pure(row, key, *inputs)[:2])(jnp.arange(rows))
            return losses[0], entries.ravel()

        random = jaxprs.find_used_inputs(captured.jaxpr.jaxpr, output=1)[1]  # whether the entries read the key
        batch = jax.jit(jax.vmap(draw, in_axes=(None, None, 0)))
        return Derivative(draw, batch, inputs, shapes[0], rows, random, rows * _footprint(captured.jaxpr))

    def faults(
        self, estimators: Mapping[str, Estimator] | None, key: jax.Array, draws: int, *, differentiate: bool = True
    ) -> list[str]:
        """The true messages of `aux.faults`, in the first draw that has any. The draws are `Derivative.moments`'s.

        Some runtime checks fail only under a derivative. Without `differentiate` those are left out.
        """
        loss = self._make_loss(estimators, reports=True)
        arrays, roots, outline = partition_tree((self.args, self.kwargs))
        messages: list[str] = []

        def traced(key: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            (first, *rest), kwargs = outline.fill(arrays, roots)
            weights, rebuild = _differentiable(first)

            def objective(weights: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
                value, aux = _call_with_key(loss, (rebuild(weights), *rest), kwargs, key)
                return value, aux.faults

            faults = (grad(objective, has_aux=True, wrt=self.wrt) if differentiate else objective)(weights)[1]
            messages.extend(faults)
            return list(faults.values())

        captured = capture(traced, key, *arrays)
        if not messages:
            return []
        pure = jaxprs.as_function(captured.jaxpr)

        @jax.jit
        def first_found(inputs: list[Any]) -> jax.Array:
            def next_draw(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                return state[0] + 1, jnp.stack(pure(jax.random.fold_in(key, state[0]), *inputs)[: len(messages)])

            start = jnp.zeros((), int), jnp.zeros(len(messages), bool)
            return jax.lax.while_loop(lambda state: (state[0] < draws) & ~state[1].any(), next_draw, start)[1]

        return list(itertools.compress(messages, first_found([*arrays, *map(read_variable, captured.reads)]).tolist()))


def _call_with_key(loss: Callable[..., Any], args: Any, kwargs: Any, key: jax.Array) -> Any:
    """Calls `loss` with fresh keys, derived from `key`, in the place of those among its later arguments."""
    leaves, treedef = jax.tree.flatten((args[1:], kwargs), is_leaf=is_stateful)
    for index, leaf in enumerate(leaves):
        if is_key(leaf) or is_single_key(leaf):
            fresh = jax.random.split(jax.random.fold_in(key, index), leaf.shape if is_key(leaf) else ())
            leaves[index] = fresh if is_key(leaf) else jax.random.key_data(fresh)
    later, kwargs = jax.tree.unflatten(treedef, leaves)
    return loss(args[0], *later, key=key, **kwargs)


def _differentiable(first: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What to differentiate, and the way back to the argument. A plain pytree gives up all but its float leaves."""
    if has_variables(first):
        return first, lambda model: model
    treedef: Any
    leaves, treedef = jax.tree.flatten(first)
    floats = [is_traced(leaf) and is_float(leaf) for leaf in leaves]
    if not any(keep and np.size(leaf) for leaf, keep in zip(leaves, floats, strict=True)):
        raise ArgumentError(
            "The program's first argument is the one that is differentiated, and it holds no floats. Write 1.0 for 1."
        )

    def rebuild(weights: Any) -> Any:
        supply = iter(jax.tree.leaves(weights))
        return treedef.unflatten([next(supply) if keep else leaf for leaf, keep in zip(leaves, floats, strict=True)])

    return treedef.unflatten([leaf if keep else None for leaf, keep in zip(leaves, floats, strict=True)]), rebuild


def _ravel(tree: Any) -> jax.Array:
    return jnp.concatenate(promote_arrays(*(widen(leaf).ravel() for leaf in jax.tree.leaves(tree))))


def _footprint(jaxpr: Any) -> int:
    total = 1
    for equation in jaxpr.eqns:
        values = (variable.aval for variable in equation.outvars)
        total += sum(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))
        total += sum(map(_footprint, jaxprs.get_bodies(equation)))
    return total
