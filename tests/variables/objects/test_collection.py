import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd


@pytest.fixture
def variables():
    weight = gd.TrainVar(np.ones((2, 3), np.float32))
    return gd.VarCollection({"enc.weight": weight, "enc.count": gd.StateVar(np.int32(4)), "dec.weight": weight})


def test_names_repeat_a_tie_and_iteration_does_not(variables):
    weight, count = variables
    assert list(variables.keys()) == ["enc.weight", "enc.count", "dec.weight"] and len(variables) == 3
    assert dict(variables) == {"enc.weight": weight, "enc.count": count, "dec.weight": weight}
    assert weight in variables and "dec.weight" in variables and gd.TrainVar(1.0) not in variables
    assert [x.shape for x in variables.tensors()] == [(2, 3), ()]
    assert variables.tensors(gd.StateVar) == [4]


def test_a_name_takes_the_same_variable_again_but_not_an_equal_one(variables):
    variables["enc.count"] = count = variables["enc.count"]
    with pytest.raises(gd.StateError, match=r"'enc\.count'"):
        variables["enc.count"] = gd.StateVar(count.value)
    with pytest.raises(gd.ArgumentError, match="must be a variable"):
        variables["x"] = count.value
    duplicate = copy.copy(variables)
    del duplicate["enc.count"]
    assert variables["enc.count"] is count and "enc.count" not in duplicate


def test_unions_are_all_or_nothing(variables):
    extra = gd.TrainVar(1.0)
    assert list(variables + variables + gd.VarCollection({"x": extra})) == [*variables, extra]
    clash = gd.VarCollection({"x": extra, "enc.count": extra})
    for combine in (variables.update, variables.__add__):
        with pytest.raises(gd.StateError, match=r"'enc\.count'"):
            combine(clash)
    assert "x" not in variables


def test_assign_is_all_or_nothing(variables):
    zeros = np.zeros((2, 3), np.float32)
    with pytest.raises(gd.StateError, match=r"enc\.count"):
        variables.assign([zeros, zeros])
    with pytest.raises(gd.StateError, match="3 arrays for 2 variables"):
        variables.assign([zeros, 1, zeros])
    with pytest.raises(gd.ArgumentError, match=r"gd\.update"):
        variables.assign(gd.state(variables))
    np.testing.assert_array_equal(variables["dec.weight"].value, 1)
    variables.assign([zeros, np.int32(7)])
    np.testing.assert_array_equal(variables["dec.weight"].value, 0)
    assert variables["enc.count"].value == 7


def test_subset(variables):
    assert variables.subset() == variables
    assert list(variables.subset(gd.TrainVar).keys()) == ["enc.weight", "dec.weight"]
    assert list(variables.subset(is_not=gd.TrainVar).keys()) == ["enc.count"]
    assert list(variables.subset("enc", is_not="dec").keys()) == ["enc.count"]


@pytest.mark.parametrize(
    "renamer",
    [
        lambda name: name.replace("enc", "body"),
        {"enc": "body"},
        {"enc": "unused", "enc.weight": "body.weight", "enc.count": "body.count"},
        [(re.compile("^e(nc)"), r"\1"), (r"^nc\.", "body.")],
    ],
)
def test_rename(variables, renamer):
    renamed = variables.rename(renamer)
    assert list(renamed.keys()) == ["body.weight", "body.count", "dec.weight"]
    assert list(renamed) == list(variables)


def test_bad_renames(variables):
    with pytest.raises(gd.StateError, match="Two different variables"):
        variables.rename({"enc.count": "enc.weight"})
    with pytest.raises(gd.StateError, match="did you mean 'enc'"):
        variables.rename({"en": "body"})
    for bad in ("enc", [("(", "")]):
        with pytest.raises(gd.ArgumentError):
            variables.rename(bad)


def test_the_table_counts_a_tie_once(variables):
    assert str(variables).splitlines() == [
        "Name                     Type      Value          Size",
        "enc.weight = dec.weight  TrainVar  float32[2, 3]     6",
        "enc.count                StateVar  int32[]           1",
        "Total (2)                                            7",
    ]
    odd = gd.VarCollection({"<i>\x1b[2J": variables["enc.count"]})
    assert "\x1b" not in str(odd) and "<i>" not in odd._repr_html_()


def test_replicate_copies_to_each_device_and_reduces(variables):
    weight, count = variables
    rng, largest = gd.RandomState(0), gd.StateVar(0.0, reduce=lambda x: x.max(0))
    unreduced = gd.StateVar(0.0, reduce=None)
    variables.update({"rng": rng, "largest": largest, "unreduced": unreduced, "key": gd.StateVar(jax.random.key(1))})
    seen = [rng.value]
    for _ in range(2):
        with variables.replicate():
            assert weight.shape == (4, 2, 3)
            assert [shard.device for shard in weight.value.addressable_shards] == jax.local_devices()
            seen.extend(rng.value)
            weight.assign(weight.value + np.arange(4, dtype=np.float32)[:, None, None])
            largest.assign(jnp.arange(4.0))
            unreduced.assign(jnp.arange(4.0))
    assert len({tuple(jax.random.key_data(key).tolist()) for key in [*seen, rng.value]}) == 10
    np.testing.assert_array_equal(weight.value, np.full((2, 3), 4))
    assert (count.value, count.dtype, largest.value, unreduced.value, rng.shape) == (4, np.int32, 3, 0, ())
    assert variables["key"].value == jax.random.key(1)
    assert not any(value.committed for value in variables.tensors())


def test_an_exception_inside_replicate_restores_everything(variables):
    variables["rng"] = gd.RandomState(0)
    before = variables.tensors()
    with pytest.raises(ZeroDivisionError), variables.replicate(jax.devices()[:2]):
        variables["enc.count"].assign(np.array([1, 2], np.int32))
        raise ZeroDivisionError
    assert all(a is b for a, b in zip(variables.tensors(), before, strict=True))
    with pytest.raises(gd.ArgumentError, match="devices"), variables.replicate(4):
        pass
