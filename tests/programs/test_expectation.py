import functools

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


@pytest.mark.parametrize("estimator", [None, gd.Score(k=1), gd.Enumerate(), gd.DisARM()], ids=repr)
def test_a_fair_bernoulli_variable_has_gradient_a_quarter(estimator):
    assert_unbiased(make_gradient_fn(lambda t: gd.cost("c", sample_bernoulli("z", t, estimator)), 0.0), 0.25)


def test_a_baseline_leaves_the_hessian_of_a_constant_at_zero():
    def program(t):
        gd.cost("c", 1 + 0 * sample_bernoulli("z", t, gd.Score(k=4, baseline=gd.LeaveOneOut())))

    assert_unbiased(make_gradient_fn(program, 0.0, derive=jax.hessian), 0.0, draws=100)


def test_two_sites_on_one_plate_give_the_enumerated_value():
    def program(t):
        gd.cost("c", sample_bernoulli("a", t, gd.Score(k=4)) * sample_bernoulli("b", t, gd.Score(k=4)))

    assert_unbiased(make_gradient_fn(program, 0.3, derive=lambda loss: loss), sigmoid(0.3) ** 2)
    assert_allclose(value_and_grad(program, 0.3, estimators={"*": gd.Enumerate()})[0], sigmoid(0.3) ** 2, rtol=1e-6)


def test_eight_sites_make_four_joint_samples_and_a_nested_plate_multiplies():
    def program(t):
        joint = sum(sample_bernoulli(f"z{i}", t, gd.Score(k=4 if i == 5 else None)) for i in range(8))
        gd.cost("c", joint)
        return (
            joint,
            sample_bernoulli("inner", joint, gd.Score(k=3, plate="nested")),
            sample_bernoulli("one", t, gd.Score(k=1)),
        )

    _, aux = jax.eval_shape(gd.expectation(program, has_aux=True), 0.0, key=KEY)
    assert [value.plate_shape for value in aux.output] == [(4,), (4, 3), ()]


def test_pathwise_is_the_default_for_a_normal_and_is_right_at_second_order():
    def program(t):
        gd.cost("c", gd.sample("z", gd.Normal(t[0], t[1])) ** 3)

    mean, scale = 0.5, 0.8  # E z³ = μ³ + 3μσ²
    hessian = 6 * np.array([[mean, scale], [scale, mean]])
    assert_unbiased(make_gradient_fn(program, jnp.array([mean, scale]), derive=jax.hessian), hessian)


def test_the_loss_works_under_jvp_and_vmap():
    loss = gd.expectation(lambda t: gd.cost("c", enumerate_bernoulli("z", t)))
    logits = jnp.array([-1.0, 0.0, 2.0])
    values, tangents = jax.vmap(lambda t: jax.jvp(functools.partial(loss, key=KEY), (t,), (2.0,)))(logits)
    assert_allclose(values, sigmoid(logits), rtol=1e-6)
    assert_allclose(tangents, 2 * sigmoid_derivative(logits), rtol=1e-6)


def test_aux_reports_costs_that_sum_to_the_loss_and_metrics_that_do_not():
    def program(t, xs):
        with gd.plate("data", xs, total=10) as x:
            z = enumerate_bernoulli("z", t)
            gd.cost("c", {"x": x, "more": {"z": z}}, weight=2.0)
            gd.metric("m", z * x)
        return {"z": z, "label": "text"}

    (loss, aux), grad = value_and_grad(lambda *a: program(*a)["z"], 0.3, jnp.array([1.0, 3.0]), has_aux=True)
    assert_allclose([aux.costs["c/x"], aux.costs["c/more/z"]], [40, 20 * sigmoid(0.3)], rtol=1e-6)
    assert_allclose([loss, grad], [40 + 20 * sigmoid(0.3), 20 * sigmoid_derivative(0.3)], rtol=1e-6)
    assert_allclose(aux.metrics["m"], 2 * sigmoid(0.3), rtol=1e-6)
    assert gd.expectation(program, has_aux=True)(0.3, jnp.ones(2), key=KEY)[1].output["label"] == "text"


def test_draws_depend_on_the_name_and_not_on_other_sites():
    def program(extra):
        if extra:
            gd.sample("before", gd.Normal(0.0, 1.0))
            gd.key()
        return gd.sample("a", gd.Normal(0.0, 1.0)), gd.sample("b", gd.Normal(0.0, 1.0))

    a, b = gd.run(program)(False, key=KEY)
    assert gd.run(program)(True, key=KEY) == (a, b)
    assert a != b


