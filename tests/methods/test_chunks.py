"""`gd.perturb` with `chunk=` and `shaping=`, and on several devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import rankdata

import gradice as gd
from gradice.core.random.normal_rows import sample_normal_row
from gradice.methods.evolution.sharding import shard_populations
from gradice.programs.survey import summarize_sites
from tests.helpers import trace_loss
from tests.unroll.populations import KEY, assert_same, estimate, sample_normal


def on_devices(count):
    return shard_populations(jax.sharding.Mesh(np.array(jax.devices()[:count]), "rows"))


def network(params, xs, k=10, **options):
    w = gd.perturb("w", params, params["sigma"], k, wrt=("first", "second"), **options)
    with gd.plate("data", xs) as x:
        y = jnp.tanh(x @ w["first"]) @ w["second"]
        gd.cost("c", w["gain"] * jnp.sin(y).sum())
        gd.metric("y", y[0])
        return y


SEED = jax.random.key_data(KEY)
PARAMS, XS = (
    {"first": sample_normal(3, 5), "second": sample_normal(5, 2), "gain": 1.5, "sigma": 0.3},
    sample_normal(4, 3),
)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_of_noise_is_that_of_jax(dtype, x64):
    rows = jax.jit(jax.vmap(lambda row: sample_normal_row(SEED, (3, 50), row, dtype)))(np.arange(3))
    np.testing.assert_allclose(rows, jax.random.normal(KEY, (3, 50), dtype), rtol=8 * np.finfo(dtype).eps)


def test_rows_of_noise_do_not_repeat_after_2_to_the_32_entries():
    rows = jax.jit(jax.vmap(lambda row: sample_normal_row(SEED, (2**16 + 1, 2**16), row, np.float32)))(
        np.array([0, 2**16])
    )
    assert abs(np.corrcoef(rows)[0, 1]) < 0.02


def test_chunks_give_the_estimate_of_antithetic_draw_for_draw():
    assert_same(estimate(functools.partial(network, chunk=4), PARAMS, XS), estimate(network, PARAMS, XS))


def test_devices_give_the_estimate_of_one_device():
    """Ten members do not divide among three devices."""
    expected = estimate(functools.partial(network, rank=1), PARAMS, XS)
    with on_devices(3):
        assert_same(estimate(functools.partial(network, rank=1, chunk=2), PARAMS, XS), expected)


def test_chunks_keep_second_derivatives():
    def program(w, **options):
        gd.cost("c", jnp.sin(gd.perturb("w", w, 0.3, 6, **options)).prod())

    hessian = jax.jit(jax.hessian(gd.expectation(program)), static_argnames="chunk")
    assert_same(hessian(sample_normal(2), key=KEY, chunk=3), hessian(sample_normal(2), key=KEY))


def rollout(params, **options):
    """Members stop at different steps, so that chunks differ in which batch elements are active."""
    w = gd.perturb("w", params, 1.0, 6, wrt="w", **options)

    def step(x):
        gd.cost("time", w["price"])
        gd.metric("price", 2 * w["price"])
        return x + jnp.abs(w["w"][0]) + gd.sample("push", gd.Bernoulli(logits=w["price"]), gd.Score(k=2))

    gd.cost("end", gd.while_loop(lambda x: x < 3, step, 0.0, max_steps=5, truncate=True))


def impossible_outcomes(params, **options):
    w = gd.perturb("w", params, 1.0, 6, wrt="w", **options)
    logits = jnp.where(jnp.append(w["w"], 1) > 0, w["price"] * jnp.arange(3.0), -jnp.inf)
    z = gd.sample("z", gd.Categorical(logits=logits), gd.Enumerate())
    gd.cost("root", jnp.sqrt(w["price"] + z))
    gd.cost("some", jnp.log(w["price"] * w["w"][1]), weight=w["w"][1] > 0)


def in_a_branch(params, **options):
    gd.cond(params["price"] > 0, lambda: impossible_outcomes(params, **options), lambda: None)


def flips_and_a_second_population(params, **options):
    w = gd.perturb("w", params["w"], 1.0, 4, **options)
    z = gd.sample("z", gd.Bernoulli(logits=w.sum() + params["price"]), gd.Flip())
    gd.cost("c", jnp.sin(z + w[0] * gd.perturb("v", params["price"], 1.0, 4, **options)))


@pytest.mark.slow
@pytest.mark.parametrize("program", [rollout, in_a_branch, flips_and_a_second_population])
def test_chunks_work_with_the_rest_of_the_language(program):
    params = {"w": sample_normal(2), "price": 0.7}
    expected = estimate(program, params)
    assert_same(estimate(functools.partial(program, chunk=2), params), expected)


def test_a_black_box_sees_each_member_once_and_one_chunk_at_a_time():
    seen = []
    judge = gd.blackbox(lambda y: seen.append(np.abs(y).sum(-1)) or seen[-1], batched=True)

    def program(params):
        w = gd.perturb("w", params, 0.3, 10, wrt="first", rank=1, chunk=4)
        gd.cost("c", w["gain"] * judge(XS[0] @ w["first"]))

    gain_gradient = float(estimate(program, PARAMS)[-1]["gain"])
    assert sorted(map(len, seen)) == [2, 4, 4]
    np.testing.assert_allclose(gain_gradient, np.concatenate(seen).mean(), rtol=1e-5)


def classifier(weights, xs, **options):
    first, second = gd.perturb("w", weights, **options)
    with gd.plate("data", xs) as x:
        gd.cost("error", (jnp.tanh(x @ first) @ second).argmax() != 0)


def compiled_classifier(**options):
    weights, xs = [jax.ShapeDtypeStruct((300, 300), jnp.float32)] * 2, jax.ShapeDtypeStruct((4, 300), jnp.float32)
    loss = gd.expectation(functools.partial(classifier, **options))
    return jax.jit(jax.value_and_grad(loss)).lower(weights, xs, key=KEY).compile()


def test_memory_does_not_grow_with_the_population():
    small, large = (compiled_classifier(k=k, rank=1, chunk=16).memory_analysis() for k in (64, 4096))
    assert large.temp_size_in_bytes < 1.2 * small.temp_size_in_bytes


def test_only_costs_cross_between_devices():
    with on_devices(4):
        text = compiled_classifier(k=16, rank=1).as_text()
    crossing = re.findall(r"= \(?\w+\[([\d,]*)\]\S* (?:all-\S+|collective-\S+|reduce-scatter)\(", text)
    assert [np.prod(list(map(int, shape.split(",")))) for shape in crossing] == [16 * 4]


def test_shaping_follows_the_ranks_and_reports_the_true_cost():
    def program(w, scale):
        drawn = gd.perturb("w", w, 0.5, 12, shaping="rank")
        gd.cost("c", scale * jnp.round(drawn.sum()) ** 3)
        return drawn

    w, both = sample_normal(3), jax.jit(jax.value_and_grad(gd.expectation(program, has_aux=True), has_aux=True))
    (loss, aux), gradient = both(w, 1.0, key=KEY)
    members = np.asarray(aux.output.array)
    costs = np.round(members.sum(1)) ** 3
    assert 2 < len(set(costs.tolist())) < 12
    utilities = (rankdata(costs) - 1) / 11 - 0.5
    np.testing.assert_allclose(gradient, utilities @ (members - w) / (12 * 0.5**2), atol=1e-5)
    np.testing.assert_allclose(loss, costs.mean(), rtol=1e-5)
    np.testing.assert_allclose(both(w, 1e9, key=KEY)[1], gradient, atol=1e-5)
    np.testing.assert_array_equal(both(w, 0.0, key=KEY)[1], 0)
    assert not summarize_sites(program, (w, 1.0), {})["w"].estimator.unbiased


def shared_print(w, chunk=2):
    drawn = gd.perturb("w", w, chunk=chunk)
    gd.scan(lambda x, t: (gd.cost("c", x), jax.debug.print("{}", t)) and (x * drawn, None), 1.0, jnp.arange(2))


def shared_site(w):
    gd.cond(gd.perturb("w", w, chunk=2) > 0, lambda: gd.cost("c", gd.perturb("v", w)), lambda: None)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda w: gd.perturb("w", w, rank=0), "rank of gd.perturb.*at least 1"),
        (lambda w: gd.perturb("w", w, chunk=2.5), "chunk of gd.perturb.*whole number"),
        (lambda w: gd.perturb("w", w, shaping=True), '"rank" or None'),
        (lambda w: gd.perturb("w", w, k=3, chunk=2), "even"),
        (lambda w: gd.perturb("w", [XS], [np.ones(3)], rank=1), "one number"),
        (shared_print, "once for each chunk"),
        (shared_site, "before the branch"),
    ],
)
def test_invalid_options_are_rejected(program, message):
    with pytest.raises(gd.GradiceError, match=message):
        gd.expectation(program)(1.0, key=KEY)


def test_members_that_cannot_run_apart_are_not_sharded():
    with on_devices(2):
        assert "shard_map" not in str(trace_loss(shared_print, 1.0, derive=lambda loss: lambda w: loss(w, None)))
        assert "shard_map" in str(trace_loss(network, PARAMS, XS))


@pytest.mark.parametrize("options", [{}, {"rank": 1, "chunk": 2, "shaping": "rank"}], ids=str)
def test_a_population_cannot_be_recorded(options):
    with pytest.raises(gd.EstimatorError, match=r"Site 'w'.*cannot be replayed"):
        gd.record(functools.partial(network, **options))(PARAMS, XS, key=KEY)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_all_options_under_strict_promotion_and_in_64_bits(dtype, x64):
    def program(w, sigma):
        table, stack, bias = gd.perturb("w", w, sigma, 6, rank=2, chunk=4, shaping="rank")
        h = jax.lax.scan(lambda h, layer: (h @ layer + bias, None), table[jnp.arange(2)].sum(0), stack)[0]
        gd.cost("c", (table @ h).sum())

    w = [jnp.ones(shape, dtype) for shape in [(5, 3), (2, 3, 3), (3,)]]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        grads = jax.eval_shape(jax.grad(gd.expectation(program)), w, [0.1, 1, np.ones(3, np.float32)], key=KEY)
    assert [(g.shape, g.dtype) for g in grads] == [(x.shape, x.dtype) for x in w]
