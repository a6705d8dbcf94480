import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.variables.models import ROWS, Counted, Scale


def test_each_step_sees_the_writes_before_it_after_one_trace():
    model = Scale()
    body = Counted(lambda carry, x: ({"sum": carry["sum"] + model(x)}, (model.calls.value, None)))
    carry, (calls, nothing) = gd.scan(body, {"sum": 0.0}, ROWS)
    assert (carry, calls.tolist(), nothing) == ({"sum": 12}, [1, 2, 3, 4], None)
    assert (model.calls.value, body.traces) == (4, 1)


@pytest.mark.parametrize("init", [0, 0.0])
def test_a_weak_init_takes_the_dtype_of_the_body(init):
    carry, _ = gd.scan(lambda c, x: (c + x, None), init, ROWS.astype(jnp.bfloat16))
    assert (carry.dtype, carry) == (jnp.bfloat16, 6)


def test_no_steps():
    model = Scale()
    carry, ys = gd.scan(lambda c, _: (model(c), c), 1.0, length=0)
    assert (carry, ys.shape, model.calls.value) == (1, (0,), 0)


def test_gradients_flow_through_the_loop_and_through_written_state():
    model, hidden = Scale(), gd.StateVar(1.0)

    def fourth_power(m):
        gd.scan(lambda _, __: (hidden.assign(m(hidden.value)), None), None, length=4)
        return hidden.value

    assert (gd.jit(gd.grad(fourth_power))(model).weight, hidden.value) == (32, 16)


def test_the_default_stream_differs_by_step_and_by_call():
    sample_keys = gd.jit(lambda: gd.scan(lambda *_: (None, jax.random.key_data(gd.key())), None, length=3)[1])
    assert len(np.unique([sample_keys(), sample_keys()])) == 12


def test_a_module_in_the_carry_is_passed_by_reference():
    model = Scale()
    (same, y), _ = gd.scan(lambda carry, _: ((carry[0], carry[0](carry[1])), None), (model, 1.0), length=3)
    assert same is model and (y, model.calls.value) == (8, 3)
    with pytest.raises(gd.StateError, match="by reference"):
        gd.scan(lambda m, _: (jax.tree.map(jnp.negative, m), None), model, length=3)


def test_a_stack_of_layers_can_be_read_but_not_written():
    def apply(layers):
        return gd.scan(lambda x, layer: (layer(x), None), 1.0, layers)[0]

    layers = jax.vmap(Scale)(ROWS + 1)
    with pytest.raises(gd.StateError, match=r"Scale\.calls"):
        apply(layers)
    assert gd.grad(apply)(layers.eval()).weight.tolist() == [24, 12, 8, 6]


def keep(carry, _):
    return carry, None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.scan(0.0, keep, ROWS), "must be a function"),
        (lambda: gd.scan(keep, 0.0), "needs xs"),
        (lambda: gd.scan(keep, 0.0, 5), "xs is a scalar"),
        (lambda: gd.scan(keep, 0.0, [1.0, 2.0]), "list of numbers"),
        (lambda: gd.scan(keep, 0.0, length=-1), "at least 0"),
        (lambda: gd.scan(keep, 0.0, {"a": ROWS}, 3), r"length has 3, xs\['a'\] has 4"),
        (lambda: gd.scan(keep, "start", ROWS), "init in gd.scan must be an array"),
        (lambda: gd.scan(keep, 0.0, ROWS, discount=0.9), "outside one"),
        (lambda: gd.scan(keep, 0.0, ROWS, discount=-1.0), "from 0 to 1"),
        (lambda: gd.scan(lambda c, x: c + x, 0.0, ROWS), "a pair"),
        (lambda: gd.scan(lambda c, x: ((c, x), None), 0.0, ROWS), "took a carry like"),
        (lambda: gd.scan(lambda c, _: (c + ROWS, None), 0.0, ROWS), r"as float32\[\] and leaves as float32\[4\]"),
        (lambda: gd.scan(lambda c, x: (c + x, None), np.int32(0), ROWS), r"as int32\[\] and leaves as float32\[\]"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(gd.ArgumentError, match=message):
        call()
