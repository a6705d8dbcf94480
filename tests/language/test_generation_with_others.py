"""`gd.generate` beside the other statements, estimators and ways to run a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import KEY, list_equations, make_gradient_fn, sample_bernoulli, value_and_grad
from tests.language.decoders import (
    LENGTH,
    OTHER,
    PROMPT,
    STOP,
    TABLE,
    Trigram,
    compute_cost,
    compute_exact_cost,
    compute_exact_kl,
    compute_log_prob,
    list_answers,
)
from tests.language.test_generation import (
    assert_close,
    compute_exact,
    compute_exact_penalized,
    generate_answer,
    penalty_program,
    reward_program,
)
from tests.statistics import assert_unbiased


def assert_correct(program, expected, argument, **options):
    estimate = make_gradient_fn(program, argument, derive=jax.value_and_grad, **options)
    assert_unbiased(estimate, compute_exact(expected, argument), draws=50_000)


def test_in_a_branch_of_some_rows_of_a_masked_plate():
    def program(table):
        with gd.plate("rows", jnp.array([1.0, jnp.nan, -1.0]), mask=jnp.array([True, False, True])) as x:
            gd.cond(x > 0, lambda: penalty_program(table * jnp.sqrt(x)), lambda: None)

    assert_correct(program, lambda table: compute_exact_penalized(table) / 2, TABLE)


@pytest.mark.slow
def test_in_a_scan_each_turn_is_credited_with_the_later_turns():
    def program(table):
        def turn(prompt, _):
            y = gd.generate("y", Trigram(table), prompt, 2, stop=STOP)
            gd.kl_penalty("kl", y, Trigram(OTHER))
            return y.tokens, None

        gd.scan(turn, PROMPT, length=2, discount=0.5)

    def expected(table):
        second = (
            jnp.exp(compute_log_prob(table, PROMPT, answer))
            * compute_exact_kl(table, OTHER, (*answer, STOP)[:2], length=2)
            for answer in list_answers(length=2)
        )
        return compute_exact_kl(table, OTHER, length=2) + 0.5 * sum(second)

    assert_correct(program, expected, TABLE)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [gd.Score(), gd.Enumerate(), gd.Flip()], ids=["Score", "Enumerate", "Flip"])
def test_below_a_bernoulli_variable(estimator):
    def program(logit):
        penalty_program(TABLE * (1 + 2 * sample_bernoulli("z", logit, estimator)))

    def expected(logit):
        return jax.nn.sigmoid(logit) * compute_exact_penalized(3 * TABLE) + jax.nn.sigmoid(
            -logit
        ) * compute_exact_penalized(TABLE)

    assert_correct(program, expected, 0.3)


@pytest.mark.slow
def test_below_a_pathwise_site():
    def program(loc):
        penalty_program(TABLE * gd.sample("z", gd.Normal(loc, 0.3)))

    def expected(loc):
        points, weights = np.polynomial.hermite_e.hermegauss(20)
        return jax.vmap(lambda x: compute_exact_penalized(TABLE * (loc + 0.3 * x)))(points) @ weights / weights.sum()

    assert_correct(program, expected, 1.0)


def test_in_a_marginalize_block_it_is_summed_out():
    def program(table):
        with gd.marginalize("m"):
            reward_program(table)

    def expected(table):
        return -jnp.log(compute_exact_cost(table, cost=lambda answer: jnp.exp(-compute_cost(answer))))

    assert_close(value_and_grad(program, TABLE), compute_exact(expected, TABLE))


def test_standardized_divides_by_the_deviation_of_whole_answers():
    def program(table):
        y = reward_program(table, estimator=gd.Score(k=8, baseline=gd.Standardized()))
        return y.tokens, y.mask

    (_, aux), gradient = value_and_grad(program, TABLE, has_aux=True)
    tokens, mask = (np.asarray(x.array) for x in aux.output)
    costs = np.cos(tokens.sum(1))
    advantages = (costs - costs.mean()) / (costs.std(ddof=1) + 1e-4)

    def by_hand(table):
        return (
            sum(a * compute_log_prob(table, PROMPT, y[m]) for a, y, m in zip(advantages, tokens, mask, strict=True)) / 8
        )

    assert_close(gradient, compute_exact(by_hand, TABLE)[1])


@pytest.mark.slow
def test_best_of_two():
    def program(table):
        with gd.plate("tries", 4):
            gd.best_of("best", compute_cost(generate_answer(table, estimator=gd.Score(k=1)).tokens), "tries", 2)

    def expected(table):
        p = jnp.exp(jnp.stack([compute_log_prob(table, PROMPT, answer) for answer in list_answers()]))
        costs = jnp.stack([compute_cost(answer) for answer in list_answers()])
        return p @ jnp.minimum(costs[:, None], costs[None]) @ p

    assert_correct(program, expected, TABLE)


MOVED = TABLE + 0.3 * OTHER


def test_tokens_from_another_decoder_are_reweighed():
    def estimate(key):
        y = gd.run(generate_answer)(MOVED, key=key)

        def program(table):
            actual = generate_answer(table, drawn=gd.Drawn(y.tokens, y.log_probs))
            gd.cost("c", compute_cost(y.tokens))  # plain data, which shows no dependency path from the site
            gd.kl_penalty("kl", actual, Trigram(OTHER), weight=0.5)

        return jax.value_and_grad(gd.expectation(program))(TABLE, key=key)

    assert_unbiased(estimate, compute_exact(compute_exact_penalized, TABLE), draws=200_000)


def test_a_replay_is_unbiased_at_new_weights_and_does_not_decode():
    record, replay = gd.record(penalty_program), jax.value_and_grad(gd.replay(penalty_program))
    assert_unbiased(
        lambda key: replay(MOVED, record=record(TABLE, key=key)), compute_exact(compute_exact_penalized, MOVED)
    )
    recorded = jax.eval_shape(lambda: record(TABLE, key=KEY))
    assert recorded.values["y"].shape == recorded.log_probs["y"].shape == (4, LENGTH)
    replayed = jax.make_jaxpr(lambda record: replay(MOVED, record=record))(recorded)
    assert "while" not in {equation.primitive.name for equation in list_equations(replayed.jaxpr)}


def test_ppo_clips_each_active_token():
    program = functools.partial(reward_program, estimator=gd.PPO(k=16, clip=0.2, baseline=None))
    record = gd.record(program)(TABLE, key=KEY)
    gradient, aux = jax.jit(jax.grad(gd.replay(program, has_aux=True), has_aux=True))(MOVED, record=record)
    tokens = np.asarray(record.values["y"])
    active = np.cumsum(tokens == STOP, 1) - (tokens == STOP) == 0
    text, costs = np.column_stack([np.tile(PROMPT, (16, 1)), tokens]), np.cos((tokens * active).sum(1, keepdims=True))

    def ratios(table):
        return jnp.exp(jax.nn.log_softmax(table) - jax.nn.log_softmax(TABLE))[text[:, :-2], text[:, 1:-1], tokens]

    def by_hand(table):
        return (active * jnp.maximum(ratios(table) * costs, ratios(table).clip(0.8, 1.2) * costs)).sum() / 16

    assert_close(gradient, compute_exact(by_hand, MOVED)[1])
    (share,) = (value for name, value in aux.metrics.items() if "clipped" in name)
    assert 0 < share < 1
    assert_close(share, (np.abs(ratios(MOVED) - 1) > 0.2)[active].mean())


def test_trace_shows_one_site_with_a_time_axis():
    graph = gd.trace(penalty_program)(TABLE, key=KEY)
    site = graph["y"]
    assert list(graph) == ["y", "c", "kl"] and graph["c"].parents == graph["kl"].parents == (site,)
    assert site.requires_grad and [plate.size for plate in site.value.plates] == [4, LENGTH]
    active, gradients = np.asarray(site.when.array), np.asarray(site.grad["logits"].array)
    assert gradients.shape == (4, LENGTH, 3) and gradients[active].any() and not gradients[~active].any()


@pytest.mark.slow
def test_check_and_compare():
    result = gd.check(penalty_program, TABLE, key=KEY)
    assert result and result.reference == "enumeration"
    table = gd.compare(penalty_program, TABLE, estimators={"y": [gd.Score(k=2), gd.Score(k=8)]}, key=KEY, draws=500)
    variances = {row.estimator.k: row.variance for row in table if row.unbiased}
    assert variances[2] > 3 * variances[8]


@pytest.mark.slow
def test_under_strict_flags_and_in_64_bits(x64):
    decoder = gd.nn.GRUDecoder(5, 4, 2, dtype="float32", key=jax.random.key(1))
    reference = gd.nn.GRUDecoder(5, 4, dtype="float64", key=jax.random.key(2))

    def program(decoder):
        prompt, mask = jnp.array([1, 2, 3], "uint8"), jnp.array([1, 1, 0])
        y = gd.generate("y", decoder.given(jnp.ones(2)), prompt, 4, prompt_mask=mask, stop=0, temperature=0.5)
        gd.cost("c", y.entropy.sum())
        gd.kl_penalty("kl", y, reference, weight=0.1)

    def compute_weighted_cost(decoder, prefix):
        """The probability of the first three tokens, times the cost that they determine."""
        tokens = jnp.append(jnp.array([1, 2]), prefix)
        log_p, log_q = (
            jax.nn.log_softmax(model.extend(model.start(5), tokens, jnp.ones(5, bool))[0][1:].astype(float) / 0.5)
            for model in (decoder.given(jnp.ones(2)), reference)
        )
        step_costs = (jnp.exp(log_p) * (0.1 * (log_p - log_q) - log_p)).sum(1)
        is_active = jnp.append(1, jnp.cumprod(prefix != 0))
        # Tokens after the stop token are uniform, so that the gradient of its unused embedding is exactly zero.
        probability = jnp.where(is_active[:3], jnp.exp(log_p[jnp.arange(3), prefix]), 1 / 5).prod()
        return probability * (is_active * step_costs).sum()

    def compute_objective(decoder):
        prefixes = np.indices((5, 5, 5)).reshape(3, -1).T
        return jax.vmap(functools.partial(compute_weighted_cost, decoder))(prefixes).sum()

    def estimate(key):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            value, gradient = jax.value_and_grad(gd.expectation(program))(decoder, key=key)
        return 0.01 * value, gradient  # scaled, so that the power of the test is checked on the gradient

    value, gradient = jax.jit(jax.value_and_grad(compute_objective))(decoder)
    assert_unbiased(estimate, (0.01 * value, gradient), draws=20_000)
