"""Writes a random program as an ordinary JAX function, which does not call gradice.

The `idioms` of a node select among equivalent ways to write it. Each key is consumed once: it is either split, or
folded with distinct step indices, or passed to one sampler.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from tests.soak.grammar import (
    PARAMETER_SCALE,
    WEIGHTS,
    Assign,
    BestOf,
    BlackBox,
    Bound,
    Cost,
    Plate,
    Reduce,
    Scan,
    Scope,
    Site,
    Switch,
    While,
)
from tests.soak.samplers import SAMPLERS


def build_plain_function(program):
    """Returns `function(weights, key)`, whose result is a random cost with the program's objective as its mean."""

    def compute_cost(weights, key):
        return _write_body(program.body, Scope(zip(WEIGHTS, weights, strict=True)), key, {})

    return compute_cost


def list_idiom_options(node):
    """The independent choices for writing `node`. Each is a tuple of options, in which `None` is the default."""
    jit = None, None, None, "jit"
    match node:
        case Site():
            return [jit]
        case Plate():
            return [jit, (None, "batch shape") if _supports_batch_shape(node) else (None,)]
        case Scan():
            return [jit, (None, "fori_loop"), (None, "fold_in", "scanned keys"), (None, "running total")]
        case Switch():
            return [jit]
        case While():
            return [jit, (None, "fold_in")]
    return []


def _supports_batch_shape(plate):
    """Whether the body of `plate` can run on vectors, without `jax.vmap`."""
    return all(
        SAMPLERS[node.family].supports_batch if isinstance(node, Site) else isinstance(node, Cost | BlackBox)
        for node in plate.body
    )


def _to_float(x):
    return jnp.asarray(x, float)


def _write_body(body, scope, key, plates, batch_shape=()):
    """Returns the total cost of `body`, and adds the names that it defines to `scope`.

    `plates` maps the name of each enclosing plate to the weights of its rows, which are zero for a masked row.
    """
    total = jnp.zeros(batch_shape)
    for statement, statement_key in zip(body, jax.random.split(key, len(body)) if body else (), strict=True):
        write = functools.partial(_write_statement, statement, plates=plates, batch_shape=batch_shape)
        if "jit" in getattr(statement, "idioms", ()):
            write = jax.jit(write)
        cost, definitions = write(dict(scope), statement_key)
        total = total + cost
        scope.update(definitions)
    return total


def _write_statement(statement, values, key, plates, batch_shape):
    """Returns the statement's cost, and a dictionary of the values that it defines."""
    scope = Scope(values)
    match statement:
        case Site(name, parameter, family):
            x = jnp.broadcast_to(PARAMETER_SCALE * parameter(jnp, scope), batch_shape)
            return 0.0, {name: SAMPLERS[family].sample(key, x)}
        case Assign(name, value) | BlackBox(name, value):
            return 0.0, {name: value(jnp, scope)}
        case Cost(_, value, weight, condition):
            cost = value(jnp, scope) * weight(jnp, scope) if weight else value(jnp, scope)
            return jnp.where(condition(jnp, scope) > 0, cost, 0.0) if condition else cost, {}
        # Every row returns the cost of the whole group, so that cost is divided by the sum of the row weights.
        case Bound(_, log_weight, plate):
            log_weights, total_weight = jax.lax.all_gather(log_weight(jnp, scope), plate), plates[plate].sum()
            return -jnp.log(plates[plate] @ jnp.exp(log_weights) / total_weight) / total_weight, {}
        case BestOf(_, value, plate):
            pairs = itertools.combinations(jax.lax.all_gather(value(jnp, scope), plate), 2)
            minima = jnp.stack([jnp.minimum(*pair) for pair in pairs])
            return (1 + scope["a"]) * minima.mean() / plates[plate].sum(), {}
        case Reduce(name, source, plate):
            rows = jax.lax.all_gather(_to_float(scope[source]), plate)
            return 0.0, {name: _reduce_rows(statement, rows, plates[plate])}
        case Plate():
            return _write_plate(statement, scope, key, plates)
        case Scan():
            return _write_scan(statement, scope, key, plates)
        case Switch():
            return _write_switch(statement, scope, key)
        case While():
            return _write_while(statement, scope, key)
    raise TypeError(f"A plain JAX program cannot contain a {type(statement).__name__} statement.")


def _reduce_rows(reduction, rows, weights):
    if reduction.coefficients is None:
        return weights @ rows / weights.sum()
    return jnp.where(weights > 0, rows, 0.0) @ _to_float(reduction.coefficients)


