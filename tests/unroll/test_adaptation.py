import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)


def inner_loss(params, target):
    """Its gradient is exactly zero for `unused`, and for `inactive`, which feeds an inactive ReLU."""
    return ((jnp.tanh(params["active"]) - target) ** 2).sum() + jax.nn.relu(params["inactive"]) * params["active"][0]


def outer_loss(params):
    return jnp.sin(ravel_pytree(params)[0]).sum()


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda rate: optax.sgd(rate, momentum=0.5),
        optax.adam,
        optax.lion,
        lambda rate: optax.apply_if_finite(
            optax.adamw(rate, mask={"active": True, "inactive": False, "unused": True}), 3
        ),
        lambda rate: optax.polyak_sgd(scaling=rate),
    ],
    ids=["sgd", "adam", "lion", "masked adamw in a cond", "polyak"],
)
def test_meta_gradients_match_finite_differences_of_plain_optax(x64, optimizer):
    start = {"active": jnp.array([0.5, -0.7]), "inactive": jnp.array(-1.0), "unused": jnp.array(0.4)}
    point, unravel = ravel_pytree((start, 0.1, jnp.array([0.1, 0.2])))

    def ours(point):
        params, rate, target = unravel(point)
        return outer_loss(gd.adapt(params, inner_loss, optimizer(rate), target, steps=3))

    def plain(point):
        params, rate, target = unravel(point)
        transform = optax.with_extra_args_support(optimizer(rate))

        def update(_, carry):
            value, grads = jax.value_and_grad(inner_loss)(carry[0], target)
            change, moments = transform.update(grads, carry[1], carry[0], value=value)
            return optax.apply_updates(carry[0], change), moments

        return outer_loss(jax.lax.fori_loop(0, 3, update, (params, transform.init(params)))[0])

    shifts = 1e-6 * np.eye(point.size)
    above, below = np.split(jax.jit(jax.vmap(plain))(point + np.concatenate([shifts, -shifts])), 2)
    value, gradient = jax.jit(jax.value_and_grad(ours))(point)
    np.testing.assert_allclose(value, (above[0] + below[0]) / 2, rtol=1e-9)
    np.testing.assert_allclose(gradient, (above - below) / 2e-6, rtol=1e-6, atol=1e-8)


def test_inner_adam_is_finite_in_float32_where_the_gradient_is_zero_or_underflows():
    def meta_loss(w):
        return gd.adapt(w, lambda w: (w**2 * jnp.array([0.0, 1e-25])).sum(), optax.adam(0.1), steps=2).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(meta_loss))(jnp.ones(2)), 1)


@pytest.mark.parametrize(("first_order", "expected"), [(False, (0.64, -9.6)), (True, (1.0, -10.8))])
def test_first_order_stops_the_inner_gradients(first_order, expected):
    def adapted(w, rate):  # w(1 − 2·rate)², by way of the gradients 6 and 4.8
        return gd.adapt(w, jnp.square, optax.sgd(rate), steps=2, first_order=first_order)

    np.testing.assert_allclose(jax.jit(jax.grad(adapted, (0, 1)))(3.0, 0.1), expected, rtol=1e-5)


class Counting(gd.Module):
    def __init__(self):
        self.body = gd.TrainVar(2.0)
        self.head = gd.TrainVar(3.0)
        self.calls = gd.StateVar(0.0)


@pytest.mark.parametrize("grad", [gd.grad, jax.grad])
def test_a_module_is_left_as_it_was(grad):
    def loss(model):
        model.calls += 1
        return model.calls.value * model.body.value * model.head.value

    def meta_loss(model):
        values = gd.adapt(model, loss, optax.sgd(0.1), steps=2, wrt="head")  # head − 0.1·(1 + 2)·body
        assert list(values) == ["head"]
        return values.head

    model = Counting()
    np.testing.assert_allclose(jax.tree.leaves(grad(meta_loss)(model))[:2], [-0.3, 1.0], rtol=1e-6)
    assert (model.body.value, model.head.value, model.calls.value) == (2, 3, 0)


def test_each_step_gets_its_own_key():
    adapted = gd.adapt(0.0, lambda w, key: w * jax.random.normal(key), optax.sgd(1.0), steps=2, key=KEY)
    np.testing.assert_allclose(adapted, -sum(jax.random.normal(key) for key in jax.random.split(KEY)), rtol=1e-6)


def test_no_steps():
    assert gd.adapt({"w": 1.0}, abs, optax.sgd(1.0), steps=0) == {"w": 1.0}


def inner_cost(logit, z):
    return 3 * z + 0.5 * logit * z


def enumerated_meta_loss(logit, rate, steps, k):
    """The expected squared logit after SGD on a leave-one-out score gradient, by summing over all samples."""
    if steps == 0:
        return logit**2
    p = jax.nn.sigmoid(logit)
    zs = jnp.array(list(itertools.product([0.0, 1.0], repeat=k)))
    costs = inner_cost(logit, zs)
    baselines = (costs.sum(1, keepdims=True) - costs) / max(k - 1, 1)
    gradients = ((costs - baselines) * (zs - p) + 0.5 * zs).mean(1)
    later = jax.vmap(lambda g: enumerated_meta_loss(logit - rate * g, rate, steps - 1, k))(gradients)
    return jnp.where(zs, p, 1 - p).prod(1) @ later


@pytest.mark.parametrize("k", [1, 2])
def test_the_meta_gradient_through_sampled_steps_is_unbiased(k):
    def inner(logit):
        gd.cost("inner", inner_cost(logit, gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=k))))

    def program(params):
        gd.cost("outer", gd.adapt(params[0], gd.expectation(inner), optax.sgd(params[1]), steps=2) ** 2)

    params = jnp.array([0.3, 0.8])
    exact = jax.jit(jax.grad(lambda params: enumerated_meta_loss(*params, steps=2, k=k)))(params)
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(params, key=key), exact)


@pytest.mark.parametrize(
    ("args", "steps", "message"),
    [
        ((1.0, optax.sgd(0.1), abs), 1, "then loss"),
        ((1.0, abs, optax.sgd), 1, r"optax.sgd\(0.1\)"),
        ((1.0, abs, optax.sgd(0.1)), -1, "steps"),
        ((1, abs, optax.sgd(0.1)), 1, "1.0 for 1"),
    ],
)
def test_bad_arguments(args, steps, message):
    with pytest.raises(gd.ArgumentError, match=message):
        gd.adapt(*args, steps=steps)


def test_scored_inner_samples_outside_a_program_reject_a_meta_gradient():
    inner = gd.expectation(lambda t: gd.cost("c", gd.sample("z", gd.Bernoulli(logits=t))))

    def adapted(t, first_order=False):
        return gd.adapt(t, inner, optax.sgd(0.1), steps=2, key=jax.random.key(0), first_order=first_order)

    assert adapted(0.0) <= 0
    assert jax.grad(adapted)(0.0, True) == 1
    with pytest.raises(gd.EstimatorError, match="'z' outside a program"):
        jax.grad(adapted)(0.0)
