"""Keeps true the printed IR in the docstrings of the passes. Each calls `show`, from listings.py."""

import doctest
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from gradice.engine.passes.rewrites.nan_masking import mask_inactive_elements
from gradice.engine.plan import LAST_REWRITES, REWRITES
from tests.engine.listings import show

ROOT = Path(gd.__file__).parent
FILES = [
    path
    for path in sorted([*ROOT.glob("engine/**/*.py"), *ROOT.glob("methods/**/*.py"), *ROOT.glob("lifting/**/*.py")])
    if ">>> " in path.read_text()
]
MODULES = [".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in FILES]


@pytest.mark.parametrize("name", MODULES)
def test_a_docstring_shows_what_its_pass_does(name):
    names = {"gd": gd, "jax": jax, "jnp": jnp, "show": show}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed


def test_every_rewrite_has_such_a_docstring():
    assert {rewrite.__module__ for rewrite in (*REWRITES, mask_inactive_elements, *LAST_REWRITES)} <= set(MODULES)
