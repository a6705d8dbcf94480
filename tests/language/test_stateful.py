"""Stateful black boxes: when they run, what their results depend on, and where they are rejected."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.helpers import KEY, sample_bernoulli, trace_loss
from tests.statistics import Z_LIMIT

ONE = gd.Score(k=1)


class Tank:
    """Each row's level halves and gains what is poured in. It keeps a log of its calls."""

    def __init__(self, rows):
        self.level, self.calls = np.zeros(rows), []
        self.pour = gd.blackbox(self._pour, (), batched=True, stateful=True)
        self.read = gd.blackbox(self._read, batched=True, stateful=True)

    def _pour(self, amount):
        self.level = self.level / 2 + amount
        self.calls.append(amount.tolist())
        return ()

    def _read(self):
        self.calls.append("read")
        return self.level


def make_logger():
    calls = []
    return calls, gd.blackbox(lambda x: calls.append(float(x)) or float(len(calls)), stateful=True)


def counting(tank):
    def program(logit):
        def inner(_, t):
            tank.pour(10 * row + t)  # nothing reads its result
            gd.cost("c", sample_bernoulli("z", logit, ONE) * logit)
            return None, None

        def outer(_, t):
            gd.scan(inner, None, 2 * t + jnp.arange(2))
            gd.cost("level", tank.read())
            return None, None

        with gd.plate("rows", 2) as row:
            tank.read()
            gd.scan(outer, None, jnp.arange(2))
            jax.checkpoint(lambda x: gd.cost("last", jnp.sin(x * tank.read())))(logit)

    return program


COUNTED = ["read", [0, 10], [1, 11], "read", [2, 12], [3, 13], "read", "read"]


@pytest.mark.parametrize(
    "make",
    [
        gd.run,
        gd.trace,
        lambda p: jax.jit(jax.grad(gd.expectation(p))),
        lambda p: jax.jit(jax.hessian(gd.expectation(p))),
    ],
    ids=["run", "trace", "grad", "hessian"],
)
def test_it_runs_once_for_each_step_in_order_with_all_rows(make):
    tank = Tank(2)
    function = make(counting(tank))
    for _ in range(2):
        jax.block_until_ready(function(0.3, key=KEY))
    jax.effects_barrier()
    assert tank.calls == 2 * COUNTED


def test_a_trainer_runs_it_once_for_each_of_its_steps():
    tank = Tank(2)

    def program(model):
        counting(tank)(model["logit"])
        x = gd.sample("x", gd.Normal(model["logit"], 1.0), gd.Pathwise(k=1))
        gd.cost("kink", jnp.where(x > 0, 2 * x, x))

    gd.Trainer(program, {"logit": jnp.zeros(())}, optax.sgd(0.1)).fit(steps=3, progress=False)
    assert tank.calls == 3 * COUNTED


def test_a_record_runs_it_once_and_a_replay_follows_its_state_without_running_it():
    tank, logits = Tank(2), jnp.array([0.3, -0.2])

    def program(logits):
        def step(*_):
            gd.cost("level", 1 + tank.read())
            return None, tank.pour(sample_bernoulli("z", logits[row], ONE))

        with gd.plate("rows", 2) as row:
            gd.scan(step, None, length=3)

    record = gd.record(program)(jnp.zeros(2), key=KEY)
    value = gd.replay(program)(logits, record=record.take(jnp.array([1])))
    draws = np.asarray(record.values["z"])
    assert tank.calls == [call for column in draws.T.tolist() for call in ("read", column)]
    z, ratios = draws[1], np.asarray(2 * jax.nn.sigmoid(logits[1] * (2 * draws[1] - 1)))
    np.testing.assert_allclose(value, 1 + ratios[0] * (1 + z[0]) + ratios[:2].prod() * (1 + z[0] / 2 + z[1]), 1e-5)


