"""Random programs in plain JAX, and statements under JAX's control flow, against their enumerations."""

import itertools

import pytest

from tests.soak.check import check_program
from tests.soak.features import list_features
from tests.soak.generator import generate_program


def assert_passes(program):
    result = check_program(program)
    assert result.status == "passed", f"{result.detail}\n{program}"


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in [*range(3, 10), 1061])]
)
def test_a_plain_function_matches_its_enumeration_to_second_order(seed):
    assert_passes(generate_program(seed, "plain"))


@pytest.mark.parametrize("index", [0, *(pytest.param(index, marks=pytest.mark.slow) for index in (1, 2))])
@pytest.mark.parametrize("node_type", ["Scan", "Switch", "While"])
def test_statements_under_jax_control_flow_match_their_enumeration(node_type, index):
    programs = (generate_program(seed, jax_control_flow=True) for seed in range(1000))
    matching = (program for program in programs if f"{node_type} with lax" in list_features(program))
    assert_passes(next(itertools.islice(matching, index, None)))
