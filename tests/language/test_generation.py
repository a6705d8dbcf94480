import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import gradice as gd
from benchmarks import gpt
from gradice.distributions import sequences
from tests.helpers import KEY, list_equations, make_gradient_fn, sigmoid_derivative, trace_loss, value_and_grad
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
)
from tests.statistics import assert_unbiased


def generate_answer(table, prompt=PROMPT, estimator=None, **options):
    return gd.generate("y", Trigram(table), prompt, LENGTH, estimator, **{"stop": STOP, **options})


def reward_program(table, **options):
    y = generate_answer(table, **options)
    gd.cost("c", compute_cost(y.tokens))
    return y


def penalty_program(table, other=OTHER):
    gd.kl_penalty("kl", reward_program(table), Trigram(other), weight=0.5)


def compute_exact_penalized(table):
    return compute_exact_cost(table) + 0.5 * compute_exact_kl(table, OTHER)


def compute_exact(function, *args):
    return jax.jit(jax.value_and_grad(function))(*args)


def assert_close(result, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-6), result, expected)


def get_failed_checks(program, *args, **options):
    """The loss, and the messages of the runtime checks that failed."""
    loss, aux = gd.expectation(program, has_aux=True, **options)(*args, key=KEY)
    return float(loss), [message for message, flag in aux.faults.items() if flag]


# Gradients


@pytest.fixture(scope="module")
def truth():
    return compute_exact(compute_exact_penalized, TABLE)


def test_enumeration_gives_the_exact_cost_and_divergence(truth):
    assert_close(value_and_grad(penalty_program, TABLE, estimators={"y": gd.Enumerate()}), truth)


@pytest.mark.parametrize("estimator", [gd.Score(k=4), gd.PPO(k=4)], ids=["Score", "PPO"])
def test_the_gradient_is_unbiased(estimator, truth):
    estimate = make_gradient_fn(penalty_program, TABLE, derive=jax.value_and_grad, estimators={"y": estimator})
    assert_unbiased(estimate, truth, draws=50_000)


def test_the_gradient_equals_the_handwritten_one_on_the_same_tokens():
    arguments, _, actual = gpt.make_contenders(3, 4, 2 * 2)
    gpt.check(arguments, jax.jit(actual))


def test_a_divergence_is_credited_to_the_earlier_tokens_only():
    def program(table):
        y = generate_answer(table, estimator=gd.Score(k=1), stop=None)
        gd.kl_penalty("kl", y, Trigram(OTHER))
        return y.tokens

    (_, aux), gradient = value_and_grad(program, TABLE, has_aux=True)
    text = np.concatenate([PROMPT, aux.output.array])

    def by_hand(table):
        p, q = (jax.nn.log_softmax(x[text[:-2], text[1:-1]]) for x in (table, OTHER))
        terms, scores = (jnp.exp(p) * (p - q)).sum(1), p[np.arange(LENGTH), text[2:]]
        return terms.sum() + (jax.lax.stop_gradient(terms) * (jnp.cumsum(scores) - scores)).sum()

    assert_close(gradient, compute_exact(by_hand, TABLE)[1])


def test_the_divergence_of_one_bernoulli_variable_and_no_gradient_for_the_reference():
    def program(logits):
        bernoulli, fair = (Trigram(jnp.zeros((2, 2, 2)).at[..., 1].set(logit)) for logit in logits)
        gd.kl_penalty("kl", gd.generate("y", bernoulli, [0], 1), fair)

    assert_allclose(value_and_grad(program, jnp.array([0.3, 0.0]))[1], [0.3 * sigmoid_derivative(0.3), 0], atol=1e-6)


def test_a_learned_temperature_is_differentiated_on_both_sides_of_the_divergence():
    def program(temperature):
        gd.kl_penalty("kl", generate_answer(TABLE, estimator=gd.Enumerate(), temperature=temperature), Trigram(OTHER))

    assert_close(value_and_grad(program, 0.8), compute_exact(lambda t: compute_exact_kl(TABLE / t, OTHER / t), 0.8))


@pytest.mark.slow
def test_the_hessian_by_the_temperature_is_unbiased_with_several_stops():
    def program(temperature):
        y = generate_answer(TABLE.at[0, 0, 1].set(-jnp.inf), stop=(0, 2), temperature=temperature)
        gd.cost("length", y.mask.sum())

    def expected(temperature):
        return compute_exact_cost(TABLE / temperature, cost=len, stop=(0, 2))

    def derive(loss):
        return jax.value_and_grad(jax.grad(loss))

    assert_unbiased(make_gradient_fn(program, 0.7, derive=derive), jax.jit(derive(expected))(0.7))


