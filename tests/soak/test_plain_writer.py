"""The plain JAX writer, checked without gradice: the mean of each function is the enumerated objective."""

import functools

import numpy as np

from tests.soak.enumeration import compute_exact_derivatives
from tests.soak.features import list_features
from tests.soak.generator import generate_program
from tests.soak.grammar import WEIGHTS
from tests.soak.plain_writer import build_plain_function
from tests.soak.samplers import SAMPLERS
from tests.statistics import assert_unbiased

CANDIDATE_COUNT = 300
MIN_OBJECTIVE = 1.0  # in absolute value, so that SAMPLE_COUNT samples detect a 5% bias
SAMPLE_COUNT = 50_000

FEATURES = {
    *SAMPLERS,
    *("mean", "weights", "log_ratio", "mask", "total", "average", "gather", "iwae", "Plate with batch shape"),
    *("discount", "stacked outputs", "final carry"),
    *(f"Scan with {idiom}" for idiom in ("fori_loop", "fold_in", "scanned keys", "running total")),
    *("cond", "switch", "while", "sampling condition", "While with fold_in"),
    *(f"{node_type} with jit" for node_type in ("Site", "Plate", "Scan", "Switch", "While")),
    *("plate in a scan", "scan in a plate", "scan in a scan", "while in a plate", "scan in a branch"),
}


def select_covering_programs():
    """Yields (program, exact objective) for a greedy cover of `FEATURES`. No estimate affects the selection."""
    programs = [generate_program(seed, "plain") for seed in range(CANDIDATE_COUNT)]
    features, missing = [list_features(program) for program in programs], set(FEATURES)
    compute_objective = functools.cache(lambda seed: compute_exact_derivatives(programs[seed])[0])
    while missing:
        ranking = np.argsort([-len(own & missing) for own in features], kind="stable")
        seed = next(seed for seed in ranking if abs(compute_objective(seed)) >= MIN_OBJECTIVE)
        assert features[seed] & missing, f"No candidate has the features {missing}."
        missing -= features[seed]
        yield programs[seed], compute_objective(seed)


def test_the_mean_of_a_plain_function_is_its_objective(subtests):
    weights = np.float32([*WEIGHTS.values()])
    for program, expected in select_covering_programs():
        with subtests.test(repr(program)):
            assert_unbiased(functools.partial(build_plain_function(program), weights), expected, draws=SAMPLE_COUNT)
