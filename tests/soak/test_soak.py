"""The part of the soak test that CI runs: fixed seeds, and small programs that once failed (regression tests)."""

import dataclasses

import pytest

import gradice as gd
from tests.soak.check import check_program
from tests.soak.generator import generate_program
from tests.soak.grammar import Branch, Cost, Formula, Plate, Program, Reduce, Scan, Site, Switch, While, find_nodes
from tests.soak.methods import METHODS
from tests.soak.shrink import shrink_program


def assert_passes(program):
    result = check_program(program)
    assert result.status == "passed", f"{result.detail}\n{program}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_its_enumeration(seed):
    assert_passes(generate_program(seed))


@pytest.mark.slow
def test_a_wrong_formula_is_detected_and_shrunk(monkeypatch):
    class BiasedDisARM(gd.DisARM):
        def draw(self, key, distribution):
            draws = super().draw(key, distribution)
            return dataclasses.replace(draws, scores=1.2 * draws.scores)

    monkeypatch.setitem(METHODS, "DisARM", METHODS["DisARM"]._replace(create=lambda *_: BiasedDisARM()))
    biased = Site("z", Formula(1.0, {"a": 1.5}), method="DisARM")
    program = Program([Site("y", Formula(2.0, {"b": 1.0})), biased, Cost("c", Formula(0.5, {"y": 0.3, "z": 2.0}))])
    shrunk = shrink_program(program, lambda candidate: check_program(candidate).status == "biased")
    assert find_nodes(shrunk, Site) == [biased]


@pytest.mark.parametrize("method", ["REBAR", "DisARM", "MeasureValued", "PPO"])
@pytest.mark.parametrize("position", ["upstream", "independent", "downstream"])
def test_an_external_sample_reweights_the_costs_of_another_site(method, position):
    external = Site(
        "y", Formula(0.3, {"b": 1.0, **({"z": 1.5} if position == "downstream" else {})}), family="external"
    )
    sampled = Site("z", Formula(3.45, {"a": -1.82, **({"y": 1.0} if position == "upstream" else {})}), method=method)
    sites = [sampled, external] if position == "downstream" else [external, sampled]
    assert_passes(Program([*sites, Cost("c", Formula(4.93, {"y": -1.98, "z": 1.09}))]))


def test_a_flip_into_a_branch_computes_even_its_steps_that_have_no_inputs():
    taken = Branch([Site("y", Formula(2.15, {}), method="Enumerate")], "y")  # its outcomes are an iota
    flipped = Site("z", Formula(0.12, {"a": -1.32}), method="Flip")
    assert_passes(Program([flipped, Switch("x", ("z",), (Branch([], "z"), taken)), Cost("c", Formula(5, {"x": 1.5}))]))


@pytest.mark.parametrize("method", ["REBAR", "DisARM"])
def test_a_site_downstream_of_a_reduction_does_not_inherit_the_plate_weights(method):
    coupled = Site("z", Formula(2.76, {"a": 1.0}), method=method)
    rows = Plate("rows", (0.6, -0.9), [coupled], total=2.5, result=Reduce("mean", "z", "rows"))
    assert_passes(Program([rows, Site("y", Formula(1.17, {"mean": -1.5})), Cost("c", Formula(5.95, {"y": 1.56}))]))


def test_a_recorded_critic_may_vary_over_another_site_s_samples():
    first = Site("y", Formula(5.58, {"b": 1.0}), method="shared samples")
    second = Site("z", Formula(1.0, {"a": 1.5}), method="Learned", critic=Formula(1.6, {"y": 1.7}))
    assert_passes(Program([first, second, Cost("c", Formula(1.97, {"y": 1.0, "z": -1.5}))], record_offset=0.15))


def test_a_pathwise_sample_between_the_states_of_an_enumerated_chain():
    noise = Site("x", Formula(4.57, {"state": -1.09, "a": 1.0}), family="Normal", method="Pathwise")
    next_state = Site("z", Formula(1.67, {"x": -1.53}), method="Enumerate")
    chain = Scan("time", (0.9, -0.7), {"state": (Formula(3.21, {}), "z")}, [noise, next_state])
    assert_passes(Program([chain, Cost("c", Formula(3.9, {"state": -1.63}))]))


def test_a_discounted_scan_inside_a_loop_does_not_discount_the_costs_of_the_outer_site():
    step = Site("y", Formula(5.45, {"carry": -1.88}))
    inner = Scan("time", (-0.8, 0.8), {"carry": (Formula(3.91, {"state": -1.47}), "y")}, [step], discount=0.7)
    condition = Site("z", Formula(1.86, {"state": 1.91, "a": -1.95}), method="PPO")
    loop = While("state", Formula(2.91, {}), condition, [inner], "carry")
    assert_passes(Program([loop, Cost("c", Formula(2.03, {"state": 1.88}))]))


def test_a_weighted_cost_in_a_scan_inside_a_branch():
    noise = Site("x", Formula(0.47, {"a": 1.13}), family="two points", method="Pathwise")
    cost = Cost("c", Formula(0.97, {"x": -1.94, "carry": -1.92}), weight=Formula(0.23, {"time": 1.6, "b": 1.91}))
    scan = Scan("time", (0.57, 0.94), {"carry": (Formula(2.5, {"z": 1.67}), "carry")}, [cost])
    branches = Branch([scan, Cost("after", Formula(0.79, {"x": 1.37}))], "z"), Branch([], "z")
    assert_passes(
        Program([noise, Site("z", Formula(5.6, {"x": -1.0}), method="Enumerate"), Switch("y", ("z",), branches)])
    )
