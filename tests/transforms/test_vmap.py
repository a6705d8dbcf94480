import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.variables.models import ROWS, Holder, Scale


def test_modules_and_static_values_are_shared_and_axes_are_as_in_jax():
    model, table = Scale(), np.arange(8, dtype=np.float32).reshape(2, 4)
    mapped = gd.vmap(lambda m, name, tree, *, z: m(tree[name]) + tree["b"] + z, (0, 0, {"a": 1, "b": None}), 1)
    np.testing.assert_array_equal(mapped(model, "a", {"a": table, "b": 1.0}, z=ROWS), 2 * table + 1 + ROWS)
    assert model.calls.value == 1
    assert gd.vmap(lambda x: jax.lax.psum(x, "rows"), axis_name="rows")(ROWS).tolist() == [6] * 4


def test_writes_are_combined_by_reduce():
    model = Holder(
        mean=gd.StateVar(0.0),
        total=gd.StateVar(0.0, reduce=functools.partial(jnp.sum, axis=0)),
        unreduced=gd.StateVar(7.0, reduce=None),
        count=gd.StateVar(0),
    )

    def write(x):
        for variable in (model.mean, model.total, model.unreduced):
            variable.assign(x)
        model.count += 1
        return model.unreduced.value

    assert gd.vmap(write)(ROWS).tolist() == [0, 1, 2, 3]
    assert gd.state(model).to_pure_dict() == {"mean": 1.5, "total": 6, "unreduced": 7, "count": 1}
    assert model.count.dtype == jnp.int32


def test_every_row_of_every_call_has_its_own_stream():
    stream = gd.RandomState(0)
    row = gd.jit(lambda: jax.random.key_data(jnp.stack([gd.key(), stream.next_key(), stream.next_key()]))[:, 0])
    sample = gd.jit(gd.vmap(gd.vmap(row, axis_size=3), axis_size=4))
    gd.seed(1)
    assert len(np.unique([sample(), sample()])) == 2 * 4 * 3 * 3


def test_it_nests_with_grad_in_either_order():
    model = Scale()
    assert gd.vmap(gd.grad(lambda m, x: m(x)))(model, ROWS).weight.tolist() == [0, 1, 2, 3]
    assert gd.grad(lambda m: gd.vmap(m)(ROWS).sum())(model).weight == 6
    assert model.calls.value == 2


def test_mistakes_are_named_and_change_nothing():
    with pytest.raises(gd.ArgumentError, match="does not match the 1 positional"):
        gd.vmap(jnp.sin, (0, 0))(ROWS)
    with pytest.raises(gd.ArgumentError, match="ints and None"):
        gd.vmap(jnp.sin, "rows")(ROWS)
    model = Holder(inner=Scale(), wrong=gd.StateVar(0.0, reduce=lambda x: x))
    with pytest.raises(gd.StateError, match=r"Holder\.wrong"):
        gd.vmap(lambda x: model.wrong.assign(model.inner(x)))(ROWS)
    assert model.inner.calls.value == 0
