import dataclasses
import os

import jax.numpy as jnp
import pytest

import gradice as gd
from gradice.engine.ir.steps import Op, ScanLoop, Split
from gradice.engine.ir.verifier import MalformedProgram, verify
from tests.engine.listings import collect_programs


def program(theta, xs):
    with gd.plate("data", xs) as x:
        gd.cost("c", gd.scan(lambda s, _: (jnp.sin(s * x), gd.cost("each", s)), theta, length=2)[0])


@pytest.fixture(scope="module")
def programs():
    return collect_programs(program, 1.0, jnp.ones(3))


def find_first_step(program, kind):
    return next(step for step in program.steps if isinstance(step, kind))


def replace_step(program, kind, **changes):
    old = find_first_step(program, kind)
    return {"steps": tuple(dataclasses.replace(s, **changes) if s is old else s for s in program.steps)}


DAMAGE = {
    "before it is filled": ("lower", lambda p: {"steps": p.steps[::-1]}),
    "a second time": ("lower", lambda p: {"steps": (*p.steps, p.steps[-1])}),
    "No step fills": ("lower", lambda p: {"steps": ()}),
    "has inputs of": ("lower", lambda p: replace_step(p, Op, inputs=(p.seed,) * len(find_first_step(p, Op).inputs))),
    "no boolean": ("lower", lambda p: replace_step(p, Op, when=p.seed)),
    "the program lacks": ("lower", lambda p: {"axes": ()}),
    "takes the axes": (
        "analyze",
        lambda p: {"varies": {**p.varies, find_first_step(p, Split).outputs[0]: frozenset()}},
    ),
    "no next value": ("schedule", lambda p: replace_step(p, ScanLoop, body=(), stacked=())),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_found(programs, message):
    name, damage = DAMAGE[message]
    verify(programs[name])
    with pytest.raises(MalformedProgram, match=message):
        verify(dataclasses.replace(programs[name], **damage(programs[name])))


def test_the_tests_verify_every_pass():
    assert os.environ["GRADICE_VERIFY"]
