import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.engine.build.builder import Builder
from tests.helpers import KEY, sample_bernoulli


def test_equal_graphs_with_shared_parts_are_compared_once_for_each_part(monkeypatch):
    def doubled(x):
        for _ in range(60):  # 2⁶⁰ paths
            x = x + x
        return x

    builder, visits, same_if = Builder(None), [], Builder._find_equality_conditions
    monkeypatch.setattr(Builder, "_find_equality_conditions", lambda *args: visits.append(args) or same_if(*args))
    one, two = builder.add_constant(np.float32(1)), builder.add_constant(np.float32(2))
    assert builder.are_equal(builder.call(doubled, one), builder.call(doubled, one))
    assert len(visits) == 60
    assert not builder.are_equal(builder.call(doubled, one), builder.call(doubled, two))


class Model(gd.Module):
    def __init__(self):
        self.average = gd.MovingAverage(0.5)


@pytest.mark.parametrize("jit", [gd.jit, jax.jit])
@pytest.mark.parametrize("looped", [False, True])
def test_a_moving_average_is_updated_from_inside_a_compiled_helper(jit, looped):
    @jit
    def helper(model, cost):
        gd.cost("c", cost + 0 * sample_bernoulli("z", 0.0, gd.Score(k=1, baseline=model.average)))

    def program(model, cost):
        gd.scan(lambda *_: (helper(model, cost), None), None, length=1) if looped else helper(model, cost)

    loss, first, second = gd.expectation(program), Model(), Model()
    for model, cost in (first, 3.0), (second, 5.0), (first, 6.0):
        loss(model, jnp.float32(cost), key=KEY)
    assert (first.average.mean.value, second.average.mean.value) == pytest.approx((5, 5))
    assert (first.average.mass.value, second.average.mass.value) == (0.75, 0.5)
