import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.objectives.algebra import Term
from tests.statistics import assert_unbiased

CONTEXT = gd.Context(step=4)
VALUES = {"x": 1.0, "y": 10.0, "z": 100.0}


@gd.term
def a(context, x):
    return x


@gd.term(name="b")
def second(context, *, y, factor=1.0):
    return y * factor


class ScaledZ(Term):
    def __init__(self, scale):
        self.scale = scale

    def call(self, context, z):
        return self.scale * z


b, c = second, ScaledZ(1.0)


def half(step):
    return step / 2


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: 2 * a + 3 * a, 5),
        (lambda: 2 * (a + b) + c, 122),
        (lambda: sum([a, b]), 11),
        (lambda: a - b - 0, -9),
        (lambda: 0 - (a - c) + c, 199),
        (lambda: a / 2, 0.5),
        (lambda: np.float32(2) * a + np.array(3.0) * b + jnp.asarray(4.0) * c, 432),
        (lambda: half * (3 * a + b * half) / 4, 11.5),
        (lambda: b / half, 5),
        (lambda: optax.linear_schedule(0, 1, 8) * b, 5),
        (lambda: Term(lambda context: context.step, name="step", weight=2), 8),
        (lambda: Term(lambda context, x, **rest: x * rest["y"] * rest["z"]), 1000),
        (lambda: a + a.with_inputs(x="z").named("other"), 101),
    ],
)
def test_algebra_builds_new_objects_and_changes_none(build, expected):
    assert build()(CONTEXT, **VALUES) == pytest.approx(expected)
    assert (a + b + c).terms(CONTEXT, **VALUES) == {"a": 1, "b": 10, "scaled_z": 100}


def test_a_sum_exposes_its_terms():
    objective = 2 * (a + half * b) - c
    assert [term.name for term in objective.parts] == ["a", "b", "scaled_z"]
    first, scheduled, last = objective.parts
    assert (first.function, first.weight, scheduled.weight(4), last.weight) == (a.function, 2, 4, -1)
    assert repr(objective) == "Objective(2 * a + 2 * half(step) * b + -1 * scaled_z)"
    assert objective.terms(CONTEXT, **VALUES, factor=2) == {"a": 2, "b": 80, "scaled_z": -100}
    with pytest.raises(AttributeError, match="fixed"):
        a.weight = 2


def test_a_new_step_never_recompiles():
    traces = []

    def loss(context):
        traces.append(context)
        return (half * a)(context, x=1.0)

    for jit in (jax.jit, gd.jit):
        jitted = jit(loss)
        assert [jitted(gd.Context(step)) for step in range(3)] == [0, 0.5, 1]
    assert len(traces) == 2


def test_a_weighted_dataclass_term_is_another_argument_to_jit():
    @dataclasses.dataclass(frozen=True)
    class Power(Term):
        exponent: int

        def call(self, context, x):
            return x**self.exponent

    evaluate = jax.jit(lambda objective: objective(CONTEXT, x=3.0), static_argnums=0)
    assert (evaluate(Power(2)), evaluate(2 * Power(2))) == (9, 18)


def test_a_variable_weight_is_read_at_the_call():
    weight = gd.StateVar(1.0)
    objective = 2 * (a * weight)
    weight.assign(3.0)
    assert objective(CONTEXT, x=1.0) == 6


def test_a_zero_weight_switches_off_infinity_and_keeps_its_own_derivative():
    assert (0 * a + b)(CONTEXT, x=np.inf, y=1.0) == 1
    assert jax.jit(lambda context: (half * a)(context, x=np.inf))(gd.Context(0)) == 0
    assert jax.jit(jax.grad(lambda weight: (weight * a)(CONTEXT, x=3.0)))(0.0) == 3


def test_per_example_values_are_divided_by_the_global_batch_size():
    x = np.float32([1, 2, 6])
    assert a(CONTEXT, x=x) == 3
    assert a(gd.Context(global_batch_size=18), x=x) == 0.5
    assert a(gd.Context(global_batch_size=18), x=2.0) == 2


def test_a_sum_over_devices_equals_one_device():
    x, context = np.arange(8, dtype=np.float32), gd.Context(4, global_batch_size=8)
    shares = gd.parallel(lambda x: (half * a)(context, x=x)[None])(x)
    assert shares.shape == (4,) and shares.sum() == 2 * x.mean()


def test_each_term_is_its_own_cost():
    def program(logits, context):
        with gd.plate("data", logits) as logit:
            z = gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=2))
            gd.cost("loss", (half * a + b).terms(context, x=z, y=logit))

    logits, context = np.float32([0.3, 0.3]), gd.Context(4, global_batch_size=2)
    _, aux = jax.jit(gd.expectation(program, has_aux=True))(logits, context, key=jax.random.key(0))
    assert set(aux.costs) == {"loss/a", "loss/b"} and aux.costs["loss/b"] == pytest.approx(0.3)
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(logits, context, key=key), np.full(2, (2 * 0.244458 + 1) / 2))


def test_a_vector_inside_a_plate_is_an_error_even_after_a_jitted_call_outside():
    jitted = jax.jit(lambda x: a(CONTEXT, x=x))

    def program(x):
        jitted(x[0])
        with gd.plate("data", x) as row:
            gd.cost("loss", jitted(row))

    with pytest.raises(gd.PlateError, match=r"'a' has shape \(3,\) inside the plate 'data'"):
        gd.expectation(program)(np.ones((2, 3)), key=jax.random.key(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: a * b, "cannot weigh"),
        (lambda: a + 1, "Only terms"),
        (lambda: a - half, "Only terms"),
        (lambda: a / 0, "by zero"),
        (lambda: a * "2", "must be a scalar"),
        (lambda: np.ones(2) * a, r"shape \(2,\)"),
        (lambda: (a * (lambda step: np.ones(2)))(CONTEXT, x=1.0), r"shape \(2,\)"),
        (lambda: a + b.named("a"), "named 'a'"),
        (lambda: c + ScaledZ(2.0), "named 'scaled_z'"),
        (lambda: a + a.with_inputs(x="y"), "named 'a'"),
        (lambda: a.with_inputs(w="y"), "no input 'w'"),
        (lambda: b.with_inputs(factor="f")(CONTEXT, y=1.0), "needs the keyword 'f'"),
        (lambda: a.named(""), "name"),
        (lambda: gd.Objective([]), "one or more"),
        (lambda: gd.term("name"), "needs a function"),
        (lambda: a(VALUES), "gd.Context"),
        (lambda: a(CONTEXT, y=1.0), "needs the keyword 'x', and was given 'y'"),
        (lambda: gd.term(lambda x, y: x)(CONTEXT, **VALUES), "context as its first"),
        (lambda: a(CONTEXT, x=None), "must return an array"),
        (lambda: a(CONTEXT, x=np.ones((2, 1))), r"shape \(2, 1\)"),
        (lambda: a(CONTEXT, x=np.ones(0)), "batch size"),
        (lambda: a(gd.Context(global_batch_size=np.ones(2)), x=np.ones(3)), "global_batch_size"),
    ],
)
def test_invalid_arguments_are_rejected(mistake, message):
    with pytest.raises(gd.ArgumentError, match=message):
        mistake()
