import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.variables.objects.variable import assign_all, default_reduce


def get_key_bits(key):
    return tuple(np.asarray(jax.random.key_data(key)).tolist())


def test_a_variable_describes_its_value():
    variable = gd.TrainVar(np.ones((2, 3), np.float32))
    assert (variable.shape, variable.dtype, variable.ndim, variable.size) == ((2, 3), jnp.float32, 2, 6)
    assert repr(gd.StateVar([1, 2])) == "StateVar(int32[2] = [1, 2])"
    assert repr(gd.TrainVar(np.ones(9))) == "TrainVar(float32[9])"
    assert repr(gd.RandomState(0)) == "RandomState(key<fry>[])"


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "ge"])
def test_binary_operators_match_numpy_on_both_sides(name):
    op, a, b = getattr(operator, name), np.float32([3, 2]), np.float32([2, 4])
    for left, right in [(gd.TrainVar(a), b), (a, gd.TrainVar(b)), (jnp.asarray(a), gd.TrainVar(b))]:
        np.testing.assert_allclose(op(left, right), op(a, b), rtol=1e-6)
    np.testing.assert_allclose(op(gd.TrainVar(a), gd.StateVar(b)), op(a, b), rtol=1e-6)


def test_unary_operators_indexing_and_conversion():
    variable = gd.StateVar([-1, 2])
    assert [(-variable).tolist(), abs(variable).tolist(), (~variable).tolist()] == [[1, -2], [1, 2], [0, -3]]
    assert (variable[1], len(variable), [int(x) for x in variable]) == (2, 2, [-1, 2])
    assert np.asarray(variable).tolist() == [-1, 2]
    assert jnp.sum(variable) == 1
    assert (int(gd.StateVar(3)), float(gd.StateVar(0.5))) == (3, 0.5)
    with pytest.raises(gd.StateError, match="no truth value"):
        bool(gd.StateVar(1))


@pytest.mark.parametrize(
    "use",
    [
        lambda w: (w.sum(), w.T, w.mean(axis=0), w.reshape(6), w.astype(int), w.mT, w.real, w.nbytes, w.tolist()),
        lambda w: (w.dot(w.T), w.ravel().argmax(), w.clip(min=w), w.at[0].set(9), w.max().item(), w.copy()),
        lambda w: (np.sum(w), np.mean(w), round(w), divmod(w, 2), divmod(7, w)),
    ],
)
def test_array_methods_and_attributes_act_on_the_value(use):
    value = jnp.arange(1.0, 7.0).reshape(2, 3) / 4
    for variable in (gd.TrainVar(value), gd.TrainRef(gd.TrainVar(value))):
        jax.tree.map(np.testing.assert_array_equal, use(variable), use(value))
        np.testing.assert_array_equal(variable.value, value)


def test_array_methods_read_the_value_at_the_call_and_under_transforms():
    weight = gd.TrainVar(jnp.array([1.0, 2.0]))
    total = weight.sum
    weight.assign(jnp.array([3.0, 4.0]))
    assert total() == 7
    assert gd.jit(gd.grad(lambda w: w.T.dot(w)))(weight).tolist() == [6, 8]
    assert (f"{gd.StateVar(0.5):.2f}", f"{weight}") == ("0.50", repr(weight))


def test_only_an_arrays_names_are_taken_from_the_value():
    variable = gd.StateVar(jnp.ones(2))
    assert "sum" in dir(variable) and all(hasattr(variable, name) for name in set(dir(variable)) - {"mT"})
    with pytest.raises(AttributeError, match="'StateVar' object has no attribute 'delete'"):
        variable.delete()
    variable.mean = 3  # as a subclass may do
    assert copy.copy(variable).mean == 3


def test_equality_and_hash_go_by_identity():
    a, b = gd.TrainVar(np.ones(2)), gd.TrainVar(np.ones(2))
    assert a in [b, a] and a not in [b] and a != b
    assert len({a, b, a}) == 2


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_is_an_independent_variable(clone):
    original = gd.StateVar(1.0, reduce=None)
    other = clone(original)
    other.assign(5.0)
    assert (type(other), other.reduce, other.value, original.value) == (gd.StateVar, None, 5, 1)
    assert get_key_bits(clone(gd.RandomState(3)).next_key()) == get_key_bits(gd.RandomState(3).next_key())


