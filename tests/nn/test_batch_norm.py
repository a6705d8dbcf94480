import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice import nn
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(1, 2, (4, 3, 2)).astype(np.float32)
WEIGHT, BIAS = np.float32([2, -1]), np.float32([0.5, 3])


def make_layer(**settings):
    layer = nn.BatchNorm(2, momentum=0.75, eps=0.1, **settings)
    gd.update(layer, {"weight": WEIGHT, "bias": BIAS})
    return layer


def normalize(x, batch):
    entries = batch.reshape(-1, 2)
    return (x - entries.mean(0)) / np.sqrt(entries.var(0) + 0.1) * WEIGHT + BIAS


def assert_one_update(layer, batch):
    entries = batch.reshape(-1, 2)
    np.testing.assert_allclose(layer.running_mean.value, 0.25 * entries.mean(0), rtol=1e-5)
    np.testing.assert_allclose(layer.running_var.value, 0.75 + 0.25 * entries.var(0), rtol=1e-5)


def run_in_plate(layer, images, mask=None):
    with gd.plate("data", images, mask=mask) as image:
        return layer(image)


def test_leading_axes_are_the_batch_and_eval_uses_the_running_statistics():
    layer = make_layer()
    call = gd.jit(layer)
    np.testing.assert_allclose(call(IMAGES), normalize(IMAGES, IMAGES), atol=1e-5)
    layer.eval()
    expected = (IMAGES - layer.running_mean.value) / np.sqrt(layer.running_var.value + 0.1) * WEIGHT + BIAS
    np.testing.assert_allclose(call(IMAGES), expected, atol=1e-5)
    assert_one_update(layer, IMAGES)
    assert list(gd.state(layer, gd.StateVar)) == ["running_mean", "running_var"]


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:, 0], IMAGES[:1]], ids=["images", "vectors", "one image"])
def test_a_plate_is_the_batch(images):
    layer = make_layer()
    np.testing.assert_allclose(
        gd.jit(gd.run(run_in_plate))(layer, images, key=KEY), normalize(images, images), atol=1e-5
    )
    assert_one_update(layer, images)


def test_masked_rows_do_not_count():
    layer, mask = make_layer(), np.array([False, True, True, False])
    images = np.where(mask[:, None, None], IMAGES, np.nan)
    output = gd.jit(gd.run(run_in_plate))(layer, images, mask, key=KEY)
    np.testing.assert_allclose(output[1:3], normalize(IMAGES[mask], IMAGES[mask]), atol=1e-5)
    assert_one_update(layer, IMAGES[mask])


@pytest.mark.parametrize("plate", [None, "inner"])
def test_nested_plates(plate):
    def program(layer):
        with gd.plate("outer", IMAGES) as image, gd.plate("inner", image) as pixel:
            return layer(pixel)

    expected = normalize(IMAGES, IMAGES) if plate is None else [normalize(image, image) for image in IMAGES]
    np.testing.assert_allclose(gd.jit(gd.run(program))(make_layer(plate=plate), key=KEY), expected, atol=1e-5)


@pytest.mark.parametrize("plain", [False, True], ids=["gd.jit", "jax.jit"])
def test_a_jitted_layer_sees_where_it_is_called_from(plain):
    layer = make_layer()
    jitted = jax.jit(lambda x: gd.functional(layer)(gd.state(layer), x)[0]) if plain else gd.jit(layer)

    def program():
        before = jitted(IMAGES[0])
        with gd.plate("data", IMAGES) as image:
            jitted(image)
            return before, jitted(image)

    np.testing.assert_allclose(jitted(IMAGES[0]), normalize(IMAGES[0], IMAGES[0]), atol=1e-5)
    before, inside = gd.jit(gd.run(program))(key=KEY)
    np.testing.assert_allclose(before, normalize(IMAGES[0], IMAGES[0]), atol=1e-5)
    np.testing.assert_allclose(inside, normalize(IMAGES, IMAGES), atol=1e-5)


def test_the_gradient_for_a_discrete_site_above_it_is_unbiased():
    targets = np.float32([1, -1, 0.5])

    def program(logits):
        layer = nn.BatchNorm(1, eps=0.1)
        with gd.plate("data", (logits, targets)) as (logit, target):
            z = gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=4))
            gd.cost("error", (layer(z[None])[0] - target) ** 2)

    def exact(logits):
        z = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
        errors = ((z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 0.1) - targets) ** 2
        return jax.nn.sigmoid(jnp.where(z == 1, logits, -logits)).prod(1) @ errors.mean(1)

    logits = np.float32([0.3, -0.5, 1.0])
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(logits, key=key), jax.jit(jax.grad(exact))(logits))
    with pytest.raises(gd.EstimatorError, match="'z'"):
        gd.expectation(program, estimators={"z": gd.Enumerate()})(logits, key=KEY)


def test_running_statistics_below_a_site_average_over_its_samples():
    def program(layer):
        with gd.plate("data", 50):
            z = gd.sample("z", gd.Normal(jnp.array([4.0, -8.0]), 2.0), gd.Pathwise(k=200))
            gd.cost("error", layer(z).sum())

    layer = make_layer()
    gd.jit(gd.grad(gd.expectation(program)))(layer, key=KEY)
    # 4.5 standard errors of a quarter of the mean, and of the variance, of 10,000 samples
    np.testing.assert_allclose(layer.running_mean.value, [1, -2], atol=4.5 * 0.25 * 0.02)
    np.testing.assert_allclose(layer.running_var.value, 0.75 + 0.25 * 4 * 49 / 50, atol=4.5 * 0.25 * 0.056)


@pytest.mark.parametrize("mask", [None, np.array([False, True, False]), np.array([False, False])])
def test_fewer_than_two_active_examples_leave_the_running_statistics_alone(mask):
    layer = make_layer()
    gd.run(run_in_plate)(layer, IMAGES[: 1 if mask is None else len(mask), 0], mask, key=KEY)
    assert (layer.running_mean.value.tolist(), layer.running_var.value.tolist()) == ([0, 0], [1, 1])


def test_a_plate_of_one_example_uses_the_running_statistics():
    output = gd.run(run_in_plate)(make_layer(), IMAGES[:1, 0], key=KEY)
    np.testing.assert_allclose(output, IMAGES[:1, 0] / np.sqrt(1.1) * WEIGHT + BIAS, rtol=1e-5)


def test_a_later_call_does_not_depend_on_the_samples_of_an_earlier_one():
    def program(logit, layer):
        run_in_plate(layer, IMAGES * gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=1)))
        with gd.plate("data", IMAGES) as image:
            gd.cost("c", (layer(image) ** 2).sum())

    assert gd.grad(gd.expectation(program))(0.0, make_layer(), key=KEY) == 0
