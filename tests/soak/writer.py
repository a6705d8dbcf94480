"""Writes a random program with gradice's statements. A node with the idiom "lax" uses JAX's control flow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from tests.soak.families import FAMILIES
from tests.soak.grammar import (
    PARAMETER_SCALE,
    WEIGHTS,
    Assign,
    BestOf,
    BlackBox,
    Bound,
    Cost,
    Marginalize,
    Plate,
    Reduce,
    Scan,
    Scope,
    Site,
    Switch,
    While,
    find_nodes,
)
from tests.soak.methods import create_estimator
from tests.soak.plain_writer import build_plain_function


def build_function(program):
    """Returns `function(weights, **values)`, which calls the program's statements with `values` in scope."""
    # An estimator may have variables, so it is created outside the program unless it needs a critic's value.
    sites = (site for site in find_nodes(program, Site) if site.critic is None)
    writer = _Writer(
        {site.name: None if site.method.startswith("unnamed") else create_estimator(site) for site in sites}
    )

    def run_program(weights, **values):
        writer.write_body(program.body, Scope(zip(WEIGHTS, weights, strict=True), **values))

    return run_program


def build_loss(program):
    """Returns `loss(weights, key=key)`."""
    has_lax_while = any(program.plain or "lax" in loop.idioms for loop in find_nodes(program, While))
    options = {"max_steps": While.max_steps} if has_lax_while else {}
    if program.plain:
        loss = gd.expectation(build_plain_function(program), **options)
        return lambda weights, key: loss(weights, key)
    function = build_function(program)
    if program.record_offset is None:
        return gd.expectation(function, fit=False, **options)
    record, replay = gd.record(function), gd.replay(function)
    recorded_weights = np.float32([*WEIGHTS.values()]) + np.float32(program.record_offset)
    return lambda weights, key: replay(weights, record=record(recorded_weights, key=key))


def _to_float(x):
    return jnp.asarray(x, float)


class _Writer:
    def __init__(self, estimators):
        self.estimators = estimators

    def write_body(self, body, scope):
        """Calls the statements, and adds the names that they define to `scope`."""
        for statement in body:
            match statement:
                case Site(name, parameter, family, critic=critic):
                    estimator = create_estimator(statement, critic(jnp, scope)) if critic else self.estimators[name]
                    scope[name] = FAMILIES[family].sample(name, PARAMETER_SCALE * parameter(jnp, scope), estimator)
                case Assign(name, value):
                    scope[name] = value(jnp, scope)
                case BlackBox(name, value):
                    black_box = gd.blackbox(functools.partial(value, np), batched=True)
                    scope[name] = black_box({key: _to_float(scope[key]) for key in value.inputs})
                case Cost(name, value, weight, condition):
                    factor = weight(jnp, scope) if weight else 1.0
                    if condition:
                        is_active = condition(jnp, scope) > 0
                        factor = factor * is_active if weight else is_active
                    gd.cost(name, value(jnp, scope), weight=factor)
                case Bound(name, log_weight, plate):
                    gd.iwae(name, log_weight(jnp, scope), plate)
                case BestOf(name, value, plate):
                    gd.best_of(name, (1 + scope["a"]) * value(jnp, scope), plate, 2)
                case Reduce(name, source, plate, None):
                    scope[name] = gd.average(_to_float(scope[source]), plate)
                case Reduce(name, source, plate, coefficients):
                    scope[name] = gd.gather(_to_float(scope[source]), plate) @ _to_float(coefficients)
                case Plate():
                    self.write_plate(statement, scope)
                case Scan():
                    self.write_scan(statement, scope)
                case Switch():
                    self.write_switch(statement, scope)
                case While():
                    self.write_while(statement, scope)
                case Marginalize(name, _, num_particles):
                    with gd.marginalize(name, num_particles=num_particles):
                        self.write_body(statement.body, Scope(scope))
        return scope

    def write_plate(self, plate, scope):
        indices = np.arange(len(plate.data))
        mask = None if plate.masked_index is None else indices != plate.masked_index
        weights = None if plate.weights is None else np.array(plate.weights)
        if weights is not None and plate.log_ratio:
            weights = weights * jnp.exp(plate.log_ratio(jnp, scope) * indices / 2)
        data = np.where(indices == plate.masked_index, np.nan, plate.data)
        with gd.plate(plate.name, data, total=plate.total, weights=weights, mask=mask) as row:
            inner = self.write_body(plate.body, Scope(scope, **{plate.name: row}))
        if plate.result:
            scope[plate.result.name] = self.write_body([plate.result], inner)[plate.result.name]

    def write_scan(self, scan, scope):
        initial = {name: _to_float(init(jnp, scope)) for name, (init, _) in scan.carries.items()}

        def run_body(carry, x):
            inner = self.write_body(scan.body, Scope(scope, **carry, **{scan.name: x}))
            carry = {name: _to_float(inner[source]) for name, (_, source) in scan.carries.items()}
            return carry, _to_float(inner[scan.output]), _to_float(inner[scan.done]) > 0

        def run_step(carry, x):
            carry, output, done = run_body(carry, x)
            if scan.done:
                gd.end_episode(done)
                carry = jax.tree.map(functools.partial(jnp.where, done), initial, carry)
            return carry, output if scan.output else None

        def run_step_unless_done(state, x):
            carry, output, done = gd.cond(state[1], lambda carry, _: (carry, 0.0, True), run_body, state[0], x)
            gd.end_episode(done)
            return (carry, done), output if scan.output else None

        xs = np.array(scan.xs)
        if "lax" in scan.idioms:
            final, outputs = jax.lax.scan(run_step, initial, xs)
        elif scan.done and scan.single_episode:
            (final, _), outputs = gd.scan(run_step_unless_done, (initial, False), xs, discount=scan.discount)
        else:
            final, outputs = gd.scan(run_step, initial, xs, discount=scan.discount)
        scope.update(final, **{scan.name: outputs @ xs} if scan.output else {})

    def write_switch(self, switch, scope):
        def run_branch(branch):
            return _to_float(self.write_body(branch.body, Scope(scope))[branch.output])

        branches = [functools.partial(run_branch, branch) for branch in switch.branches]
        index = sum((_to_float(scope[name]) > 0).astype(int) for name in switch.predicates)
        api = jax.lax if "lax" in switch.idioms else gd
        scope[switch.name] = api.switch(index, branches) if switch.predicates[1:] else api.cond(index, *branches[::-1])

    def write_while(self, loop, scope):
        def run_statements(body, state):
            return self.write_body(body, Scope(scope, **{loop.name: state[0]}))

        def should_continue(state):
            return state[1] if loop.predicate else run_statements([loop.condition], state)[loop.condition.name] > 0

        def run_step(state):
            inner = run_statements([loop.condition] * bool(loop.predicate) + loop.body, state)
            return _to_float(inner[loop.update]), inner[loop.condition.name] > 0 if loop.predicate else True

        initial = _to_float(loop.init(jnp, scope)), _to_float(scope[loop.predicate]) > 0 if loop.predicate else True
        if "lax" in loop.idioms:
            _, final = jax.lax.while_loop(
                lambda state: (state[0] < loop.max_steps) & should_continue(state[1]),
                lambda state: (state[0] + 1, run_step(state[1])),
                (0, initial),
            )
        else:
            final = gd.while_loop(should_continue, run_step, initial, max_steps=loop.max_steps, truncate=True)
        scope[loop.name] = final[0]
