import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.core.tracing.location import enter_program, in_program
from tests.variables.models import ROWS, Counted, Holder, Scale


def test_a_closure_sees_new_weights_and_writes_state_after_one_trace():
    model = Scale()
    function = Counted(lambda x: model(x))
    compiled = gd.jit(function)
    assert compiled(3.0) == 6
    model.weight.assign(5.0)
    assert (compiled(4.0), model.calls.value, function.traces) == (20, 2, 1)


def test_a_generator_that_is_never_passed_gives_new_numbers():
    stream = gd.RandomState(0)
    sample = gd.jit(lambda: stream.next_key())
    assert sample() != sample()


@pytest.mark.parametrize("as_argument", [False, True])
def test_each_mode_is_traced_once(as_argument):
    model = Holder(layers=[Scale()])
    function = Counted(lambda m=model: m.layers[0](1.0))
    compiled, args = gd.jit(function), [model] * as_argument
    for _ in range(3):
        compiled(*args)
        model.eval()
        compiled(*args)
        model.train()
    assert (model.layers[0].calls.value, function.traces) == (3, 2)


@pytest.mark.parametrize("as_argument", [False, True])
def test_changes_to_attributes_and_containers_are_seen(as_argument):
    model = Holder(layers=[Scale()], table={"a": 1}, config=SimpleNamespace(shift=0.0), mask=np.ones(2))

    def total(m=model):
        return sum(layer(1.0) for layer in m.layers) + sum(m.table.values()) + m.config.shift + m.mask.sum()

    compiled, args = gd.jit(total), [model] * as_argument
    changes = [
        lambda: None,
        lambda: model.layers.append(Scale(10.0)),
        lambda: model.table.update(b=5),
        lambda: setattr(model.config, "shift", 0.5),
        lambda: setattr(model, "mask", np.zeros(2)),
        lambda: setattr(model.layers[0], "weight", gd.TrainVar(7.0)),
    ]
    for change, expected in zip(changes, [5, 15, 20, 20.5, 18.5, 23.5], strict=True):
        change()
        assert compiled(*args) == compiled(*args) == expected


def test_an_outer_function_detects_what_an_inner_one_uses():
    model = Scale()
    inner = gd.jit(lambda: model(1.0))
    inner()
    outer = gd.jit(lambda: inner())
    outer()
    model.eval()
    outer()
    assert model.calls.value == 2


def test_other_modules_and_fresh_ones_do_not_recompile():
    function, other = Counted(lambda m: m(1.0)), Scale()
    compiled = gd.jit(function)
    for weight in (1.0, 2.0, 3.0):
        model = Scale(weight)
        assert (compiled(model), model.calls.value) == (weight, 1)
        other.eval().size = weight
    assert function.traces == 1


def test_plain_jax_transforms_reuse_the_trace_and_leak_no_tracer():
    function = Counted(lambda m, x: m(m(x)))
    compiled, model = gd.jit(function), Scale(3.0).eval()
    with jax.checking_leaks():
        for _ in range(2):
            assert jax.grad(compiled)(model, 1.0).weight.value == 6
    assert function.traces == 1
    assert jax.tree.leaves(jax.hessian(compiled)(model, 1.0)) == [2, 0, 0, 0]
    assert jax.jit(jax.vmap(compiled, (None, 0)))(model, ROWS).tolist() == [0, 9, 18, 27]


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
def test_an_argument_that_the_closure_also_reaches(order):
    models = [Scale(), Scale()]

    @gd.jit
    def both(model, x):
        models[0](x)
        model(x)
        return models[0].calls + 0

    expected = [0, 0]
    for index in order:
        for x in (1.0, ROWS):
            expected[0] += 1
            expected[index] += 1
            assert both(models[index], x) == expected[0]
            assert [model.calls.value for model in models] == expected


def test_a_function_first_traced_inside_another_keeps_its_own_closure():
    model, other = Scale(), Scale()
    inner = gd.jit(lambda m: m(model(1.0)))
    gd.jit(lambda m: inner(m))(model)
    inner(other)
    inner(model)
    assert (model.calls.value, other.calls.value) == (5, 1)


def test_ties_between_arguments():
    twice, a, b = gd.jit(lambda first, second: first(second(1.0))), Scale(2.0), Scale(3.0)
    assert (twice(a, b), twice(a, a), twice(a, b)) == (6, 4, 6)
    assert (a.calls.value, b.calls.value) == (4, 2)


def test_the_variables_used_may_depend_on_shapes():
    small, large = Scale(), Scale(10.0)
    function = Counted(lambda x: (large if x.size > 1 else small)(x).sum())
    compiled = gd.jit(function)
    assert [compiled(x) for x in (1.0, ROWS)] == [2, 60]
    compiled(1.0)
    traces = function.traces
    assert [compiled(x) for x in (ROWS, 1.0, ROWS)] == [60, 2, 60]
    assert (small.calls.value, large.calls.value, function.traces) == (3, 3, traces)


