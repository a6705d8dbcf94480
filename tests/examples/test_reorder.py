import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_shop_learns_to_make_a_profit(monkeypatch, capsys):
    example = str(Path(__file__).parents[2] / "examples/reorder.py")
    monkeypatch.setattr(sys, "argv", [example, "--steps", "100"])
    runpy.run_path(example, run_name="__main__")
    before, after = map(float, re.findall(r"profit of (\S+)", capsys.readouterr().out))
    assert before < 0 and after > 5
