import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd


class Adapter(gd.TrainVar):
    pass


class Model(gd.Module):
    def __init__(self):
        self.layers = [gd.TrainVar(np.full(2, i, np.float32)) for i in range(11)]
        self.table = {"0": gd.StateVar(np.int32(5)), "1_0": Adapter(np.ones((2, 3), np.float32))}
        self.tied = self.layers[1]


PATHS = (*(f"layers.{i}" for i in range(11)), "table.0", "table.1_0")


def list_paths(state):
    return tuple(gd.FlatState(state))


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture
def state():
    return gd.state(Model())


def test_every_spelling_of_a_path_reaches_one_leaf(state):
    leaf = state["layers"]["3"]
    assert leaf is state.layers[3] is state["layers.3"] is state["layers", 3] is state.flat_state()["layers", 3]
    assert 3 in state.layers and "layers.3.x" not in state and "nothing.3" not in state
    assert list(state.table) == ["0", "1_0"]
    assert "layers" in dir(state)
    with pytest.raises(AttributeError, match="did you mean 'layers'"):
        _ = state.layer


def test_state_and_flat_state_have_one_leaf_order_and_key_paths(state):
    for tree in (state, state.flat_state()):
        results = jax.tree.leaves_with_path(tree)
        assert tuple(jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in results) == PATHS
        assert all(leaf is state[path] for path, (_, leaf) in zip(PATHS, results, strict=True))


def test_structure_does_not_depend_on_the_order_of_insertion():
    built = gd.State()
    for path in ("b", "a-", "a.10", "a.x", "a.2"):
        built[path] = path
    assert jax.tree.leaves(built) == built.flat_state().leaves == ["a.2", "a.10", "a.x", "a-", "b"]
    assert_same(built, gd.State.from_flat_path({path: path for path in sorted(list_paths(built))}))


def test_types_survive_jit_map_and_assignment(state):
    doubled = jax.jit(lambda s: jax.tree.map(lambda x: 2 * x, s.filter(Adapter)))(state)
    assert doubled.flat_state().types == {"table.1_0": Adapter}
    np.testing.assert_array_equal(doubled.table["1_0"], np.full((2, 3), 2))
    types = state.flat_state().types
    assert state.map(lambda path, x: path).table[0] == "table.0"
    assert state.map(lambda path, x: path).flat_state().types == types
    state.layers[0] = 1.0
    state.table = {"0": 1, "1_0": 2}
    assert state.flat_state().types == (state | {"layers": {0: 3.0}}).flat_state().types == types


def test_nested_states_are_views_and_constructors_copy(state):
    other = gd.State(state)
    state.table.extra = gd.StateVar(np.float32(1))
    del state.layers
    assert list_paths(state.filter(gd.StateVar)) == ("table.0", "table.extra")
    assert state.raw_mapping["table"] is state.table
    assert list_paths(other) == PATHS
    with pytest.raises(gd.StateError, match="is a leaf"):
        state["table.extra.below"] = 1


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_and_pickle(state, clone):
    assert_same(clone(state), state)
    assert_same(clone(state.flat_state()), state.flat_state())


def test_flat_round_trip(state):
    assert_same(gd.State.from_flat_path(state.flat_state()), state)
    assert_same(state.flat_state().to_nested_state(), state)
    built = gd.State.from_flat_path([(("a", 0), 1.0)], types={"a.0": gd.TrainVar})
    assert built.filter(gd.TrainVar).to_pure_dict() == {"a": {"0": 1.0}}


@pytest.mark.parametrize("bad", [{0: 1, "0": 2}, {"a.b": 1, "a": {"b": 2}}, {"a": 1, "a-": 1, "a.b": 2}])
def test_colliding_paths_are_rejected(bad):
    with pytest.raises(gd.StateError):
        gd.State(bad)


@pytest.mark.parametrize("bad", [3, np.zeros(3), {1.5: 1}])
def test_a_state_needs_a_mapping_with_paths(bad):
    with pytest.raises(gd.ArgumentError):
        gd.State(bad)


