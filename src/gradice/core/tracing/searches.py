"""Finds how `vmap` has laid out the operands and the result of `searchsorted` or `digitize`.

Their equation does not say, and shapes cannot tell dimensions of one size apart. So it is run on random signs.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradice.core.tracing.jaxprs import Equation, apply_equation

_MIN_ENTRY_COUNT = 256  # over all trials, so that no wrong layout agrees by chance


def find_result_order(equation: Equation) -> tuple[int, ...] | None:
    """The permutation that lays out the result as the queries are, if there is one."""
    edges, queries = _get_shapes(equation)
    shape: Any = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    if len(shape) != len(queries):
        return None
    orders = [x for x in itertools.permutations(range(len(shape))) if tuple(shape[i] for i in x) == queries]
    for signs in _iter_signs(queries) if len(orders) > 1 else ():
        is_above = _search(equation, np.zeros(edges), signs)
        orders = [order for order in orders if np.array_equal(is_above.transpose(order), signs > 0)]
    return next(iter(orders), None)


def has_aligned_edges(equation: Equation, order: tuple[int, ...]) -> bool:
    """Whether all queries share their edges, or each has its own in the last dimension, at its own index."""
    edges, queries = _get_shapes(equation)
    if edges[:-1] != queries or len(set(edges)) == len(edges):
        return edges[:-1] in ((), queries)
    return all(
        np.array_equal(
            _search(equation, np.broadcast_to(x[..., None], edges), np.zeros(queries)).transpose(order), x < 0
        )
        for x in _iter_signs(queries)
    )


def _get_shapes(equation: Equation) -> list[tuple[int, ...]]:
    """Those of the edges and of the queries."""
    return _order_operands(equation, [x.aval.shape for x in equation.invars])  # type: ignore[attr-defined]


def _order_operands(equation: Equation, operands: list[Any]) -> list[Any]:
    return operands if equation.params["name"] == "searchsorted" else operands[::-1]


def _iter_signs(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    rng, size = np.random.default_rng(0), max(int(np.prod(shape)), 1)
    return (rng.choice([-1, 1], shape) for _ in range(-(-_MIN_ENTRY_COUNT // size)))


def _search(equation: Equation, edges: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Whether each query is beyond its edges. The offset of 1 is for unsigned integers."""
    operands = zip(_order_operands(equation, [edges, queries]), equation.invars, strict=True)
    with jax.core.eval_context():
        return np.asarray(apply_equation(equation, *((1 + x).astype(v.aval.dtype) for x, v in operands))[0]) > 0  # type: ignore[attr-defined]
