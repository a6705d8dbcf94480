import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
HORIZON, WINDOW = 5, 2  # so the last window is short
THETA = {"drive": jnp.array([0.5, -0.3]), "start": jnp.float32(1.0)}


def init(theta, key):
    return {"x": theta["start"] * jnp.array([1.0, 2.0])}


def step(theta, state, t):
    """The total loss is quadratic in θ, so smoothing leaves its gradient alone. A step past the horizon is NaN."""
    x = 0.9 * state["x"] + theta["drive"]
    return {"x": x}, ((x - 0.1 * t) ** 2).sum() + 0 * jnp.sqrt(HORIZON - 0.5 - t)


SYSTEM = gd.Unroll(init, step, HORIZON)


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def compute_reference(theta, cut_every):
    state, total = init(theta, None), 0.0
    for t in range(HORIZON):
        if t and t % cut_every == 0:
            state = jax.lax.stop_gradient(state)
        state, loss = step(theta, state, t)
        total += loss
    return total


def run_windows(method, keys, system=SYSTEM, theta=THETA):
    def body(carry, key):
        loss, grad, carry = method.step(system, theta, carry, key)
        return carry, (loss, grad, carry)

    return jax.lax.scan(body, method.init(system, theta, keys[0]), keys)[1]


def total(tree, part=slice(None)):
    return jax.tree.map(lambda x: x[part].sum(0), tree)


def assert_close(results, expected, **tolerances):
    jax.tree.map(functools.partial(np.testing.assert_allclose, **{"rtol": 1e-4} | tolerances), results, expected)


@pytest.mark.parametrize(
    ("method", "count", "cut_every"),
    [(gd.FullBackprop(), 1, HORIZON), (gd.TruncatedBackprop(WINDOW), 3, WINDOW), (gd.TruncatedBackprop(9), 1, HORIZON)],
)
def test_backpropagation_over_two_episodes(method, count, cut_every):
    losses, grads, _ = jax.jit(run_windows)(method, jax.random.split(KEY, 2 * count))
    for episode in (slice(count), slice(count, None)):
        assert_close(total((losses, grads), episode), compute_reference(THETA, cut_every))