def test_a_variable_does_not_follow_its_numpy_source():
    source = np.zeros(64, np.float32)
    variable = gd.StateVar(source)
    source[:] = 1
    assert not np.asarray(variable).any()


@pytest.mark.parametrize("value", [np.zeros(3, np.int32), np.zeros(2, np.float32), "text", None, 1.5, [1, [2]]])
def test_a_bad_assignment_changes_nothing(value):
    first, second = gd.StateVar(1.0), gd.StateVar([1, 2])
    with pytest.raises(gd.StateError):
        assign_all([(first, 9.0), (second, value)])
    assert (first.value, second.value.tolist()) == (1, [1, 2])


def test_assignment_adopts_python_numbers_and_can_skip_the_check():
    variable = gd.TrainVar(jnp.ones((), jnp.bfloat16))
    variable.assign(3)
    assert (variable.dtype, variable.value) == (jnp.bfloat16, 3)
    with pytest.raises(gd.StateError, match=r"int32\[\] and cannot take float32\[\]"):
        gd.StateVar(0).assign(1.5)
    variable.assign(np.zeros(2, np.float32), check=False)
    assert (variable.shape, variable.dtype) == ((2,), jnp.float32)


def test_only_a_train_var_has_a_read_only_value():
    weight, count = gd.TrainVar(1.0), gd.StateVar(0)
    with pytest.raises(gd.StateError, match="read-only"):
        weight.value = 2.0
    count.value += 1
    assert (weight.value, count.value) == (1, 1)


def test_a_train_ref_writes_through():
    weight = gd.TrainVar(1.0)
    ref = gd.TrainRef(weight)
    ref.value -= 0.25
    assert (weight.value, ref.value) == (0.75, 0.75)
    assert all(isinstance(v, gd.NonTrainable) for v in (ref, gd.StateVar(0), gd.RandomState(0)))
    assert not isinstance(weight, gd.NonTrainable)
    twin, twin_ref = copy.deepcopy((weight, ref))
    assert twin_ref.ref is twin is not weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: gd.TrainVar(1),
        lambda: gd.TrainVar(1.0, init=0.1),
        lambda: gd.StateVar(0, reduce="mean"),
        lambda: gd.TrainRef(gd.StateVar(0.0)),
        lambda: gd.RandomState(0.5),
        lambda: gd.RandomState("0"),
        lambda: gd.RandomState(0).split(0),
    ],
)
def test_bad_constructor_arguments_are_rejected(make):
    with pytest.raises(gd.ArgumentError):
        make()


def test_the_default_reduce_preserves_the_dtype_and_large_counts():
    assert default_reduce(jnp.array([1.0, 2.0])) == 1.5
    count = default_reduce(jnp.array([2**30 + 1, 2**30 + 5]))
    assert (count.dtype, int(count)) == (jnp.int32, 2**30 + 3)
    assert default_reduce(jnp.array([False, True])).item() is True


def test_a_random_state_advances_and_restarts():
    stream = gd.RandomState(7)
    keys = [stream.next_key(), *stream.split(3), stream.next_key()]
    assert len(set(map(get_key_bits, keys))) == 5
    for seed in (7, np.int32(7), jax.random.key(7), jax.random.PRNGKey(7)):
        stream.seed(seed)
        assert get_key_bits(stream.next_key()) == get_key_bits(keys[0])


def test_threads_never_draw_the_same_key():
    stream = gd.RandomState(0)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: get_key_bits(stream.next_key()), range(200)))) == 200


def test_the_default_stream_is_the_same_under_gd_jit_and_rejected_under_jax_jit():
    gd.seed(3)
    eager = [get_key_bits(gd.key()), get_key_bits(gd.key())]
    gd.seed(3)
    sample = gd.jit(lambda: gd.key())
    with pytest.raises(gd.StateError, match=r"Pass key=, or use gd\.jit"):
        jax.jit(lambda: gd.key())()
    with pytest.raises(gd.StateError, match="Pass key="):
        jax.jit(lambda: sample())()
    assert [get_key_bits(sample()), get_key_bits(sample())] == eager
    assert eager[0] != eager[1]


@pytest.mark.parametrize("make", [gd.seed, gd.RandomState, gd.StateVar])
@pytest.mark.parametrize("number", [2**32, np.int64(2**40 + 5)])
def test_an_integer_that_would_overflow_is_rejected(make, number):
    with pytest.raises(gd.GradiceError, match="32 bits"):
        make(number)
