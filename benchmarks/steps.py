"""One training step, the gradient and an Adam update, in plain JAX and in gradice. Both donate their buffers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from benchmarks.timing import Step

ADAM = optax.adam(1e-3)


def make_plain_step(loss, params, data) -> Step:
    """For `loss(params, data, key)`."""

    @jax.jit(donate_argnums=0)
    def update(state, data):
        params, moments, key = state
        key, subkey = jax.random.split(key)
        updates, moments = ADAM.update(jax.grad(loss)(params, data, subkey), moments, params)
        return optax.apply_updates(params, updates), moments, key

    params = jax.tree.map(jnp.copy, params)
    state = params, ADAM.init(params), jax.random.key(0)

    def step():
        nonlocal state
        state = update(state, data)
        return state[2]

    return step


def make_gradice_step(program, params, data) -> Step:
    """The same step, with only the loss changed."""
    loss = gd.expectation(program)
    return make_plain_step(lambda params, data, key: loss(params, data, key=key), params, data)


def check_same_gradient(program, loss_given, params, data):
    """Gives gradice's draws, which `program` returns, to the plain `loss_given(params, data, draws)`."""
    loss = gd.expectation(program, has_aux=True)
    ours, aux = jax.jit(jax.grad(loss, has_aux=True))(params, data, key=jax.random.key(1))
    theirs = jax.jit(jax.grad(loss_given))(params, data, aux.output.array)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max())


def score_surrogate(cost, log_prob, axis):
    """cost + (cost − leave-one-out mean) · log p, with the samples along `axis`."""
    k = cost.shape[axis]
    advantage = cost if k == 1 else (cost - cost.mean(axis, keepdims=True)) * k / (k - 1)
    return cost + jax.lax.stop_gradient(advantage) * log_prob


def init_mlp(sizes, seed):
    random = np.random.default_rng(seed)
    limits = [(m, n, np.sqrt(6 / (m + n))) for m, n in itertools.pairwise(sizes)]
    return [
        (jnp.asarray(random.uniform(-a, a, (m, n)).astype("float32")), jnp.asarray(np.zeros(n, "float32")))
        for m, n, a in limits
    ]


def mlp(layers, x, activation):
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]
