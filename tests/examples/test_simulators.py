"""The examples in plain JAX reach what they set out to."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Returns the decimal numbers that an example prints."""

    def run(name, step_count):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--steps", str(step_count)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return np.array(re.findall(r"-?\d+\.\d+", capsys.readouterr().out), float)

    return run


def test_the_simulators_do_not_import_gradice():
    assert [path.name for path in EXAMPLES.glob("simulators/*.py") if "gradice" not in path.read_text()] != []
    assert [path.name for path in EXAMPLES.glob("simulators/*.py") if "gradice" in path.read_text()] == []


def test_the_epidemic_is_calibrated(run_example, tmp_path):
    pytest.importorskip("matplotlib")
    infection, true_infection, recovery, true_recovery, error = run_example("epidemic.py", 100)
    np.testing.assert_allclose([infection, recovery], [true_infection, true_recovery], rtol=0.3)
    assert error < 8  # the counts themselves deviate by about 5
    assert (tmp_path / "epidemic.png").stat().st_size > 10_000


def test_the_reaction_network_reaches_its_target(run_example):
    np.testing.assert_allclose(run_example("reaction_network.py", 80)[2:4], [3, 6], rtol=0.1)


def test_the_greeks_agree_with_central_differences(run_example):
    ours, differences, pathwise = run_example("barrier_option.py", 10).reshape(3, 3).T
    np.testing.assert_allclose(ours, differences, rtol=0.1)
    assert ours[1] < 0 < pathwise[1]


def test_the_inventory_policy_is_within_two_percent_of_a_grid_search(run_example):
    learned, searched = run_example("inventory.py", 200).reshape(2, 3)[:, 2]
    assert learned < 1.02 * searched


def test_the_agent_based_model_is_calibrated_faster_by_default(run_example, tmp_path):
    pytest.importorskip("matplotlib")
    first, (default, score, evolution) = run_example("agent_based_model.py", 15).reshape(3, 2).T
    assert default < first[0] / 8 and default < min(score, evolution) / 5
    assert (tmp_path / "agent_based_model.png").stat().st_size > 10_000


def test_the_outbreak_in_the_boarding_school_is_fitted(run_example, tmp_path):
    pytest.importorskip("matplotlib")
    first, last, infection, recovery, error = run_example("boarding_school.py", 30)
    assert last < first - 5 and error < 30
    assert 3 < infection / recovery < 5  # published estimates of the reproduction number are near 3.7
    assert (tmp_path / "boarding_school.png").stat().st_size > 10_000
