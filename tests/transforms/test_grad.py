import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from tests.variables.models import ROWS, Holder, Scale


def test_on_plain_pytrees_it_is_jax_grad():
    def loss(tree, name, x, *, power):
        return (tree[name] * x) ** power if x > 0 else 0.0, {"twice": 2 * x, "name": name}

    assert gd.grad(loss, has_aux=True)({"a": 2.0}, "a", 3.0, power=2) == ({"a": 36}, {"twice": 6, "name": "a"})
    (value, _), grads = gd.value_and_grad(loss, (-1, 0), has_aux=True)({"a": 2.0}, "a", 3.0, power=2)
    assert (value, grads) == (36, (24, {"a": 36}))
    assert gd.grad(gd.grad(lambda x: x**3))(2.0) == 12


def test_a_module_gives_a_state_of_its_weights_and_preserves_its_writes():
    model = Holder(a=Scale(2.0), b=Scale(3.0))
    grads = gd.grad(lambda m, x: m.a(model.b(x)))(model, 5.0)
    assert grads.to_pure_dict() == {"a": {"weight": 15}, "b": {"weight": 10}}
    assert set(grads.flat_state().types.values()) == {gd.TrainVar}
    assert (model.a.calls.value, model.b.calls.value) == (1, 1)


def test_wrt_narrows_among_the_weights():
    model = Holder(a=Scale(2.0), b=Scale(3.0))
    assert gd.grad(lambda m: m.a(m.b(1.0)), wrt="b")(model).to_pure_dict() == {"b": {"weight": 2}}


def test_containers_bare_variables_and_several_arguments():
    model = Scale()
    assert gd.grad(lambda ms: ms["a"][0](3.0))({"a": [model]}).a[0].weight == 3
    assert gd.grad(lambda _: model(3.0))(model.weight) == 3
    by_model, by_x = gd.grad(lambda m, x: m(x), (0, 1))(model, 3.0)
    assert (by_model.weight, by_x) == (3, 2)


def test_second_derivatives_and_nesting_with_jit_in_either_order():
    def cube(m):
        return m(m(m(1.0)))

    model = Scale(2.0)
    for second in (
        gd.grad(lambda m: gd.grad(cube)(m).weight),
        gd.jit(gd.grad(lambda m: gd.jit(gd.grad(gd.jit(cube)))(m).weight)),
        gd.jit(gd.grad(lambda _: gd.grad(cube)(model).weight)),
    ):
        assert second(model).weight == 12
    assert model.calls.value == 9


def test_the_default_stream_advances():
    noisy = gd.grad(lambda x: x * jax.random.uniform(gd.key()))
    assert noisy(1.0) != noisy(1.0)


class Plain:
    def __init__(self, layer):
        self.layer = layer


def test_a_plain_object_may_refer_to_weights_that_the_module_contains_too():
    layer = Scale()
    assert gd.grad(lambda m: m.b.layer(3.0))(Holder(a=layer, b=Plain(layer)))["a"]["weight"] == 3


def test_with_wrt_a_plain_object_may_hide_a_frozen_teacher():
    model = Holder(a=Scale(), b=Plain(Scale()))
    assert list(gd.grad(lambda m: m.a(1.0) + m.b.layer(1.0), wrt="a")(model)) == ["a"]


def test_aux_may_contain_modules():
    model = Scale()
    _, (same, made) = gd.grad(lambda m: (m(1.0), (m, Scale(m.weight + 1))), has_aux=True)(model)
    assert same is model and float(made.weight) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.grad(Scale(), "weight"), "wrt="),
        (lambda: gd.grad(jnp.sin, 1)(1.0), "out of range"),
        (lambda: gd.grad(jnp.sin, has_aux=True)(1.0), r"\(value, aux\)"),
        (lambda: gd.grad(jnp.sin, wrt="a")(1.0), "contains none"),
        (lambda: gd.grad(lambda m: m(1.0), wrt="wieght")(Scale()), "did you mean 'weight'"),
        (lambda: gd.grad(lambda m: m(1.0), wrt=("weight", "bais"))(Scale()), "no weight that wrt='bais'"),
        (lambda: gd.grad(lambda m: m.a(1.0))(Holder(a=Scale(), b=Plain(Scale()))), "'layer.weight' inside 'b'"),
        (lambda: gd.grad(lambda pair: pair[0](pair[1]).sum())((Scale(), ROWS)), "both variables and plain arrays"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(gd.ArgumentError, match=message):
        call()
