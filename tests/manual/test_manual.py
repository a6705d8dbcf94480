"""Runs every Python block of the README and the manual, and a short run of every example."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import gradice as gd
from tests.test_api import PUBLIC

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]

pytestmark = pytest.mark.filterwarnings("error:.*is compiled again each time")


@pytest.fixture(autouse=True)
def _fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    gd.seed(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_as_written(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)


def test_the_readme_has_the_blocks_of_the_first_page():
    assert BLOCK.findall((ROOT / "README.md").read_text()) == BLOCK.findall((ROOT / "docs/index.md").read_text()) != []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_an_example_runs_and_reports(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "2"])
    monkeypatch.syspath_prepend(example.parent)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: gradice\.(\S+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    # What gradice.extend shares with gradice is listed once, under gradice.
    public = [path for path in PUBLIC if not (path.startswith("extend.") and path.removeprefix("extend.") in PUBLIC)]
    assert sorted(listed) == sorted(public)