def test_a_few_positions_at_a_time_give_the_same_and_hold_few_logits(monkeypatch):
    decoder, reference = (gd.nn.GRUDecoder(37, 4, key=jax.random.key(seed)) for seed in (1, 2))

    def program(decoder):
        y = gd.generate("y", decoder, [1, 2, 3], 5, gd.Score(k=3), stop=range(8))
        gd.cost("c", compute_cost(y.tokens) - y.entropy.sum())
        gd.kl_penalty("kl", y, reference)

    whole = value_and_grad(program, decoder)
    monkeypatch.setattr(sequences, "_LOGITS_AT_ONCE", 2 * 37)
    assert_close(jax.tree.leaves(value_and_grad(program, decoder)), jax.tree.leaves(whole))
    shapes = [
        x.aval.shape for e in list_equations(trace_loss(program, decoder, derive=jax.grad).jaxpr) for x in e.outvars
    ]
    assert max(np.prod(shape) for shape in shapes if shape[-1:] == (37,)) == 3 * 2 * 37


# What it returns


def test_the_tokens_mask_log_probs_and_entropy():
    def program(table):
        with gd.plate("rows", 200):
            return generate_answer(table, stop=(2, 0), temperature=2.0)

    y = jax.tree.map(np.asarray, gd.run(program)(TABLE, key=KEY))
    lengths = y.mask.sum(1)
    assert set(lengths) == {1, 2, 3} and (y.tokens[~y.mask] == 2).all()
    assert not y.log_probs[~y.mask].any() and not y.entropy[~y.mask].any()
    logs = np.asarray(jax.nn.log_softmax(TABLE / 2))
    for tokens, length, log_probs, entropy in zip(y.tokens, lengths, y.log_probs, y.entropy, strict=True):
        assert (tokens[: length - 1] == 1).all() and (length == LENGTH or tokens[length - 1] != 1)
        text = np.concatenate([PROMPT, tokens[:length]])
        rows = logs[text[:-2], text[1:-1]]
        assert_allclose(log_probs[:length], rows[np.arange(length), text[2:]], rtol=1e-5)
        assert_allclose(entropy[:length], -(np.exp(rows) * rows).sum(1), rtol=1e-5)


def test_run_takes_the_likeliest_tokens_or_given_ones():
    text = list(np.asarray(PROMPT))
    for _ in range(LENGTH):
        text.append(np.asarray(TABLE)[text[-2], text[-1]].argmax())
    assert_array_equal(gd.run(functools.partial(generate_answer, stop=None), greedy=True)(TABLE).tokens, text[2:])
    y = gd.run(generate_answer, values={"y": np.array([1, STOP, 2])})(TABLE)
    assert y.tokens.tolist() == [1, STOP, STOP] and y.mask.tolist() == [True, True, False]
    assert_allclose(y.log_probs.sum(), compute_log_prob(TABLE, PROMPT, (1, STOP)), rtol=1e-5)


def test_padding_anywhere_changes_nothing_and_the_first_stop_counts_though_it_pads():
    prompts = jnp.array([[STOP, STOP, 2, 1], [2, 1, STOP, STOP], [2, -7, 1, 99]])

    def program(table):
        with gd.plate("prompts", prompts) as prompt:
            drawn = gd.Drawn(jnp.array([1, STOP, STOP]))
            y = generate_answer(table, prompt, prompt_mask=(prompt == 1) | (prompt == 2), drawn=drawn)
            gd.cost("c", 1.0)
            return y.log_probs.sum()

    (_, aux), gradient = value_and_grad(program, TABLE, has_aux=True)
    expected = compute_exact(lambda table: compute_log_prob(table, PROMPT, (1, STOP)), TABLE)
    assert_close((aux.output.array, gradient), (np.full(3, expected[0]), expected[1]))


# The work that it does


class Counting(Trigram):
    """Reports how many tokens each call reads, once for each example."""

    def __init__(self, table, calls):
        self.table, self.calls = table, calls

    def extend(self, state, tokens, mask):
        jax.debug.callback(lambda tokens: self.calls.append(len(tokens)), tokens)
        return super().extend(state, tokens, mask)


