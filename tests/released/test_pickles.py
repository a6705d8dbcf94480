"""Pickles that each release made still load, and work."""

import dataclasses
import importlib
import operator
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice._pickles import NAMES
from gradice.core.arrays import unwrap_keys
from tests.released import make_pickles, make_pickles_cfe921b

PICKLES = pickle.loads(make_pickles.FIXTURE.read_bytes())
CFE921B = pickle.loads(make_pickles_cfe921b.FIXTURE.read_bytes())
RENAMED = {old: new for names in NAMES.values() for old, new in names.items() if old not in gd.nn.__all__}


def list_pickles(group):
    releases = {"0.1.0": PICKLES, "cfe921b": CFE921B}
    return [
        pytest.param(name, data, id=f"{release}-{name}")
        for release, pickles in releases.items()
        for name, data in pickles[group].items()
    ]


def load(group, name):
    return pickle.loads(PICKLES[group][name])


def numbers(tree):
    return [unwrap_keys(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | float)]


@pytest.fixture(scope="module")
def fresh():
    return make_pickles_cfe921b.build_objects()


def test_classes_and_functions_are_the_present_ones():
    for name, data in [*PICKLES["names"].items(), *CFE921B["names"].items()]:
        if name != "BiasWarning":  # a category of warnings that no longer exists
            assert pickle.loads(data) is operator.attrgetter(name)(gd)


def test_every_old_name_is_found_and_no_other():
    for module, names in NAMES.items():
        for old, new in names.items():
            assert getattr(importlib.import_module(module), old).__name__ == new
    assert not hasattr(importlib.import_module("gradice.graph.nodes"), "Trainer")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("gradice.graph.ledger")


@pytest.mark.parametrize(("name", "data"), list_pickles("constructed"))
def test_an_old_object_is_like_a_new_one(name, data, fresh):
    old, new = pickle.loads(data), fresh[RENAMED.get(name, name)]
    assert type(old) is type(new)
    assert [attribute for attribute in getattr(new, "__dict__", ()) if not hasattr(old, attribute)] == []
    for before, now in zip(numbers(old), numbers(new), strict=True):
        np.testing.assert_allclose(before, now, rtol=1e-5)
    assert type(pickle.loads(pickle.dumps(old))) is type(new)


def test_old_layers_and_variables_compute(fresh):
    x = jnp.array([0.5, -1.0])
    for name in ("MLP", "Sequential"):
        np.testing.assert_allclose(load("constructed", name)(x), fresh[name](x), rtol=1e-5)
    assert set(gd.initial_values(load("constructed", "MLP"), jax.random.key(0))) == {"layers"}
    assert load("constructed", "TrainRef").value.tolist() == [0, 1, 2]


def test_an_old_random_stream_goes_on():
    assert load("constructed", "RandomState").next_key() == gd.RandomState(1).next_key()


def test_an_old_estimator_and_distribution_give_the_gradient():
    def program(scale):
        z = gd.sample("z", load("constructed", "Categorical"), load("constructed", "Enumerate"))
        gd.cost("cost", scale * z)

    exact = jax.nn.softmax(jnp.array([0.3, -0.2, 0.1])) @ jnp.arange(3.0)
    np.testing.assert_allclose(gd.grad(gd.expectation(program))(1.0), exact, rtol=1e-5)


@pytest.mark.parametrize(("name", "data"), list_pickles("results"))
def test_an_old_result_has_every_field_and_prints(name, data):
    result = pickle.loads(data)
    assert type(result) is getattr(gd, name.partition(" ")[0])
    for obj in [result, *getattr(result, "rows", ())]:
        fields = dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else ()
        assert [field.name for field in fields if not hasattr(obj, field.name)] == []
        assert repr(obj) and str(obj)


def test_old_results_keep_their_values():
    mean = pytest.approx(0.574443, abs=1e-5)  # σ(0.3)
    aux, graph = load("results", "Aux"), load("results", "Graph")
    assert (aux.costs["cost"], aux.faults, float(aux.output.reduce())) == (mean, {}, mean)
    assert float(graph["cost"].value.reduce()) == mean
    assert [node.name for node in graph["cost"].walk_parents()] == ["z", "rows"]
    assert load("results", "History")["loss"][0] == mean
    assert load("results", "CheckResult").unbiased


def test_an_old_record_replays():
    program, rows = make_pickles_cfe921b.recorded_program, make_pickles_cfe921b.RECORDED_ROWS
    record = pickle.loads(CFE921B["results"]["Record"])
    z, logit = record.values["z"], 1.0
    ratio = jnp.exp(gd.Bernoulli(logits=logit).log_prob(z) - record.log_probs["z"])
    expected = (ratio * jnp.exp(rows[:, None] * z) + (1 - ratio) * record.baselines["z"]).mean()
    np.testing.assert_allclose(gd.replay(program)(logit, rows, record=record), expected, rtol=1e-5)


def test_old_language_models_and_graphs_work(fresh):
    def score_tokens(model):
        return gd.generate("answer", model, jnp.array([1, 2]), 2).log_probs

    run, key = gd.run(score_tokens), jax.random.key(0)
    for name in ("Llama", "LoRA", "GRUDecoder"):
        np.testing.assert_allclose(run(pickle.loads(CFE921B["constructed"][name]), key=key), run(fresh[name], key=key))
    assert "site 'z' by Enumerate" in pickle.loads(CFE921B["results"]["Graph"]).explain(brief=True)


def test_a_pickle_loads_in_a_process_that_has_not_imported_gradice():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)))"
    output = subprocess.check_output([sys.executable, "-c", code], input=PICKLES["results"]["Graph"])
    assert output.decode().strip() == str(gd.Graph)


def test_the_key_module_of_an_old_jax_exists_only_for_pickle():
    code = "import gradice\ntry: from jax._src import prng\nexcept ImportError: print('missing')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "missing"