def test_pure_dict_round_trip_preserves_keys_that_look_like_ints(state):
    pure = state.to_pure_dict(lambda x: {"data": np.asarray(x) + 1})
    assert type(pure["table"]) is dict and list(pure["table"]) == ["0", "1_0"]
    pure["layers"] = {int(key): value for key, value in pure["layers"].items()}
    state.replace_by_pure_dict(pure, lambda old, new: new["data"])
    model = Model()
    gd.update(model, state)
    assert_same(gd.state(model), jax.tree.map(lambda x: np.asarray(x) + 1, gd.state(Model())))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table: table.pop("1_0"), r"lacks 'table\.1_0'"),
        (lambda table: table.update({"1_0": np.zeros(3)}), r"'table\.1_0' has shape \(2, 3\)"),
        (lambda table: table.update({"1_1": 0}), r"'table\.1_1' \(did you mean 'table\.1_0'"),
        (lambda table: table.update({0: 0}), "twice"),
    ],
)
def test_a_bad_pure_dict_is_named_and_changes_nothing(state, damage, message):
    pure = state.to_pure_dict(np.zeros_like)
    damage(pure["table"])
    with pytest.raises(gd.StateError, match=message):
        state.replace_by_pure_dict(pure)
    assert_same(state, gd.state(Model()))


def test_a_partial_pure_dict(state):
    state.replace_by_pure_dict({"table": {0: 9}}, partial=True)
    assert state.table[0] == 9 and list_paths(state) == PATHS


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (gd.StateVar, ("table.0",)),
        (gd.TrainVar, (*PATHS[:11], "table.1_0")),
        ("*.0", ("layers.0", "table.0")),
        ("table", ("table.0", "table.1_0")),
        ("tab", ()),
        ("layers.1", ("layers.1",)),
        (lambda path, kind: kind is gd.TrainVar and path.endswith("0"), ("layers.0", "layers.10")),
        ((Adapter, "layers.[23]"), ("layers.2", "layers.3", "table.1_0")),
        (..., PATHS),
    ],
)
def test_filters(state, selector, expected):
    assert list_paths(state.filter(selector)) == list_paths(gd.state(Model(), selector)) == expected


@pytest.mark.parametrize("filters", [(), (..., gd.TrainVar), ((...,), "a"), (int,), (None,), (3,)])
def test_bad_filters(state, filters):
    with pytest.raises(gd.ArgumentError):
        state.filter(*filters)


@pytest.mark.parametrize("form", [gd.State, gd.FlatState])
def test_merge_undoes_split_and_the_first_filter_wins(state, form):
    state = form(state)
    adapters, weights, rest = state.split(Adapter, gd.TrainVar, ...)
    assert (list_paths(adapters), list_paths(weights), list_paths(rest)) == (("table.1_0",), PATHS[:11], ("table.0",))
    assert_same(form.merge(rest, weights, adapters), state)
    assert_same(rest.merge(*state.filter(Adapter, gd.TrainVar)), state)
    with pytest.raises(gd.StateError, match=r"'table\.0'"):
        state.split(gd.TrainVar)


def test_union_and_difference():
    a, b = gd.State({"x": {"p": 1, "q": 2}}), gd.State({"x": {"q": 3}, "y": 4})
    assert (a | b).to_pure_dict() == {"x": {"p": 1, "q": 3}, "y": 4}
    assert (b - a).to_pure_dict() == {"y": 4}
    assert a.to_pure_dict() == {"x": {"p": 1, "q": 2}}
    for pair in ((a, {"x": 1}), ({"x": 1}, a)):
        with pytest.raises(gd.StateError, match="both a leaf and the parent"):
            gd.State.merge(*pair)


