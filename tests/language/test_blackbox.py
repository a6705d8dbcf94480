import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
GRADIENT = jax.nn.sigmoid(0.3) * jax.nn.sigmoid(-0.3)


def test_a_numpy_cost_has_a_gradient():
    def program(logit):
        z = gd.sample("z", gd.Bernoulli(logits=logit))
        gd.cost("cost", gd.blackbox(np.array, batched=True)(z))

    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(0.3, key=key), GRADIENT, draws=20_000)


@pytest.mark.parametrize("batched", [False, True])
def test_rows_and_samples_meet_in_the_function(batched):
    seen = []

    @lambda fn: gd.blackbox(fn, batched=batched)
    def product(z, x, scale):
        seen.append((z.shape, x.shape, scale.shape))
        return z * x.sum(-1) * scale

    def program(logit, xs):
        z = gd.sample("z", gd.Bernoulli(logits=logit), gd.Enumerate())
        with gd.plate("rows", xs) as x:
            gd.cost("product", product(z, x, scale=2.0))

    xs = jnp.arange(15.0).reshape(3, 5)
    np.testing.assert_allclose(jax.jit(jax.grad(gd.expectation(program)))(0.3, xs, key=KEY), GRADIENT * 70, rtol=1e-5)
    assert seen == ([((6,), (6, 5), (6,))] if batched else [((), (5,), ())] * 6)


def test_a_simulator_steps_inside_a_scan():
    move = gd.blackbox(lambda position, action: position + int(action), int)

    def program(logits):
        def body(position, logit):
            position = move(position, gd.sample("action", gd.Bernoulli(logits=logit)))
            gd.cost("position", position)
            return position, None

        gd.scan(body, jnp.int32(0), logits)

    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(jnp.full(2, 0.3), key=key), GRADIENT * np.array([2, 1]), draws=6000)


def test_pytrees_keys_and_static_arguments():
    def fn(tree, key, mode):
        tree["x"] += 1
        return {"x": list(tree["x"]), "noise": np.random.default_rng(key).random(), "ok": mode == "fast"}

    box = gd.blackbox(fn, {"x": jnp.zeros(2), "noise": float, "ok": bool})
    out = jax.jit(jax.vmap(lambda key: box({"x": jnp.arange(2.0)}, key, "fast")))(jax.random.split(KEY, 3))
    np.testing.assert_array_equal(out["x"], [[1, 2]] * 3)  # a write to an argument does not reach the next row
    assert len(set(out["noise"].tolist())) == 3
    assert out["ok"].all()


def test_float64(x64):
    assert jax.jit(gd.blackbox(lambda x: x + 1e-12))(1.0) == 1 + 1e-12


def test_an_exception_keeps_its_message():
    @gd.blackbox
    def simulate(x):
        raise RuntimeError("the reactor is cold")

    with pytest.raises(RuntimeError, match=r"^the reactor is cold$"):
        simulate(1.0)
    with pytest.raises(Exception, match="the reactor is cold"):
        jax.jit(simulate)(1.0).block_until_ready()


def test_a_derivative_is_an_error_only_on_the_way_to_a_cost():
    square = gd.blackbox(np.square)

    def program(loc, report):
        z = gd.sample("z", gd.Normal(loc, 1.0))
        report("square", square(z))
        gd.cost("cost", z)

    with pytest.raises(gd.EstimatorError, match=r"blackbox\(square\)"):
        jax.grad(gd.expectation(program))(0.0, gd.cost, key=KEY)
    assert jax.grad(gd.expectation(program, has_aux=True), has_aux=True)(0.0, gd.metric, key=KEY)[0] == 1


@pytest.mark.parametrize(
    ("returned", "result", "message"),
    [
        (np.zeros(3), None, r"float64\[3\] where float32\[\]"),
        (None, None, "returned None"),
        ("1", None, "returned '1'"),
        (0.5, int, "returned 0.5 where int32"),
        (2**40, int, "returned 1099511627776 where int32"),
        (1.0, (float, float), "structure"),
    ],
)
def test_a_wrong_result_is_named(returned, result, message):
    with pytest.raises(gd.ArgumentError, match=message):
        gd.blackbox(lambda x: returned, result)(1.0)


@pytest.mark.parametrize("args", [(3,), (np.sum, (3,)), (np.sum, ()), (np.sum, str)])
def test_bad_arguments(args):
    with pytest.raises(gd.ArgumentError, match="blackbox"):
        gd.blackbox(*args)
