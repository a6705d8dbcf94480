"""Whole programs in float64 and in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_float64_preserves_precision_through_plates_and_enumeration(x64):
    rows, weights = np.array([0.1, 0.7, -1.3]), np.array([0.1, 0.2, 0.3])

    def program(theta):
        with gd.plate("data", rows, weights=weights) as x:
            gd.cost("weighted", gd.sample("a", gd.Bernoulli(logits=theta * x), gd.Enumerate()), weight=0.1)
        with gd.plate("subsample", rows, total=0.7) as x:
            gd.cost("scaled", gd.sample("b", gd.Bernoulli(logits=theta * x), gd.Enumerate()))

    value, grad = jax.jit(jax.value_and_grad(gd.expectation(program)))(0.3, key=KEY)
    p, shares = sigmoid(0.3 * rows), 0.1 * weights + 0.7 / 3
    np.testing.assert_allclose([value, grad], [shares @ p, shares @ (p * (1 - p) * rows)], rtol=1e-14)


def test_float64_preserves_precision_through_a_discounted_scan_and_the_trainer(x64):
    def program(theta):
        def step(carry, _):
            z = gd.sample("z", gd.Bernoulli(logits=jnp.float64(50.0)))  # always 1
            gd.cost("step", z * theta**2)
            return carry, None

        gd.scan(step, None, length=5, discount=0.9)

    trainer = gd.Trainer(program, np.float64(0.3), optax.sgd(0.1))
    history = trainer.fit(steps=1)
    total = (1 - 0.9**5) / (1 - 0.9)
    np.testing.assert_allclose([history["loss"][0], trainer.model], [0.09 * total, 0.3 - 0.06 * total], rtol=1e-14)


def test_bfloat16_costs_are_weighted_and_summed_in_float32():
    # bfloat16 has eight bits: it would round 1/999 and 0.999, and could not count past 256.
    def program(one):
        with gd.plate("data", jnp.full(999, one), total=1001) as x:
            gd.cost("rows", x)
            gd.metric("mean", x)
        gd.scan(lambda carry, _: (carry, gd.cost("steps", one)), None, length=999, discount=0.999)

    value, aux = gd.expectation(program, has_aux=True)(jnp.bfloat16(1), key=KEY)
    assert value.dtype == jnp.float32
    results = [aux.costs["rows"], aux.costs["steps"], aux.metrics["mean"]]
    np.testing.assert_allclose(results, [1001, (1 - 0.999**999) / 0.001, 1], rtol=1e-4)


def test_bfloat16_logits_have_float32_probabilities():
    def program(logits):
        gd.cost("heads", gd.sample("z", gd.Bernoulli(logits=logits), gd.Enumerate()).sum())

    logits = np.array([0.25, -1.5, 3.0])
    value = gd.expectation(program)(jnp.asarray(logits, jnp.bfloat16), key=KEY)
    np.testing.assert_allclose(value, sigmoid(logits).sum(), rtol=1e-6)


@pytest.mark.parametrize("estimator", [gd.Score(k=4), gd.DisARM()], ids=repr)
def test_a_bfloat16_module_has_an_unbiased_gradient_for_a_rare_outcome(estimator):
    # Noise drawn in bfloat16 would be a multiple of 1/128, which is coarser than this outcome's 0.0067.
    layer = gd.nn.Linear(1, 1, use_bias=False, init=jax.nn.initializers.constant(-5), dtype=jnp.bfloat16)

    def program(layer):
        with gd.plate("data", jnp.ones((8, 1), jnp.bfloat16)) as x:
            gd.cost("heads", 128 * gd.sample("z", gd.Bernoulli(logits=layer(x)), estimator).sum())

    def gradient(key):
        grad = gd.grad(gd.expectation(program))(layer, key=key).weight
        assert grad.dtype == jnp.bfloat16
        return grad.astype(jnp.float32)

    assert_unbiased(gradient, 128 * sigmoid(-5) * sigmoid(5))