def test_keys_differ_by_call_row_step_and_neighboring_seed():
    def program():
        with gd.plate("rows", 3):
            step = lambda c, _: (c, jax.vmap(jax.random.bits)(jnp.stack([gd.key(), gd.key()])))  # noqa: E731
            return gd.scan(step, 0.0, length=4)[1]

    bits = jax.vmap(lambda seed: gd.run(program)(key=jax.random.key(seed)))(jnp.arange(50))
    assert bits.shape == (50, 3, 4, 2)
    assert len(np.unique(bits)) == bits.size


def test_old_style_keys_and_numpy_arguments_work():
    loss = gd.expectation(lambda t: gd.cost("c", gd.sample("z", gd.Normal(t, 1.0)).sum()))
    assert loss(np.zeros(2), key=jax.random.PRNGKey(0)) == loss(np.zeros(2), key=KEY)


def test_the_last_matching_override_wins():
    def program(t):
        with gd.scope("layer"):
            a, b = sample_bernoulli("a[0]", t), sample_bernoulli("b", t)
        gd.cost("c", a + b)
        return a, b

    choice = {"layer/*": gd.Score(k=3), "layer/a[0]": gd.Enumerate()}
    _, aux = jax.eval_shape(gd.expectation(program, estimators=choice, has_aux=True), 0.0, key=KEY)
    assert [[(p.name, p.size) for p in z.plates] for z in aux.output] == [[("layer/a[0]", 2)], [("samples", 3)]]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, gd.jit])
def test_twelve_calls_of_one_wrapped_layer_are_twelve_sites(wrap):
    layer = wrap(lambda t: gd.cost("c", enumerate_bernoulli("route", t)))

    def program(t):
        for i in range(12):
            with gd.scope(f"layer{i}"):
                layer(t)

    assert_allclose(value_and_grad(program, 0.3), [12 * sigmoid(0.3), 12 * sigmoid_derivative(0.3)], rtol=1e-6)


def test_a_second_call_does_not_trace_again():
    calls = []

    def program(t, context):
        calls.append(context)
        gd.cost("c", sample_bernoulli("z", t) + context.step)

    loss = gd.expectation(program)
    for logit in (0.1, 0.2):
        loss(logit, key=KEY)
        jax.grad(loss)(logit, key=KEY)
    assert loss(-jnp.inf, key=KEY, context=gd.Context(step=7)) == 7
    assert len(calls) == 1


def test_work_that_ignores_the_samples_runs_once_for_each_row():
    def program(w, xs):
        with gd.plate("data", xs) as x:
            gd.cost("c", (sample_bernoulli("z", x @ w, gd.Score(k=7)) @ w.T).sum())

    jaxpr = trace_loss(program, jnp.ones((3, 2)), jnp.ones((5, 3)))
    assert [e.outvars[0].aval.size for e in list_equations(jaxpr) if e.primitive.name == "dot_general"] == [
        5 * 2,
        5 * 7 * 3,
    ]


def test_a_chain_of_sites_grows_linearly():
    def size(length):
        def program(t):
            z = 0.0
            for i in range(length):
                z = sample_bernoulli(f"z{i}", t + z)
                gd.cost(f"c{i}", z)

        return len(list_equations(trace_loss(program, 0.0)))

    assert size(64) < 4.1 * size(16)


def test_a_plated_output_reduces_by_its_weights():
    def program(t, xs):
        with gd.plate("data", xs) as x:
            z = enumerate_bernoulli("z", t + x)
            gd.cost("c", z)
        return z * jnp.array([1.0, 2.0])

    xs, loss = jnp.array([0.0, 1.0, -2.0]), gd.expectation(program, has_aux=True)
    output = loss(0.3, xs, key=KEY)[1].output
    assert (output.plate_shape, output.event_shape, output.axis("z")) == ((2,), (2,), 0)
    assert list(output.indices()) == [(0,), (1,)]
    assert [parent.name for parent in output.plates[0].parents] == ["data"]
    assert_allclose(output.reduce("z").array, sigmoid(0.3 + xs)[:, None] * np.array([1, 2]), rtol=1e-6)

    def reduced(t, stop):
        return loss(t, xs, key=KEY)[1].output.reduce(stop_gradient=stop).array[0]

    assert_allclose(jax.grad(reduced)(0.3, False), sigmoid_derivative(0.3 + xs).mean(), rtol=1e-6)
    assert jax.grad(reduced)(0.3, True) == 0
    with pytest.raises(gd.PlateError, match="no plate 'y'"):
        output.axis("y")