def test_a_variable_may_change_shape_between_calls():
    model = Scale()
    compiled = gd.jit(model)
    compiled(1.0)
    model.weight.assign(ROWS, check=False)
    assert compiled(2.0).tolist() == [0, 2, 4, 6]


def test_jax_settings_and_programs_are_part_of_the_cache_key():
    compiled = gd.jit(lambda: (jnp.zeros(()), in_program()))
    assert compiled()[0].dtype == jnp.float32
    with jax.enable_x64():
        assert compiled()[0].dtype == jnp.float64
    with enter_program():
        assert jax.eval_shape(lambda: jnp.zeros(int(compiled()[1]))).shape == (1,)
    assert compiled()[1] is False


def test_static_and_traced_leaves():
    function = Counted(lambda tree, flag: {"name": tree["name"], "flag": flag, "y": tree["x"] * 2, "none": None})
    compiled = gd.jit(function)
    for x in (1.0, 2.0):
        assert compiled({"name": "a", "x": x}, flag=1) == {"name": "a", "flag": 1, "y": 2 * x, "none": None}
    assert function.traces == 1
    assert compiled({"name": "a", "x": 1.0}, flag=True)["flag"] is True
    with pytest.raises(gd.ArgumentError, match="neither an array nor hashable"):
        compiled({"name": {"a"}, "x": 1.0}, flag=1)
    with pytest.raises(gd.ArgumentError, match="must be a function"):
        gd.jit(3)


def test_variables_collections_and_methods_as_arguments():
    class Compiled(Scale):
        __call__ = gd.jit(Scale.__call__)

    model = Compiled()
    add = gd.jit(lambda variable, collection: variable.assign(variable + collection["weight"]))
    for _ in range(2):
        model(1.0)
        add(model.calls, model.vars())
    assert model.calls.value == 6


def test_returned_modules_preserve_their_identity():
    model, outside = Holder(inner=Scale()), Scale()
    compiled = gd.jit(lambda m: (m, m.inner.weight, outside, Holder(shared=m.inner, new=Scale(5.0))))
    for _ in range(2):
        same, weight, other, made = compiled(model)
        assert same is model and weight is model.inner.weight and other is outside and made.shared is model.inner
        assert (made.new(1.0), made.new.calls.value) == (5, 1)


def test_a_change_of_attribute_inside_must_be_undone_inside():
    model = Scale()
    for compiled in (gd.jit(lambda m: m.eval()(1.0)), gd.jit(lambda _: model.eval()(1.0))):
        with pytest.raises(gd.StateError, match="changed 'training'"):
            compiled(model)
        assert model.training
    assert gd.jit(lambda m: (m.eval()(1.0), m.train())[0])(model) == 2
    assert model.calls.value == 0


@pytest.mark.parametrize(
    "run",
    [
        lambda f: gd.jit(f)(1.0),
        lambda f: gd.grad(f)(1.0),
        lambda f: gd.vmap(f)(ROWS),
        lambda f: gd.parallel(f)(ROWS),
        lambda f: gd.scan(lambda _, x: f(x), None, ROWS),
    ],
)
def test_an_exception_leaves_every_variable_as_it_was(run):
    model = Scale()

    def fail(x):
        model(x)
        raise KeyError

    with pytest.raises(KeyError):
        run(fail)
    assert (model(1.0), model.calls.value) == (2, 1)


def test_no_unreferenced_model_is_retained():
    compiled, model = gd.jit(lambda m: m(1.0)), Scale()
    compiled(model), compiled(model)
    references = [weakref.ref(model), weakref.ref(model.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_closure_over_a_tracer_is_not_reused():
    cell = {}
    compiled = gd.jit(lambda: cell["x"] ** 2)

    def outer(x):
        cell["x"] = x
        return compiled()

    assert [jax.grad(outer)(x) for x in (1.0, 3.0)] == [2, 6]


def test_donation_frees_only_what_is_written():
    model = Scale()
    model.calls.assign(model.weight.value)  # two variables now share one buffer
    compiled = gd.jit(donate=True)(lambda m: m(1.0))
    compiled(model)
    old = model.calls.value
    assert (compiled(model), old.is_deleted(), model.calls.value, model.weight.value) == (2, True, 4, 2)
    old = model.calls.value
    gd.grad(compiled)(model)
    assert not old.is_deleted()


def test_threads_trace_apart():
    shared, barrier = Scale().eval(), threading.Barrier(3, timeout=60)

    def work(weight):
        own = Scale(weight)

        def function(x):
            y = own(shared(x))
            barrier.wait()  # the other threads now read the variables that this trace is using
            return y

        return gd.jit(function)(1.0), own.calls.value

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(work, (3.0, 4.0))
        barrier.wait()
        assert float(shared.weight) == 2
        assert list(results) == [(6, 1), (8, 1)]


def test_disable_jit_runs_the_python_code():
    with jax.disable_jit():
        assert gd.jit(lambda m: float(m(1.0)))(Scale()) == 2