def test_the_prompt_is_read_once_and_sampling_ends_when_all_have_stopped():
    calls = []

    def program(table, prompts):
        with gd.plate("prompts", prompts) as prompt:
            y = gd.generate("y", Counting(table, calls), prompt, 50, gd.Score(k=3), stop=STOP)
            gd.cost("c", compute_cost(y.tokens))
            return y.mask.sum()

    (_, aux), _ = value_and_grad(program, TABLE, jnp.ones((2, 8), int), has_aux=True)
    jax.effects_barrier()
    longest = int(aux.output.array.max())
    assert longest < 50 and sorted(calls) == [1] * (6 * longest) + [7] * 2 + [50] * 6


def test_the_program_does_not_grow_with_the_length():
    def size(length):
        def program(table):
            gd.kl_penalty("kl", gd.generate("y", Trigram(table), PROMPT, length, stop=STOP), Trigram(OTHER))

        return len(list_equations(trace_loss(program, TABLE, derive=jax.grad).jaxpr))

    assert size(20) == size(2000)


# Runtime checks


class LooksAhead(Trigram):
    def extend(self, state, tokens, mask):
        logits, state = super().extend(state, tokens, mask)
        return logits + jax.nn.one_hot(jnp.append(tokens[1:], -1), 3, dtype=logits.dtype), state


class Forgets(Trigram):
    def extend(self, state, tokens, mask):
        return super().extend(state, tokens, mask)[0], state


@pytest.mark.parametrize(
    "kind, dtype, estimator",
    [
        (LooksAhead, "float32", gd.Score()),
        (LooksAhead, "bfloat16", gd.Score(k=16)),
        (Forgets, "float32", gd.Enumerate()),
    ],
)
def test_sampling_and_scoring_that_disagree_fail_a_runtime_check(kind, dtype, estimator):
    def program(table):
        gd.cost("c", compute_cost(gd.generate("y", kind(table), PROMPT, LENGTH, estimator).tokens))

    loss, (message,) = get_failed_checks(program, TABLE.astype(dtype))
    assert np.isnan(loss) and message.startswith("Site 'y'") and "look ahead" in message


def test_a_tolerance_allows_a_gap():
    def program(table):
        gd.cost("c", compute_cost(gd.generate("y", LooksAhead(table), PROMPT, LENGTH, tolerance=1.0).tokens))

    assert get_failed_checks(program, TABLE)[1] == []


def test_rounding_in_bfloat16_passes_the_runtime_checks():
    class Narrow(gpt.GPT):
        def start(self, capacity):
            return 0, jax.tree.map(lambda x: x.astype("bfloat16"), super().start(capacity)[1])

        def head(self, features):
            return 5 * super().head(features).astype("float32")

    def program(weights):
        gd.cost("c", gpt.compute_cost(gd.generate("y", Narrow(weights), jnp.arange(5), 40).tokens))

    loss, failed_checks = get_failed_checks(
        program, jax.tree.map(lambda x: x.astype("bfloat16"), gpt.make_initial_weights(45))
    )
    assert np.isfinite(loss) and not failed_checks


def test_undefined_logits_an_empty_prompt_and_bad_samples_fail_runtime_checks():
    def program(table, mask, tokens, log_probs):
        gd.kl_penalty("kl", reward_program(table, prompt_mask=mask, drawn=gd.Drawn(tokens, log_probs)), Trigram(OTHER))

    loss = jax.jit(jax.value_and_grad(functools.partial(gd.expectation(program, has_aux=True), key=KEY), has_aux=True))

    def failed_checks(table=TABLE, mask=(True, True), tokens=(1, STOP, 9), log_probs=(-1.0, -1.0, np.nan)):
        (value, aux), gradient = loss(table, *map(jnp.array, (mask, tokens, log_probs)))
        result = " ".join(message for message, flag in aux.faults.items() if flag)
        assert np.isfinite(value) == np.isfinite(gradient).all() == (not result)
        return result

    assert not failed_checks() and not failed_checks(
        table=TABLE.at[1, STOP].set(-jnp.inf)
    )  # what follows the stop does not count
    assert "all -inf" in failed_checks(table=TABLE.at[2, 1].set(-jnp.inf))
    assert "NaN" in failed_checks(table=TABLE.at[1, 1, 2].set(jnp.nan))
    assert "all padding" in failed_checks(mask=(False, False))
    assert "vocabulary" in failed_checks(tokens=(3, 1, 1), log_probs=(-1.0, -1.0, -1.0))
    assert "impossible" in failed_checks(log_probs=(-1.0, -np.inf, 0.0))


