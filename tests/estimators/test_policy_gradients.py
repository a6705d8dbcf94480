"""PPO and its baselines, against RLax on the same arrays and against exact values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY
from tests.optional import rlax
from tests.statistics import assert_unbiased

RNG = np.random.default_rng(0)
ROWS, STEPS = 3, 7
LOGITS, VALUES, COSTS, REMAINING = RNG.normal(size=(4, ROWS, STEPS)).astype(np.float32)
ENDS = RNG.random((ROWS, STEPS)) < 0.3


def tabular_program(weights, estimator, discount=1.0, ends=True):
    """A policy and a critic with a weight for each row and step."""
    with gd.plate("rows", (*weights, COSTS, REMAINING, ENDS)) as row:

        def step(_, x):
            logit, value, cost, remaining, done = x
            action = gd.sample("action", gd.Bernoulli(logits=logit), estimator(value))
            gd.cost("c", cost + action)
            if ends:
                gd.end_episode(done, remaining=remaining)
            return None, None

        gd.scan(step, None, row, discount=discount)


def compute_rlax_advantages(actions, lam, discount, ends=True):
    costs = COSTS + actions + discount * REMAINING * ENDS * ends
    discounts, values = discount * (1.0 - ENDS * ends), np.pad(VALUES, [(0, 0), (0, 1)])
    return jax.vmap(rlax.truncated_generalized_advantage_estimation, (0, 0, None, 0))(costs, discounts, lam, values)


@pytest.mark.parametrize("normalize", [False, True])
def test_ppo_with_gae_is_rlaxs(normalize):
    def program(weights):
        tabular_program(
            weights, lambda v: gd.PPO(1, clip=0.1, baseline=gd.GAE(v, 0.8, discount=0.9), normalize=normalize)
        )

    def theirs(weights, record):
        actions = record.values["action"]
        advantages = compute_rlax_advantages(actions, 0.8, 0.9)
        fit = jnp.mean((weights[1] - (advantages + VALUES)) ** 2)
        scaled = (advantages - advantages.mean()) / advantages.std() if normalize else advantages
        new, old = (jax.nn.log_sigmoid((2 * actions - 1) * logits) for logits in (weights[0], LOGITS))
        ratios = jnp.exp(new - old).ravel()
        policy = STEPS * rlax.clipped_surrogate_pg_loss(ratios, -scaled.ravel(), 0.1)
        return policy + fit, (advantages, jnp.mean(jnp.abs(ratios - 1) > 0.1))

    @jax.jit
    def both(moved):
        record = gd.record(program)((LOGITS, VALUES), key=KEY)
        actual, aux = jax.grad(gd.replay(program, has_aux=True), has_aux=True)(moved, record=record)
        result = record.advantages["action"], aux.metrics["action/clipped"]
        return (actual, result), jax.grad(theirs, has_aux=True)(moved, record)

    actual, expected = both((LOGITS + 0.4 * COSTS, VALUES + 0.5))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), actual, expected)
    assert 0.2 < expected[1][1] < 0.8


@pytest.mark.parametrize(("lam", "ends"), [(0.7, False), (0.7, True), (1.0, True)])
def test_a_discounted_scan_also_weighs_each_step_from_the_start_of_its_episode(lam, ends):
    def program(weights):
        tabular_program(weights, lambda value: gd.Score(1, baseline=gd.GAE(value, lam, weight=0)), 0.9, ends)

    @jax.jit
    def run(weights):
        actions = gd.record(program)(weights, key=KEY).values["action"]
        return (
            actions,
            compute_rlax_advantages(actions, lam, 0.9, ends),
            *jax.value_and_grad(gd.expectation(program))(weights, key=KEY),
        )

    actions, advantages, value, (gradient, _) = run((LOGITS, VALUES))
    ages = np.array(
        [[*itertools.accumulate(row[:-1], lambda age, done: (age + 1) * (not done), initial=0)] for row in ENDS & ends]
    )
    assert_allclose(value, (0.9**ages * (COSTS + actions)).sum() / ROWS, rtol=1e-5)
    assert_allclose(gradient, 0.9**ages * advantages * (actions - 1 / (1 + np.exp(-LOGITS))) / ROWS, atol=1e-5)


def survival_program(logit, estimator):
    """Each step earns 1, and no reward depends on an action in the trace. The last step's episode has 2 to come."""

    def step(_, t):
        falls = gd.sample("falls", gd.Bernoulli(logits=logit), estimator) > 0
        gd.cost("c", -1.0)
        gd.end_episode(falls | (t == 2), remaining=jnp.where(falls, 0, -2.0))
        return None, None

    gd.scan(step, None, jnp.arange(3))