def test_boxes_on_different_rows_keep_their_order():
    tank, (calls, log) = Tank(2), make_logger()
    tank.calls = calls

    def program():
        log(0)
        with gd.plate("rows", 2):
            gd.scan(lambda *_: (None, tank.read()), None, length=2)
        log(1)

    gd.run(program)(key=KEY)
    jax.effects_barrier()
    assert calls == [0, "read", "read", 1]


def test_a_call_without_arguments_stays_in_a_loop_around_the_loss():
    tank = Tank(1)
    loss = gd.expectation(lambda w: gd.cost("c", w * tank.read()))
    jax.grad(lambda w: jax.lax.map(lambda key: loss(w, key=key), jax.random.split(KEY, 3)).sum())(1.0)
    assert tank.calls == 3 * ["read"]


def test_the_gradient_follows_the_hidden_state_and_credits_each_row_alone():
    rows, steps, logit = 200_000, 3, 0.3
    tank = Tank(rows)

    def program(logits):
        def step(*_):
            gd.cost("level", tank.read() ** 2)  # no value links this to a sample
            tank.pour(sample_bernoulli("z", own, ONE))
            return None, None

        with gd.plate("rows", logits, total=rows) as own:
            gd.scan(step, None, length=steps)
            gd.cost("end", tank.read())

    def exact(logit):
        total = 0.0
        for draws in itertools.product([0, 1], repeat=steps):
            level = cost = 0.0
            for z in draws:
                cost, level = cost + level**2, level / 2 + z
            total += jnp.prod(jax.nn.sigmoid(logit * (2 * np.array(draws) - 1))) * (cost + level)
        return total

    each = np.asarray(jax.grad(gd.expectation(program))(jnp.full(rows, logit), key=KEY), float)
    expected, margin = float(jax.jit(jax.grad(exact))(logit)), Z_LIMIT * each.std() / np.sqrt(rows)
    assert abs(each.mean() - expected) < margin < 0.05 * expected
    # A sample is charged with its own row's later costs, and with no others.
    draws = np.array(tank.calls[1:-1:2])
    levels = np.array(list(itertools.accumulate(draws, lambda level, z: level / 2 + z)))
    to_go = np.cumsum(np.vstack([levels[:-1] ** 2, levels[-1]])[::-1], 0)[::-1]
    np.testing.assert_allclose(each, ((draws - 1 / (1 + np.exp(-logit))) * to_go).sum(0), atol=1e-4)


def test_it_runs_only_in_the_branches_and_loop_steps_that_are_taken():
    calls, log = make_logger()

    def program(w):
        gd.cond(w > 0, lambda: log(-1), lambda: log(-2))
        last = gd.while_loop(lambda n: n < 4, lambda n: log(n), 0.0, max_steps=40)
        gd.cost("c", w * last)

    assert jax.grad(gd.expectation(program))(1.0, key=KEY) == 4
    assert calls == [-1, 0, 2, 3]


def test_outside_a_program_it_runs_at_each_call_and_not_while_it_is_traced():
    tank = Tank(1)
    compiled = jax.jit(lambda: (tank.pour(1.0), tank.read())[1])
    assert [compiled(), compiled(), tank.read()] == [1, 1.5, 1.5]
    assert tank.calls == [[1], "read", [1], "read", "read"]


def test_its_exception_reaches_the_trainers_caller_and_no_call_follows():
    calls = []

    def fragile(t):
        calls.append(int(t))
        if len(calls) == 2:
            raise KeyError("the server is down")
        return 1.0

    box = gd.blackbox(fragile, stateful=True)

    def program(model):
        gd.scan(lambda _, t: (None, gd.cost("c", model["w"] * box(t))), None, jnp.arange(3))

    trainer = gd.Trainer(program, {"w": jnp.zeros(())}, optax.sgd(0.1))
    with pytest.raises(KeyError, match="server is down"):
        trainer.fit(steps=1, progress=False)
    trainer.fit(steps=1, progress=False)
    assert calls == [0, 1, 0, 1, 2]


