"""One PES window and an Adam update, against the same algorithm in plain JAX.

θ is the recurrent matrix and the bias of a 32-unit tanh network that has to trace a sine wave.
Run it with: python -m benchmarks.pes
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import gradice as gd
from benchmarks.timing import Step, time_paired

WIDTH, PARTICLES, SIGMA, WINDOW, HORIZON = 32, 100, 0.1, 10, 100
PAIRS = PARTICLES // 2
OPTIMIZER = optax.adam(1e-3)


def init(theta, key):
    return jnp.full(WIDTH, 0.1, jnp.float32)


def step(theta, state, t):
    state = jnp.tanh(theta["matrix"] @ state + theta["bias"])
    return state, (state.mean() - jnp.sin(0.1 * t)) ** 2


def plain_carry(theta):
    size = ravel_pytree(theta)[0].size
    return jnp.int32(0), jnp.tile(init(theta, None), (PARTICLES, 1)), jnp.zeros((PAIRS, size))


def plain_window(theta, carry, key):
    t, states, xi = carry
    flat, unravel = ravel_pytree(theta)
    epsilon = SIGMA * jax.random.normal(key, xi.shape)
    xi = jnp.where(t == 0, 0, xi) + epsilon
    states = jnp.where(t == 0, init(theta, None), states)

    def particle(point, state):
        theta = unravel(point)
        state, losses = jax.lax.scan(functools.partial(step, theta), state, t + jnp.arange(WINDOW))
        return state, losses.sum()

    states, losses = jax.vmap(particle)(flat + jnp.concatenate([epsilon, -epsilon]), states)
    grad = (losses[:PAIRS] - losses[PAIRS:]) @ xi / (PARTICLES * SIGMA**2)
    return losses.mean(), unravel(grad), ((t + WINDOW) % HORIZON, states, xi)


def training_step(window, theta, carry) -> Step:
    @functools.partial(jax.jit, donate_argnums=0)
    def update(loop):
        theta, moments, carry, key = loop
        key, window_key = jax.random.split(key)
        loss, grad, carry = window(theta, carry, window_key)
        change, moments = OPTIMIZER.update(grad, moments)
        return (optax.apply_updates(theta, change), moments, carry, key), loss

    loop = jax.tree.map(jnp.copy, (theta, OPTIMIZER.init(theta), carry, jax.random.key(1)))

    def run():
        nonlocal loop
        loop, loss = update(loop)
        return loss

    return run


def make_contenders() -> dict[str, Step]:
    theta = {"bias": jnp.zeros(WIDTH), "matrix": jax.random.normal(jax.random.key(0), (WIDTH, WIDTH)) / WIDTH}
    system, method = gd.Unroll(init, step, HORIZON), gd.PES(PARTICLES, SIGMA, WINDOW)
    window = functools.partial(method.step, system)
    plain, ours = plain_carry(theta), method.init(system, theta, jax.random.key(0))
    steps = {"plain JAX": training_step(plain_window, theta, plain), "gradice": training_step(window, theta, ours)}

    jitted_plain, jitted_ours = jax.jit(plain_window), jax.jit(window)
    for key in jax.random.split(jax.random.key(2), HORIZON // WINDOW + 2):  # past a reset
        _, expected, plain = jitted_plain(theta, plain, jax.random.split(key)[0])  # gradice's key for the noise
        _, found, ours = jitted_ours(theta, ours, key)
        np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], rtol=1e-3, atol=1e-3)
    return steps


def main() -> None:
    for name, timing in time_paired(make_contenders()).items():
        print(f"{name:10} {timing.seconds * 1e6:8.0f} µs  {timing.ratio:.2f}")


if __name__ == "__main__":
    main()
