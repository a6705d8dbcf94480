"""`gd.cond` and `gd.switch`. The random programs in tests/engine cover their nesting, to second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import (
    KEY,
    enumerate_bernoulli,
    list_equations,
    make_gradient_fn,
    sample_bernoulli,
    sigmoid,
    sigmoid_derivative,
    trace_loss,
    value_and_grad,
)
from tests.statistics import assert_unbiased

ROWS = np.float32([4, -1])


def do_nothing(*_):
    return None


def test_a_cost_in_a_branch_depends_on_the_predicate():
    def program(theta):
        gd.cond(sample_bernoulli("a", theta), lambda: gd.cost("c", 2.0), do_nothing)

    assert value_and_grad(program, 0.3, estimators={"a": gd.Enumerate()}) == pytest.approx((1.1489, 0.4889), abs=1e-4)
    assert_unbiased(make_gradient_fn(program, 0.3), 2 * sigmoid_derivative(0.3), draws=20_000)


@pytest.mark.parametrize(("rows", "exact"), [(ROWS, [1, 0.5, -0.25]), (-abs(ROWS), [0, 0, 0])])
def test_the_other_branch_leaves_no_nan_in_any_derivative(rows, exact):
    def program(a):
        with gd.plate("rows", rows) as x:
            gd.cost("c", gd.cond(x > 0, lambda: jnp.sqrt(a * x), lambda: 0))

    loss = gd.expectation(program)
    assert_allclose(jax.jit(lambda a: [f(a, key=KEY) for f in (loss, jax.grad(loss), jax.hessian(loss))])(1.0), exact)


ESTIMATORS = [gd.Enumerate(), gd.DisARM(), gd.MeasureValued(), gd.REBAR()]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_a_coupled_estimator_works_in_a_branch_whose_parameters_are_nan_elsewhere(estimator):
    def program(a):
        with gd.plate("rows", ROWS) as x:
            z = gd.cond(
                x > 0, lambda: sample_bernoulli("z", jnp.sqrt(a * x) - jnp.arange(1, 3), estimator).prod(), lambda: a
            )
            gd.cost("c", 4 * z)

    def exact(a):
        return 2 * jax.nn.sigmoid(2 * a**0.5 - jnp.arange(1, 3)).prod() + 2 * a

    assert_unbiased(make_gradient_fn(program, 1.0), jax.grad(exact)(1.0), draws=10_000)


def test_one_name_may_stand_in_several_branches():
    def arm(logit, scale):
        def run():
            z = sample_bernoulli("z", logit)
            gd.cost("c", scale * z)
            gd.metric("scale", scale)
            return z

        return run

    def program(theta):
        with gd.plate("rows", np.int32([0, 1, 1, 7])) as index:
            return gd.switch(index, [arm(theta, 1.0), arm(-theta, 2.0), arm(0.0, 3.0)])

    (_, aux), gradient = value_and_grad(program, 0.3, estimators={"z": gd.Enumerate()}, has_aux=True)
    assert aux.costs == pytest.approx({"c": (sigmoid(0.3) + 4 * sigmoid(-0.3) + 1.5) / 4})
    assert aux.metrics == {"scale": 2} and gradient == pytest.approx(-0.75 * sigmoid_derivative(0.3))
    assert gd.run(program, values={"z": np.float32([1, 0, 1, 0])})(0.3).tolist() == [1, 0, 1, 0]
    graph = gd.trace(program)(0.3, key=KEY)
    assert list(graph) == ["rows", "z", "c", "z#2", "c#2", "z#3", "c#3"]
    assert graph["z#2"].when.array.tolist() == [False, True, True, False]
    assert [node.name for node in graph["c#2"].parents] == ["rows", "z#2"] and "in a branch" in graph.to_dot()


def test_the_critics_of_sites_that_share_a_name_are_all_trained():
    def program(critics):
        def arm(i):
            return lambda: sample_bernoulli("z", jnp.inf, gd.Score(k=1, baseline=gd.Learned(critics[i])))

        with gd.plate("rows", ROWS) as x:
            gd.cost("c", x * gd.cond(x > 0, arm(0), arm(1)))

    assert value_and_grad(program, jnp.zeros(2))[1].tolist() == [-4, 1]


@pytest.mark.parametrize("batched", [False, True])
def test_a_black_box_is_called_only_where_its_branch_is_taken(batched):
    seen = []
    invert = gd.blackbox(lambda x: (seen.extend(np.ravel(x)), 1 / x)[1], batched=batched)

    def program(a, xs):
        with gd.plate("rows", xs) as x:
            twice = lambda: gd.scan(lambda y, _: (invert(y), None), x, length=2)[0]  # noqa: E731
            gd.cost("c", gd.cond(x > 0, lambda: a / twice(), lambda: 0))

    assert value_and_grad(program, 1.0, np.float32([0, 2, -1, 4])) == (3 / 16, 3 / 16)
    assert value_and_grad(program, 1.0, np.float32([0, -2, -1, 0])) == (0, 0)
    assert seen == [2, 4, 0.5, 0.25]


def test_a_shared_predicate_runs_only_its_own_branch():
    ran = []

    def arm(name, x):
        jax.debug.callback(lambda: ran.append(name))
        return x * sample_bernoulli(name, jnp.inf)

    def program(a, flag):
        with gd.plate("rows", ROWS) as x:
            gd.cost("c", a * gd.cond(flag, lambda: arm("yes", x), lambda: arm("no", -x)))

    assert value_and_grad(program, 1.0, np.True_) == (1.5, 1.5)
    jax.effects_barrier()
    assert ran == ["yes"]


def test_rows_share_the_weights_that_a_branch_reads_also_in_a_scan():
    def program(w, xs):
        with gd.plate("rows", xs) as x:
            step = lambda h, _: (gd.cond(h[0] > 0, lambda: jnp.tanh(w @ h), lambda: h), None)  # noqa: E731
            gd.cost("c", gd.scan(step, x, length=5)[0].sum())

    result = list_equations(trace_loss(program, jnp.ones((32, 32)), jnp.ones((3, 32)), derive=jax.grad).jaxpr)
    assert max(v.aval.size for e in result for v in e.outvars) == 32 * 32


class Counter(gd.Module):
    def __init__(self):
        self.count, self.average = gd.StateVar(0.0), gd.MovingAverage(0.5)

    def add(self, amount):
        self.count += amount


def test_only_the_taken_branch_writes():
    counter = Counter()
    gd.cond(True, lambda c: c.add(1), lambda c: c.add(10), counter)
    gd.jit(lambda c, i: gd.switch(i, [do_nothing, lambda: c.add(100)]))(counter, jnp.array(5))
    assert counter.count.value == 101

    def program(counter, xs):
        def taken():
            counter.add(2)
            gd.cost("c", 3 * sample_bernoulli("z", jnp.inf, gd.Score(k=1, baseline=counter.average)))

        with gd.plate("rows", xs) as x:
            gd.cond(x > 0, taken, do_nothing)

    for xs in ROWS, -abs(ROWS):
        gd.expectation(program)(counter, xs)
        assert (counter.count.value, counter.average.mean.value, counter.average.mass.value) == (102, 3, 0.5)


def test_an_undefined_sample_fails_a_runtime_check_only_where_its_branch_is_taken():
    def program(t, logits):
        with gd.plate("rows", (ROWS, logits)) as (x, logit):
            gd.cost("c", t * gd.cond(x > 0, lambda: sample_bernoulli("z", logit), lambda: 0))

    assert value_and_grad(program, 1.0, np.float32([np.inf, np.nan])) == (0.5, 0.5)
    assert np.isnan(value_and_grad(program, 1.0, np.float32([np.nan, np.inf]))).all()


def test_a_weighted_cost_and_an_inner_expectation_work_in_a_branch():
    inner = gd.expectation(lambda theta: gd.cost("c", enumerate_bernoulli("z", theta)))

    def program(a):
        def taken(x):
            gd.cost("root", jnp.sqrt(a * x), weight=x > 0)
            gd.cost("inner", inner(a))

        with gd.plate("rows", np.float32([4, -1, 9, np.nan])) as x:
            gd.cond(x < 5, taken, do_nothing, x)

    assert value_and_grad(program, 1.0) == pytest.approx((0.5 + sigmoid(1) / 2, 0.25 + sigmoid_derivative(1) / 2))


def test_a_metric_is_a_weighted_mean():
    def program(a):
        with gd.plate("rows", np.float32([1, 4, np.nan])) as x:
            gd.cost("c", a)
            gd.metric("mean", x, weight=jnp.nan_to_num(x))
            gd.metric("none", x, weight=False)

    assert gd.expectation(program, has_aux=True)(1.0)[1].metrics == pytest.approx({"mean": 17 / 5, "none": 0})


def mixing_program(a):
    with gd.plate("rows", ROWS) as x:
        gd.cost("c", gd.cond(x > 0, lambda: gd.average(a * x, "rows"), lambda: 0))


def discontinuous_program(a):
    gd.cond(gd.sample("x", gd.Normal(a, 1.0), gd.Pathwise()) > 0, lambda: gd.cost("c", 1.0), do_nothing)


REJECTED = {
    "only some of its rows": mixing_program,
    "discontinuous operation": discontinuous_program,
    "gd.cond or jnp.where": lambda a: gd.cost("c", 1.0 if sample_bernoulli("z", a) else 0.0),
    "must be a scalar": lambda a: gd.cond(ROWS > 0, do_nothing, do_nothing),
    "one integer": lambda a: gd.switch(a, [do_nothing]),
    "one or more functions": lambda a: gd.switch(0, []),
    "true_fn of gd.cond must be a function": lambda a: gd.cond(True, a, do_nothing),
    "same structure": lambda a: gd.cond(True, lambda: a, do_nothing),
    r"float32\[2\] from false_fn and float32\[\] from true_fn": lambda a: gd.cond(True, lambda: a, lambda: ROWS),
    "same shape and dtype": lambda a: gd.cond(True, lambda: 0.5, lambda: np.int32(1)),
    "for a site and for a cost": lambda a: gd.cond(
        True, lambda: gd.cost("z", a), lambda: do_nothing(sample_bernoulli("z", a))
    ),
    "used twice": lambda a: (gd.cond(True, lambda: gd.cost("c", a), do_nothing), gd.cost("c", a)),
}


@pytest.mark.parametrize("message", REJECTED)
def test_bad_input_is_rejected(message):
    with pytest.raises(gd.GradiceError, match=message):
        trace_loss(REJECTED[message], 0.3, derive=jax.grad)


def test_an_inner_branch_is_not_taken_where_the_outer_one_is_not():
    def program(a):
        def outer(x):
            gd.cond(a > 0, lambda: gd.cost("root", jnp.sqrt(a * x)), lambda: None)

        with gd.plate("data", ROWS) as x:
            gd.cond(x > 0, outer, lambda x: None, x)

    assert_allclose(value_and_grad(program, 1.0), [1, 0.5], rtol=1e-6)
