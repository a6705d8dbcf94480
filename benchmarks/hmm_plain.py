"""The data of the hidden Markov model benchmark, and its forward algorithm in plain JAX. The peer imports this too."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

STATES, STEPS, SEQUENCES = 16, 1000, 32


def inputs():
    random = np.random.default_rng(0)
    shapes = {"start": STATES, "transition": (STATES, STATES), "means": STATES, "log_scales": STATES}
    params = {name: jnp.asarray(random.normal(0, 0.5, shape).astype("float32")) for name, shape in shapes.items()}
    return params, jnp.asarray(random.normal(size=(SEQUENCES, STEPS)).astype("float32"))


def log_evidence(params, xs):
    """`(steps, sequences, states)`."""
    errors = (xs.T[..., None] - params["means"]) * jnp.exp(-params["log_scales"])
    return -0.5 * errors**2 - (params["log_scales"] + 0.5 * math.log(2 * math.pi))


def scaled(params, xs):
    """Probabilities that are rescaled at each step, with every exponential taken before the loop."""
    logs, transition = log_evidence(params, xs), jax.nn.softmax(params["transition"])
    tops = jax.lax.stop_gradient(logs).max(-1, keepdims=True)

    def step(belief, evidence):
        joint = belief * evidence
        total = jax.lax.stop_gradient(joint).sum(-1, keepdims=True)
        return (joint / total) @ transition, total

    start = jnp.broadcast_to(jax.nn.softmax(params["start"]), logs.shape[1:])
    belief, totals = jax.lax.scan(step, start, jnp.exp(logs - tops))
    return -(jnp.log(belief.sum(-1)).sum() + (jnp.log(totals) + tops).sum()) / len(xs)


def in_logs(params, xs):
    """Logarithms, with a matrix product for the sum over states."""
    logs, transition = log_evidence(params, xs), jax.nn.softmax(params["transition"])

    def step(belief, evidence):
        joint = belief + evidence
        top = jax.lax.stop_gradient(joint).max(-1, keepdims=True)
        return jnp.log(jnp.exp(joint - top) @ transition), top

    belief, tops = jax.lax.scan(step, jnp.broadcast_to(jax.nn.log_softmax(params["start"]), logs.shape[1:]), logs)
    return -(jax.nn.logsumexp(belief, -1).sum() + tops.sum()) / len(xs)


@functools.cache
def _expected():
    return jax.jit(jax.value_and_grad(scaled))(*inputs())


def checked_step(loss):
    """The value and gradient of `loss(params, xs)`, once they are seen to agree with the forward algorithm's."""
    step = functools.partial(jax.jit(jax.value_and_grad(loss)), *inputs())
    for found, expected in zip(jax.tree.leaves(step()), jax.tree.leaves(_expected()), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    return step
