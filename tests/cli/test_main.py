import itertools
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import matplotlib.image
import numpy as np
import pytest

import gradice as gd
from gradice.cli.image_dataset import ImageDataset
from gradice.cli.main import main
from gradice.cli.vae import ESTIMATORS

PROBLEM = """
import jax.numpy as jnp
import gradice as gd

def program(logit, target):
    gd.cost("error", (gd.sample("z", gd.Normal(logit, 1.0)) - target) ** 2)

def packed():
    return program, (0.0, 1.0)

def unpacked():
    return program, 0.0, 1.0

def bare():
    return program

def invalid():
    return lambda x: gd.cost("vector", jnp.ones(2) * gd.sample("z", gd.Normal(x, 1.0))), 0.0
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "problem", raising=False)
    (tmp_path / "problem.py").write_text(PROBLEM)
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).random((12, 4)))


def get_error_line(capsys, *args):
    assert main(args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_demo_beats_independent_pixels_and_resumes(capsys, tmp_path):
    assert main(["demo", "--steps", "500"]) == 0
    first = capsys.readouterr()
    elbo, baseline = map(float, re.findall(r"-\d+\.\d\d", first.out))
    assert elbo > baseline + 2
    assert first.err == ""
    assert matplotlib.image.imread(tmp_path / "gradice-demo" / "demo.png").std() > 0

    assert main(["demo", "--steps", "100", "--estimator", "DisARM", "--out", "gradice-demo"]) == 0
    assert capsys.readouterr().out.replace("Resuming from step 500.\n", "") == first.out

    for change in (["--estimator", "score"], ["--seed", "1"]):
        assert "another model or settings" in get_error_line(capsys, "demo", "--out", "gradice-demo", *change)


def test_the_demo_on_a_file_and_without_matplotlib(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["demo", "--data", "noise.npy", "--steps", "2", "--estimator", "gumbel-softmax"]) == 0
    captured = capsys.readouterr()
    assert "11 images of 2x2 pixels, with GumbelSoftmax" in captured.out
    assert "[plot]" in captured.err
    assert list(tmp_path.glob("gradice-demo/gumbel-softmax-seed0-*/checkpoint-000000002.safetensors"))


def test_the_demo_does_not_overwrite_a_figure_that_it_did_not_write(capsys, tmp_path):
    (tmp_path / "demo.png").write_text("mine")
    assert "would overwrite" in get_error_line(capsys, "demo", "--out", ".")
    assert (tmp_path / "demo.png").read_text() == "mine"


def test_the_baseline_is_the_likelihood_of_independent_pixels():
    dataset = ImageDataset(np.float32([[1, 0], [1, 1]]), np.float32([[1, 1], [0, 1]]), (1, 2))
    assert dataset.compute_baseline_log_likelihood() == pytest.approx(
        (np.log(3 / 4 * 1 / 2) + np.log(1 / 4 * 1 / 2)) / 2
    )


def test_each_offered_estimator_suits_the_latents():
    assert all(make().supports(gd.Bernoulli(logits=np.zeros(16))) for make in ESTIMATORS.values())


@pytest.mark.parametrize("target", ["problem:packed", "problem.py:unpacked"])
def test_compare_on_a_users_program(capsys, monkeypatch, target):
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)  # equal times, so variance alone orders the rows
    monkeypatch.setattr("gradice.diagnostics.compare.time", clock)
    assert main(["compare", target, "--draws", "50"]) == 0
    variances = dict(re.findall(r"(\w+)\(.*\) +none seen +(\S+)", capsys.readouterr().out))
    assert set(variances) == {"Pathwise", "Score", "Antithetic", "MeasureValued"}
    assert list(variances.values()) == sorted(variances.values(), key=float)


def test_compare_on_the_vae(capsys, monkeypatch):
    monkeypatch.setattr("gradice.diagnostics.compare.list_applicable", lambda _: [gd.DisARM()])  # each row compiles
    assert main(["compare", "--data", "noise.npy", "--steps", "0", "--draws", "20"]) == 0
    assert "DisARM" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["demo", "--data", "absent"], "No such file"),
        (["compare", "--data", "problem.py"], "not a .npy"),
        (["compare", "problem"], "MODULE:FUNCTION"),
        (["compare", "absent.module:f"], "no module or file"),
        (["compare", "problem:absent"], "no function 'absent'"),
        (["compare", "problem:program"], r"must take ()"),
        (["compare", "problem:bare"], "must return a program and its arguments"),
        (["compare", "problem:packed", "--steps", "1"], "for the demo's VAE"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, args, message):
    assert message in get_error_line(capsys, *args)
    assert not (tmp_path / "gradice-demo").exists()


def test_an_error_in_the_users_program_keeps_its_traceback():
    with pytest.raises(gd.GradiceError, match="vector"):
        main(["compare", "problem:invalid"])


@pytest.mark.parametrize(
    "args",
    [
        *([], ["demo", "--steps", "0"], ["demo", "--seed", "-1"], ["demo", "--estimator", "x"], ["demo", "--out", ""]),
        *(["compare", "--draws", "2000000000"], ["compare", "--steps", "2000000000"], ["demo", "--steps", "9" * 5000]),
    ],
)
def test_wrong_arguments(args):
    with pytest.raises(SystemExit, match="2"):
        main(args)


def test_the_package_runs_as_a_module():
    result = subprocess.run(
        [sys.executable, "-m", "gradice", "demo", "--data", "absent"], capture_output=True, text=True
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize("reader_leaves", [False, True])
def test_a_table_in_an_ascii_pipe(reader_leaves):
    command = [sys.executable, "-m", "gradice", "compare", "problem:packed", "--draws", "2"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        if reader_leaves:
            process.stdout.close()
        else:
            assert b"Pathwise" in process.stdout.read()
        assert (process.stderr.read(), process.wait()) == (b"", 141 if reader_leaves else 0)