# Decoders of other libraries


class EquinoxDecoder(eqx.Module):
    table: jax.Array
    start, extend = Trigram.start, Trigram.extend


class FlaxDecoder(nnx.Module):
    def __init__(self, table):
        self.table = nnx.Param(table)

    start = Trigram.start

    def extend(self, state, tokens, mask):
        return Trigram(self.table[...]).extend(state, tokens, mask)


def test_decoders_from_equinox_and_flax():
    def program(decoder):
        gd.cost("c", compute_cost(gd.generate("y", decoder, PROMPT, LENGTH, stop=STOP).tokens))

    plain = jax.tree.leaves(value_and_grad(reward_program, TABLE))
    for decoder in EquinoxDecoder(TABLE), FlaxDecoder(TABLE):
        assert_close(jax.tree.leaves(value_and_grad(program, decoder)), plain)


# Bad input


class Dropping(Trigram):
    def extend(self, state, tokens, mask):
        logits, state = super().extend(state, tokens, mask)
        return gd.nn.Dropout(0.5)(logits), state


class Growing(Trigram):
    def start(self, capacity):
        return {"seen": jnp.zeros(0, int)}

    def extend(self, state, tokens, mask):
        return self.table[0, tokens], {"seen": jnp.concatenate([state["seen"], tokens])}


class LastOnly(Trigram):
    def extend(self, state, tokens, mask):
        logits, state = super().extend(state, tokens, mask)
        return logits[-1:], state


class Stateless(Trigram):
    def extend(self, state, tokens, mask):
        return self.table[0, tokens]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"decoder": Dropping(TABLE)}, r"call its eval\(\)"),
        ({"decoder": Growing(TABLE)}, r"state\['seen'\] went from int32\[1\] to int32\[2\]"),
        ({"decoder": LastOnly(TABLE)}, "one row for each token"),
        ({"decoder": Stateless(TABLE)}, "must return a pair"),
        ({"decoder": Trigram(jnp.zeros((3, 3, 3), int))}, "logits as floats"),
        ({"decoder": jnp.sin}, "must have the methods"),
        ({"decoder": Trigram}, "the class Trigram"),
        ({"prompt": jnp.zeros((2, 2), int)}, "gd.plate"),
        ({"prompt": jnp.zeros(0, int)}, "one or more integers"),
        ({"prompt": jnp.zeros(2)}, "one or more integers"),
        ({"prompt": "hello"}, "array of real numbers"),
        ({"prompt_mask": [True]}, "one boolean for each"),
        ({"length": 0}, "at least 1"),
        ({"stop": 3}, "from 0 to 2"),
        ({"stop": "."}, "from 0 to 2"),
        ({"temperature": 0.0}, "greedy=True"),
        ({"tolerance": -1.0}, "positive"),
        ({"drawn": jnp.zeros(3, int)}, "gd.Drawn"),
        ({"drawn": gd.Drawn([1, 1, 1], -2.0)}, "that many entries"),
        ({"drawn": gd.Drawn([1, 1, 1]), "estimator": gd.Enumerate()}, "Use Score or PPO"),
        ({"estimator": gd.Enumerate(), "length": 11}, "too many to list"),
        ({"estimator": gd.GumbelSoftmax()}, "does not support"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    def program(_):
        arguments = {"decoder": Trigram(TABLE), "prompt": PROMPT, "length": LENGTH} | changes
        gd.cost("c", gd.generate("y", **arguments).tokens.sum())

    with pytest.raises(gd.GradiceError, match=message):
        trace_loss(program, 0.0)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda y: (y.tokens, Trigram(OTHER)), "what gd.generate returned"),
        (lambda y: (jax.tree.map(jnp.flip, y), Trigram(OTHER)), "the very result"),
        (lambda y: (y, Trigram(OTHER[..., :2])), "has 2 tokens, where the decoder has 3"),
        (lambda y: (y, Dropping(OTHER)), r"eval\(\)"),
        (lambda y: (y, Trigram(OTHER), jnp.ones(2)), "must be a scalar"),
    ],
)
def test_bad_arguments_of_the_penalty_are_named(arguments, message):
    with pytest.raises(gd.ArgumentError, match=message):
        trace_loss(lambda table: gd.kl_penalty("kl", *arguments(generate_answer(table))), TABLE)
