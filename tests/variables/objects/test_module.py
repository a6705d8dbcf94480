import copy
import dataclasses
import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice.core.pytrees import Node
from gradice.variables.objects.module import iterate_named_variables
from tests.variables.models import ROWS, Holder, Scale


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Settings:
    rate: float
    extra: object = None


class Wrapper(Node):
    def __init__(self, inner):
        self.inner, self.k, self.temperature = inner, 4, 0.5


def test_variables_are_found_in_any_container_in_assignment_order():
    a, b, c, d, e, f = (gd.TrainVar(float(i)) for i in range(6))
    model = Holder(z=[a, (b,)], y={"k": c, 0: a}, pair=Pair(d, 1), node=Wrapper(Holder(e=e)), settings=Settings(0.1, f))
    model.parent = model
    assert list(iterate_named_variables(model)) == [
        ("z.0", a),
        ("z.1.0", b),
        ("y.k", c),
        ("y.0", a),
        ("pair.left", d),
        ("node.inner.e", e),
        ("settings.extra", f),
    ]
    assert list(model.vars()) == [a, b, c, d, e, f]
    assert jax.tree.leaves(model) == [0, 1, 2, 3, 4, 5]
    doubled = jax.tree.map(lambda x: 2 * x, model)
    assert doubled.parent is doubled and doubled.y[0] is doubled.z[0]
    assert (doubled.node.inner.e.value, doubled.node.temperature, doubled.settings.rate) == (8, 0.5, 0.1)


def test_a_module_without_an_init_rejects_arguments():
    with pytest.raises(TypeError):
        gd.Module(3)


def test_a_list_stays_the_list_that_was_assigned():
    layers = []
    model = Holder(layers=layers)
    layers.append(Scale())
    assert list(model.vars().keys()) == ["layers.0.weight", "layers.0.calls"]


def test_an_attribute_stays_a_variable():
    model = Scale()
    model.calls += 1
    assert isinstance(model.calls, gd.StateVar) and model.calls.value == 1
    with pytest.raises(gd.StateError, match=r"Scale\.calls.*assign"):
        model.calls = model.calls + 1


def test_modes_reach_every_module_and_come_back_to_the_same_structure():
    model = Holder(layers=[Scale()], node=Wrapper(Scale()))
    before = jax.tree.structure(model)
    assert model.eval() is model
    assert not (model.training or model.layers[0].training or model.node.inner.training)
    assert jax.tree.structure(model) != before
    assert jax.tree.structure(model.train()) == before and model.layers[0].training


def test_constants_compare_by_value():
    def make(slope=0.1, mask=1.0, size=1):
        activation = lambda x: jax.nn.leaky_relu(x, slope)  # noqa: E731
        return jax.tree.structure(Holder(inner=Scale(), f=activation, mask=jnp.full(2, mask), size=size, tags={"a"}))

    assert make() == make()
    assert all(other != make() for other in (make(slope=0.2), make(mask=0.0), make(size=1.0), make(size=True)))


def test_methods_and_partials_follow_their_module():
    inner = Scale().eval()
    model = Holder(method=inner.__call__, partial=functools.partial(inner, 3.0))
    assert jax.tree.leaves(jax.grad(lambda m: m.method(2.0) + m.partial())(model)) == [5, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_deep_copy_preserves_ties_and_constants(clone):
    weight = gd.TrainVar(1.0)
    twin = clone(Holder(a=weight, b=[weight], name="x", mask=np.ones(2)).eval())
    twin.a.assign(3.0)
    assert (twin.b[0].value, weight.value, twin.name, twin.training, twin.mask.shape) == (3, 1, "x", False, (2,))


def test_a_module_may_also_be_a_node_or_a_dataclass():
    class Both(Node, gd.Module):
        def __init__(self):
            self.k, self.weight = 2, gd.TrainVar(3.0)

    @dataclasses.dataclass
    class Fields(gd.Module):
        inner: Both

    model = Fields(Both())
    assert jax.tree.leaves(model) == [3]
    assert gd.jit(lambda m: m.inner.k * m.inner.weight)(model) == 6


def test_jax_grad_gives_a_tied_weight_one_gradient_and_state_none():
    weight = gd.TrainVar(1.0)
    model = Holder(a=weight, b=weight, state=gd.StateVar(1.0))
    loss = lambda m: (2 * m.a + 3 * m.b) * m.state  # noqa: E731
    for transform in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.grad(gd.jit(loss)), jax.grad(jax.checkpoint(loss))):
        assert jax.tree.leaves(transform(model)) == [5, 0]
    assert gd.grad(loss)(model).to_pure_dict() == {"a": 5}


