"""Random programs with thresholds, against quadrature."""

import pytest

from tests.soak.thresholds import check_chain, generate_chain


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 4, 5, 7, 8, 9))]
)
def test_a_chain_of_thresholds_matches_quadrature(seed):
    result = check_chain(chain := generate_chain(seed))
    assert result.status == "passed", f"{result.detail}\n{chain}"


@pytest.mark.parametrize("seed", [2, 6])
def test_a_clipped_sample_against_a_level_that_has_noise_is_rejected(seed):
    """Where the sample is clipped, the threshold is on earlier noise, which the level reads through a sine."""
    chain = generate_chain(seed)
    assert ("maximum", "all") in [(stage.transform, stage.level_reads) for stage in chain.stages]
    assert "can neither be split there nor scored" in check_chain(chain).detail
