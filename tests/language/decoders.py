"""A toy decoder, and exact sums over what it can write, which use no code of gradice."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

STOP, LENGTH = 0, 3
TABLE, OTHER = (jnp.asarray(x, "float32") for x in np.random.default_rng(0).normal(0, 1, (2, 3, 3, 3)))
PROMPT = jnp.array([2, 1])


class Trigram:
    """Its logits are `table[a, b]` after the tokens a and b. Before the first token it has seen a 0."""

    def __init__(self, table):
        self.table = table

    def start(self, capacity):
        return jnp.zeros((), int)

    def extend(self, state, tokens, mask):
        def step(before, column):
            token, real = column
            return jnp.where(real, token, before), self.table[before, token]

        state, logits = jax.lax.scan(step, state, (tokens, mask))
        return logits, state


def list_answers(stop=(STOP,), length=LENGTH):
    """Every answer, as its tokens up to the first stop."""
    answers = set()
    for tokens in itertools.product(range(3), repeat=length):
        answers.add(tokens[: next((t + 1 for t, token in enumerate(tokens) if token in stop), length)])
    return sorted(answers)


def compute_log_prob(table, prompt, answer):
    text = np.array([0, *np.asarray(prompt), *answer])
    indices = np.arange(len(prompt) + 1, len(text))
    return jax.nn.log_softmax(table)[text[indices - 2], text[indices - 1], text[indices]].sum()


def compute_cost(tokens):
    """Stop tokens add nothing, so padding does not change it."""
    return jnp.cos(jnp.asarray(tokens).sum().astype("float32"))


def compute_exact_cost(table, prompt=PROMPT, cost=compute_cost, **options):
    return sum(jnp.exp(compute_log_prob(table, prompt, answer)) * cost(answer) for answer in list_answers(**options))


def compute_exact_kl(table, other, prompt=PROMPT, **options):
    pairs = [
        (compute_log_prob(table, prompt, answer), compute_log_prob(other, prompt, answer))
        for answer in list_answers(**options)
    ]
    return sum(jnp.exp(p) * (p - q) for p, q in pairs)