def pouring(tank, estimator=ONE):
    def program(logit):
        with gd.plate("rows", 2):
            tank.pour(sample_bernoulli("z", logit, estimator))
            gd.cost("c", tank.read())

    return program


def in_some_rows(tank):
    def program(logit):
        with gd.plate("rows", 2) as row:
            gd.cost("c", gd.cond(row > 0, tank.read, lambda: 0.0))

    return program


def in_other_plates(tank):
    return lambda logit: (pouring(tank)(logit), tank.read())


def after_the_plate(tank):
    def program(logit):
        with gd.plate("rows", 2):
            z = sample_bernoulli("z", logit, ONE)
        tank.pour(z)
        gd.cost("c", z)

    return program


def row_by_row(tank):
    def program(logit):
        with gd.plate("rows", 2):
            gd.cost("c", gd.blackbox(lambda: 0.0, stateful=True)())

    return program


def pathwise(tank):
    def program(loc):
        tank.pour(gd.sample("x", gd.Normal(loc, 1.0), gd.Pathwise(k=1)))
        gd.cost("c", tank.read())

    return program


def beside(estimator):
    return lambda tank: lambda logit: gd.cost("c", tank.read() + sample_bernoulli("z", logit, estimator))


def enumerated_in_a_scan(tank):
    def step(logit, _):
        tank.pour(sample_bernoulli("z", logit, gd.Enumerate()))
        return logit, gd.cost("c", tank.read())

    return lambda logit: gd.scan(step, logit, length=3)


def marginalized_program(tank):
    def program(logit):
        with gd.marginalize("m"):
            tank.pour(sample_bernoulli("z", logit))
            gd.cost("c", tank.read())

    return program


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda tank: pouring(tank, gd.Score()), r"sample plate samples\[4\].*k=1"),
        (lambda tank: pouring(tank, gd.Enumerate()), r"sample plate z\[2\]"),
        (marginalized_program, "sample plate"),
        (enumerated_in_a_scan, "stateful"),
        (beside(gd.Flip()), "Flip, at site 'z', runs the program twice"),
        (beside(gd.REBAR()), "REBAR, at site 'z', runs the program twice"),
        (in_some_rows, "only some rows of 'rows'"),
        (in_other_plates, "same plates"),
        (after_the_plate, "'rows', which is closed"),
        (row_by_row, "batched=True"),
        (pathwise, r"A derivative reached gd.blackbox\(_pour\)"),
        (lambda tank: lambda x: gd.cost("c", gd.expectation(pouring(tank))(x)), "inside another"),
        (lambda tank: lambda x: gd.cost("c", jax.vmap(lambda _: tank.read())(jnp.ones(2)).sum()), "_read.*vmap"),
    ],
)
def test_a_program_that_could_not_run_it_once_is_rejected(make, message):
    with pytest.raises(gd.GradiceError, match=message):
        trace_loss(make(Tank(2)), 0.0, derive=jax.grad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: gd.check(p, 0.0, key=KEY), "gd.check and gd.compare"),
        (lambda p: gd.compare(p, 0.0, key=KEY), "gd.check and gd.compare"),
        (lambda p: jax.vmap(lambda key: gd.expectation(p)(0.0, key=key))(jax.random.split(KEY)), "under vmap"),
        (lambda p: gd.parallel(lambda x: gd.expectation(p)(x[0], key=KEY)[None])(jnp.ones(4)), "several devices"),
        (
            lambda p: gd.Trainer(p, jnp.zeros(()), optax.sgd(0.1), devices=jax.devices()).fit(steps=1, progress=False),
            "several devices",
        ),
    ],
)
def test_callers_that_repeat_the_program_are_rejected_before_it_runs(call, message):
    tank = Tank(2)
    with pytest.raises(gd.GradiceError, match=message):
        call(pouring(tank))
    assert not tank.calls
