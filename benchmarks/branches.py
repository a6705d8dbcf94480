"""A loop of random length, whose work should follow its longest run and not its `max_steps`."""

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.steps import init_mlp, make_gradice_step, make_plain_step, mlp
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

ROWS, WIDTH, SHORTEST, LONGEST = 128, 256, 5, 15


def inputs():
    """Each row runs for 5 to 15 steps, and 10 on average."""
    random = np.random.default_rng(0)
    lengths = SHORTEST + np.arange(ROWS) % (LONGEST - SHORTEST + 1)
    return init_mlp([WIDTH] * 3, 0), (jnp.asarray(random.normal(size=(ROWS, WIDTH)), jnp.float32), jnp.asarray(lengths))


def looped(max_steps):
    def program(params, data):
        def body(state):
            h = jnp.tanh(mlp(params, state[0], jnp.tanh))
            gd.cost("each step", jnp.square(h).mean())
            return h, state[1] - 1

        with gd.plate("rows", data) as start:
            gd.while_loop(lambda state: state[1] > 0, body, start, max_steps=max_steps)

    return program


def masked_scan(steps):
    """What plain JAX offers, since `lax.while_loop` has no reverse derivative."""

    def loss(params, data, key=None):
        def step(h, t):
            new, going = jnp.tanh(mlp(params, h, jnp.tanh)), t < data[1]
            return jnp.where(going[:, None], new, h), (going * jnp.square(new).mean(1)).mean()

        return jax.lax.scan(step, data[0], jnp.arange(steps))[1].sum()

    return loss


def report(options):
    ours = jax.grad(gd.expectation(looped(1000)))(*inputs(), key=jax.random.key(0))
    for a, b in zip(*map(jax.tree.leaves, (ours, jax.grad(masked_scan(LONGEST))(*inputs()))), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max())
    steps = {
        f"a masked `lax.scan` of {LONGEST} steps": make_plain_step(masked_scan(LONGEST), *inputs()),
        **{f"`gd.while_loop`, `max_steps={n}`": make_gradice_step(looped(n), *inputs()) for n in (LONGEST, 100, 1000)},
        "a masked `lax.scan` of 1000 steps": make_plain_step(masked_scan(1000), *inputs()),
    }
    print_table("Branches and loops", "Loop", "Step", "× the first")
    for name, timing in time_paired(steps, rounds=options.rounds).items():
        print_row(name, format_duration(timing.seconds), f"{timing.ratio:.2f}")
