import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY, enumerate_bernoulli, sample_bernoulli, sigmoid, sigmoid_derivative

ROWS = np.array([0.0, 1.0, -1.0], "float32")


def program(t, xs):
    with gd.plate("data", xs) as x:
        h = gd.deterministic("h", t + x)
        z = enumerate_bernoulli("z", h)
        gd.cost("c", z)
        gd.cost("rounded", jnp.round(h) + z)
    return {"z": z}


@pytest.fixture(scope="module")
def graph():
    return gd.trace(program)(0.3, ROWS, key=KEY)


def get_names(nodes):
    return [node.name for node in nodes]


def test_nodes_have_kinds_values_and_edges(graph):
    assert {name: node.kind for name, node in graph.items()} == {
        "data": "data",
        "h": "deterministic",
        "z": "sample",
        "c": "cost",
        "rounded": "cost",
    }
    assert list(graph.costs) == ["c", "rounded"]
    assert_allclose(graph["h"].value.array, 0.3 + ROWS)
    assert get_names(graph["rounded"].parents) == ["h", "z"]
    assert get_names(graph["h"].children) == ["z", "rounded"]
    assert [name for name, node in graph.items() if node.requires_grad] == ["h", "z"]
    assert_allclose(graph.output["z"].reduce().array, sigmoid(0.3 + ROWS).mean(), rtol=1e-6)


def test_a_site_has_its_distribution_estimator_plate_and_gradient(graph):
    z = graph["z"]
    assert isinstance(z.estimator, gd.Enumerate)
    assert_allclose(z.distribution.mean, sigmoid(0.3 + ROWS), rtol=1e-6)
    assert_allclose(z.grad["logits"].array, 2 * sigmoid_derivative(0.3 + ROWS) / 3, rtol=1e-6)
    assert get_names(graph.plates["z"].parents) == ["data"]
    assert_allclose(graph.plates["z"].weights[:, 1], sigmoid(0.3 + ROWS), rtol=1e-6)
    assert_allclose(graph.plates["data"].weights, 1 / 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["h", "data", "z"]),
        ({"order": "breadth"}, ["h", "z", "data"]),
        ({"reverse": True}, ["z", "data", "h"]),
        ({"repeat": True}, ["h", "data", "z", "h", "data"]),
    ],
)
def test_walks(graph, options, expected):
    assert get_names(graph["rounded"].walk_parents(**options)) == expected


def test_a_walk_along_differentiable_edges_skips_a_rounding():
    graph = gd.trace(lambda t: gd.cost("c", jnp.round(gd.deterministic("a", t)) + gd.deterministic("b", t)))(0.0)
    assert get_names(graph["c"].walk_parents(differentiable=True)) == ["b"]
    assert get_names(graph["a"].walk_children()) == ["c"]


def test_walks_on_five_thousand_nodes():
    def long(x):
        for i in range(5000):
            x = gd.deterministic(f"n{i}", x)

    graph = gd.trace(long)(0.0, key=KEY)
    assert len(list(graph["n4999"].walk_parents())) == len(list(graph["n0"].walk_children(repeat=True))) == 4999


def test_a_site_in_a_scan_is_one_node_with_a_time_axis_and_the_samples_of_the_loss():
    def chain(t):
        def step(z, _):
            z = sample_bernoulli("z", t + z)
            gd.cost("c", z)
            return z, None

        gd.scan(step, 0.0, length=5, discount=0.5)

    graph = gd.trace(chain)(0.0, key=KEY)
    z = graph["z"]
    assert [(plate.name, plate.size) for plate in z.value.plates] == [("time", 5), ("samples", 4)]
    assert get_names(z.parents) == ["z"]
    assert get_names(z.walk_children(repeat=True)) == ["c"]
    assert_allclose(graph["c"].value.reduce().array, gd.expectation(chain)(0.0, key=KEY), rtol=1e-6)


def test_the_repr_shows_plates_and_dependencies(graph):
    assert "z: Bernoulli by Enumerate(limit=100000) [z=2] <- h" in repr(graph)
    assert "rounded: cost [data=3, z=2] <- h, z" in repr(graph)
    assert "n1 -> n4 [style=dashed];" in graph.to_dot()


def test_control_characters_are_spelt_out():
    def program(t):
        with gd.plate("a\x1b\0\udc80\n", 2) as row:
            gd.cost("c", t * row)

    graph = gd.trace(program)(0.0, key=KEY)
    assert graph.to_dot().replace("\n", "").isprintable()
    assert graph._repr_html_().isprintable() and repr(graph["c"].value).isprintable()


def test_names_stay_text():
    graph = gd.trace(lambda t: gd.cost('<b>"ж"];\\', t))(0.0, key=KEY)
    assert r'[label="<b>\"ж\"];\\\ncost"' in graph.to_dot()
    assert "<b>" not in graph._repr_html_()