def _write_plate(plate, scope, key, plates):
    data, indices = _to_float(plate.data), np.arange(len(plate.data))
    mask = indices != plate.masked_index
    if plate.weights is None:
        weights = mask * (plate.total or 1) / mask.sum()
    else:
        weights = mask * np.array(plate.weights)
        weights = weights * jnp.exp(plate.log_ratio(jnp, scope) * indices / 2) if plate.log_ratio else weights

    def run_rows(row, key, batch_shape=()):
        inner = Scope(scope, **{plate.name: row})
        cost = _write_body(plate.body, inner, key, plates | {plate.name: weights}, batch_shape)
        return cost, jnp.broadcast_to(inner[plate.result.source], batch_shape) if plate.result else None

    if "batch shape" in plate.idioms:
        costs, outputs = run_rows(data, key, data.shape)
    else:
        costs, outputs = jax.vmap(run_rows, axis_name=plate.name)(data, jax.random.split(key, len(data)))
    is_mean = plate.weights is None and plate.total is None and plate.masked_index is None
    definitions = {plate.result.name: _reduce_rows(plate.result, outputs, weights)} if plate.result else {}
    return costs.mean() if is_mean else (weights * costs).sum(), definitions


def _write_scan(scan, scope, key, plates):
    xs, length = _to_float(scan.xs), len(scan.xs)
    step_keys = jax.random.split(key, length) if "scanned keys" in scan.idioms else None
    carries_key = step_keys is None and "fold_in" not in scan.idioms
    has_running_total = "running total" in scan.idioms

    def run_step(state, inputs):
        (carry, carried_key, total), (index, x, step_key) = state, inputs
        if carries_key:
            carried_key, step_key = jax.random.split(carried_key)
        elif step_key is None:
            step_key = jax.random.fold_in(key, index)
        inner = Scope(scope, **carry, **{scan.name: x})
        cost = _write_body(scan.body, inner, step_key, plates)
        cost = cost if scan.discount == 1 else scan.discount**index * cost
        carry = {name: _to_float(inner[source]) for name, (_, source) in scan.carries.items()}
        output = _to_float(inner[scan.output]) if scan.output else None
        if has_running_total:
            return (carry, carried_key, total + cost), (None, output)
        return (carry, carried_key, None), (cost, output)

    def run_indexed_step(index, loop_state):
        state, buffers = loop_state
        state, results = run_step(state, (index, xs[index], None if step_keys is None else step_keys[index]))
        return state, jax.tree.map(lambda buffer, result: buffer.at[index].set(result), buffers, results)

    carry = {name: _to_float(init(jnp, scope)) for name, (init, _) in scan.carries.items()}
    state = carry, key if carries_key else None, jnp.zeros(()) if has_running_total else None
    if "fori_loop" in scan.idioms:
        buffers = None if has_running_total else jnp.zeros(length), jnp.zeros(length) if scan.output else None
        (carry, _, total), (costs, outputs) = jax.lax.fori_loop(0, length, run_indexed_step, (state, buffers))
    else:
        (carry, _, total), (costs, outputs) = jax.lax.scan(run_step, state, (jnp.arange(length), xs, step_keys))
    return total if has_running_total else costs.sum(), carry | ({scan.name: outputs @ xs} if scan.output else {})


def _write_switch(switch, scope, key):
    def run_branch(branch, branch_key):
        inner = Scope(scope)
        return _write_body(branch.body, inner, branch_key, {}), _to_float(inner[branch.output])

    pairs = zip(switch.branches, jax.random.split(key, len(switch.branches)), strict=True)
    branches = [functools.partial(run_branch, *pair) for pair in pairs]
    predicates = [_to_float(scope[name]) > 0 for name in switch.predicates]
    if len(predicates) == 1:
        cost, output = jax.lax.cond(predicates[0], *branches[::-1])
    else:
        cost, output = jax.lax.switch(sum(predicate.astype(int) for predicate in predicates), branches)
    return cost, {switch.name: output}


def _write_while(loop, scope, key):
    condition_key, body_key = jax.random.split(key)
    carries_key = "fold_in" not in loop.idioms

    def should_continue(state):
        index, value, is_active, _, _ = state
        if not loop.predicate:  # a condition function cannot update the state, so it must derive its key
            inner = Scope(scope, **{loop.name: value})
            _write_body([loop.condition], inner, jax.random.fold_in(condition_key, index), {})
            is_active = inner[loop.condition.name] > 0
        return (index < loop.max_steps) & is_active

    def run_step(state):
        index, value, _, carried_key, total = state
        if carries_key:
            carried_key, step_key = jax.random.split(carried_key)
        else:
            step_key = jax.random.fold_in(body_key, index)
        inner = Scope(scope, **{loop.name: value})
        cost = _write_body([loop.condition] * bool(loop.predicate) + loop.body, inner, step_key, {})
        is_active = inner[loop.condition.name] > 0 if loop.predicate else None
        return index + 1, _to_float(inner[loop.update]), is_active, carried_key, total + cost

    is_active = _to_float(scope[loop.predicate]) > 0 if loop.predicate else None
    initial = 0, _to_float(loop.init(jnp, scope)), is_active, body_key if carries_key else None, jnp.zeros(())
    _, value, _, _, total = jax.lax.while_loop(should_continue, run_step, initial)
    return total, {loop.name: value}