@pytest.mark.parametrize(
    ("method", "count", "cut_every"),
    [
        (gd.FullES(4, 0.3), 1, HORIZON),
        (gd.PES(4, 0.3, WINDOW), 3, HORIZON),
        (gd.ESSingle(4, 0.3, WINDOW), 3, HORIZON),
        (gd.TruncatedES(4, 0.3, WINDOW), 3, WINDOW),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_episodes_windows_sum_to_the_gradient(method, count, cut_every):
    def second_episode(key):
        return total(run_windows(method, jax.random.split(key, 2 * count))[1], slice(count, None))

    assert_unbiased(second_episode, compute_reference(THETA, cut_every)[1], draws=30_000)


def test_es_single_sums_to_full_es_sample_for_sample():
    system = gd.Unroll(lambda theta, key: {"x": jax.random.normal(key, (2,))}, step, HORIZON)
    keys = jax.random.split(KEY, 3)
    single = jax.jit(run_windows)(gd.ESSingle(4, 0.3, WINDOW), keys, system)
    full = jax.jit(run_windows)(gd.FullES(4, 0.3), keys[:1], system)
    assert_close(total(single[:2]), total(full[:2]))
    np.testing.assert_array_equal(single[2].t, [2, 4, 0])


def test_pes_forgets_its_noise_at_the_horizon():
    keys = jax.random.split(KEY, 2)[jnp.array([0, 1, 1, 0, 1, 1])]
    _, grads, _ = jax.jit(run_windows)(gd.PES(4, 0.3, WINDOW), keys)
    assert_close(grads["drive"][:3], grads["drive"][3:])


@pytest.mark.parametrize("method", [gd.PES(4, 0.3, 2), gd.TruncatedBackprop(2), gd.TruncatedES(4, 0.3, 2)], ids=repr)
def test_a_window_compiles_to_the_same_memory_at_any_horizon(method):
    def memory(horizon):
        system = gd.Unroll(init, step, horizon)
        carry = jax.eval_shape(method.init, system, THETA, KEY)
        stats = jax.jit(method.step).lower(system, THETA, carry, KEY).compile().memory_analysis()
        return stats.temp_size_in_bytes + stats.output_size_in_bytes

    assert memory(10) == memory(10_000_000)


def test_sharded_particles_give_the_same_result():
    def two_windows(method):
        carry = method.init(SYSTEM, THETA, KEY)
        for key in jax.random.split(KEY):
            loss, grad, carry = method.step(SYSTEM, THETA, carry, key)
        return loss, grad, carry

    sharded = jax.jit(two_windows)(gd.PES(8, 0.3, WINDOW, devices=jax.devices()))
    assert_close(sharded, jax.jit(two_windows)(gd.PES(8, 0.3, WINDOW)))
    assert {shard.data.shape for shard in sharded[2].state["x"].addressable_shards} == {(2, 2)}
    assert {shard.data.shape for shard in sharded[2].noise.addressable_shards} == {(1, 3)}


def test_diverged_particles_are_counted_and_their_pairs_left_out():
    def cliff(theta, state, t):
        return theta, jnp.select([theta > 2, theta > 1.5, theta > 1], [jnp.nan, jnp.inf, 3e38], 3 * theta)

    system = gd.Unroll(lambda theta, key: theta, cliff, 1)
    run = jax.jit(lambda method, theta: total(run_windows(method, KEY[None], system, theta)))
    loss, grad, carry = run(gd.PES(200, 1.0, 1), 0.0)
    points = np.asarray(carry.state)
    assert np.isnan(loss)
    assert carry.diverged == (points > 1).sum() > 0
    np.testing.assert_allclose(grad, 3 * np.mean(points[np.abs(points) <= 1] ** 2), rtol=1e-4)

    for method, count in ((gd.PES(200, 1.0, 1), 200), (gd.FullBackprop(), 1)):
        loss, grad, carry = run(method, 50.0)
        assert (np.isnan(loss), grad, carry.diverged) == (True, 0, count)


class Drive(gd.Module):
    def __init__(self):
        self.offset = gd.StateVar(2.0)
        self.weight = gd.TrainVar(jnp.ones(2, jnp.bfloat16))


@pytest.mark.parametrize("method", [gd.FullBackprop(), gd.FullES(4000, 0.5)], ids=repr)
def test_only_trainable_floats_get_a_gradient(method):
    theta = {"model": Drive(), "count": jnp.int32(3), "act": jnp.abs}

    def linear(theta, state, t):
        return state, theta["count"] * theta["act"](theta["model"].offset.value) * theta["model"].weight.value.sum()

    system = gd.Unroll(lambda theta, key: None, linear, 1)
    grad = jax.jit(lambda: method.step(system, theta, method.init(system, theta, KEY), KEY)[1])()
    assert (grad["act"], grad["count"], grad["model"].offset.value) == (None, 0, 0)
    assert grad["model"].weight.dtype == jnp.bfloat16
    np.testing.assert_allclose(grad["model"].weight.value.astype(float), 6, rtol=0.15)


def test_the_carry_preserves_its_types_so_nothing_recompiles():
    system = gd.Unroll(lambda theta, key: 0.0, lambda theta, x, t: (x + theta, x > 0), 4)
    method = gd.PES(2, 1, 2)
    first = method.init(system, 1.0, jax.random.PRNGKey(0))
    second = jax.jit(method.step)(system, 1.0, first, KEY)[2]
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, second)


def run_one_window(step, theta=1.0):
    return jax.eval_shape(lambda: run_windows(gd.PES(2, 0.1, 1), KEY[None], gd.Unroll(lambda *_: 0.0, step, 2), theta))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gd.Unroll(init, 5, step), "then step"),
        (lambda: gd.Unroll(init, step, 0), "horizon"),
        (lambda: gd.PES(3, 0.1, 1), "even"),
        (lambda: gd.PES(0, 0.1, 1), "particles"),
        (lambda: gd.PES(2, -0.1, 1), "sigma"),
        (lambda: gd.PES(2, [0.1, 0.2], 1), "scalar"),
        (lambda: gd.TruncatedBackprop(0), "window"),
        (lambda: gd.FullES(4, 0.1, devices=jax.devices()), "multiple of 8"),
        (lambda: gd.FullES(4, 0.1, devices=2), "list of different JAX devices"),
        (lambda: gd.FullBackprop().init(THETA, SYSTEM, KEY), "gd.Unroll"),
        (lambda: gd.FullBackprop().step(SYSTEM, THETA, KEY, KEY), "carry"),
        (lambda: gd.PES(2, 0.1, 1).step(SYSTEM, THETA, gd.FullBackprop().init(SYSTEM, THETA, KEY), KEY), "another"),
        (lambda: run_one_window(lambda theta, x, t: (x, x), theta=1), "1.0 for 1"),
        (lambda: run_one_window(lambda theta, x, t: x), "pair"),
        (lambda: run_one_window(lambda theta, x, t: (x, jnp.ones(2))), "scalar loss"),
        (lambda: run_one_window(lambda theta, x, t: (jnp.ones(2), x)), r"into float32\[2\]"),
    ],
)
def test_bad_arguments(mistake, message):
    with pytest.raises(gd.ArgumentError, match=message):
        mistake()
