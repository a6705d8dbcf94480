import jax.numpy as jnp

import gradice as gd
from tests.engine.listings import collect_programs, explain_program
from tests.helpers import sample_bernoulli


def program(theta, xs):
    with gd.plate("da\nta", xs) as x:
        gd.cost("c", x * sample_bernoulli("z", theta, gd.Score(k=2)))


def test_a_program_prints_one_step_a_line_with_its_axes():
    analysed = collect_programs(program, 0.0, jnp.ones(3))["analyze"]
    lines = str(analysed).splitlines()
    assert sum(line.startswith("%") for line in lines) == len(analysed.steps)
    assert any(r"f32[] {da\nta, samples} = site_value 'z'" in line for line in lines)


def test_a_graph_explains_itself_in_full_or_in_brief():
    full, brief = (explain_program(program, 0.0, jnp.ones(3), brief=brief) for brief in (False, True))
    assert "random_bits" in full and "random_bits" not in brief
    assert "<Score.draw>" in brief and "cost 'c': value %" in brief
