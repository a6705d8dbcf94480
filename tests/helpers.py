"""Small programs and exact values that the engine's tests share."""

import jax
import numpy as np

import gradice as gd
from gradice.core.tracing.jaxprs import get_bodies

KEY = jax.random.key(0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def sigmoid_derivative(x):
    return sigmoid(x) * (1 - sigmoid(x))


def sample_bernoulli(name, logit, estimator=None):
    return gd.sample(name, gd.Bernoulli(logits=logit), estimator)


def enumerate_bernoulli(name, logit):
    return sample_bernoulli(name, logit, gd.Enumerate())


def value_and_grad(program, *args, **options):
    loss = gd.expectation(program, **options)
    return jax.jit(jax.value_and_grad(lambda *args: loss(*args, key=KEY), has_aux="has_aux" in options))(*args)


def trace_loss(program, *args, derive=lambda loss: loss, **options):
    """Traces the loss, or a derivative of it, without compiling."""
    loss = gd.expectation(program, **options)
    return jax.make_jaxpr(derive(lambda *args: loss(*args, key=KEY)))(*args)


def list_equations(jaxpr):
    """The equations of `jaxpr`, including those inside calls and loops."""
    nested = [inner for equation in jaxpr.eqns for body in get_bodies(equation) for inner in list_equations(body)]
    return [*jaxpr.eqns, *nested]


def make_gradient_fn(program, *args, derive=jax.grad, **options):
    return lambda key: derive(gd.expectation(program, **options))(*args, key=key)