@pytest.mark.parametrize("estimator", [gd.Score(k=2), gd.Score(1, baseline=gd.Learned(-2.0, 0)), gd.PPO(2)])
def test_an_episodes_length_is_credited_to_the_samples_that_decide_it(estimator):
    def to_go(logit):  # from each step, to the end of its episode
        stay, values = jax.nn.sigmoid(-logit), [-2.0]
        for _ in range(3):
            values.append(-1 + stay * values[-1])
        return values

    gradient = jax.grad(lambda x: jax.nn.sigmoid(-x))(0.3)
    exact = sum(gradient * following for following in to_go(0.3)[:3])
    estimate = jax.value_and_grad(gd.expectation(lambda logit: survival_program(logit, estimator)))
    assert_unbiased(lambda key: [0.1 * (result := estimate(0.3, key=key))[0], result[1]], [-0.3, exact], draws=40_000)


def chain_program(logit, estimator):
    def step(count, _):
        count += gd.sample("z", gd.Bernoulli(logits=logit), estimator(count))
        gd.cost("c", count**2)
        return count, None

    gd.scan(step, jnp.zeros(()), None, length=3)


def test_on_fresh_samples_ppo_is_score_and_gae_at_one_is_learned():
    def gradient(estimator):
        return jax.grad(gd.expectation(lambda logit: chain_program(logit, estimator)))(0.3, key=KEY)

    learned, *others = jax.jit(
        lambda: [
            gradient(lambda count: gd.Score(2, baseline=gd.Learned(count))),
            gradient(lambda count: gd.PPO(2, baseline=gd.Learned(count))),
            gradient(lambda count: gd.Score(2, baseline=gd.GAE(count, lam=jnp.ones(())))),
        ]
    )()
    assert_allclose(others, [learned] * 2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "unbiased"),
    [
        (lambda count: gd.Score(1, baseline=gd.GAE(count, lam=1)), True),
        (lambda count: gd.Score(1, baseline=gd.GAE(count, lam=0.5)), False),
        (lambda count: gd.Score(4, baseline=gd.Standardized()), False),
        (lambda count: gd.PPO(4, normalize=True), False),
    ],
)
def test_check_calls_the_biased_ones_biased(estimator, unbiased):
    assert estimator(0.0).unbiased == unbiased
    assert gd.check(lambda logit: chain_program(logit, estimator), 0.3, key=KEY, draws=4000).unbiased == unbiased


def grouped_program(logits, costs, estimator, mask=None):
    """Logged answers, all of them 1, in groups."""
    with gd.plate("prompts", (logits, costs)) as group, gd.plate("answers", group, mask=mask) as (logit, cost):
        gd.sample("z", gd.Bernoulli(logits=logit), estimator, drawn=gd.Drawn(1.0))
        gd.cost("c", cost)


def compute_advantages(costs, estimator, mask=None):
    costs = np.array(costs, np.float32)
    gradient = jax.jit(jax.grad(gd.expectation(lambda x: grouped_program(x, costs, estimator, mask))))(
        0 * costs, key=KEY
    )
    return np.asarray(gradient) * 2 * len(costs) * (costs.shape[1] if mask is None else mask.sum())


def test_standardized_divides_by_the_groups_deviation_and_is_exactly_zero_for_equal_costs():
    costs = np.array([[1000.1] * 7, [3, 1, 4, 1, 5, 9, 2]])
    equal, varied = compute_advantages(costs, gd.Score(baseline=gd.Standardized(over="answers")))
    assert not equal.any()
    assert_allclose(varied, (costs[1] - costs[1].mean()) / (costs[1].std(ddof=1) + 1e-4), rtol=1e-5)


