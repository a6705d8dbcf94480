"""Layers and values that a model or a program contains in a closure."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradice as gd

GLOBAL_LAYER = gd.nn.Linear(1, 1, key=jax.random.key(0))


class Wrapper(gd.Module):
    def __init__(self, function):
        self.head, self.function = gd.nn.Linear(1, 1), function


def capture_layer(layer):
    return lambda x: layer(x)


@pytest.mark.parametrize(
    "make_function",
    [
        lambda: capture_layer(gd.nn.Linear(1, 1)),
        lambda: capture_layer(capture_layer(gd.nn.Linear(1, 1))),
        lambda: capture_layer(eqx.nn.Linear(1, 1, key=jax.random.key(0))),
        lambda: functools.partial(capture_layer(gd.nn.Linear(1, 1))),
        lambda: lambda x, layer=GLOBAL_LAYER: layer(x),
        lambda: lambda x: GLOBAL_LAYER(x),
    ],
)
def test_a_layer_that_is_only_in_a_closure_is_rejected(make_function):
    model = Wrapper(make_function())
    with pytest.raises(gd.ArgumentError, match=r"inside 'function.*neither trained nor saved"):
        gd.Trainer(lambda m: None, model, optax.sgd(1.0))
    assert gd.Optimizer(model, optax.sgd(1.0), wrt="head")._names == ("head.bias", "head.weight")


def test_a_closure_over_the_model_or_one_of_its_layers_is_trained():
    model = Wrapper(None)
    model.function = [capture_layer(model.head), lambda x: model.head(x)]

    def compute_loss(model):
        return sum(function(jnp.zeros(1)).sum() for function in model.function)

    assert gd.jit(gd.grad(compute_loss))(model).head.bias == 2
    gd.Trainer(lambda m: gd.cost("sum", compute_loss(m)), model, optax.sgd(1.0)).fit(steps=1)
    assert model.head.bias.value == -2


@pytest.mark.parametrize("change", ["rebind", "in_place", "attribute", "nnx"])
@pytest.mark.parametrize("size", [1, 2048])
def test_a_closed_over_array_that_changes_between_fits_is_read_again(change, size):
    target, settings = np.ones(size, np.float32), types.SimpleNamespace(scale=1.0)
    gain = nnx.Param(jnp.ones(()))

    @jax.jit
    def get_target():
        return target.mean() * settings.scale * gain[...]

    trainer = gd.Trainer(lambda w: gd.cost("target", w + get_target()), 0.0, optax.sgd(0.0))
    trainer.fit(steps=1)
    if change == "rebind":
        target = 5 * target
    elif change == "in_place":
        target[:] = 5
    elif change == "attribute":
        settings.scale = 5.0
    else:
        gain[...] = 5.0
    assert trainer.fit(steps=2)["loss"].tolist() == [1, 5]


def test_a_closed_over_value_that_a_callback_changes_is_read_again():
    settings = {"beta": 1.0}
    trainer = gd.Trainer(lambda w: gd.cost("beta", w + settings["beta"]), 0.0, optax.sgd(0.0))
    assert trainer.fit(steps=3, callbacks=lambda *_: settings.update(beta=5.0))["loss"].tolist() == [1, 5, 5]


def test_a_loss_reads_a_closed_over_array_again():
    target = jnp.ones(())
    loss = gd.expectation(lambda w: gd.cost("target", w + target))
    assert loss(0.0) == 1
    target = 5 * target
    assert loss(0.0) == 5


class Simulator:
    def __init__(self):
        self.call_count = 0

    def __call__(self, x):
        self.call_count += 1
        return x


@pytest.mark.parametrize("form", ["object", "method", "lambda", "wrapped_outside", "jax_callback"])
def test_the_state_of_a_black_box_causes_no_retrace(form):
    simulator, traces = Simulator(), []
    outside = gd.blackbox(simulator)
    call = {
        "object": lambda x: gd.blackbox(simulator)(x),
        "method": lambda x: gd.blackbox(simulator.__call__)(x),
        "lambda": lambda x: gd.blackbox(lambda y: simulator(y))(x),
        "wrapped_outside": outside,
        "jax_callback": lambda x: jax.pure_callback(lambda y: simulator(y), x, x),
    }[form]

    def program(w):
        traces.append(None)
        gd.cost("box", w + call(jax.lax.stop_gradient(w)))

    loss, trainer = gd.expectation(program), gd.Trainer(program, 0.0, optax.sgd(0.0))
    for step in range(1, 4):
        loss(0.0).block_until_ready()
        trainer.fit(steps=step, callbacks=lambda *_: None)
    assert (len(traces), simulator.call_count) == (2, 6)
