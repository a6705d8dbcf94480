"""Hand-written enumerated chains, against the exact enumerator. The random chains are in tests/soak/."""

import jax
import numpy as np
import pytest

import gradice as gd
from tests.soak.assertions import WEIGHT_VECTOR, assert_exact_posterior, assert_exact_value
from tests.soak.enumeration import compute_exact_derivatives
from tests.soak.grammar import Assign, Cost, Formula, Marginalize, Plate, Program, Scan, Site
from tests.soak.writer import build_function

pytestmark = pytest.mark.usefixtures("x64")


def create_site(name, phase, **inputs):
    return Site(name, Formula(phase, {"a": 1.3, "b": -0.8, **inputs}), "binary Categorical", "Enumerate")


def create_cost(name, phase, **inputs):
    return Cost(name, Formula(phase, {"a": -0.6, "b": 1.1, **inputs}))


def create_nested_chain(marginalize):
    """A chain that continues through the steps of an inner scan."""
    inner_step = [create_site("z", 0.4, last=1.2, time=0.7, step=-1.5, rows=0.9), create_cost("c", 2.1, z=1.4, last=-1)]
    inner = Scan("step", (0.8, -0.8), {"last": (Formula(0.9, {"state": 1.1, "offset": -1.6}), "z")}, inner_step)
    outer_step = [create_site("offset", 1.9, state=-1.3), inner, create_cost("after", 4.2, last=1.7, offset=0.6)]
    outer = Scan("time", (0.3, -1.0), {"state": (Formula(1.0, {}), "last")}, outer_step)
    body = [outer, create_cost("final", 0.7, state=1.5)]
    return Program([Plate("rows", (0.3, 1.2), [Marginalize("block", body)] if marginalize else body)])


@pytest.mark.parametrize("marginalize", [False, True], ids=["expectation", "marginal"])
def test_the_loss_of_nested_scans_is_exact(marginalize):
    assert_exact_value(create_nested_chain(marginalize))


def test_the_marginals_and_mode_of_nested_scans_are_exact():
    assert_exact_posterior(create_nested_chain(marginalize=True))


def test_rows_inside_a_block_share_its_first_site():
    """Each row has a chain that starts at the shared site, and each step has a plate of its own."""
    emission = [create_site("w", 3.1, z=1.6), create_cost("c", 1.2, w=1.3, time=-0.9, parts=0.5, rows=1.4)]
    step = [create_site("z", 5.0, state=-1.2, shared=1.8), Plate("parts", (0.5, -2.0), emission, total=2)]
    chain = Scan("time", (0.3, -1.0), {"state": (Formula(0.2, {"shared": 1.5}), "z")}, step)
    rows = Plate("rows", (0.3, 1.2), [chain, create_cost("final", 2.6, state=1.1)], total=2)
    assert_exact_value(Program([Marginalize("block", [create_site("shared", 0.8), rows])]))


def create_block():
    """A block that reads `state`."""
    step = [create_site("z", 2.4, last=1.5, step=-0.7)]
    chain = Scan("step", (0.3,), {"last": (Formula(0.6, {"state": 1.2}), "z")}, step)
    return Marginalize("block", [chain, create_cost("c", 3.8, last=1.3, state=-1.7)])


def test_a_block_in_each_step_of_a_scan():
    step = [create_block(), create_site("outer", 1.1)]
    assert_exact_value(Program([Scan("time", (0.0, 0.0), {"state": (Formula(1.4, {}), "outer")}, step)]))


def test_a_block_in_each_step_of_a_while_loop():
    run_block = build_function(Program([create_block()]))

    def program(weights):
        def run_step(state):
            run_block(weights, state=state)
            return state + 1

        gd.while_loop(lambda state: state < 2, run_step, 0.0, max_steps=4)

    steps = [Program([Assign("state", Formula(np.arccos(state), {})), create_block()]) for state in (0.0, 1.0)]
    expected = sum(compute_exact_derivatives(step)[0] for step in steps)
    np.testing.assert_allclose(gd.expectation(program)(WEIGHT_VECTOR, key=jax.random.key(0)), expected, rtol=1e-11)