@pytest.mark.parametrize(
    "run",
    [
        lambda m: jax.jit(lambda: m(1.0))(),
        lambda m: jax.jit(lambda m: m(1.0))(m),
        lambda m: jax.grad(lambda m: m(1.0))(m),
        lambda m: jax.grad(lambda x: m(x))(1.0),
        lambda m: jax.vmap(m)(ROWS),
        lambda m: jax.checkpoint(lambda m: m(1.0))(m),
        lambda m: jax.lax.scan(lambda c, x: (c, m(x)), 0, ROWS),
        lambda m: jax.lax.cond(True, lambda: m(1.0), lambda: 0.0),
        lambda m: jax.jit(gd.jit(lambda m: m(1.0)))(m),
        lambda m: jax.jit(gd.grad(lambda m: m(1.0)))(m),
        lambda m: gd.jit(lambda: jax.vmap(m)(ROWS))(),
        lambda m: gd.jit(jax.grad(lambda m: m(1.0)))(m),
        lambda m: gd.grad(lambda m: jax.jit(lambda: m(1.0))())(m),
    ],
)
def test_a_write_that_plain_jax_would_lose_is_an_error(run):
    model = Scale()
    with pytest.raises(gd.StateError, match=r"'Scale\.calls' was written under a plain JAX transform"):
        run(model)
    assert model.calls.value == 0
    run(model.eval())


def test_a_module_made_under_a_transform_is_writable_there():
    def build(weight):
        model = Scale(weight)
        model(1.0)
        model.offset = 2 * weight
        return model

    stacked = jax.vmap(build)(ROWS)
    assert (stacked.calls.value.tolist(), stacked.offset.tolist()) == ([1] * 4, [0, 2, 4, 6])
    assert gd.jit(build)(3.0).offset == 6


def test_a_traced_attribute_cannot_leak():
    model = Scale()
    with pytest.raises(gd.StateError, match=r"Scale\.last"):
        jax.jit(lambda x: setattr(model, "last", x))(1.0)
    with pytest.raises(gd.StateError, match=r"Scale\.late"):
        gd.grad(lambda x: setattr(model, "late", gd.TrainVar(x)))(1.0)
    with pytest.raises(gd.StateError, match="changed 'late'"):
        gd.jit(lambda m, x: setattr(m, "late", gd.TrainVar(x)))(model, 1.0)
    assert set(vars(model)) == {"weight", "calls"}


def test_optax_trains_a_module_and_the_result_is_writable():
    model, sgd = Scale().eval(), optax.sgd(0.25, momentum=0.9)

    @jax.jit
    def step(model, state):
        updates, state = sgd.update(jax.grad(lambda m: m(2.0))(model), state)
        return optax.apply_updates(model, updates)

    trained = step(model, sgd.init(model)).train()
    assert (trained(1.0), trained.calls.value, model.weight.value) == (1.5, 1, 2)


def test_leaves_may_be_any_object_and_have_dotted_keys():
    labels = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), Holder(layers=[Scale()]))
    assert jax.tree.leaves(labels) == [".layers.0.weight", ".layers.0.calls"]
    assert "TrainVar('.layers.0.weight')" in repr(labels)
    assert jax.eval_shape(lambda: Scale(jnp.ones(3))).weight.shape == (3,)


def test_a_module_round_trips_through_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", Holder(layers=[Scale(5.0)]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", Holder(layers=[Scale()]))
    assert (restored.layers[0](1.0), restored.layers[0].calls.value) == (5, 1)


def test_repr_shows_the_tree():
    model = Holder(inner=Scale(), size=3, _private=1)
    model.parent = model
    assert repr(model) == (
        "Holder(inner=Scale(weight=TrainVar(float32[] = 2.), calls=StateVar(float32[] = 0.)), size=3, parent=...)"
    )
