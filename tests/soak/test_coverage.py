"""Random programs whose seeds were selected to cover a list of features, against their enumerations."""

import pytest

from tests.soak.assertions import (
    assert_consistent_filter,
    assert_exact_derivatives,
    assert_exact_posterior,
    assert_exact_value,
    assert_unbiased_derivatives,
)
from tests.soak.check import check_program, get_declared_order
from tests.soak.features import list_chain_features, list_features
from tests.soak.generator import generate_program
from tests.soak.methods import FLIP_METHODS
from tests.soak.profiles import SECOND_ORDER_METHODS
from tests.statistics import DETECTABLE_BIAS

SAMPLE_COUNT = 60_000

CORE_FEATURES = {
    *SECOND_ORDER_METHODS,
    *("global site", "site in a plate", "Enumerate in a plate", "cost weight", "iwae"),
    *("plate in a plate", "total", "weights", "log_ratio", "mask", "gather", "average"),
    *("delayed cost", "two carries", "discount", "final carry", "stacked outputs", "scan in a scan"),
    *("plate in a scan", "scan in a plate", "reduction in a scan"),
}
CONTROL_FLOW_FEATURES = {
    *(f"{kind} in a {container}" for kind in ("switch", "while") for container in ("plate", "scan", "branch")),
    *(f"{kind} in a branch" for kind in (*SECOND_ORDER_METHODS, "plate", "scan")),
    *("cond in a plate", "sampling condition"),
}
REPLAY_FEATURES = {*CORE_FEATURES, "cond", "switch", "while", "sampling condition"}
FLIP_FEATURES = {
    *FLIP_METHODS,
    *("Flip in a plate", "Flip in a scan", "Flip in a branch"),
    *("Flip, shared samples in a scan", "Flip, two flips in a plate"),
    *("Enumerate", "Pathwise", "shared samples", "Score"),
    *("cond", "switch", "while", "reduction", "discount", "mask", "cost weight"),
}
STRUCTURED_FEATURES = {
    *("Score on Ranking", "Score on Argmax", "Enumerate on Subset", "Enumerate on Ranking", "Flip on Subset"),
}
CHAIN_FEATURES = {
    *("start", "constant start", "z reads start", "Categorical", "binary Categorical", "discount", "masked cost"),
    *("second reads carry", "z reads second", "second reads z", "two carries", "driven carry"),
    *("entry", "transition", "final reads carry", "end", "next"),
}

# Each suite is a profile, its quick seeds, its slow seeds, and the features that they cover together.
SUITES = {
    "core": ("large", [52, 563, 295], [], CORE_FEATURES),
    "control flow": ("large", [], [150, 93, 174, 385], CONTROL_FLOW_FEATURES),
    "replay": ("replay", [273], [155, 71, 52], REPLAY_FEATURES),
    "flip": ("flip", [], [124, 182, 166], FLIP_FEATURES),
    "structured": ("structured", [], [69, 15], STRUCTURED_FEATURES),
}
CHAIN_PROFILES = ["chain", "marginalized-chain"]
CHAIN_VALUE_SEEDS, CHAIN_DERIVATIVE_SEED = [0, 4, 55], 8


@pytest.mark.parametrize("suite", SUITES)
def test_the_seeds_cover_every_feature(suite):
    profile, quick_seeds, slow_seeds, expected = SUITES[suite]
    programs = [generate_program(seed, profile) for seed in quick_seeds + slow_seeds]
    assert expected - set().union(*map(list_features, programs)) == set()
    assert all((program.record_offset is not None) == (profile == "replay") for program in programs)
    if profile in ("large", "replay"):
        assert {get_declared_order(program) for program in programs} == {2}


@pytest.mark.parametrize(("profile", "seed"), [(suite[0], seed) for suite in SUITES.values() for seed in suite[1]])
def test_the_value_and_derivatives_are_unbiased(profile, seed):
    assert_unbiased_derivatives(generate_program(seed, profile), SAMPLE_COUNT)


@pytest.mark.slow
@pytest.mark.parametrize(("profile", "seed"), [(suite[0], seed) for suite in SUITES.values() for seed in suite[2]])
def test_the_derivatives_of_a_large_program_are_unbiased(profile, seed):
    """These are interpreted, since compiling them takes minutes."""
    result = check_program(generate_program(seed, profile), max_batch_count=100)
    assert result.status == "passed" and result.detectable_bias <= DETECTABLE_BIAS, result


@pytest.mark.parametrize("profile", ["unnamed", "muprop"])
@pytest.mark.parametrize("seed", range(2))
def test_the_terms_of_the_default_are_unbiased_to_second_order(profile, seed):
    result = check_program(generate_program(seed, profile))
    assert result.status == "passed", result


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (4, 55))])
def test_a_particle_filter_agrees_with_the_enumeration_of_a_chain(seed):
    assert_consistent_filter(generate_program(seed, "marginalized-chain"))


@pytest.mark.parametrize("profile", CHAIN_PROFILES)
def test_the_chain_seeds_cover_every_feature(profile):
    seeds = [*CHAIN_VALUE_SEEDS, CHAIN_DERIVATIVE_SEED]
    features = [list_chain_features(generate_program(seed, profile)) for seed in seeds]
    assert CHAIN_FEATURES - set().union(*features) == set()
    assert any("final" not in own for own in features)
    assert all(("marginalize" in own) == (profile == "marginalized-chain") for own in features)


@pytest.mark.parametrize("profile", CHAIN_PROFILES)
@pytest.mark.parametrize("seed", CHAIN_VALUE_SEEDS)
def test_the_loss_of_a_chain_is_exact(seed, profile, x64):
    assert_exact_value(generate_program(seed, profile))


@pytest.mark.parametrize("profile", CHAIN_PROFILES)
def test_the_derivatives_of_a_chain_are_exact_to_second_order(profile, x64):
    assert_exact_derivatives(generate_program(CHAIN_DERIVATIVE_SEED, profile))


def test_the_marginals_and_mode_of_a_chain_are_exact(x64):
    program = generate_program(CHAIN_DERIVATIVE_SEED, "marginalized-chain")
    assert "transition" in list_chain_features(program)  # the unmasked cost that depends on every sample of a step
    assert_exact_posterior(program)