def test_labels_serve_optax_and_become_filters():
    weights = gd.state(Model(), gd.TrainVar)
    labels = weights.map(lambda path, x: "matrix" if x.ndim > 1 else "vector")
    filters = gd.create_path_filters(labels)
    assert list_paths(weights.filter(filters["matrix"])) == ("table.1_0",)
    assert list_paths(weights.filter(filters["vector"])) == PATHS[:11]
    transform = optax.multi_transform({"matrix": optax.adam(0.5), "vector": optax.set_to_zero()}, labels)
    updates, _ = jax.jit(lambda w: transform.update(w, transform.init(w)))(weights)
    np.testing.assert_allclose(updates.table["1_0"], -0.5, rtol=1e-4)
    np.testing.assert_array_equal(updates.layers[3], 0)
    with pytest.raises(gd.ArgumentError, match="label"):
        gd.create_path_filters(weights)


def test_names_with_brackets_are_not_only_globs():
    state = gd.State({"w[0]": {"a": 1}, "v": 2})
    assert list_paths(state.filter("w[0]")) == ("w[0].a",)


def test_repr_and_html_keep_names_as_text():
    state = gd.State({"<b>\n": {"w": gd.TrainVar(np.zeros((2, 3), np.float32))}})
    assert repr(state) == "State({\n  '<b>\\n': {\n    'w': TrainVar float32[2, 3],\n  },\n})"
    assert repr(state.flat_state()) == "FlatState({\n  '<b>\\n.w': TrainVar float32[2, 3],\n})"
    assert "&lt;b&gt;" in state._repr_html_() and "<b>" not in state._repr_html_()


def test_treescope(state):
    treescope = pytest.importorskip("treescope")
    for obj in (state.filter("table"), state.flat_state().filter("table"), gd.VarCollection({"1_0": gd.TrainVar(1.0)})):
        text = treescope.render_to_text(obj)
        assert text.startswith(type(obj).__name__ + "({") and "1_0" in text


def test_a_snapshot_is_detached_and_contains_a_tie_once():
    model = Model()
    before, rest = gd.state(model, "tied", ...)
    assert list_paths(before) == ("layers.1",) and "tied" not in rest
    gd.update(model, {"tied": np.full(2, 8, np.float32)}, {"layers": {1: np.full(2, 9, np.float32)}})
    np.testing.assert_array_equal(model.layers[1].value, [9, 9])
    np.testing.assert_array_equal(before.layers[1], [1, 1])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"table.O": 1}, r"did you mean 'table\.0'"),
        ({"table.1_0": np.zeros(3, np.float32)}, r"table\.1_0"),
        ({"table.0": np.float32(1.5)}, r"table\.0"),
        ({"tied": np.zeros(2, np.float32), "layers.1": np.ones(2, np.float32)}, "one tied variable"),
    ],
)
def test_a_failed_update_names_the_path_and_changes_nothing(bad, message):
    model = Model()
    with pytest.raises(gd.StateError, match=message):
        gd.update(model, {"layers.0": np.ones(2, np.float32)}, bad)
    assert_same(gd.state(model), gd.state(Model()))


def test_a_train_ref_cannot_write_a_stale_value_back():
    weight = gd.TrainVar(1.0)
    holder = {"ref": gd.TrainRef(weight), "weight": weight}
    state = gd.state(holder)
    assert state.flat_state().types == {"weight": gd.TrainVar}
    state.weight = 2.0
    gd.update(holder, state)
    assert gd.state({"ref": holder["ref"]}).ref == 2


def test_a_module_updates_another_but_is_no_leaf():
    model = Model()
    gd.update(model, jax.tree.map(np.zeros_like, Model()))
    np.testing.assert_array_equal(model.layers[3].value, [0, 0])
    with pytest.raises(gd.ArgumentError, match="'m' is a module"):
        gd.State({"m": model})


def test_swapped_or_empty_arguments(state):
    with pytest.raises(gd.ArgumentError, match="contains no variables"):
        gd.update(state, Model())
    with pytest.raises(gd.ArgumentError, match="contains no variables"):
        gd.state({"w": jnp.zeros(2)})
    assert len(gd.state(gd.Module())) == 0


def test_orbax_round_trip(state, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(jnp.zeros_like, state))
    assert_same(restored, state)
