import jax
import jax.numpy as jnp

import gradice as gd
from gradice.core.tracing.location import enter_program
from gradice.core.tracing.markers import marker_p
from gradice.core.tracing.traces import evaluate
from gradice.variables.staging.capture import capture, watch_writes
from tests.variables.models import ROWS, Scale


def test_capture_makes_a_function_pure_and_changes_nothing():
    model, last = Scale(), gd.StateVar(0.0)

    def function(x):
        y = jax.lax.cond(True, lambda: model.weight * x, lambda: x)  # a first read, under another transform
        last.assign(model(y))
        return [last.value]

    captured = capture(function, 1.0)
    assert (captured.reads, captured.writes) == ((model.weight, model.calls, last), (model.calls, last))
    assert evaluate(captured.jaxpr, [5.0, *jnp.array([3.0, 7.0, 0.0])]) == [45, 8, 45]
    assert (model.calls.value, last.value) == (0, 0)


def test_variables_made_inside_are_local():
    model = Scale()

    def function():
        twin = jax.tree.map(lambda x: x + 1, model)
        twin(1.0)
        inner = capture(lambda: [twin(1.0)])
        assert inner.writes == (twin.calls,)
        return [jax.vmap(lambda x: twin.weight * x + twin.calls)(ROWS)]

    captured = capture(function)
    assert (captured.reads, captured.writes) == ((model.weight, model.calls), ())
    assert evaluate(captured.jaxpr, [v.value for v in captured.reads])[0].tolist() == [2, 5, 8, 11]


def test_in_a_program_each_sample_leaves_a_marker_even_if_unused():
    stream = gd.RandomState(0)

    def function():
        stream.next_key()
        stream.split(2)
        return []

    with enter_program():
        captured = capture(function)
    assert captured.writes == (stream,)
    assert sum(equation.primitive is marker_p for equation in captured.jaxpr.eqns) == 2


def test_watching_nests_and_sees_compiled_writes():
    model, stream = Scale(), gd.RandomState(0)
    call = gd.jit(model)
    call(1.0)
    with watch_writes() as outer:
        call(1.0)
        with watch_writes() as inner:
            call(1.0)
            stream.next_key()
            Scale()(1.0)
    assert (outer, inner, model.calls.value) == ({model.calls: 1}, {model.calls: 2}, 3)
