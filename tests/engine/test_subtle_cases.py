"""Programs on which an engine can go wrong without a sound, each with its answer worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.engine.passes import analysis
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)
THETA = 0.3
P = 1 / (1 + np.exp(-THETA))
SLOPE = P * (1 - P)


def sample_bernoulli(name, logit, estimator=None):
    return gd.sample(name, gd.Bernoulli(logits=logit), estimator)


def assert_gradient(program, exact, theta=THETA, draws=20_000):
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(theta, key=key), exact, draws=draws)


def trace_gradient(program):
    return jax.eval_shape(lambda theta: jax.grad(gd.expectation(program))(theta, key=KEY), THETA)


# Credit


def test_a_site_that_gains_rows_through_the_carry_is_mixed():
    def program(theta):
        with gd.plate("rows", jnp.ones(3)) as x:
            pass

        def step(carry, _):
            gd.cost("c", gd.average(carry[0], "rows"))
            return (sample_bernoulli("z", theta + 0 * carry[1]) * x, x), None

        gd.scan(step, (0.0, 0.0), length=2)

    assert_gradient(program, SLOPE)


def test_a_delay_longer_than_the_exact_lags_keeps_its_dependencies():
    def program(thetas):
        def step(queue, theta):
            gd.cost("c", queue[-1])
            return [sample_bernoulli("z", theta), *queue[:-1]], None

        gd.scan(step, [0.0] * 11, thetas, discount=0.9)

    exact = np.array([0.9**11, 0.9**12] + [0] * 11) * SLOPE
    assert_gradient(program, exact, jnp.full(13, THETA))


def test_a_carry_that_remembers_every_sample_is_widened_and_keeps_its_dependencies(monkeypatch):
    steps, widened, endless = analysis.EXACT_LAGS + 4, [], analysis._extend_lags
    monkeypatch.setattr(analysis, "_extend_lags", lambda *args: widened.append(args) or endless(*args))

    def program(thetas):
        def step(total, theta):
            return total + sample_bernoulli("z", theta), None

        gd.cost("c", gd.scan(step, 0.0, thetas)[0])

    assert_gradient(program, np.full(steps, SLOPE), jnp.full(steps, THETA), draws=60_000)
    assert widened


def test_a_sample_cannot_be_carried_from_a_masked_step_to_an_active_one():
    def program(theta):
        def step(previous, mask):
            with gd.plate("rows", 2, mask=mask):
                gd.cost("c", previous)
                return sample_bernoulli("z", theta), None

        gd.scan(step, 0.0, jnp.eye(2, dtype=bool))

    with pytest.raises(gd.PlateError, match="rows"):
        trace_gradient(program)


# Baselines


class Perfect(gd.Score):
    """Reports how far the downstream cost is from `expected`."""

    def __init__(self, expected):
        super().__init__(k=2)
        self.expected = expected

    def fit(self, distribution, draws, costs):
        return jnp.abs(costs.value - self.expected)


def test_baselines_see_costs_in_their_own_units():
    def program():
        e = gd.sample("e", gd.Bernoulli(probs=0.25), gd.Enumerate())
        with gd.plate("rows", jnp.array([1.0, 2.0, jnp.nan]), total=10, mask=jnp.arange(3) < 2) as x:
            z = sample_bernoulli("row", e, Perfect(x * (1 + e) + 3 * 0.5))
            gd.cost("own", x * (1 + e) + 0 * z)
            gd.cost("later", gd.sample("f", gd.Bernoulli(probs=0.5 + 0 * z), gd.Enumerate()), weight=3.0)

        def outer(carry, outer_to_go):
            def inner(carry, inner_to_go):
                carry += 0 * sample_bernoulli("step", 0.0, Perfect(inner_to_go[0] + outer_to_go / inner_to_go[1]))
                gd.cost("each", 1 + carry)
                return carry, None

            return gd.scan(inner, carry, jnp.array([[1.5, 1], [1, 0.5]]), discount=0.5)

        # From the first outer step, the second one is worth 0.8 · 1.5, and the cost after the scans is worth 2.
        last, _ = gd.scan(outer, 0.0, jnp.array([0.8 * 1.5 + 2, 2 / 0.8]), discount=0.8)
        gd.cost("after", 2 + last)

    fits = gd.expectation(program, has_aux=True)(key=KEY)[1].fits
    assert fits == pytest.approx({"row": 0, "step": 0}, abs=1e-5)


def test_iwae_gives_the_gradient_of_vimco_draw_for_draw():
    offsets = np.array([0.5, np.nan, -1.0, 2.0])
    active = ~np.isnan(offsets)

    def program(theta):
        with gd.plate("data", 1, total=7), gd.plate("particles", offsets, mask=active) as offset:
            z = sample_bernoulli("z", theta, gd.Score(k=1))
            gd.iwae("bound", offset + 2 * z, "particles")
        return z

    gradient, aux = jax.jit(jax.grad(gd.expectation(program, has_aux=True), has_aux=True))(THETA, key=KEY)
    z = np.asarray(aux.output.array)[0, active]
    logs = offsets[active] + 2 * z
    without = [np.where(np.arange(3) == k, np.delete(logs, k).mean(), logs) for k in range(3)]
    advantages = np.log(np.exp(without).mean(1)) - np.log(np.exp(logs).mean())
    assert gradient == pytest.approx(7 * advantages @ (z - P), rel=1e-4)


# Dead outcomes and steps


@pytest.mark.parametrize("baseline", [None, "auto"])
def test_a_site_below_an_impossible_outcome_may_have_nan_logits(baseline):
    def program(theta):
        e = gd.sample("e", gd.Categorical(logits=jnp.array([0, -jnp.inf])), gd.Enumerate())
        gd.cost("c", sample_bernoulli("z", theta * jnp.array([1, jnp.nan])[e], gd.Score(baseline=baseline)))

    assert_gradient(program, SLOPE)


def test_a_zero_weight_hides_an_infinite_derivative_of_a_finite_cost():
    def program(theta):
        gd.cost("off", jnp.sqrt(theta - theta), weight=0.0)
        with gd.plate("rows", jnp.array([[3.0, 4.0], [0.0, 0.0]])) as x:
            gd.cost("padded", jnp.linalg.norm(theta * x), weight=x.any().astype(float))

    assert jax.grad(gd.expectation(program))(THETA, key=KEY) == pytest.approx(2.5)


# Jumps

JUMPS = {
    "branch that ignores its operand": lambda z: jax.lax.cond(z > 0, lambda z: 1.0, lambda z: 0.0, z),
    "loop with a smooth carry too": lambda z: jax.lax.scan(
        lambda c, _: ((c[0] / 2, c[1] / 2), None), (z, (z > 0) * 1.0), length=2
    )[0][1],
    "loop with a custom derivative": lambda z: gd.scan(
        lambda count, x: (count + (jax.nn.relu(z + x) > 1), None), 0.0, jnp.arange(2.0)
    )[0],
    "checkpoint with a softmax": jax.checkpoint(lambda z: jax.nn.softmax(jnp.stack([z, 0.0])).argmax() * 1.0),
}


@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_a_discontinuity_is_found_in_and_around_compound_operations(jump):
    with pytest.raises(gd.EstimatorError, match="through a discontinuous operation"):
        trace_gradient(lambda theta: gd.cost("c", jump(gd.sample("z", gd.Normal(theta, 1.0), gd.Pathwise()))))


def test_a_discontinuity_in_an_unused_output_is_harmless():
    def program(theta):
        z = gd.sample("z", gd.Normal(theta, 1.0))
        gd.cost("c", jax.checkpoint(lambda a, b: (2 * a, 2 * b))(theta, (z > 0) * 1.0)[0])

    assert jax.grad(gd.expectation(program))(THETA, key=KEY) == 2


def test_the_search_for_discontinuities_ends_when_carries_are_swapped():
    def program(theta):
        z = gd.sample("z", gd.Normal(theta, 1.0))

        def step(carry, _):
            a, b, late = carry
            doubled, _ = jax.checkpoint(lambda a, x, y: (2 * a, x + y))(a, (z > 0) * 1.0, late)
            gd.cost("c", a + b + z)
            return (b, doubled, z), None

        gd.scan(step, (0.0, 0.0, 0.0), length=3)

    assert jax.grad(gd.expectation(program))(THETA, key=KEY) == 3


# Nested expectations


def test_an_inner_gradient_is_differentiated_through_its_baseline():
    inner = gd.expectation(lambda theta: gd.cost("c", theta * sample_bernoulli("z", theta, gd.Score(k=2))))
    curvature = 2 * SLOPE + THETA * SLOPE * (1 - 2 * P)
    assert_gradient(lambda theta: gd.cost("c", jax.grad(inner)(theta)), curvature)


def test_an_inner_critic_is_differentiated_through_its_target():
    @gd.expectation
    def inner(critic, theta):
        gd.cost("c", theta * sample_bernoulli("z", 0.0, gd.Score(k=1, baseline=gd.Learned(critic))))

    # The critic's gradient is 2 (critic − θz).
    assert_gradient(lambda theta: gd.cost("c", jax.grad(inner)(0.0, theta)), -1.0)


# Keys and precision


def test_draws_ignore_the_order_in_which_other_sites_open_plates():
    def program(other):
        if other:
            gd.cost("other cost", sample_bernoulli("other", 0.0))
        with gd.plate("rows", jnp.array([1.0, 10.0])) as x:
            gd.cost("c", x * gd.sample("z", gd.Normal(0.0, 1.0), gd.Score()))

    loss = gd.expectation(program, has_aux=True)
    np.testing.assert_allclose(loss(True, key=KEY)[1].costs["c"], loss(False, key=KEY)[1].costs["c"], rtol=1e-5)


def test_python_floats_keep_double_precision(x64):
    def program(theta):
        gd.cost("plain", theta)
        with gd.plate("rows", jnp.ones(4), mask=jnp.arange(4) < 3) as x:
            gd.cost("masked", theta * x)
            gd.cost("mean", gd.average(theta, "rows"))
            gd.iwae("bound", -theta, "rows")
        gd.scan(lambda carry, _: (carry, gd.cost("discounted", theta)), 0.0, length=2, discount=0.9)

    costs = gd.expectation(program, has_aux=True)(0.1, key=KEY)[1].costs
    exact = {"plain": 0.1, "masked": 0.1, "mean": 0.1, "bound": 0.1, "discounted": 0.19}
    assert {name: float(cost) for name, cost in costs.items()} == pytest.approx(exact, rel=1e-13)


def test_a_cost_after_a_scan_in_which_an_external_sample_depends_on_an_enumerated_one():
    def program(theta):
        def step(carry, x):
            a = gd.sample("a", gd.Bernoulli(logits=theta + x), gd.Enumerate())
            gd.cost("c", gd.sample("z", gd.Bernoulli(logits=theta + a), drawn=gd.Drawn(1.0, -0.7)))
            return carry, None

        gd.scan(step, None, jnp.arange(3.0))
        gd.cost("end", 1.0)

    with pytest.raises(gd.EstimatorError, match=r"'end' lies outside the scan .* Use Score at 'a'"):
        trace_gradient(program)