def test_masked_rows_are_no_members_of_a_group():
    mask = np.array([True, False, True, True])
    result = compute_advantages([[1, 50, 2, 6]], gd.Score(baseline=gd.LeaveOneOut(over="answers")), mask)
    assert_allclose(result, [[1 - 4, 0, 2 - 3.5, 6 - 1.5]], rtol=1e-5)
    result = compute_advantages([[1, 50, 2, 6]], gd.PPO(baseline=gd.Standardized(over="answers")), mask)
    assert_allclose(result, np.array([[-2, 0, -1, 3]]) / np.sqrt(7), rtol=1e-4)


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [(gd.LeaveOneOut("rows"), [1 - 4, 2 - 3.5, 6 - 1.5]), (gd.Standardized("rows"), np.array([-2, -1, 3]) / 7**0.5)],
)
def test_rows_that_skip_the_sites_branch_are_no_members_of_its_group(baseline, expected):
    costs = np.array([1.0, 50.0, 2.0, 6.0])

    def program(logit):
        with gd.plate("rows", costs) as cost:
            draw = lambda: gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(1, baseline=baseline))  # noqa: E731
            gd.cost("c", cost + 0 * gd.cond(cost < 10, draw, lambda: jnp.zeros(())))

    advantages = jax.jit(gd.record(program))(0.0, key=KEY).advantages["z"]
    assert_allclose(advantages.ravel()[costs < 10], expected, rtol=1e-4)


def test_one_cost_alone_has_its_score_gradient_under_ppo():
    def program(logit):
        z = gd.sample("z", gd.Bernoulli(logits=logit), gd.PPO(2))
        gd.cost("a", 3 * z)
        gd.cost("b", z)

    alone = jax.grad(lambda logit, key: gd.expectation(program, has_aux=True)(logit, key=key)[1].costs["a"])
    assert_unbiased(lambda key: alone(0.0, key), 3 / 4)


def test_the_baseline_from_other_rows_leaves_out_costs_that_mix_them():
    def program(logit):
        with gd.plate("rows", 2):
            z = gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(1, baseline=gd.LeaveOneOut(over="rows")))
            gd.cost("own", z)
        gd.cost("shared", gd.gather(z, "rows").prod())

    exact = jax.grad(lambda x: jax.nn.sigmoid(x) + jax.nn.sigmoid(x) ** 2)(0.3)
    assert_unbiased(lambda key: jax.grad(gd.expectation(program))(0.3, key=key), exact, draws=20_000)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (
            lambda x: grouped_program(x[None, None], x[None, None], gd.Score(baseline=gd.LeaveOneOut("answer"))),
            "'answers'",
        ),
        (
            lambda x: grouped_program(x[None, None], x[None, None], gd.Score(baseline=gd.LeaveOneOut("answers"))),
            "two rows",
        ),
        (lambda x: grouped_program(x[None, None], x[None, None], gd.Score(baseline=gd.GAE(x))), "GAE needs the steps"),
        (lambda x: chain_program(x, lambda _: gd.Score(1, baseline=gd.Standardized())), "Standardized needs a group"),
        (lambda x: survival_program(x, gd.Flip()), "Flip, which cannot take account of gd.end_episode"),
        (lambda x: survival_program(x, gd.Enumerate()), "Enumerate, which cannot take account of gd.end_episode"),
        (lambda x: gd.end_episode(x > 0), "outside any gd.scan"),
        (lambda x: gd.scan(lambda *_: (gd.end_episode(True), gd.end_episode(True)), None, None, length=2), "twice"),
        (lambda x: gd.end_episode(x), "must be a boolean"),
        (lambda x: gd.PPO(clip=(0.1, 0.2, 0.3)), r"one number or \(low, high\)"),
        (lambda x: gd.GAE(x, lam=1.5), "from 0 to 1"),
    ],
)
def test_misuse_is_rejected(program, message):
    with pytest.raises(gd.GradiceError, match=message):
        jax.eval_shape(gd.expectation(program), 0.3, key=KEY)


def test_ppo_is_first_order():
    loss = gd.expectation(lambda logit: chain_program(logit, lambda _: gd.PPO()))
    with pytest.raises(gd.EstimatorError, match="PPO, which is right only up to derivatives of order 1"):
        jax.eval_shape(jax.hessian(loss), 0.3, key=KEY)
