import warnings

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from tests.helpers import KEY, sample_bernoulli


def program(logit):
    gd.cost("cost", logit)
    return logit


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gd.run(program)(x),
        lambda x: gd.trace(program)(x),
        lambda x: jax.grad(gd.expectation(program))(x, key=KEY),
        lambda x: gd.jit(lambda y: y + x)(x),
        lambda x: gd.parallel(jnp.negative)(x),
    ],
    ids=["run", "trace", "expectation", "jit", "parallel"],
)
def test_making_a_compiled_function_for_each_call_warns_once(call):
    with pytest.warns(UserWarning, match="compiled again each time.*outside the loop") as caught:
        for step in range(7):
            call(float(step))
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, call.__code__.co_firstlineno)]


def test_each_call_still_sees_what_the_function_closes_over():
    with warnings.catch_warnings(action="ignore"):
        for step in range(6):
            assert gd.run(lambda: jnp.asarray(step))() == step  # noqa: B023


@pytest.mark.filterwarnings("error")
def test_compiling_that_could_not_be_avoided_is_quiet():
    predict = gd.run(program)
    for size in range(1, 7):
        predict(float(size))
        gd.jit(jnp.sum)(jnp.ones(size))
        gd.expectation(lambda x: gd.cost("cost", sample_bernoulli("z", x)), estimators={"z": gd.Score(k=size)})(0.0)
    jax.make_jaxpr(lambda x: [gd.run(program)(x, key=KEY) for _ in range(6)])(0.0)
